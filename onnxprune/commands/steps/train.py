"""The steps that train, and the rounds of cutting between them."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnxprune import tuning
from onnxprune.channels.graph import ChannelGraph
from onnxprune.commands.baseline import Baseline
from onnxprune.commands.goals.planner import Planner
from onnxprune.commands.goals.routes import Route, RouteSearch
from onnxprune.commands.goals.size import COUNTS, for_size
from onnxprune.commands.goals.variants import Variants
from onnxprune.commands.steps.base import Step, StepChain, StepResult
from onnxprune.commands.steps.prune import result_of
from onnxprune.commands.steps.teaching import Teaching
from onnxprune.graph.costs import count_macs
from onnxprune.graph.model import Model
from onnxprune.notes import Trainings
from onnxprune.options.recover import RecoverOptions
from onnxprune.passes.prune import check_names
from onnxprune.passes.train import distil, shrink_scales, soft_prune
from onnxprune.progress import log
from onnxprune.recovery.config import Trained, TrainingConfig, require_torch


def recovery_steps(options: RecoverOptions, checkpoints: Path | None = None) -> StepChain:
    check_names(options.criterion, options.budget, options.repair, options.cuts)
    steps: list[Step] = [SparsityTraining(options, checkpoints)] if options.scale_penalty else []
    if options.is_routed:
        return StepChain([*steps, RouteRecovery(options, checkpoints)])
    for left in range((options.rounds or 1) if options.goal else 0, 0, -1):
        steps += [PruneRound(options, checkpoints, left), Recovery(options, checkpoints)]
    return StepChain(steps or [Recovery(options, checkpoints)])


class TrainingStep(Step):
    def __init__(self, options: RecoverOptions, checkpoints: Path | None = None) -> None:
        require_torch()
        self.options, self._checkpoints = options, checkpoints
        self.label_weights = [options.label_weight]

    def lesson(
        self, teaching: Teaching, student: Model, share: float = 1.0
    ) -> tuple[Model, TrainingConfig]:
        teacher, config = teaching.lesson(student, share)
        return teacher, replace(config, checkpoints=self._checkpoints)


class Recovery(TrainingStep):
    """Gives back its model unless training does better on the samples that the gate judges by."""

    def run(self, baseline: Baseline, model: Model) -> StepResult:
        trained = distil(model, *self.lesson(Teaching(baseline, self.options), model))
        before = baseline.retention(model, self.options).gated[0]
        return self._if_better(baseline, (model, before), [trained], trained.model)

    def _if_better(
        self, baseline: Baseline, rival: tuple[Model, float], runs: list[Trained], model: Model
    ) -> StepResult:
        """`rival` is a model with its drop, and `model` is what the `runs` led to."""
        is_changed, before = any(run.kept_step for run in runs), rival[1]
        after = baseline.retention(model, self.options).gated[0] if is_changed else before
        is_better = is_changed and after <= before
        facts = {"drop_before": before, "drop_after": after, "kept": is_better}
        result = functools.reduce(StepResult.then, (_result("recovery", x, **facts) for x in runs))
        if is_better:
            log.info("Training took the drop from %.1f%% to %.1f%%.", before, after)
            return replace(result, model=model)
        log.warning("Training did no better on held-out samples, so the weights stay as they were.")
        return replace(result, model=rival[0])


class RouteRecovery(Recovery):
    """The search of `prune`, and a training of the route that promises most afterwards."""

    def run(self, baseline: Baseline, model: Model) -> StepResult:
        options, teaching = self.options.of_the_cut(), Teaching(baseline, self.options)
        healing = tuning.HEALING_BY_TASK.get(teaching.scorer.task.kind, tuning.HEALING)
        variants = Variants(baseline, model, options, options.goal, self.is_last)
        route = (search := RouteSearch(variants, options, healing)).best()
        untrained = min(search.tried, key=lambda each: each.drop, default=route)
        variants.forget_analysis()
        if not (runs := self._trainings(teaching, route, is_dense=model is baseline.start)):
            log.info("The goal is met with no cut, so there is nothing to train.")
            return result_of(search, untrained)
        rival = untrained if untrained.kept else search.scored(untrained, "The route")
        trained, _ = variants.finished(StepResult(runs[-1].model), route.size, route.form)
        result = self._if_better(baseline, (rival.result.model, rival.drop), runs, trained.model)
        is_trained = result.model is trained.model
        return result_of(search, route if is_trained else untrained).then(result)

    def _trainings(self, teaching: Teaching, route: Route, is_dense: bool) -> list[Trained]:
        """In floats if there is more to learn than the rounding, and then through the rounding."""
        baseline, form = teaching.baseline, replace(route.form, is_drop_in=False)
        in_floats = bool(route.shares) or not is_dense or teaching.knows_more_than(route.cut)
        # For the CPU, a bias is stored as an integer on a grid that follows from the scales.
        in_int8 = form.precision == "int8" and self.is_last
        in_int8 = in_int8 and not (baseline.target.is_cpu and in_floats)
        share = (tuning.INT8_TRAINING_SHARE if in_floats else 1.0) * in_int8
        student, runs = form.with_relus(baseline, route.cut), []
        if in_floats or (form.relu_layers and not in_int8):
            runs.append(distil(student, *self.lesson(teaching, student, 1 - share)))
            student = runs[-1].model
        if in_int8:
            is_at_hand = not runs and not route.form.is_drop_in
            student = route.result.model if is_at_hand else form.of(baseline, student)
            runs.append(distil(student, *self.lesson(teaching, student, share)))
        return runs


class SparsityTraining(TrainingStep):
    def run(self, baseline: Baseline, model: Model) -> StepResult:
        log.info("Sparsity training")
        channels = ChannelGraph(model, self.options.include, self.options.exclude)
        lesson = self.lesson(Teaching(baseline, self.options), model)
        trained = shrink_scales(channels, *lesson, self.options.scale_penalty or 0)
        return _result("sparsity", trained)


class PruneRound(TrainingStep):
    """Each of the rounds that are `left` cuts the same share of what it receives."""

    def __init__(self, options: RecoverOptions, checkpoints: Path | None, left: int) -> None:
        super().__init__(options, checkpoints)
        self._left = left

    def run(self, baseline: Baseline, model: Model) -> StepResult:
        options, goal = self.options, str(self.options.goal)
        now, last = COUNTS[goal](model) / COUNTS[goal](baseline.dense), getattr(options, goal)
        share = last * max(now / last, 1) ** (1 - 1 / self._left)
        log.info("Pruning to %.3g", share)
        if options.soft:
            options = replace(options, soft=False, criterion="l2", budget="uniform")
        planner = Planner(baseline, model, options, goal, is_last=self._left == 1)
        # A goal that is out of reach is refused now, not in the last round.
        for_size(planner, goal, last, baseline.dense)
        counts = for_size(planner, goal, share, baseline.dense)
        if not self.options.soft:
            return planner.build(counts)
        lesson = self.lesson(Teaching(baseline, self.options), model)
        trained = soft_prune(planner.pruner.channels, counts.tolist(), *lesson)
        cut = Planner(baseline, trained.model, options, goal).build(counts)
        return _result("soft pruning", trained).then(cut)


class TrainingPass(TrainingStep):
    """A pass that takes a `config`, and perhaps a `teacher`."""

    def __init__(
        self,
        options: RecoverOptions,
        function: Callable[..., Model],
        arguments: Mapping[str, Any],
        is_taught: bool,
    ) -> None:
        super().__init__(options)
        self._function, self._arguments, self._is_taught = function, arguments, is_taught

    def run(self, baseline: Baseline, model: Model) -> StepResult:
        teacher, config = self.lesson(Teaching(baseline, self.options), model)
        given = {**self._arguments, **({"teacher": teacher} if self._is_taught else {})}
        return StepResult(self._function(model, config=config, **given))


def _result(kind: str, trained: Trained, **facts: object) -> StepResult:
    training = {"kind": kind, "macs": count_macs(trained.model), "kept_step": trained.kept_step}
    curve = [{"training": 0, **vars(point)} for point in trained.curve]
    note = Trainings([training | trained.setup | facts], curve)
    return StepResult(trained.model, (note,), checkpoints=tuple(filter(None, [trained.checkpoint])))
