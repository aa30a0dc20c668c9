"""An activation's Q/DQ pair as one step, whose scale is learned as in LSQ (Esser et al., 2020)."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
import torch
from torch import Tensor

from onnxprune.graph.model import has_input, producer
from onnxprune.graph.weights import Weight

# A scale stays within this factor of the calibrated one.
WIDEST_GAIN = 4.0


@dataclass(frozen=True)
class Pair:
    start: str
    """The name of its QuantizeLinear node."""
    constants: tuple[str, ...]
    scale: float
    group: int
    low: int
    high: int
    """The lowest and highest steps from zero."""

    def __call__(self, values: Tensor, gains: Tensor) -> Tensor:
        scale = self.scale * gains[self.group].clamp(1 / WIDEST_GAIN, WIDEST_GAIN)
        return _Rounding.apply(values, scale, self.low, self.high)


class Pairs:
    """Those with equal scales keep them equal, since TensorRT would have to convert otherwise."""

    def __init__(self, nodes: Sequence[gs.Node], activations: Collection[str]) -> None:
        self.scales: list[float] = []
        self.ending_at: dict[str, Pair] = {}
        decoders = [node for node in nodes if node.op == "DequantizeLinear"]
        for node in decoders:
            if node.inputs[0].name in activations and (start := _start_of(node)):
                self.ending_at[node.name] = self._pair(start, node)
        # The scale of an integer bias is fixed to that of its layer's input.
        self.can_change = not any(node.inputs[0].dtype == np.int32 for node in decoders)

    def write(self, constants: Mapping[str, gs.Constant], gains: np.ndarray) -> None:
        gains = gains.clip(1 / WIDEST_GAIN, WIDEST_GAIN)
        for pair in self.ending_at.values():
            for name in pair.constants:
                Weight(constants[name], ()).write(np.array(pair.scale * gains[pair.group]))

    def _pair(self, start: gs.Node, end: gs.Node) -> Pair:
        scale, zero = (each.values.item() for each in start.inputs[1:3])
        if scale not in self.scales:
            self.scales.append(scale)
        limits, names = np.iinfo(start.inputs[2].dtype), (start.inputs[1].name, end.inputs[1].name)
        group = self.scales.index(scale)
        return Pair(start.name, names, scale, group, limits.min - zero, limits.max - zero)


def _start_of(end: gs.Node) -> gs.Node | None:
    """The QuantizeLinear that `end` alone undoes, on one grid for the whole tensor."""
    start = producer(end.inputs[0])
    if start is None or start.op != "QuantizeLinear" or len(end.inputs[0].outputs) > 1:
        return None
    grids = [*start.inputs[1:], *end.inputs[1:]]
    if not (has_input(start, 2) and has_input(end, 2) and all(map(_is_one_number, grids))):
        return None
    numbers = [each.values.item() for each in grids]
    is_whole = start.inputs[2].values.dtype.kind in "iu"
    return start if is_whole and numbers[:2] == numbers[2:] else None


def _is_one_number(tensor: gs.Tensor) -> bool:
    return isinstance(tensor, gs.Constant) and tensor.values.size == 1


class _Rounding(torch.autograd.Function):
    """Gradients pass straight through the rounding, and not through the clipping."""

    @staticmethod
    def forward(context: Any, values: Tensor, scale: Tensor, low: int, high: int) -> Tensor:
        steps = values / scale
        result = steps.round().clamp_(low, high).mul_(scale)
        context.save_for_backward(steps, result, scale)
        context.limits = low - 0.5, high + 0.5
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        steps, result, scale = context.saved_tensors
        passed = torch.ops.aten.hardtanh_backward(gradient, steps, *context.limits)
        error = (gradient * result).div_(scale).addcmul_(passed, steps, value=-1)
        return passed, error.sum(dtype=torch.float32), None, None
