"""After a miss: the furthest goal found within the gate, and the options that would go further."""

import bisect
import contextlib
import math
from dataclasses import replace

from onnxprune.commands.form import Form
from onnxprune.commands.goals.levers import option_gains
from onnxprune.commands.goals.routes import Route, RouteSearch
from onnxprune.commands.goals.search import Trial, next_saving
from onnxprune.commands.goals.speed import SpeedGoal
from onnxprune.commands.goals.variants import Variants
from onnxprune.commands.timing import stopwatch
from onnxprune.errors import GoalMissedError
from onnxprune.evaluation.gate import rule
from onnxprune.evaluation.retention import Retention
from onnxprune.graph.resize.interface import Size
from onnxprune.notes import Chosen
from onnxprune.options.base import flag
from onnxprune.options.gate import NO_GATE
from onnxprune.options.prune import KEEP_GOALS, SPEED_GOALS, PruneOptions
from onnxprune.progress import log
from onnxprune.report.outcome import Outcome
from onnxprune.targets.latency.estimate import file_ms

# Each costs a repair or a fit of INT8, so they aim well inside the gate.
TRIALS, AIM = 2, 0.7
# A trial has to promise this much more speed than the best so far, or this much less of the size.
WORTH_A_TRIAL, LEAST_STEP = 1.05, 0.03
LEAST_SPEEDUP = 1.01
# What cannot be reached at all is taken to lose this many times what the gate allows.
HOPELESS_LOAD = 8.0
TRAINING = "`onnxprune recover` trains the result, which wins back a part of the drop."


def advice_after(variants: Variants, options: PruneOptions, outcome: Outcome) -> str | None:
    """Some sentences, if it was the accuracy that missed, or a speed was out of reach."""
    kept = outcome.accuracy
    if kept and not _misses(kept, options):
        return None
    if options.goal in KEEP_GOALS and kept:
        return _milder_share(variants, options, kept)
    if options.goal in SPEED_GOALS and variants.baseline.scorer and options.drop_limit < NO_GATE:
        log.warning("%s Looking for the best frame rate within the gate.", outcome.reason)
        return _SpeedAdvice(variants, options, outcome).sentences()
    return None


def _milder_share(variants: Variants, options: PruneOptions, kept: Retention) -> str:
    goal, value = options.goal, getattr(options, options.goal)
    trials, passed = [Trial(1 - value, _load(kept, options))], None
    with contextlib.suppress(GoalMissedError):
        while len(trials) <= TRIALS and (saving := next_saving(trials, 1, AIM)):
            if saving < max(trial.saving * (trial.load <= 1) for trial in trials) + LEAST_STEP:
                break
            milder = float(f"{1 - saving:.3g}")
            _, kept = _tried(variants, options, milder)
            if not _misses(kept, options):
                passed = f"{flag(goal)} {milder:g} passes it, with a drop of {kept.gated[0]:.1f}%."
            trials.append(Trial(1 - (value := milder), _load(kept, options)))
    return passed or (
        f"Even {flag(goal)} {value:g} drops {kept.gated[0]:.1f}%. "
        "Allow a larger --max-drop, or train with `onnxprune recover`."
    )


class _SpeedAdvice:
    """Smaller inputs come first, as each costs only a pass over the held-out samples."""

    def __init__(self, variants: Variants, options: PruneOptions, outcome: Outcome) -> None:
        self.variants, self.options, self.outcome = variants, options, outcome
        self.search = RouteSearch(variants, options)
        self.goal = SpeedGoal(variants.baseline, options, self.search.form)
        unchanged = replace(self.search.form, precision=None)
        self.best, self.speedup = self.search.uncut_at(None, unchanged), 1.0
        self.search.try_rewrites()
        self._floats = replace(self.search.form, precision=None)

    def sentences(self) -> str:
        self._try_sizes()
        # Where the plan that missed had no use for cuts, a milder one has none either.
        if len(self.variants.sizes) == 1 or self.outcome.notes.of(Chosen):
            with contextlib.suppress(GoalMissedError):
                self._try_cuts()
        rate = self.goal.dense_fps * self.speedup
        gains = option_gains(self.search, self.best, self.speedup).items()
        further = [
            f"{option} would take it to about {rate * gain:,.0f} fps." for option, gain in gains
        ]
        return " ".join([self._best_sentence(rate), *further, *self._fewer_classes(), TRAINING])

    def _best_sentence(self, rate: float) -> str:
        if self.goal.assured(self.speedup) < LEAST_SPEEDUP or not (kept := self.best.kept):
            return f"Within the gate, nothing that was tried goes much past {rate:,.1f} fps."
        asked = self._value_for(self.goal.assured(self.speedup))
        return (
            f"The best found within the gate is {rate:,.1f} fps ({self.speedup:.2f}x) with "
            f"{self.best}, at a drop of {kept.gated[0]:.1f}%: give {flag(self.options.goal)} "
            f"{asked:g}."
        )

    def _try_sizes(self) -> None:
        """Floats come first, since a size that misses in floats also misses in INT8."""
        sizes, form = self.variants.sizes, self.search.form
        first = 0 if form.rewrites_layers else 1
        too_fast = bisect.bisect(sizes, False, first, key=self._floats_meet_the_goal)
        failing = bisect.bisect(
            sizes, False, first, too_fast, key=lambda size: not self._passes(size, self._floats)
        )
        if form.precision == "int8":
            any(self._passes(size, form) for size in sizes[:failing][::-1][: TRIALS + 1])

    def _floats_meet_the_goal(self, size: Size | None) -> bool:
        baseline = self.variants.baseline
        model = self._floats.of(baseline, self.variants.at(size), for_timing=True)
        ms = file_ms(model, baseline.target, baseline.latency)
        return self.goal.dense_ms / ms >= self.goal.wanted_speedup

    def _passes(self, size: Size | None, form: Form) -> bool:
        route = self.search.scored(self.search.uncut_at(size, form), "A milder route")
        assert route.kept
        return self._consider(route, route.kept)

    def _try_cuts(self) -> None:
        kept = self.outcome.accuracy
        load = _load(kept, self.options) if kept else HOPELESS_LOAD
        trials = [Trial(1 - 1 / self.goal.wanted_speedup, load)]
        while len(trials) <= TRIALS and (saving := next_saving(trials, 1, AIM)):
            if (speedup := 1 / (1 - saving)) < WORTH_A_TRIAL * self.speedup:
                return
            route, kept = _tried(self.variants, self.options, self._value_for(speedup))
            self._consider(replace(route, kept=kept), kept)
            trials.append(Trial(saving, _load(kept, self.options)))

    def _consider(self, route: Route, kept: Retention) -> bool:
        if _misses(kept, self.options):
            return False
        speedup, _ = stopwatch(self.variants.baseline, builds=False)(route.result.model)
        if speedup > self.speedup:
            self.best, self.speedup = route, speedup
        return True

    def _value_for(self, speedup: float) -> float:
        """Of the goal's own option, rounded to three digits on the side that is met."""
        values = {"fps": self.goal.dense_fps * speedup, "latency_ms": -self.goal.dense_ms / speedup}
        value = values.get(self.options.goal, speedup)
        scale = 10 ** (2 - math.floor(math.log10(abs(value))))
        return abs(math.floor(value * scale) / scale)

    def _fewer_classes(self) -> list[str]:
        kept = self.best.kept or self.outcome.accuracy
        if self.options.classes or not (kept and (row := kept.commonest_class)):
            return []
        if row.drop > AIM * kept.gated[0]:
            return []
        return [
            f"With --classes only those that you need are judged: {row.name!r} fell by "
            f"{max(row.drop, 0):.1f}% where all fell by {kept.gated[0]:.1f}%."
        ]


def _tried(variants: Variants, options: PruneOptions, value: float) -> tuple[Route, Retention]:
    """The whole search for another value of the goal, from the analysis in hand."""
    log.info("Trying %s %g, to tell what passes the gate.", flag(options.goal), value)
    changed: dict = {options.goal: value}
    route = RouteSearch(variants, replace(options, **changed)).best()
    return route, route.kept or variants.baseline.retention(route.result.model, options)


def _misses(kept: Retention, options: PruneOptions) -> bool:
    return rule(kept, options).verdict == "missed"


def _load(kept: Retention, options: PruneOptions) -> float:
    """The drop as a share of what is allowed."""
    loads = [1.1 * _misses(kept, options), kept.gated[0] / max(options.drop_limit, 0.1)]
    if options.max_class_drop is not None:
        loads += [row.drop / max(options.max_class_drop, 0.1) for row in kept.worst_classes]
    return max(loads)
