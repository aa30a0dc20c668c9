"""The step that cuts a model to a goal."""

from dataclasses import replace
from pathlib import Path

from onnxprune.commands.baseline import Baseline
from onnxprune.commands.goals.accuracy import deepest_cut
from onnxprune.commands.goals.levers import levers_of
from onnxprune.commands.goals.replay import replayed
from onnxprune.commands.goals.routes import Route, RouteSearch
from onnxprune.commands.goals.variants import Variants
from onnxprune.commands.steps.base import Step, StepResult
from onnxprune.cuts.plan import Plan
from onnxprune.errors import GoalMissedError
from onnxprune.graph.model import Model
from onnxprune.options.prune import PruneOptions
from onnxprune.passes.prune import check_names


class PruneStep(Step):
    def __init__(self, options: PruneOptions, variants: Variants | None = None) -> None:
        """`variants` hold an analysis that was made earlier, of the model that it will receive."""
        check_names(options.criterion, options.budget, options.repair, options.cuts)
        self.options, self.variants = options, variants
        self._plan = Plan.load(Path(options.plan)) if options.plan else None

    def run(self, baseline: Baseline, model: Model) -> StepResult:
        options, goal = self.options, self.options.goal
        variants = self.variants or Variants(baseline, model, options, goal, self.is_last)
        try:
            if self._plan:
                return replayed(variants, options, self._plan)
            return deepest_cut(variants, options) if goal == "max_drop" else self._routed(variants)
        except GoalMissedError as miss:
            raise GoalMissedError(str(miss), miss.result or variants.found(model)) from None

    def _routed(self, variants: Variants) -> StepResult:
        search = RouteSearch(variants, self.options)
        return result_of(search, search.best())


def result_of(search: RouteSearch, route: Route) -> StepResult:
    notes = (*route.result.notes, *([levers_of(search, route)] if route.kept else []))
    return replace(route.result, notes=notes, final_checks=search.goal.final_checks)
