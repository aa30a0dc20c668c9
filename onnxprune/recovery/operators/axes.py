"""Operators that move values about, or combine them along axes."""

import functools

import onnx_graphsurgeon as gs
import torch
from torch import Tensor
from torch.nn import functional

from onnxprune.graph.arguments import padding, reduced_axes, slices
from onnxprune.graph.model import Model
from onnxprune.graph.operators import RESHAPES
from onnxprune.recovery.operators.layers import padded
from onnxprune.recovery.operators.table import OPERATORS, Function, cannot_run, known

REDUCERS: dict[str, Function] = {
    "GlobalAveragePool": torch.mean,
    "GlobalMaxPool": torch.amax,
    "ReduceL1": lambda x, axes: x.abs().sum(axes),
    "ReduceL2": lambda x, axes: torch.linalg.vector_norm(x, dim=axes),
    "ReduceLogSumExp": torch.logsumexp,
    "ReduceMax": torch.amax,
    "ReduceMean": torch.mean,
    "ReduceMin": torch.amin,
    "ReduceSum": torch.sum,
    "ReduceSumSquare": lambda x, axes: x.square().sum(axes),
}


@OPERATORS.register(*REDUCERS)
def reduce(model: Model, node: gs.Node) -> Function:
    axes, shape = known(reduced_axes(model, node), node), node.outputs[0].shape
    return lambda x, *_: REDUCERS[node.op](x, axes).reshape(shape) if axes else x


@OPERATORS.register("Softmax", "LogSoftmax")
def softmax(model: Model, node: gs.Node) -> Function:
    axes = known(reduced_axes(model, node), node)
    function = torch.softmax if node.op == "Softmax" else torch.log_softmax
    return lambda x: function(x.flatten(axes[0], axes[-1]), axes[0]).reshape(x.shape)


@OPERATORS.register("LpNormalization")
def lp_normalization(model: Model, node: gs.Node) -> Function:
    return lambda x: functional.normalize(x, node.attrs.get("p", 2), node.attrs.get("axis", -1))


@OPERATORS.register("CumSum")
def cumsum(model: Model, node: gs.Node) -> Function:
    (axis,) = known(model.argument(node, "axis", 1), node)

    def run(x: Tensor, _: Tensor) -> Tensor:
        y = x.flip(axis).cumsum(axis).flip(axis) if node.attrs.get("reverse") else x.cumsum(axis)
        return y - x if node.attrs.get("exclusive") else y

    return run


@OPERATORS.register(*RESHAPES)
def reshape(model: Model, node: gs.Node) -> Function:
    return lambda x, *_: x.reshape(node.outputs[0].shape)


@OPERATORS.register("Expand")
def expand(model: Model, node: gs.Node) -> Function:
    return lambda x, _: x.expand(node.outputs[0].shape)


@OPERATORS.register("Tile")
def tile(model: Model, node: gs.Node) -> Function:
    repeats = known(model.argument(node, "repeats", 1), node)
    return lambda x, _: x.repeat(repeats)


@OPERATORS.register("Transpose")
def transpose(model: Model, node: gs.Node) -> Function:
    order = list(node.attrs.get("perm", reversed(range(len(node.inputs[0].shape)))))
    return lambda x: x.permute(order)


@OPERATORS.register("Concat")
def concat(model: Model, node: gs.Node) -> Function:
    return lambda *xs: torch.cat(xs, node.attrs["axis"])


@OPERATORS.register("Split")
def split(model: Model, node: gs.Node) -> Function:
    axis = node.attrs.get("axis", 0)
    return lambda x, *_: x.split([part.shape[axis] for part in node.outputs], axis)


@OPERATORS.register("Slice")
def slice_(model: Model, node: gs.Node) -> Function:
    parts, shape = known(slices(model, node), node), node.inputs[0].shape
    taken = {axis: range(shape[axis])[part] for axis, part in parts.items()}
    backwards = [axis for axis, places in taken.items() if places.step < 0]
    index = [slice(None)] * len(shape)
    for axis, places in taken.items():
        rising = places[::-1] if axis in backwards else places
        index[axis] = slice(rising.start, rising.stop, rising.step)
    return lambda x, *_: x[tuple(index)].flip(backwards) if backwards else x[tuple(index)]


@OPERATORS.register("Pad")
def pad(model: Model, node: gs.Node) -> Function:
    amounts, mode = known(padding(model, node), node), node.attrs.get("mode", "constant")
    if mode == "constant":
        (value,) = known(model.argument(node, "value", 2, [0]), node)
        pairs = [amounts.get(axis, (0, 0)) for axis in range(len(node.inputs[0].shape))]
        return lambda x, *_: padded(x, pairs, value)
    name = {"edge": "replicate", "wrap": "circular"}.get(mode, mode)
    positions = {
        axis: functional.pad(torch.arange(node.inputs[0].shape[axis])[None], pair, name)[0]
        for axis, pair in amounts.items()
        if any(pair)
    }
    return lambda x, *_: functools.reduce(
        lambda y, axis: y.index_select(axis, positions[axis].to(y.device)), positions, x
    )


@OPERATORS.register("Gather")
def gather(model: Model, node: gs.Node) -> Function:
    before = [slice(None)] * (node.attrs.get("axis", 0) % len(node.inputs[0].shape))
    return lambda x, at: x[(*before, at.long().flatten())].reshape(node.outputs[0].shape)


@OPERATORS.register("GatherElements")
def gather_elements(model: Model, node: gs.Node) -> Function:
    axis = node.attrs.get("axis", 0)
    return lambda x, at: x.gather(axis, at.long() % x.shape[axis])


@OPERATORS.register("GatherND")
def gather_rows(model: Model, node: gs.Node) -> Function:
    if node.attrs.get("batch_dims") != 1 or node.inputs[1].shape[2:] != (1,):
        raise cannot_run(node, " in any form but that which picks rows for each sample")
    return lambda x, at: x[torch.arange(len(x), device=x.device)[:, None], at[..., 0]]


@OPERATORS.register("TopK")
def top_k(model: Model, node: gs.Node) -> Function:
    axis, largest = node.attrs.get("axis", -1), bool(node.attrs.get("largest", 1))
    return lambda x, *_: x.topk(node.outputs[0].shape[axis], axis, largest)


@OPERATORS.register("ScatterND")
def scatter(model: Model, node: gs.Node) -> Function:
    adds = node.attrs.get("reduction") == "add"
    return lambda x, at, new: x.index_put(at.unbind(-1), new.to(x.dtype), adds)


@OPERATORS.register("DepthToSpace")
def depth_to_space(model: Model, node: gs.Node) -> Function:
    size, is_shuffle = node.attrs["blocksize"], node.attrs.get("mode") == "CRD"
    return lambda x: functional.pixel_shuffle(x if is_shuffle else _regrouped(x, size**2), size)


@OPERATORS.register("SpaceToDepth")
def space_to_depth(model: Model, node: gs.Node) -> Function:
    return lambda x: _regrouped(functional.pixel_unshuffle(x, node.attrs["blocksize"]), x.shape[1])


def _regrouped(x: Tensor, groups: int) -> Tensor:
    return x.unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2)
