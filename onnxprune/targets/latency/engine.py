"""What a TensorRT engine has to do for a kernel, after the builder's fusions.

The rules follow a published per-layer profile; docs/latency.md lists them. As in `work.py`, a size
may be a vector, so nothing here branches on one.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import onnx_graphsurgeon as gs

from onnxprune.graph.costs import node_macs
from onnxprune.graph.model import producer
from onnxprune.graph.weights import QUANTIZERS
from onnxprune.targets.int8_region import before_rounding, real_readers
from onnxprune.targets.latency.kernels import (
    CONVOLUTIONS,
    FREE_WHEN_FUSED,
    IMAGE_CHANNELS,
    Kernel,
    kind_of,
)
from onnxprune.targets.latency.work import ShapeOf, Size, own_shape, round_up, sizes_of
from onnxprune.targets.target import TENSOR_CORE_MULTIPLE

ELEMENT_BYTES = {"fp32": 4, "fp16": 2, "int8": 1}
TERMS = (
    "launches",  # of Convs and MatMuls
    "light_launches",  # of all else
    "macs",  # with channels padded for the tensor cores
    "tiled_macs",  # with positions and output channels padded to whole tiles
    "int8_macs",
    "int8_tiled_macs",
    "stem_macs",
    "depthwise_macs",
    "bytes",  # of the activations that a layer reads and writes
    "weight_bytes",
    "fused_elements",  # that go through an activation such as SiLU inside a layer
    "pass_bytes",  # of elementwise work that is not fused into a layer
    "copy_bytes",  # for Concat and Slice, and for reformats
    "shuffle_bytes",
    "window_bytes",  # of pooling and Resize
    "reduction_bytes",  # of normalisations, Softmax and unknown operators
    "int8_light_bytes",  # again, those of light launches in INT8, which gain less than half
)
TILE_POSITIONS, TILE_CHANNELS = 128, 64
# Of a launch, for what runs nothing: a profile may still show time there, which has to land.
IDLE = 1e-3
ROUNDING = ("Cast", *QUANTIZERS)
# LeakyRelu costs nothing inside a layer, but is left outside wherever SiLU is.
NATIVE = FREE_WHEN_FUSED - {"LeakyRelu"}


@dataclass(frozen=True)
class EngineLayout:
    precision: str
    """Layers with Q/DQ nodes run in INT8 whatever this is. With `int8`, a model that has none
    is priced as it will be once it has them, with the rest in FP16."""

    terms: ClassVar[tuple[str, ...]] = TERMS

    def __post_init__(self) -> None:
        if self.precision not in ELEMENT_BYTES:
            raise ValueError(f"the precision is {self.precision!r}")

    def work(self, kernel: Kernel, shape_of: ShapeOf = own_shape) -> np.ndarray:
        """The amount of each of `terms`, along the last axis."""
        quantized = kernel.int8.in_file or self.precision == "int8"
        floats = "fp32" if self.precision == "fp32" else "fp16"
        in_int8 = quantized and kernel.name in kernel.int8.nodes and kernel.kind != "elementwise"
        tally = _Tally(kernel, shape_of, "int8" if in_int8 else floats)
        if kernel.kind in (*CONVOLUTIONS, "matmul", "attention"):
            tally.layer()
        else:
            tally.mover()
        for node in kernel.nodes if quantized else ():
            for slot, tensor in enumerate(node.outputs):
                if copies := kernel.int8.reformats.get(tensor.name):
                    both = copies * (1 + ELEMENT_BYTES[floats])
                    tally.launch("copy_bytes", both * tally.count(kernel.outputs[slot]), copies)
        amounts = (np.asarray(tally.amounts[term], float) for term in TERMS)
        return np.stack(np.broadcast_arrays(*amounts), axis=-1)


class _Tally:
    def __init__(self, kernel: Kernel, shape_of: ShapeOf, precision: str) -> None:
        self.kernel, self.node, self.shape_of = kernel, kernel.nodes[0], shape_of
        self.precision, self.bytes = precision, ELEMENT_BYTES[precision]
        self.amounts: dict[str, Size] = defaultdict(float, light_launches=IDLE)

    def add(self, term: str, amount: Size) -> None:
        self.amounts[term] = self.amounts[term] + amount

    def launch(self, term: str, amount: Size, times: int = 1) -> None:
        self.add("light_launches", times)
        self.add(term, amount)
        if self.precision == "int8":
            self.add("int8_light_bytes", amount)

    def count(self, tensor: gs.Tensor, block: int = 1) -> Size:
        shape = sizes_of(tensor, self.shape_of)
        return math.prod(round_up(n, block) if axis == 1 else n for axis, n in enumerate(shape))

    def layer(self) -> None:
        kernel, stem = self.kernel, reads_the_image(self.kernel)
        block = TENSOR_CORE_MULTIPLE[self.precision] if kernel.kind in CONVOLUTIONS else 1
        follows = _follows_a_sibling(self.node)
        reads = [self.count(t, IMAGE_CHANNELS if stem else block) for t in kernel.inputs]
        written = self.count(kernel.outputs[0], block)
        self.add("launches", not follows)
        self.add("bytes", (sum(reads[follows:]) + written) * self.bytes)
        if kernel.weight is not None:
            self.add("weight_bytes", self.count(kernel.weight) * self.bytes)
        if stem and not follows:  # The image is reformatted from planes of FP32.
            self.launch("copy_bytes", self.count(kernel.inputs[0]) * 4 + reads[0] * self.bytes)
        self._multiplications()
        fused = {node.op for node in kernel.nodes[1:]}.difference(ROUNDING)
        inputs = {tensor.name for tensor in kernel.inputs}
        joins = any(t.name in inputs for node in kernel.nodes[1:] for t in node.inputs)
        if fused - NATIVE and (stem or joins or _has_sibling(self.node)):
            self.launch("pass_bytes", 2 * written * self.bytes)
        elif fused - FREE_WHEN_FUSED:
            self.add("fused_elements", written)

    def _multiplications(self) -> None:
        kind, block = self.kernel.kind, TENSOR_CORE_MULTIPLE[self.precision]
        first, second = (sizes_of(tensor, self.shape_of) for tensor in self.node.inputs[:2])
        output = sizes_of(self.kernel.outputs[0], self.shape_of)
        taps, filters = math.prod(second[2:]), output[-1]
        positions = math.prod(output[:-1])
        if kind == "matmul":
            depth = round_up(first[0 if self.node.attrs.get("transA") else -1], block)
        elif kind == "attention":
            depth = 2 * second[-2:][0]
        elif kind == "deconv":
            positions, filters = first[0] * math.prod(first[2:]), second[1] * taps
            depth = round_up(second[0], block)
        else:
            positions, filters = output[0] * math.prod(output[2:]), second[0]
            depth = taps * round_up(second[1], block)
        if kind == "depthwise":
            self.add("depthwise_macs", positions * filters * taps)
        elif reads_the_image(self.kernel):
            self.add("stem_macs", positions * round_up(filters, block) * taps * IMAGE_CHANNELS)
        else:
            prefix = "int8_" * (self.precision == "int8")
            tiles = round_up(positions, TILE_POSITIONS) * round_up(filters, TILE_CHANNELS)
            self.add(f"{prefix}macs", positions * round_up(filters, block) * depth)
            self.add(f"{prefix}tiled_macs", tiles * depth)

    def mover(self) -> None:
        kernel, kind = self.kernel, self.kernel.kind
        if all(node.op in ROUNDING for node in kernel.nodes) or _joins_a_neighbour(kernel):
            return
        read = sum(map(self.count, kernel.inputs)) * self.bytes
        written = sum(map(self.count, kernel.outputs)) * self.bytes
        if kind == "concat":
            for tensor in filter(_is_copied, kernel.inputs):
                self.launch("copy_bytes", 2 * self.count(tensor) * self.bytes)
        elif kind == "split":
            if not _splits_channels(self.node):
                self.launch("copy_bytes", 2 * written)
        elif kind == "view":
            if _leaves_channels_last(self.node):
                self.launch("shuffle_bytes", 2 * written)
        elif kind in ("copy", "gather"):
            self.launch("shuffle_bytes", 2 * written)
        elif kind in ("pool", "resize"):
            self.launch("window_bytes", read + written)
        else:
            term = "pass_bytes" if kind == "elementwise" else "reduction_bytes"
            self.launch(term, read + written)
            for term in ("macs", "tiled_macs"):  # Of recurrent layers, Einsum and their like.
                self.add(term, node_macs(self.node))


def _writer(tensor: gs.Tensor) -> gs.Node | None:
    return producer(before_rounding(tensor))


def reads_the_image(kernel: Kernel) -> bool:
    """Not the second half of a split layer, however few channels that reads."""
    writer = _writer(kernel.nodes[0].inputs[0])
    return kernel.kind == "stem" and (writer is None or writer.op != "Conv")


def _follows_a_sibling(node: gs.Node) -> bool:
    """Convs that read one tensor through the same window run as one, which is the first of them."""
    alike = (c for c in _dense_convs(node.inputs[0].outputs) if _window([c]) == _window([node]))
    return bool(_dense_convs([node])) and next(alike) is not node


def _has_sibling(node: gs.Node) -> bool:
    """The halves of a split layer count as the layer, since no timing shows a gain from undoing
    a merge, and a plan must not split layers for one."""
    if not _dense_convs([node]):
        return False
    writers = _dense_convs(filter(None, [_writer(node.inputs[0])]))
    first = next((conv for conv in writers if _halves(conv)[-1] is node), node)
    windows = [_window(_halves(conv)) for conv in _dense_convs(first.inputs[0].outputs)]
    return windows.count(_window(_halves(first))) > 1


def _dense_convs(nodes: Iterable[gs.Node]) -> list[gs.Node]:
    return [n for n in nodes if n.op == "Conv" and kind_of(n) in ("conv", "pointwise", "stem")]


def _halves(conv: gs.Node) -> list[gs.Node]:
    readers = list(real_readers(conv.outputs[0]))
    return [conv, *_dense_convs(readers)] if len(readers) == 1 else [conv]


def _window(convs: list[gs.Node]) -> tuple[tuple[int, ...], tuple[int | None, ...]]:
    """Of Convs in a row: how far they reach, and the size of what they write."""
    sides = zip(*(conv.inputs[1].shape[2:] for conv in convs), strict=True)
    return tuple(map(math.prod, sides)), tuple((convs[-1].outputs[0].shape or ())[2:])


def _is_copied(tensor: gs.Tensor) -> bool:
    """A kernel can write straight into a Concat's buffer, if only Convs read it there too."""
    writer = _writer(tensor)
    if writer is None or kind_of(writer) in ("split", "resize", "concat", "view", "gather"):
        return True
    return sum(reader.op != "Conv" for reader in real_readers(before_rounding(tensor))) > 1


def _splits_channels(node: gs.Node) -> bool:
    """Such parts are read in place."""
    whole, part = node.inputs[0].shape, node.outputs[0].shape
    return bool(whole and part) and tuple(whole[2:]) == tuple(part[2:])


def _leaves_channels_last(view: gs.Node) -> bool:
    """Convs keep their channels innermost, so reshaping their result moves it."""
    shape, writer = view.inputs[0].shape or (), _writer(view.inputs[0])
    if view.op in ("Identity", "Dropout") or len(shape) != 4 or tuple(shape[2:]) == (1, 1):
        return False
    return writer is not None and kind_of(writer) in (
        *CONVOLUTIONS,
        "elementwise",
        "concat",
        "split",
    )


def _joins_a_neighbour(kernel: Kernel) -> bool:
    """A spelled-out normalisation is one kernel, and a MatMul reads its operands in any order."""
    node = kernel.nodes[0]
    writers = [writer for tensor in kernel.inputs if (writer := _writer(tensor))]
    if kernel.kind == "elementwise" and any(map(_is_row_statistic, writers)):
        return True
    if node.op == "ReduceMean":
        return any(writer.op == "Pow" for writer in writers)
    if node.op == "Transpose" and any(writer.op == "MatMul" for writer in writers):
        return True
    return (node.op in ("Transpose", "Mul") or kernel.kind == "split") and _feeds_matmul(node)


def _is_row_statistic(node: gs.Node) -> bool:
    shape = list(node.outputs[0].shape or ())
    return node.op in ("ReduceMean", "Sqrt") and len(shape) > 2 and shape[-1] == 1 != shape[-2]


def _feeds_matmul(node: gs.Node, steps: int = 5) -> bool:
    def leads_there(reader: gs.Node) -> bool:
        rearranges = reader.op in ("Transpose", "Mul", "Split", "Squeeze", "Gather", "Slice")
        return reader.op == "MatMul" or (
            rearranges and steps > 0 and _feeds_matmul(reader, steps - 1)
        )

    readers = [reader for tensor in node.outputs for reader in real_readers(tensor)]
    return bool(readers) and all(map(leads_there, readers))
