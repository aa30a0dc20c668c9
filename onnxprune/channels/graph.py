"""Units that stay or go whole, and the groups in which they compete."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from onnxprune.channels.flow import Channels, Flow, Use
from onnxprune.channels.shuffle import gather_shuffles
from onnxprune.channels.trace import trace
from onnxprune.graph.model import Model
from onnxprune.graph.runtime import unrunnable_tensors

if TYPE_CHECKING:
    import networkx as nx


@dataclass(eq=False)
class Group:
    """Units that appear in the same tensors, so that any one of them saves as much as another."""

    units: np.ndarray
    frozen: str | None
    """Why the group cannot be cut."""
    normalised: bool = False
    """Whether something normalises across these channels, which makes a cut inexact."""
    parts: np.ndarray | None = None
    """Rows of units, of which each must keep equally many."""
    writers: list[Use] = field(default_factory=list)
    readers: list[Use] = field(default_factory=list)
    name: str = ""
    unit_width: int = 1
    """Channels in one unit, in the narrowest layer that writes the group."""

    @property
    def size(self) -> int:
        return len(self.units)

    def choices(self, align: int) -> np.ndarray:
        """The numbers of units that it may keep, rising to all of them."""
        step = align // math.gcd(align, self.unit_width)
        step *= 1 if self.parts is None else len(self.parts)
        return np.array([*range(step, self.size, step), self.size])

    def legal_order(self, order: np.ndarray) -> np.ndarray:
        """`order`, best unit first, with the parts taking turns."""
        if self.parts is None:
            return order
        return np.stack([order[np.isin(order, part)] for part in self.parts], 1).ravel()


class ChannelGraph:
    """Which channels of `model` depend on which.

    `model` is a copy of the one given, with shuffles rewritten. `groups` are the prunable groups.
    All identities outside `flow` are unit numbers, from 0 to `unit_count`.
    With `measured`, channels that cannot be measured on data are frozen too.
    """

    def __init__(
        self,
        model: Model,
        include: Sequence[str] = (),
        exclude: Sequence[str] = (),
        measured: bool = False,
    ) -> None:
        self.model = model.copy()
        gather_shuffles(self.model)
        self.flow = flow = trace(self.model, include, exclude)
        for name in sorted(unrunnable_tensors(self.model) & set(flow.channels)) if measured else ():
            flow.freeze(flow.channels[name].ids, f"ONNX Runtime cannot run as far as {name!r}")
        while True:
            self.unit_of = _units(flow)
            self.unit_count = int(self.unit_of.max(initial=-1)) + 1
            self.writers = [Use(layer, self.unit_of[ids]) for layer, ids in flow.writers]
            self.readers = [Use(layer, self.unit_of[ids]) for layer, ids in flow.readers]
            groups, membership = self._find_groups()
            if self._balance(groups, membership):
                break
        self._describe(groups, membership)
        written = [group for group in groups if group.writers]
        self.groups = [group for group in written if not group.frozen]
        self.frozen_groups = [group for group in written if group.frozen]
        self.group_of = np.full(self.unit_count, -1)
        for index, group in enumerate(self.groups):
            self.group_of[group.units] = index

    @property
    def sizes(self) -> np.ndarray:
        return np.array([group.size for group in self.groups], int)

    def channels(self, tensor_name: str) -> Channels | None:
        found = self.flow.channels.get(tensor_name)
        return found and Channels(found.axis, self.unit_of[found.ids])

    def is_prunable(self, units: np.ndarray) -> bool:
        return bool((self.group_of[units] >= 0).any())

    def keep(self, orders: Sequence[np.ndarray], counts: Sequence[int] | np.ndarray) -> np.ndarray:
        """A flag for each unit, set for the first `counts` of each group's order."""
        kept = np.ones(self.unit_count, bool)
        for order, count in zip(orders, counts, strict=True):
            kept[order[count:]] = False
        return kept

    def counts(self, keep: np.ndarray) -> np.ndarray:
        return np.array([keep[group.units].sum() for group in self.groups], int)

    def to_networkx(self) -> "nx.DiGraph":
        """Layers in order, then groups. Edges go from writers to a group, and on to readers."""
        import networkx as nx

        graph = nx.DiGraph()
        for layer, _ in self.writers:
            graph.add_node(layer.name, kind="layer", operator=layer.node.op)
        for group in (*self.groups, *self.frozen_groups):
            key = f"group {group.name}"
            graph.add_node(key, kind="group", units=group.size, frozen=group.frozen or "")
            graph.add_edges_from((layer.name, key) for layer, _ in group.writers)
            graph.add_edges_from((key, layer.name) for layer, _ in group.readers)
        return graph

    def _find_groups(self) -> tuple[list[Group], np.ndarray]:
        flow = self.flow
        arrays = [found.ids for found in flow.channels.values()]
        arrays += [claim.ids for claim in flow.claims]
        # A sum of random marks, one for each tensor, stands for the multiset of a unit's tensors.
        distinct = list({id(ids): ids for ids in arrays}.values())
        marks = np.random.default_rng(0).integers(2**63, size=len(distinct), dtype=np.uint64)
        signature = np.zeros(self.unit_count, np.uint64)
        for ids, mark in zip(distinct, marks, strict=True):
            np.add.at(signature, self.unit_of[ids.ravel()], mark)
        reason = np.full(self.unit_count, -1)
        for index, (ids, _) in reversed(list(enumerate(flow.frozen))):
            reason[self.unit_of[ids]] = index
        keys = signature + (reason + 1).astype(np.uint64)
        _, leaders, inverse = np.unique(keys, return_index=True, return_inverse=True)
        membership = np.argsort(np.argsort(leaders))[inverse]
        by_group = np.argsort(membership, kind="stable")
        members = np.split(by_group, np.cumsum(np.bincount(membership))[:-1])
        groups = [
            Group(units, flow.frozen[reason[units[0]]][1] if reason[units[0]] >= 0 else None)
            for units in members
            if len(units)
        ]
        return groups, membership

    def _balance(self, groups: list[Group], membership: np.ndarray) -> bool:
        """Hand each "equally many from each part" to the one group that it covers.

        Where it does not fit one, join the parts' matching positions, and return False.
        """
        tangled = []
        for index, ids in enumerate(self.flow.balanced):
            rows = self.unit_of[ids]
            group = groups[membership[rows[0, 0]]]
            covers = np.array_equal(np.sort(rows, axis=None), group.units)
            if covers and (group.parts is None or np.array_equal(group.parts, rows)):
                group.parts = rows
            elif (rows != rows[0]).any():
                tangled.append(index)
        for index in reversed(tangled):
            ids = self.flow.balanced.pop(index)
            self.flow.join(ids[:1], ids)
        return not tangled

    def _describe(self, groups: list[Group], membership: np.ndarray) -> None:
        for use in self.writers:
            touched, channels = np.unique(membership[use.ids], return_counts=True)
            for position, (index, count) in enumerate(zip(touched, channels, strict=True)):
                group = groups[index]
                width = int(count) // group.size
                group.unit_width = min(group.unit_width, width) if group.writers else width
                suffix = f"[{position}]" if len(touched) > 1 else ""
                group.name = group.name or use.layer.name + suffix
                group.writers.append(use)
        for use in self.readers:
            for index in np.unique(membership[use.ids]):
                groups[index].readers.append(use)
        for ids in self.flow.normalised:
            for index in np.unique(membership[self.unit_of[ids]]):
                groups[index].normalised = True
        for group in groups:
            if group.size == 1 and not group.frozen:
                group.frozen = "they stay or go as one, and no layer is cut to nothing"


def _units(flow: Flow) -> np.ndarray:
    """The unit of each identity: its component in the graph of joins."""
    import networkx as nx

    joins = nx.Graph()
    for first, second in flow.joins:
        differ = first != second
        joins.add_edges_from(zip(first[differ].tolist(), second[differ].tolist(), strict=True))
    leader = np.arange(flow.count)
    for component in nx.connected_components(joins):
        leader[list(component)] = min(component)
    return np.unique(leader, return_inverse=True)[1]
