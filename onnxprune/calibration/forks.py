"""Parallel runs of Convs that start from one tensor, and the single run that computes them all.

The first Convs are stacked, and the later ones form a block-diagonal weight, so no value changes.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from onnxprune.calibration.fused import FusedLayer, fused_layers
from onnxprune.graph.model import Model, Node, is_captured, is_static, operator
from onnxprune.graph.rewriting import Builder

SPLIT_INPUT_OPSET = 13


@dataclass(frozen=True)
class Fork:
    levels: list[list[FusedLayer]]
    """Each has one layer of every branch. They differ only in their weights and widths."""

    @property
    def name(self) -> str:
        return self.levels[0][0].layer.name


def forks_of(model: Model) -> dict[str, Fork]:
    blocks = {n: b for n, b in fused_layers(model).items() if _is_plain(b)}
    siblings = defaultdict(list)
    for block in blocks.values():
        siblings[block.layer.input.name, _form_of(block)].append(block)
    outputs = {tensor.name for tensor in model.graph.outputs}

    def successor(block: FusedLayer) -> FusedLayer | None:
        readers = block.response.outputs
        is_inner = len(readers) == 1 and block.response.name not in outputs
        return blocks.get(readers[0].name) if is_inner else None

    forks = [Fork([level]) for level in siblings.values() if len(level) > 1]
    for fork in forks:
        while all(found := [successor(block) for block in fork.levels[-1]]):
            if len(set(map(_form_of, level := list(filter(None, found))))) > 1:
                break
            fork.levels.append(level)
    return {fork.name: fork for fork in forks}


def merge(model: Model, fork: Fork, depth: int) -> None:
    """In place. The first branch's nodes do the work of all, for that many layers."""
    levels = fork.levels[:depth]
    ends = [block.response for block in levels[-1]]
    concat = _concat_of(model, ends)
    order = [[end.name for end in ends].index(t.name) for t in (concat.inputs if concat else ends)]
    own = [node for level in levels for node in _nodes(level[0])]
    gone = [node for level in levels for block in level[1:] for node in _nodes(block)]
    gone += [concat] if concat else []
    for number, level in enumerate(levels):
        _join_weights(model, level[0].layer.node, [level[i] for i in order], is_first=not number)
    widths = [sum(block.layer.output.shape[1] for block in level) for level in levels]
    last, result = own[-1], concat.outputs[0] if concat else ends[0].copy()
    for node in gone:
        node.inputs.clear()
        node.outputs.clear()
    last.outputs = [result]
    for level, width in zip(levels, widths, strict=True):
        for tensor in (node.outputs[0] for node in _nodes(level[0])):
            if not (concat and tensor is result):
                tensor.name = model.fresh_name(f"{tensor.name}_merged")
                tensor.shape = [tensor.shape[0], width, *tensor.shape[2:]]
    added = own if concat else [*own, _split(model, last, ends)]
    names, nodes = {node.name for node in (*own, *gone)}, model.graph.nodes
    first = next(index for index, node in enumerate(nodes) if node.name in names)
    model.graph.nodes = [*nodes[:first], *added, *(n for n in nodes[first:] if n.name not in names)]


def _nodes(block: FusedLayer) -> list[Node]:
    return [block.layer.node, *block.activation]


def _is_plain(block: FusedLayer) -> bool:
    """A Conv with no groups, whose activation treats all channels alike."""
    layer, inner = block.layer, {node.outputs[0].name for node in _nodes(block)}
    others = [t for node in block.activation for t in node.inputs if t.name and t.name not in inner]
    return (
        layer.node.op == "Conv"
        and layer.groups == 1
        and not (block.affine or block.join or is_captured(block.response))
        and is_static(layer.output)
        and all(isinstance(t, gs.Constant) for t in (*layer.node.inputs[1:], *others) if t.name)
        and all(tensor.values.size == 1 for tensor in others)
    )


def _form_of(block: FusedLayer) -> Hashable:
    node, rank = block.layer.node, len(block.layer.kernel)
    usual = {"strides": [1] * rank, "dilations": [1] * rank, "pads": [0] * 2 * rank, "group": 1}
    window = {**usual, "auto_pad": "NOTSET", **node.attrs, "kernel_shape": block.layer.kernel}
    places = {each.outputs[0].name: index for index, each in enumerate(_nodes(block))}
    steps = [
        (each.op, each.attrs, [places[t.name] if t.inputs else _value(t) for t in each.inputs])
        for each in block.activation
    ]
    return repr((sorted(window.items()), steps))


def _value(tensor: gs.Tensor) -> float | None:
    return float(tensor.values.item()) if tensor.name else None


def _concat_of(model: Model, ends: Sequence[gs.Tensor]) -> Node | None:
    """The node that lays just these side by side, if nothing else needs them."""
    names, readers = {end.name for end in ends}, [node for end in ends for node in end.outputs]
    if len(set(readers)) != 1 or not names.isdisjoint(t.name for t in model.graph.outputs):
        return None
    node = readers[0]
    is_of_channels = operator(node) == "Concat" and node.attrs["axis"] % len(ends[0].shape) == 1
    return node if is_of_channels and sorted(t.name for t in node.inputs) == sorted(names) else None


def _join_weights(model: Model, node: Node, blocks: Sequence[FusedLayer], is_first: bool) -> None:
    weights = [block.layer.weight.stored.values for block in blocks]
    if not is_first:
        ends, window = np.cumsum([w.shape[1] for w in weights]), [(0, 0)] * (weights[0].ndim - 2)
        weights = [
            np.pad(each, [(0, 0), (end - each.shape[1], ends[-1] - end), *window])
            for each, end in zip(weights, ends, strict=True)
        ]
    biases = np.concatenate([block.scale_and_shift()[1] for block in blocks])
    for slot, values in enumerate((np.concatenate(weights), biases), 1):
        model.set_input(node, slot, values.astype(weights[0].dtype))


def _split(model: Model, last: Node, ends: Sequence[gs.Tensor]) -> Node:
    build, sizes = Builder(model, last), [end.shape[1] for end in ends]
    if model.opset >= SPLIT_INPUT_OPSET:
        build("Split", last.outputs[0], np.array(sizes, np.int64), axis=1)
    else:
        build("Split", last.outputs[0], axis=1, split=sizes)
    build.nodes[0].outputs = list(ends)
    return build.nodes[0]
