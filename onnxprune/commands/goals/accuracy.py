"""`--max-drop` as the goal: the deepest cut that stays within it."""

import math
from collections.abc import Callable
from dataclasses import replace

from onnxprune.budgets import costs
from onnxprune.commands.baseline import Baseline
from onnxprune.commands.form import Form
from onnxprune.commands.goals.planner import Planner
from onnxprune.commands.goals.search import Trial, next_saving
from onnxprune.commands.goals.variants import Variants
from onnxprune.commands.steps.base import FinalCheck, StepResult
from onnxprune.commands.timing import stopwatch
from onnxprune.errors import GoalMissedError, InputError
from onnxprune.evaluation.gate import rule
from onnxprune.evaluation.intervals import unseen_loss
from onnxprune.evaluation.retention import Retention
from onnxprune.graph.costs import count_macs
from onnxprune.graph.model import Model
from onnxprune.graph.resize.interface import Size
from onnxprune.notes import Search
from onnxprune.options.prune import PruneOptions
from onnxprune.progress import log
from onnxprune.report.outcome import Outcome

FIRST_SAVING = 0.15
TRIALS = {"quick": 3, "normal": 4, "best": 7}

# Makes the file for a cut at a size, and scores it.
Trier = Callable[[StepResult, Size | None], StepResult]


def deepest_cut(variants: Variants, options: PruneOptions) -> StepResult:
    """The faster of the smallest size and the deepest cuts that each stay within the limit."""
    baseline, max_drop = variants.baseline, options.max_drop or 0
    if baseline.scorer is None:
        raise InputError("--max-drop is measured on data. Give --data.")
    if (held_out := len(baseline.scorer.distinct)) < (needed := options.samples_needed):
        raise GoalMissedError(
            f"{held_out} distinct held-out samples are too few to tell a drop of {max_drop:g}%. "
            f"Give at least {3 * needed} in --data, or {needed} in --val."
        )
    form = variants.merging(Form(options.precision, is_drop_in=not options.reshape))
    form = variants.tried_form(variants.tried_relus(form, options), options)
    trials: list[Trial] = []

    def price(model: Model) -> float:
        if not baseline.has_target:
            return count_macs(model)
        return stopwatch(baseline, builds=False)(model)[1]

    def tried(cut: StepResult, size: Size | None) -> StepResult:
        result, _ = variants.finished(cut, size, form)
        model = result.model if result.is_converted else form.of(baseline, result.model)
        return replace(result, accuracy=baseline.retention(model, options))

    passed = _smallest_size(variants, options, tried)
    last = _deepest_cuts(variants.planner(None), options, tried, trials, passed)
    search = Search([{"kept": 1 - t.saving, "share_of_allowed_drop": t.load} for t in trials])
    if not passed:
        found = variants.found(variants.model)
        raise GoalMissedError(
            f"No cut could be shown to stay within --max-drop {max_drop:g} on "
            f"{held_out} held-out samples. Allow more, or give more data.",
            replace(found, notes=(*found.notes, search), accuracy=last),
        )
    best = min(passed, key=lambda result: price(result.model)) if passed[1:] else passed[0]
    checks = (never_slower(baseline),)
    return replace(best, notes=(*best.notes, search), final_checks=checks, accuracy=None)


def _smallest_size(variants: Variants, options: PruneOptions, tried: Trier) -> list[StepResult]:
    """None or one. The model's own size counts if INT8, a Relu or a merge alone changes it."""
    is_changed = options.precision == "int8" or variants.relu_layers or variants.can_merge
    sizes, best = variants.sizes[not is_changed :], []
    while sizes:
        planner = variants.planner(size := sizes[middle := len(sizes) // 3])
        result = tried(planner.build(planner.space.whole), size)
        assert result.accuracy
        log.info("At %s: a drop of %.1f%%", size or "the full size", result.accuracy.gated[0])
        if _load(options, result.accuracy) <= 1:
            best, sizes = [result], sizes[middle + 1 :]
        else:
            sizes = sizes[:middle]
    return best


def _deepest_cuts(
    planner: Planner,
    options: PruneOptions,
    tried: Trier,
    trials: list[Trial],
    passed: list[StepResult],
) -> Retention | None:
    """Adds the deepest that passes, if any, to `passed`. Gives the last trial's accuracy."""
    if passed and not planner.space.decisions:
        return None
    cost = planner.milliseconds if planner.baseline.has_target else planner.space.cost(costs.macs)
    dense = float(cost(planner.space.whole)[0])
    most, best, kept = 1 - planner.least(cost) / dense, None, None
    saving: float | None = min(FIRST_SAVING * math.sqrt(max(options.drop_limit, 0.1) / 3), most)
    while saving and len(trials) < TRIALS[options.effort] + 2 * (not (best or passed)):
        result = tried(planner.build(planner.within(cost, dense * (1 - saving))), None)
        kept = result.accuracy
        assert kept
        trials.append(Trial(saving, _load(options, kept)))
        what = "time" if planner.baseline.has_target else "MACs"
        log.info("With %.0f%% of the %s, it drops %.1f%%.", 100 - 100 * saving, what, kept.gated[0])
        best = result if trials[-1].load <= 1 else best
        saving = next_saving(trials, most)
    passed += filter(None, [best])
    return kept


def _load(options: PruneOptions, kept: Retention) -> float:
    """The interval's top, not just its middle, also absorbs the luck of picking the best trial."""
    (drop, high), floor = kept.gated, unseen_loss(kept.telling_samples)
    room = max(options.drop_bound - floor, 1e-3)
    load = max(drop / max(options.drop_limit, 1e-3), (high - floor) / room)
    return max(load, 1.1) if rule(kept, options).verdict == "missed" else load


def never_slower(baseline: Baseline) -> FinalCheck:
    def check(outcome: Outcome) -> None:
        interval = outcome.cpu_speedup_interval
        if baseline.target.includes_cpu and interval and interval[1] < 1:
            raise GoalMissedError(
                "The smallest model within --max-drop is slower than the dense one on this CPU. "
                "Give --target cpu to plan by latency, or allow a larger drop.",
            )

    return check
