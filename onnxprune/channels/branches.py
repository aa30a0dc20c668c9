"""Residual branches that can be removed whole."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from onnxprune.channels.graph import ChannelGraph
from onnxprune.graph.model import (
    Model,
    is_captured,
    is_static,
    operator,
    producer,
    redirect_readers,
)

LONGEST_BRANCH = 200


@dataclass(frozen=True)
class Branch:
    join: str
    """The Add at which it meets its shortcut."""
    shortcut_slot: int
    nodes: frozenset[str]
    groups: np.ndarray
    """The groups that lie wholly inside it. Nothing of it is left when the last keeps no unit."""


def branches_of(channels: ChannelGraph) -> list[Branch]:
    """The innermost branches: no two of them share a group."""
    model, found = channels.model, []
    taken: set[int] = set()
    place = {node.name: index for index, node in enumerate(model.graph.nodes)}
    outputs = {tensor.name for tensor in model.graph.outputs}
    written = {layer.name: np.unique(channels.group_of[ids]) for layer, ids in channels.writers}
    for node in model.graph.nodes:
        for slot in (0, 1) if operator(node) == "Add" else ():
            inside = _between(node, slot, place, outputs)
            touched = [group for name in inside for group in written.get(name, ())]
            groups = [
                index
                for index in sorted(set(touched) - {-1})
                if all(use.layer.name in inside for use in channels.groups[index].writers)
                and all(use.layer.name in inside for use in channels.groups[index].readers)
            ]
            if groups and taken.isdisjoint(groups):
                groups.sort(
                    key=lambda g: max(
                        (place[u.layer.name] for u in channels.groups[g].readers), default=0
                    )
                )
                found.append(
                    Branch(node.name, slot, frozenset(inside | {node.name}), np.array(groups))
                )
                taken.update(groups)
    return found


def _between(join: gs.Node, slot: int, place: dict[str, int], outputs: set[str]) -> set[str]:
    """The nodes from one input of an Add to its other, if nothing else feeds or reads them."""
    shortcut, end = join.inputs[slot], join.inputs[1 - slot]
    source = producer(shortcut)
    if source is None or not is_static(shortcut) or shortcut.shape != join.outputs[0].shape:
        return set()
    inside: dict[str, gs.Node] = {}
    pending, reads_shortcut = [end], False
    while pending and len(inside) <= LONGEST_BRANCH:
        tensor = pending.pop()
        node = producer(tensor)
        reads_shortcut |= tensor is shortcut
        if node is not None and place[node.name] > place[source.name] and node.name not in inside:
            inside[node.name] = node
            pending += node.inputs
    written = [tensor for node in inside.values() for tensor in node.outputs]
    readers = {reader.name for tensor in written for reader in tensor.outputs}
    closed = readers <= {*inside, join.name} and outputs.isdisjoint(t.name for t in written)
    return set(inside) if reads_shortcut and closed and not pending else set()


def drop_branches(model: Model, branches: Collection[Branch]) -> None:
    """Remove the branches in place. Each Add becomes an Identity, so tensors keep their names."""
    slots = {branch.join: branch.shortcut_slot for branch in branches}
    for node in model.graph.nodes:
        if node.name in slots:
            node.op, node.inputs = "Identity", [node.inputs[slots[node.name]]]
    model.remove_dead_nodes()


def remove_leftovers(model: Model) -> None:
    """Bypass each Identity, and each Relu of a Relu, that dropped branches leave behind."""
    outputs = {tensor.name for tensor in model.graph.outputs}
    for node in model.graph.nodes:
        source = producer(node.inputs[0]) if node.inputs else None
        repeated = operator(node) == "Relu" and source is not None and operator(source) == "Relu"
        result = node.outputs[0]
        named = result.name in outputs or is_captured(result)
        if (repeated or operator(node) == "Identity") and not named:
            redirect_readers(result, node.inputs[0])
    model.remove_dead_nodes()
