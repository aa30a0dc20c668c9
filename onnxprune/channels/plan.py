"""Plans: what a run removed, as plain data that can be saved, edited and replayed."""

import hashlib
import json
import operator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from onnxprune.channels.branches import Branch, branches_of
from onnxprune.channels.graph import ChannelGraph
from onnxprune.errors import InputError, one_line, unknown_name
from onnxprune.files import write_text
from onnxprune.graph.crop import smaller_sides
from onnxprune.graph.factor import can_factor, can_split_axes
from onnxprune.graph.tokens import places_of, schedules_of

FORMAT_VERSION = 1


@dataclass(frozen=True)
class KeepChannels:
    """Of the output of layer `node`, along `axis`, only `channels` stay."""

    node: str
    axis: int
    channels: list[int]


@dataclass(frozen=True)
class DropBlock:
    """The residual branch that ends at the Add `node` goes."""

    node: str


@dataclass(frozen=True)
class KeepRank:
    """Layer `node` is split in two, with `rank` channels between."""

    node: str
    rank: int


@dataclass(frozen=True)
class SplitKernel(KeepRank):
    """Conv `node` becomes a k×1 and a 1×k one, with `rank` channels between."""


@dataclass(frozen=True)
class KeepKernel:
    """Conv `node` keeps the middle of its kernel, `side` positions wide."""

    node: str
    side: int


@dataclass(frozen=True)
class KeepTokens:
    """After the Add `node`, only the `count` tokens that the class token attends to most stay."""

    node: str
    count: int


Edit = KeepChannels | DropBlock | KeepRank | KeepKernel | KeepTokens
EDITS: dict[str, type[Edit]] = {
    "keep-channels": KeepChannels,
    "drop-block": DropBlock,
    "keep-rank": KeepRank,
    "split-kernel": SplitKernel,
    "keep-kernel": KeepKernel,
    "keep-tokens": KeepTokens,
}


@dataclass(frozen=True)
class Selection:
    """A plan in the terms of one model's channel graph."""

    keep: np.ndarray
    """A flag for each unit."""
    dropped: list[Branch] = field(default_factory=list)
    ranks: dict[str, int] = field(default_factory=dict)
    sides: dict[str, int] = field(default_factory=dict)
    by_axis: frozenset[str] = frozenset()
    """The layers of `ranks` whose kernel is split."""
    tokens: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Plan:
    source_sha256: str
    structure: str
    edits: list[Edit]

    @classmethod
    def of(cls, channels: ChannelGraph, selection: Selection, source_sha256: str) -> "Plan":
        """Layers that are tied to an earlier one follow it, and get no edit of their own."""
        edits: list[Edit] = []
        keep, unlisted = selection.keep, ~selection.keep
        for layer, units in channels.writers:
            if unlisted[units].any():
                kept = np.flatnonzero(keep[units]).tolist()
                edits.append(KeepChannels(layer.name, layer.channel_axis, kept))
                unlisted[units] = False
        edits += [DropBlock(branch.join) for branch in selection.dropped]
        edits += [
            (SplitKernel if node in selection.by_axis else KeepRank)(node, rank)
            for node, rank in selection.ranks.items()
        ]
        edits += [KeepKernel(node, side) for node, side in selection.sides.items()]
        edits += [KeepTokens(node, count) for node, count in selection.tokens.items()]
        return cls(source_sha256, structure_of(channels), edits)

    def save(self, path: Path) -> None:
        kinds = {edit: kind for kind, edit in EDITS.items()}
        edits = [
            json.dumps({"edit": kinds[type(e)], **asdict(e)}, ensure_ascii=False)
            for e in self.edits
        ]
        head = {"format_version": FORMAT_VERSION, **asdict(self), "edits": None}
        # One edit to a line, so that the file can be read and edited by hand.
        listed = "[\n    " + ",\n    ".join(edits) + "\n  ]"
        write_text(path, json.dumps(head, indent=2).replace("null", listed) + "\n")

    @classmethod
    def load(cls, path: Path) -> "Plan":
        try:
            content = json.loads(path.read_bytes())
            if content["format_version"] != FORMAT_VERSION:
                raise InputError(
                    f"{path} has format version {content['format_version']}, and this release "
                    f"reads {FORMAT_VERSION}. Upgrade onnxprune."
                )
            edits = [_edit(**entry) for entry in content["edits"]]
            return cls(content["source_sha256"], content["structure"], edits)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{path} is not a readable plan ({type(error).__name__}: {one_line(error)}). "
                "Give a file written by --save-plan."
            ) from error

    def resolve(self, channels: ChannelGraph) -> Selection:
        if self.structure != structure_of(channels):
            raise InputError(
                "The plan was made for a model with other layers or widths. "
                "Give it the same architecture and export, or prune this model afresh."
            )
        keep = self._keep(channels)
        for group in channels.frozen_groups:
            if not keep[group.units].all():
                raise InputError(
                    f"The plan cuts {group.name!r}, but {group.frozen}. Keep all of it."
                )
        for group in channels.groups:
            parts = keep[group.units[None] if group.parts is None else group.parts].sum(1)
            if parts.min() == 0 or parts.min() != parts.max():
                raise InputError(
                    f"The plan leaves {parts.tolist()} channels in the parts of {group.name!r}. "
                    "Keep at least one, and equally many, in each."
                )
        by_join = {branch.join: branch for branch in branches_of(channels)}
        joins = [edit.node for edit in self.edits if isinstance(edit, DropBlock)]
        if unknown := set(joins) - set(by_join):
            raise unknown_name("removable residual block that ends at", min(unknown), by_join)
        dropped = [by_join[join] for join in joins]
        by_axis = frozenset(edit.node for edit in self.edits if isinstance(edit, SplitKernel))
        ranks = self._ranks(channels, by_axis)
        sides, tokens = self._sides(channels), self._tokens(channels)
        return Selection(keep, dropped, ranks, sides, by_axis, tokens)

    def _tokens(self, channels: ChannelGraph) -> dict[str, int]:
        counts = {edit.node: edit.count for edit in self.edits if isinstance(edit, KeepTokens)}
        places = places_of(channels.model) if counts and schedules_of(channels.model) else {}
        if unknown := set(counts) - set(places):
            raise unknown_name("Add after which tokens can be dropped", min(unknown), places)
        left = None
        for node in (name for name in places if name in counts):
            most = left or places[node].tokens
            if not isinstance(left := counts[node], int) or not 1 <= left <= most:
                raise InputError(f"The plan keeps {left!r} tokens at {node!r}. Give 1 to {most}.")
        return counts

    def _sides(self, channels: ChannelGraph) -> dict[str, int]:
        sides = {edit.node: edit.side for edit in self.edits if isinstance(edit, KeepKernel)}
        allowed = {layer.name: list(smaller_sides(layer)) for layer, _ in channels.writers}
        for node, side in sides.items():
            if not isinstance(side, int) or side not in allowed.get(node, []):
                raise InputError(
                    f"The plan gives {node!r} a kernel side of {side!r}. "
                    f"Give one of {allowed.get(node, [])}, or remove the edit."
                )
        return sides

    def _ranks(self, channels: ChannelGraph, by_axis: frozenset[str]) -> dict[str, int]:
        ranks = {edit.node: edit.rank for edit in self.edits if isinstance(edit, KeepRank)}
        able = [
            layer.name
            for layer, _ in channels.writers
            if (can_split_axes if layer.name in by_axis else can_factor)(layer)
        ]
        for node, rank in ranks.items():
            if node not in able:
                raise unknown_name("layer that can be split that way, named", node, able)
            if not isinstance(rank, int) or rank < 1:
                raise InputError(f"The plan gives {node!r} the rank {rank!r}. Give 1 or more.")
        return ranks

    def _keep(self, channels: ChannelGraph) -> np.ndarray:
        keep = np.ones(channels.unit_count, bool)
        written = {use.layer.name: use for use in channels.writers}
        wishes = []
        for edit in (edit for edit in self.edits if isinstance(edit, KeepChannels)):
            if edit.node not in written:
                raise unknown_name("layer", edit.node, written)
            layer, units = written[edit.node]
            if edit.axis != layer.channel_axis or not set(edit.channels) <= set(range(len(units))):
                raise InputError(
                    f"The plan's edit of {edit.node!r} is out of range. "
                    f"Use axis {layer.channel_axis} and channels from 0 to {len(units) - 1}."
                )
            wishes.append((edit.node, units, np.isin(np.arange(len(units)), edit.channels)))
            keep[units[~wishes[-1][2]]] = False
        for node, units, wanted in wishes:
            if lost := np.flatnonzero(wanted & ~keep[units]).tolist():
                raise InputError(
                    f"The plan keeps channel {lost[0]} of {node!r} but removes one that is tied "
                    "to it. Keep or remove tied channels, such as those of one head, together."
                )
        return keep


def _edit(edit: str, **fields: Any) -> Edit:
    if edit not in EDITS:
        raise unknown_name("plan edit", edit, EDITS)
    if not isinstance(fields.get("node"), str):
        raise TypeError("each edit needs the name of a node")
    if "channels" in fields:
        fields["channels"] = [operator.index(channel) for channel in fields["channels"]]
    return EDITS[edit](**fields)


def structure_of(channels: ChannelGraph) -> str:
    """A hash of the layers' names and sizes, which retraining does not change."""
    layers = [
        (layer.name, layer.node.op, list(layer.weight.stored.shape), layer.groups)
        for layer, _ in channels.writers
    ]
    return hashlib.sha256(json.dumps(layers).encode()).hexdigest()
