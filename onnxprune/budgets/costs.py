"""The costs that a goal can limit, over all that a budget chooses: widths, ranks, sides, tokens."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from onnxprune.channels.branches import Branch
from onnxprune.channels.costs import Cost, Widths
from onnxprune.channels.graph import ChannelGraph
from onnxprune.graph.costs import node_macs
from onnxprune.graph.factor import Split, factor_for_timing, holds_offset
from onnxprune.graph.layers import Layer, layers_of
from onnxprune.graph.model import Model, tensors_of
from onnxprune.graph.tokens import Schedule, with_tokens
from onnxprune.targets.latency.kernels import kernels
from onnxprune.targets.latency.model import LatencyModel

ShapeOf = Callable[[gs.Tensor], tuple[Any, ...]]


class Costs:
    def __init__(
        self,
        channels: ChannelGraph,
        splits: Sequence[Split] = (),
        cropped: Sequence[Layer] = (),
        schedules: Sequence[Schedule] = (),
    ) -> None:
        self._channels, self._splits, self._widths = channels, splits, Widths(channels)
        self._groups, self._cropped, self._schedules = len(channels.groups), cropped, schedules
        ranks, sides = [split.full_rank for split in splits], [x.kernel[0] for x in cropped]
        self.dense = np.array(
            [*channels.sizes, *ranks, *sides, *[len(schedules)] * bool(schedules)]
        )
        """The counts at which nothing is cut."""

    def parts(self, counts: np.ndarray) -> list[np.ndarray]:
        """Along the last axis: units, ranks, sides, and the number of a schedule, from 1."""
        ends = np.cumsum([self._groups, len(self._splits), len(self._cropped)])
        return np.split(counts, ends, axis=-1)

    def macs(self) -> Cost:
        nodes = self._channels.model.graph.nodes
        dense = {node.name: macs for node in nodes if (macs := node_macs(node))}
        by_schedule = [{n.name: node_macs(n) for n in m.graph.nodes} for m in self._thinned]
        shares = {
            name: np.array([each[name] for each in by_schedule]) / dense[name] for name in dense
        }
        base = None if self._schedules else self._widths.macs()

        def cost(counts: np.ndarray) -> np.ndarray:
            counts = np.atleast_2d(counts)

            def scale(node: gs.Node) -> Any:
                return shares[node.name][counts[:, -1] - 1] if self._schedules else 1

            def positions(layer: Layer) -> Any:
                return dense[layer.name] * scale(layer.node) / layer.weight.stored.values.size

            widths = base or self._widths.macs(scale)
            return self._sum(counts, widths, positions, Split.macs_per_rank)

        return cost

    def parameters(self) -> Cost:
        def per_rank(split: Split, outputs: Any, inputs: Any) -> Any:
            return split.weights_per_rank(outputs, inputs) + holds_offset(split)

        base = self._widths.parameters()
        return lambda counts: self._sum(np.atleast_2d(counts), base, lambda _: 1, per_rank)

    def units(self) -> Cost:
        return self._widths.units()

    def latency(self, latency: LatencyModel, branches: Sequence[Branch]) -> Cost:
        """Milliseconds. A branch whose last group keeps nothing takes none."""
        halved = self._channels.model.copy()
        twins = {layer.name: layer for layer in layers_of(halved)}
        reducers = factor_for_timing(halved, ((s.of(twins), 1) for s in self._splits))
        halves = {kernel.name: kernel for kernel in kernels(halved)}
        column = {split.name: index for index, split in enumerate(self._splits)}
        last_group = {name: branch.groups[-1] for branch in branches for name in branch.nodes}
        every = kernels(self._channels.model)

        def cost(counts: np.ndarray) -> np.ndarray:
            counts = np.atleast_2d(counts)
            shape_of = self._shapes(np.maximum(counts, 1))
            total = np.full(len(counts), latency.overhead_ms)
            for kernel in every:
                time = latency.kernel_ms(kernel, shape_of)
                if kernel.name in column:
                    split, reducer = self._splits[column[kernel.name]], reducers[kernel.name]
                    ranks = counts[:, self._groups + column[kernel.name]]
                    narrowed = _split_shapes(shape_of, split, reducer, ranks)
                    pair = (halves[reducer.name], halves[split.name])
                    both = sum(latency.kernel_ms(half, narrowed) for half in pair)
                    time = np.where(_is_split(split, shape_of, ranks), both, time)
                if kernel.name in last_group:
                    time = time * (counts[:, last_group[kernel.name]] > 0)
                total += time
            return total

        return cost

    @functools.cached_property
    def _thinned(self) -> list[Model]:
        return [with_tokens(self._channels.model, schedule) for schedule in self._schedules]

    @functools.cached_property
    def _token_shares(self) -> dict[str, np.ndarray]:
        """By tensor that loses tokens: [axes, schedules], the share that is left."""
        thinned, shares = [tensors_of(model.graph.nodes) for model in self._thinned], {}
        for name, tensor in tensors_of(self._channels.model.graph.nodes).items():
            shapes = [each[name].shape for each in thinned if name in each]
            if isinstance(tensor, gs.Variable) and len(shapes) > 1 and shapes[0] != tensor.shape:
                shares[name] = (np.array(shapes) / tensor.shape).T
        return shares

    def _shapes(self, counts: np.ndarray) -> ShapeOf:
        """With channels cut, kernels cropped and tokens dropped, but no layer split."""
        units, _, sides, _ = self.parts(counts)
        shape_of, weights = self._widths.shapes(units), {}
        for layer, side in zip(self._cropped, sides.T, strict=True):
            weight = layer.weight.stored
            weights[weight.name] = (*shape_of(weight)[:2], *[side] * len(layer.kernel))

        def shape(tensor: gs.Tensor) -> tuple[Any, ...]:
            if (shares := self._token_shares.get(tensor.name)) is not None:
                return tuple(map(operator.mul, shape_of(tensor), shares[:, counts[:, -1] - 1]))
            return weights.get(tensor.name) or shape_of(tensor)

        return shape

    def _sum(
        self,
        counts: np.ndarray,
        base: Cost,
        each_weight: Callable[[Layer], Any],
        per_rank: Callable[[Split, Any, Any], Any],
    ) -> np.ndarray:
        """`base`, which knows only widths, corrected for the weights that the other cuts save."""
        units, ranks, _, _ = self.parts(counts)
        total, shape_of = base(units), self._shapes(counts)
        for split, rank in zip(self._splits, ranks.T, strict=True):
            outputs, inputs = _matrix_shape(split.layer, shape_of)
            change = rank * per_rank(split, outputs, inputs) - outputs * inputs
            total = total + each_weight(split.layer) * change * _is_split(split, shape_of, rank)
        for layer in self._cropped:
            filters, reads, *kernel = shape_of(layer.weight.stored)
            change = filters * reads * (math.prod(kernel) - math.prod(layer.kernel))
            total = total + each_weight(layer) * change
        return total


def _matrix_shape(layer: Layer, shape_of: ShapeOf) -> tuple[Any, Any]:
    shape = list(shape_of(layer.node.inputs[1]))
    return shape.pop(layer.filter_axis), math.prod(shape)


def _is_split(split: Split, shape_of: ShapeOf, ranks: np.ndarray) -> np.ndarray:
    """A layer that its neighbours' cuts have made narrow enough is better left whole."""
    outputs, inputs = _matrix_shape(split.layer, shape_of)
    return np.asarray(ranks * split.macs_per_rank(outputs, inputs) < outputs * inputs)


def _split_shapes(shape_of: ShapeOf, split: Split, reducer: Layer, ranks: np.ndarray) -> ShapeOf:
    def with_rank(shape: Sequence[Any], axis: int) -> list[Any]:
        return [ranks if place == axis else size for place, size in enumerate(shape)]

    layer, (first, second) = split.layer, split.kernels
    weight = layer.node.inputs[1]
    widths = shape_of(weight)[:2]
    middle = reducer.output.shape if split.by_axis else shape_of(layer.output)
    shapes = {
        reducer.output.name: with_rank(middle, layer.channel_axis),
        reducer.weight.stored.name: with_rank([*widths, *first], layer.filter_axis),
        weight.name: with_rank([*widths, *second], 1 - layer.filter_axis),
    }
    return lambda tensor: tuple(shapes.get(tensor.name) or shape_of(tensor))
