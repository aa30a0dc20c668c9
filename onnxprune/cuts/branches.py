"""Branches: parallel Convs, such as a detector's box and class branches, run as one.

No answer changes. A small model's layers cost a GPU little more than their launches, so fewer and
wider ones are faster, even though they multiply by zeros.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from onnxprune import tuning
from onnxprune.calibration.forks import forks_of, merge
from onnxprune.cuts.base import CUTS, CutKind, Decision, PlanEdit
from onnxprune.errors import InputError, unknown_name
from onnxprune.graph.model import Model
from onnxprune.notes import Listing


@dataclass(frozen=True)
class MergeBranches(PlanEdit):
    """The Conv `node` and those beside it become one, and so on for `depth` layers."""

    name = "merge-branches"
    depth: int


@CUTS.register("branches")
class BranchCuts(CutKind):
    """It loses nothing, so it is decided after the other cuts, and by time alone."""

    edits, order, is_budgeted = (MergeBranches,), 97, False
    listing = Listing("merged_branches", "Parallel branches merged", ["first layer", "layers"])

    def offer(self) -> list[Decision]:
        return []

    def check(self, edits: Sequence[MergeBranches]) -> None:
        """Other cuts rename and remove layers, so `merged` looks for the names."""
        if min(edit.depth for edit in edits) < 1:
            raise InputError("The plan merges branches to a depth below 1. Correct it.")


def merged(model: Model, edits: Iterable[MergeBranches]) -> Model:
    result = model
    for edit in edits:
        forks = forks_of(result := result.copy())
        if edit.node not in forks:
            raise unknown_name("first of several parallel layers", edit.node, forks)
        merge(result, forks[edit.node], edit.depth)
    return result


def fastest_merges(model: Model, ms: Callable[[Model], float]) -> list[MergeBranches]:
    """Each fork to the depth that saves the most, if any does."""
    edits, least = [], ms(model)
    for name, fork in list(forks_of(model).items())[: tuning.MOST_FORKS]:
        depths = range(1, len(fork.levels) + 1)
        tried = {(edit := MergeBranches(name, depth)): merged(model, [edit]) for depth in depths}
        times = {edit: ms(each) for edit, each in tried.items()}
        if times[best := min(times, key=times.__getitem__)] < least:
            model, least = tried[best], times[best]
            edits.append(best)
    return edits
