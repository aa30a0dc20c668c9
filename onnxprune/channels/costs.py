"""What a model would cost at other widths, worked out for many candidates at once."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
import scipy

from onnxprune.channels.graph import ChannelGraph
from onnxprune.graph.costs import is_parameter, node_macs

# From units kept, [candidates, groups], to one cost for each candidate.
Cost = Callable[[np.ndarray], np.ndarray]


class Widths:
    """Each labelled axis's length, as a linear function of the units that each group keeps."""

    def __init__(self, channels: ChannelGraph) -> None:
        self.channels = channels
        flow = channels.flow
        arrays = [found.ids for found in flow.channels.values()] + [c.ids for c in flow.claims]
        distinct = list({id(ids): ids for ids in arrays}.values())
        # Column 0 is an axis that never changes.
        self._column = {id(ids): column for column, ids in enumerate(distinct, 1)}
        self._full = np.array([1, *(ids.size for ids in distinct)])
        groups = channels.group_of[
            channels.unit_of[np.concatenate([[], *distinct], None).astype(int)]
        ]
        columns = np.arange(1, len(self._full)).repeat(self._full[1:])[groups >= 0]
        groups = groups[groups >= 0]
        shape = (len(channels.groups), len(self._full))
        self._per_unit = scipy.sparse.csr_array(
            (1 / channels.sizes[groups], (groups, columns)), shape
        )

    def lengths(self, counts: np.ndarray) -> np.ndarray:
        removed = (self.channels.sizes - np.atleast_2d(counts)) @ self._per_unit
        return np.rint(self._full - removed)

    def shapes(self, counts: np.ndarray) -> Callable[[gs.Tensor], tuple[Any, ...]]:
        """A tensor's shape under all candidates: an axis that changes holds a vector."""
        lengths = self.lengths(counts)

        def shape_of(tensor: gs.Tensor) -> tuple[Any, ...]:
            shape: list[Any] = [1 if size is None else size for size in tensor.shape or ()]
            for axis, column in self._axes.get(tensor.name, {}).items():
                shape[axis] = shape[axis] * lengths[:, column] / self._full[column]
            return tuple(shape)

        return shape_of

    def macs(self, scale: Callable[[gs.Node], Any] = lambda _: 1) -> Cost:
        """`scale` gives a node's factor for other cuts than these, for each candidate."""
        terms = []
        for node in self.channels.model.graph.nodes:
            if macs := node_macs(node):
                weighted = node.inputs[1].name not in self.channels.flow.channels
                scales_with = node.inputs[1] if weighted else node.outputs[0]
                terms.append((macs * scale(node), self._axes.get(scales_with.name, {})))
        return self._sum_of(terms)

    def parameters(self) -> Cost:
        constants = filter(is_parameter, self.channels.model.constants())
        return self._sum_of([(math.prod(t.shape), self._axes.get(t.name, {})) for t in constants])

    def units(self) -> Cost:
        widths = np.array([group.unit_width for group in self.channels.groups])
        return lambda counts: np.atleast_2d(counts) @ widths

    @functools.cached_property
    def _axes(self) -> dict[str, dict[int, int]]:
        flow = self.channels.flow
        axes = {name: {c.axis: self._column[id(c.ids)]} for name, c in flow.channels.items()}
        for claim in flow.claims:
            for tensor in (claim.weight.stored, claim.node.inputs[claim.slot]):
                axes.setdefault(tensor.name, {})[claim.axis] = self._column[id(claim.ids)]
        return axes

    def _sum_of(self, terms: list[tuple[Any, dict[int, int]]]) -> Cost:
        amounts = np.array([amount for amount, _ in terms], float).T
        pairs = np.array([[*axes.values(), 0, 0][:2] for _, axes in terms], int).reshape(-1, 2)

        def cost(counts: np.ndarray) -> np.ndarray:
            shares = self.lengths(counts) / self._full
            return np.vecdot(shares[:, pairs[:, 0]] * shares[:, pairs[:, 1]], amounts)

        return cost
