"""Rank once, then cut and repair for any number of goals."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxprune.budgets.base import BUDGETS, Allocator, Ranking
from onnxprune.budgets.costs import Costs
from onnxprune.calibration.components import measured_widths
from onnxprune.channels.branches import Branch, branches_of, drop_branches, remove_leftovers
from onnxprune.channels.cut import cut
from onnxprune.channels.graph import Group
from onnxprune.channels.plan import Selection
from onnxprune.criteria.base import CRITERIA, Evidence, orders_of
from onnxprune.graph.costs import count_macs, count_parameters, node_macs
from onnxprune.graph.crop import crop, smaller_sides
from onnxprune.graph.factor import Split, can_factor, factor_for_timing, suits_axes
from onnxprune.graph.layers import Layer, layers_of
from onnxprune.graph.model import Model
from onnxprune.graph.tokens import schedules_of, with_tokens
from onnxprune.repair.base import REPAIRS
from onnxprune.repair.refit import refit_and_split

# A second layer costs a launch and a pass over memory, so a split has to save this much of the
# layer, and the layer has to be this much of the model.
LEAST_SPLIT_SAVING = 0.15
LEAST_SPLIT_SHARE = 0.004
RANK_STEP = 16
# A split layer has no plain cut to fall back on.
FEWEST_SAMPLES_TO_SPLIT = 16


@dataclass(frozen=True)
class Method:
    criterion: str
    budget: str
    repair: str
    align: int | None = None
    """None chooses by width."""
    drops_blocks: bool = False
    splits_layers: bool = False
    """Whether layers may be split, and large kernels cropped."""
    drops_tokens: bool = False

    def __post_init__(self) -> None:
        _ = CRITERIA[self.criterion], BUDGETS[self.budget], REPAIRS[self.repair]


class Pruner:
    def __init__(self, evidence: Evidence, method: Method) -> None:
        self.evidence, self.method, self.channels = evidence, method, evidence.channels
        self.branches: list[Branch] = branches_of(self.channels) if method.drops_blocks else []
        heavy = self._heavy_layers() if method.splits_layers else []
        self.cropped = [x for x in heavy if smaller_sides(x) and not suits_axes(x)]
        splits = (Split(x, suits_axes(x)) for x in heavy if x not in self.cropped)
        widest = evidence.calibration.effort.widest_matrix if evidence.calibration else 0
        self.splits = [s for s in splits if self._ranks(s) and max(measured_widths(s)) <= widest]
        self.schedules = schedules_of(self.channels.model) if heavy and method.drops_tokens else []
        if heavy:
            self.study(self.splits)

    def study(self, splits: Sequence[Split]) -> None:
        """Have these layers measured, so that they can be split. Call it before anything is."""
        calibration = self.evidence.measured("Splitting layers")
        wanted = replace(
            calibration, studied=splits, cropped=self.cropped, schedules=self.schedules
        )
        self.evidence = replace(self.evidence, calibration=wanted)

    @functools.cached_property
    def costs(self) -> Costs:
        return Costs(self.channels, self.splits, self.cropped, self.schedules)

    @functools.cached_property
    def choices(self) -> list[np.ndarray]:
        choices = [g.choices(self.method.align or _step_for(g)) for g in self.channels.groups]
        for branch in self.branches:
            choices[branch.groups[-1]] = np.insert(choices[branch.groups[-1]], 0, 0)
        choices += [np.array([*self._ranks(x), x.full_rank]) for x in self.splits]
        choices += [np.array([*smaller_sides(x), x.kernel[0]]) for x in self.cropped]
        return choices + [np.arange(len(self.schedules)) + 1] * bool(self.schedules)

    @functools.cached_property
    def ranking(self) -> Ranking:
        orders = orders_of(self.channels, CRITERIA[self.method.criterion](self.evidence))
        return Ranking(self.evidence, orders, self.choices, self.method.repair == "refit")

    @functools.cached_property
    def allocate(self) -> Allocator:
        return BUDGETS[self.method.budget](self.ranking)

    def select(self, counts: np.ndarray) -> Selection:
        dropped = [branch for branch in self.branches if counts[branch.groups[-1]] == 0]
        gone = {name for branch in dropped for name in branch.nodes}
        counts = counts.copy()
        for branch in dropped:
            counts[branch.groups] = self.channels.sizes[branch.groups]
        _, chosen_ranks, chosen_sides, schedule = self.costs.parts(counts)
        ranks = {
            split.name: int(rank)
            for split, rank in zip(self.splits, chosen_ranks, strict=True)
            if rank < split.full_rank and split.name not in gone
        }
        by_axis = frozenset(s.name for s in self.splits if s.by_axis and s.name in ranks)
        sides = {
            layer.name: int(side)
            for layer, side in zip(self.cropped, chosen_sides, strict=True)
            if side < layer.kernel[0] and layer.name not in gone
        }
        tokens = dict(self.schedules[schedule[0] - 1]) if self.schedules else {}
        return Selection(self.ranking.keep(counts), dropped, ranks, sides, by_axis, tokens)

    def build(self, selection: Selection, repaired: bool = True) -> Model:
        """Unrepaired, a model with split layers is good only for timing."""
        model = cut(self.channels, selection.keep)
        drop_branches(model, selection.dropped)
        for layer in layers_of(model):
            if layer.name in selection.sides:
                crop(layer, selection.sides[layer.name])
        splits = (Split(layer, layer.name in selection.by_axis) for layer in layers_of(model))
        ranks = [
            (split, rank)
            for split in splits
            if (rank := selection.ranks.get(split.name)) and rank < split.break_even
        ]
        if not repaired:
            factor_for_timing(model, ranks)
        elif ranks:
            refit_and_split(model, selection.keep, self.evidence.measured("Splitting"), ranks)
        else:
            REPAIRS[self.method.repair](model, selection.keep, self.evidence)
        if selection.dropped:
            remove_leftovers(model)
        # Last, since the repair needs each token to be where it is in the dense model.
        return with_tokens(model, selection.tokens)

    def _heavy_layers(self) -> list[Layer]:
        """Those worth splitting or cropping."""
        model, calibration = self.channels.model, self.evidence.measured("Splitting layers")
        if len(calibration.samples) < FEWEST_SAMPLES_TO_SPLIT or not calibration.is_informative:
            return []
        macs, parameters = count_macs(model), count_parameters(model)

        def share(layer: Layer) -> float:
            return max(
                node_macs(layer.node) / max(macs, 1),
                layer.weight.stored.values.size / max(parameters, 1),
            )

        layers = (block.layer for block in calibration.blocks.values())
        return [
            layer
            for layer in layers
            if layer.name not in calibration.protected
            and can_factor(layer)
            and share(layer) >= LEAST_SPLIT_SHARE
        ]

    def _ranks(self, split: Split) -> range:
        step = self.method.align or RANK_STEP
        return range(step, int((1 - LEAST_SPLIT_SAVING) * split.break_even) + 1, step)


def _step_for(group: Group) -> int:
    """Coarse steps run faster, but a narrow layer pays for them in accuracy."""
    width = group.size * group.unit_width
    return 16 if width >= 128 else 8 if width >= 32 else 4
