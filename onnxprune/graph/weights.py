"""Weights as their layer sees them, however the file stores them."""

from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from onnxprune.graph.model import has_input, operator, producer

QUANTIZERS = ("QuantizeLinear", "DequantizeLinear")


@dataclass(frozen=True)
class Weight:
    """A stored constant, and the Cast, QuantizeLinear and DequantizeLinear nodes that decode it."""

    stored: gs.Constant
    decoders: tuple[gs.Node, ...]

    @classmethod
    def behind(cls, tensor: gs.Tensor) -> "Weight | None":
        decoders: tuple[gs.Node, ...] = ()
        while not isinstance(tensor, gs.Constant):
            node = producer(tensor)
            if node is None or operator(node) not in ("Cast", *QUANTIZERS):
                return None
            fixed = all(isinstance(t, gs.Constant) for t in node.inputs[1:] if t.name)
            if not fixed or node.attrs.get("block_size"):
                return None
            decoders, tensor = (node, *decoders), node.inputs[0]
        return cls(tensor, decoders)

    def read(self) -> np.ndarray:
        """The decoded values in FP32. Do not write into them."""
        values = self.stored.values.astype(np.float32, copy=False)
        for node in self.decoders:
            if node.op == "QuantizeLinear":
                values = _quantized(values, node, node.outputs[0].dtype)
            elif node.op == "DequantizeLinear":
                scale, zero = _grid(node, values.ndim)
                values = (values - zero) * scale
        return values

    def write(self, values: np.ndarray) -> None:
        """Store `values` in the weight's own type, on its own quantization grid."""
        dtype = self.stored.values.dtype
        values = values.reshape(self.stored.shape)
        if self.decoders and self.decoders[0].op == "DequantizeLinear":
            values = _quantized(values, self.decoders[0], dtype)
        elif dtype.kind in "iu":
            values = _rounded(values, dtype)
        elif dtype == np.float16:
            values = values.clip(np.finfo(dtype).min, np.finfo(dtype).max)
        self.stored.values = np.asarray(values, dtype, order="C")

    def per_channel_inputs(self, axis: int) -> list[tuple[gs.Node, int]]:
        """The decoders' scales and zero points that have an entry for each position of `axis`."""
        rank = len(self.stored.shape)
        return [
            (node, slot)
            for node in self.decoders
            for slot in (1, 2)
            if node.attrs.get("axis", 1) % rank == axis
            and has_input(node, slot)
            and node.inputs[slot].values.size > 1
        ]


def _grid(node: gs.Node, rank: int) -> tuple[np.ndarray, np.ndarray]:
    scale = node.inputs[1].values
    zero = node.inputs[2].values if has_input(node, 2) else np.zeros_like(scale)
    shape = [1] * rank
    if scale.size > 1:
        shape[node.attrs.get("axis", 1) % rank] = -1
    return scale.astype(np.float32).reshape(shape), zero.astype(np.float32).reshape(shape)


def _quantized(values: np.ndarray, node: gs.Node, dtype: np.dtype) -> np.ndarray:
    scale, zero = _grid(node, values.ndim)
    steps = values / scale + zero
    return _rounded(steps, dtype) if np.dtype(dtype).kind in "iu" else steps


def _rounded(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return np.rint(values).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
