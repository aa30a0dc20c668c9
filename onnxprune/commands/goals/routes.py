"""One plan over all kinds of cut: the most accurate of the routes that reach a goal.

The first routes only shrink the input, with and without INT8. Each further one starts from a larger
size and leaves the rest to the budget, for as long as that proves better on the held-out samples.
"""

import bisect
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from onnxprune import tuning
from onnxprune.commands.form import Form, Formed
from onnxprune.commands.goals.planner import Planner
from onnxprune.commands.goals.size import SizeGoal
from onnxprune.commands.goals.speed import SpeedGoal
from onnxprune.commands.goals.variants import Variants
from onnxprune.commands.steps.base import FinalCheck, StepResult
from onnxprune.cuts.resolution import ladder
from onnxprune.errors import GoalMissedError
from onnxprune.evaluation.gate import rule
from onnxprune.evaluation.retention import Retention
from onnxprune.graph.model import Model
from onnxprune.graph.resize import ResizeError
from onnxprune.graph.resize.interface import Size
from onnxprune.options.prune import KEEP_GOALS, PruneOptions
from onnxprune.progress import log

# Frames whose aspects lie this close would make a user export at that aspect.
ONE_ASPECT = 1.02


class Goal(Protocol):
    limit: float
    """On the `price`. Timings may move it."""

    @property
    def final_checks(self) -> tuple[FinalCheck, ...]: ...

    def price(self, model: Model) -> float: ...

    def is_met_by(self, model: Model) -> bool: ...

    def check_reach(self, planner: Planner) -> None: ...

    def candidate(self, planner: Planner) -> np.ndarray: ...


@dataclass(frozen=True)
class Route:
    size: Size | None
    form: Form
    cut: Model
    """In floats, at its own size."""
    result: StepResult
    formed: Formed
    shares: dict[str, tuple[float, float]] = field(default_factory=dict)
    """By kind of cut, as from `Planner.shares`."""
    kept: Retention | None = None
    healed: float = 0.0
    """The points of the drop that training is expected to win back."""

    @property
    def drop(self) -> float:
        return self.kept.gated[0] if self.kept else 0.0

    @property
    def outlook(self) -> float:
        return self.drop - self.healed

    def __str__(self) -> str:
        size = "{1} wide × {0} high".format(*self.size) if self.size else "the full size"
        spared = f" but for {len(self.form.float_layers)} layers" * bool(self.form.float_layers)
        rewrites = ["Relu first"] * bool(self.form.relu_layers)
        rewrites += ["merged branches"] * bool(self.formed.merges)
        int8 = [f"INT8{spared}"] * (self.form.precision == "int8")
        return ", ".join([size, *self.shares, *rewrites, *int8])


class RouteSearch:
    def __init__(self, variants: Variants, options: PruneOptions, healing: float = 0.0) -> None:
        """`healing` is the share of the cuts' damage that a training to come will undo."""
        self.variants, self.baseline, self.options = variants, variants.baseline, options
        self.form = Form(options.precision, is_drop_in=not options.reshape)
        self.goal, self._healing = self._goal_in(self.form), healing
        self.plain: Route | None = None
        self.tried: list[Route] = []
        self._uncut_drops: dict[Size | None, float] = {}

    def best(self) -> Route:
        self.try_rewrites()
        variants, form, sizes = self.variants, self.form, self.variants.sizes
        if form.precision == "int8" and variants.allows("precision") and variants.method.by_latency:
            floats = replace(form, precision=None)
            in_floats = self._uncut(variants, sizes, floats, self._goal_in(floats))
            if in_floats and in_floats.size is None:
                return in_floats
            self._add(in_floats)
        is_choice = len(sizes) > 1 or (form.precision == "int8" and variants.method.by_latency)
        is_choice |= form.rewrites_layers
        if uncut := self._uncut(variants, sizes, form, self.goal) if is_choice else None:
            if uncut.size is None and form.precision != "int8" and not form.relu_layers:
                return uncut
            uncut = self._sparing_layers(self._add(uncut) or uncut)
        else:
            if not self.tried:
                self.goal.check_reach(variants.planner(sizes[-1]))
            self._take(variants.tried_form(form, self.options))
        if not (self.tried or sizes[1:]):
            return self._cut(None)
        self._add_plain()
        self._add_cuts(sizes[: sizes.index(uncut.size)] if uncut else sizes)
        return min(self.tried, key=lambda route: route.outlook)

    def try_rewrites(self) -> None:
        """Each only if the model misses the goal without it, and the lossless one first."""
        variants = self.variants
        if variants.can_merge and not self._is_met_in_floats():
            self._take(variants.merging(self.form))
        if variants.relu_layers and not self.goal.is_met_by(variants.model):
            self._take(variants.tried_relus(self.form, self.options))

    def _is_met_in_floats(self) -> bool:
        return self._goal_in(replace(self.form, precision=None)).is_met_by(self.variants.model)

    def _goal_in(self, form: Form) -> Goal:
        if self.options.goal in KEEP_GOALS:
            return SizeGoal(self.variants, self.options)
        return SpeedGoal(self.baseline, self.options, form)

    def _sparing_layers(self, route: Route) -> Route:
        """`route`, or a better one with its worst layers in floats, as later routes then have."""
        if not route.formed.damages:
            return route
        variants, before = self.variants, self.form
        lost = route.drop - self.uncut_drop(route.size)
        if (form := variants.sparing(before, route.size, route.formed.damages, lost)) == before:
            return route
        self._take(form)
        sizes = variants.sizes[variants.sizes.index(route.size) :]
        other = self._add(self._uncut(variants, sizes, form, self.goal))
        if other and other.drop < route.drop:
            return other
        self._take(before)
        return route

    def _take(self, form: Form) -> None:
        limit, self.form, self.goal = self.goal.limit, form, self._goal_in(form)
        self.goal.limit = limit

    def _add_cuts(self, sizes: Sequence[Size | None]) -> None:
        """`sizes` are those that miss the goal uncut."""
        for stretch in (*tuning.STRETCHES[self.options.effort], None):
            best = min(self.tried, key=lambda route: route.outlook, default=None)
            # Where shrinking is what the model cannot bear, or no help, its own size is left.
            is_needed = not best or rule(best.kept, self.options).verdict == "missed"
            is_needed |= all(route.shares for route in self.tried)
            if not sizes or not (stretch or is_needed):
                return
            index = self._largest_within(
                self.variants, sizes, self.goal.limit * (stretch or np.inf)
            )
            index = min(index, len(sizes) - 1)
            # Cuts only add to what the size alone costs.
            if best and self.uncut_drop(sizes[index]) > best.outlook - tuning.LEAST_ROUTE_GAIN:
                sizes = sizes[:index]
                continue
            try:
                route = self._add(self._cut(sizes[index]))
            except GoalMissedError:
                if best:
                    return
                raise
            sizes = sizes[:index]
            if route and best and route.outlook > best.outlook:
                sizes = sizes[:1] if is_needed else []

    def _add_plain(self) -> None:
        """What a user would do without us: export at a smaller size, and quantize if allowed."""
        baseline, scorer = self.baseline, self.baseline.scorer
        if scorer is None or len(self.variants.sizes) == 1:
            return
        options = replace(self.options, reshape=True, cuts=None, channels_only=False)
        dense = Variants(baseline, baseline.dense, options, self.variants.goal)
        placements = (item.placement for item in scorer.data.calibration.items)
        aspects = [np.divide(*each.original) for each in placements if each]
        is_one_camera = max(aspects) <= ONE_ASPECT * min(aspects)
        form = Form(self.options.precision, is_drop_in=False, is_stock=True)
        with contextlib.suppress(GoalMissedError, ResizeError):
            _ = dense.sizes
            smaller = dense.workable(
                ladder(dense.allowed, scorer.data.calibration, is_one_camera)[1:]
            )
            route = self._uncut(dense, [None, *smaller], form, self._goal_in(form))
            self.plain = route and (self._same_as(route) or self.scored(route, "The plain route"))
        # A drop-in is no export, and an export would bring back the classes that were dropped.
        if self.plain and self.options.reshape and self.variants.model is baseline.dense:
            self.tried.append(self.plain)

    def _same_as(self, plain: Route) -> Route | None:
        """In floats, a route that only reshapes the dense model is the plain one."""
        is_changed = self.form.rewrites_layers or self.variants.model is not self.baseline.dense
        if is_changed or plain.form.precision == "int8":
            return None
        uncut = (each for each in self.tried if not (each.form.is_drop_in or each.shares))
        return next((each for each in uncut if each.size == plain.size), None)

    def uncut_at(self, size: Size | None, form: Form, variants: Variants | None = None) -> Route:
        variants = variants or self.variants
        planner = variants.planner(size)
        cut = planner.build(planner.space.whole)
        return Route(size, form, cut.model, *variants.finished(cut, size, form))

    def _uncut(
        self, variants: Variants, sizes: Sequence[Size | None], form: Form, goal: Goal
    ) -> Route | None:
        """At the largest of `sizes` that meets the goal."""
        failed, passed = -1, len(sizes)
        while True:
            guess = min(self._largest_within(variants, sizes, goal.limit), len(sizes) - 1)
            if (index := max(guess, failed + 1)) >= passed:
                break
            failed, passed = (
                (failed, index) if goal.is_met_by(variants.at(sizes[index])) else (index, passed)
            )
        return self.uncut_at(sizes[passed], form, variants) if passed < len(sizes) else None

    def _cut(self, size: Size | None) -> Route:
        planner = self.variants.planner(size)
        self.goal.check_reach(planner)
        cut = planner.build(candidate := self.goal.candidate(planner))
        finished = self.variants.finished(cut, size, self.form)
        return Route(size, self.form, cut.model, *finished, planner.shares(candidate))

    def _largest_within(
        self, variants: Variants, sizes: Sequence[Size | None], limit: float
    ) -> int:
        return bisect.bisect(
            sizes, False, key=lambda size: self.goal.price(variants.at(size)) <= limit
        )

    def _add(self, route: Route | None) -> Route | None:
        if route:
            self.tried.append(route := self.scored(route, "A route"))
        return route

    def scored(self, route: Route, title: str) -> Route:
        route = replace(route, kept=self.baseline.retention(route.result.model, self.options))
        log.info("%s, with %s, drops %.1f%%.", title, route, route.drop)
        if not (self._healing and route.shares):
            return route
        of_the_cuts = max(route.drop - self.uncut_drop(route.size), 0)
        return replace(route, healed=self._healing * of_the_cuts)

    def uncut_drop(self, size: Size | None) -> float:
        if size not in self._uncut_drops:
            kept = self.baseline.retention(self.variants.at(size), self.options)
            self._uncut_drops[size] = kept.gated[0]
        return self._uncut_drops[size]
