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


class Course:
    """What the trainings of one request share."""

    def __init__(self, options: RecoverOptions, checkpoints: Path | None = None) -> None:
        require_torch()
        self.options, self._checkpoints = options, checkpoints
        self._teaching: Teaching | None = None

    def steps(self) -> StepChain:
        options = self.options
        check_names(options.criterion, options.budget, options.repair, options.cuts)
        steps: list[Step] = [SparsityTraining(self)] if options.scale_penalty else []
        if options.is_routed:
            return StepChain([*steps, RouteRecovery(self)])
        for left in range((options.rounds or 1) if options.goal else 0, 0, -1):
            steps += [PruneRound(self, left), Recovery(self)]
        return StepChain(steps or [Recovery(self)])

    def teaching(self, baseline: Baseline) -> Teaching:
        if self._teaching is None or self._teaching.baseline is not baseline:
            self._teaching = Teaching(baseline, self.options)
        return self._teaching

    def lesson(
        self, baseline: Baseline, student: Model, share: float = 1.0, in_floats: Model | None = None
    ) -> tuple[Model, TrainingConfig]:
        teacher, config = self.teaching(baseline).lesson(student, share, in_floats)
        return teacher, replace(config, checkpoints=self._checkpoints)


class TrainingStep(Step):
    def __init__(self, course: Course) -> None:
        self.course, self.options = course, course.options
        self.label_weights = [self.options.label_weight]


class Recovery(TrainingStep):
    """Gives back its model unless training does better on the samples that the gate judges by."""

    def run(self, baseline: Baseline, model: Model) -> StepResult:
        trained = distil(model, *self.course.lesson(baseline, model))
        rival = model, self._drop(baseline, model)
        return self._if_better(baseline, rival, [trained], trained.model)

    def _drop(self, baseline: Baseline, model: Model) -> float:
        return baseline.retention(model, self.options).gated[0]

    def _if_better(
        self, baseline: Baseline, rival: tuple[Model, float], runs: list[Trained], model: Model
    ) -> StepResult:
        """`rival` is a model with its drop, and `model` is what the `runs` led to."""
        is_changed, before = any(run.kept_step for run in runs), rival[1]
        after = self._drop(baseline, model) if is_changed else before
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
        options, teaching = self.options.of_the_cut(), self.course.teaching(baseline)
        healing = tuning.HEALING_BY_TASK.get(teaching.scorer.task.kind, tuning.HEALING)
        variants = Variants(baseline, model, options, options.goal, self.is_last)
        route = (search := RouteSearch(variants, options, healing)).best()
        untrained = min(search.tried, key=lambda each: each.drop, default=route)
        variants.forget_analysis()
        if not (runs := self._trainings(teaching, route, is_dense=model is baseline.start)):
            log.info("The goal is met with no cut, so there is nothing to train.")
            return result_of(search, untrained)
        rival = untrained if untrained.kept else search.scored(untrained, "The route")
        trained = runs[-1].model
        if self.is_last and any(run.kept_step for run in runs):
            trained = route.form.of(baseline, trained)
        result = self._if_better(baseline, (rival.result.model, rival.drop), runs, trained)
        is_undone = result.model is rival.result.model
        return result_of(search, untrained if is_undone else route).then(result)

    def _trainings(self, teaching: Teaching, route: Route, is_dense: bool) -> list[Trained]:
        """In floats if there is more to learn than the rounding, and then through the rounding."""
        baseline, form = teaching.baseline, replace(route.form, is_drop_in=False)
        has_lesson = bool(route.shares) or not is_dense or teaching.knows_more_than(route.cut)
        # For the CPU, a bias is stored as an integer on a grid that follows from the scales.
        in_int8 = form.precision == "int8" and self.is_last
        in_int8 = in_int8 and not (baseline.target.is_cpu and has_lesson)
        in_floats = has_lesson or (bool(form.relu_layers) and not in_int8)
        share = (tuning.INT8_TRAINING_SHARE if in_floats else 1.0) * in_int8
        student, runs = route.formed.with_relus, []
        if in_floats:
            run = distil(student, *self.course.lesson(baseline, student, 1 - share))
            drop = functools.partial(self._drop, baseline)
            is_loss = in_int8 and run.kept_step and drop(run.model) > drop(student)
            runs.append(replace(run, model=student, kept_step=0) if is_loss else run)
            student = runs[0].model
        if in_int8:
            is_at_hand = not (route.form.is_drop_in or any(run.kept_step for run in runs))
            rounded = route.result.model if is_at_hand else form.of(baseline, student)
            runs.append(distil(rounded, *self.course.lesson(baseline, rounded, share, student)))
        return runs


class SparsityTraining(TrainingStep):
    def run(self, baseline: Baseline, model: Model) -> StepResult:
        log.info("Sparsity training")
        channels = ChannelGraph(model, self.options.include, self.options.exclude)
        lesson = self.course.lesson(baseline, model)
        trained = shrink_scales(channels, *lesson, self.options.scale_penalty or 0)
        return _result("sparsity", trained)


class PruneRound(TrainingStep):
    """Each of the rounds that are `left` cuts the same share of what it receives."""

    def __init__(self, course: Course, left: int) -> None:
        super().__init__(course)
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
        lesson = self.course.lesson(baseline, model)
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
        super().__init__(Course(options))
        self._function, self._arguments, self._is_taught = function, arguments, is_taught

    def run(self, baseline: Baseline, model: Model) -> StepResult:
        teacher, config = self.course.lesson(baseline, model)
        given = {**self._arguments, **({"teacher": teacher} if self._is_taught else {})}
        return StepResult(self._function(model, config=config, **given))


def _result(kind: str, trained: Trained, **facts: object) -> StepResult:
    training = {"kind": kind, "macs": count_macs(trained.model), "kept_step": trained.kept_step}
    curve = [{"training": 0, **vars(point)} for point in trained.curve]
    note = Trainings([training | trained.setup | facts], curve)
    return StepResult(trained.model, (note,), checkpoints=tuple(filter(None, [trained.checkpoint])))
