"""The training loop."""

import bisect
import contextlib
import dataclasses
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor

from onnxprune.errors import InputError
from onnxprune.graph.model import Model
from onnxprune.limits import reusing_freed_memory
from onnxprune.progress import log
from onnxprune.recovery.checkpoint import Checkpoint
from onnxprune.recovery.config import LossPoint, Trained, TrainingConfig
from onnxprune.recovery.distillation import Distillation
from onnxprune.recovery.network import RANGES, Network, Tensors
from onnxprune.recovery.optimiser import Optimiser
from onnxprune.recovery.trainable import zeros_of
from onnxprune.recovery.views import Batch

# The share of the loss that a step promises to remove, before the schedule and the search.
BASE_RATE = 0.8
# Much of the loss against a teacher that sees more can never be removed.
UNLIKE_TEACHER_RATE = 0.5
# A ruined model's loss falls fast at any rate, which is no reason to keep doubling it.
MOST_RATE_FACTOR = 2.0
OBSERVED_FIRST = 8
OBSERVE_EVERY = 4
LONGEST_WITHOUT_REFRESH = 200
WARM_UP = 0.02
AVERAGED_SHARE = 0.1
# Shares of the run after which the held-out loss is watched: often at first, to find the rate.
SEARCH = 0.2
WATCHES = (0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0)
# Against the lowest so far: a loss that calls for shorter steps, and one that allows longer ones.
TOO_BOLD, TOO_TIMID = 1.04, 0.93
DIVERGED = 1.5
# Later weights have seen more, so they are kept even if their loss looks this much higher.
WATCH_NOISE = 1.02
SECONDS_BETWEEN_CHECKPOINTS = 30.0


@dataclass(frozen=True)
class Regulariser:
    """What pushes a model away from its teacher. A run with one keeps its last weights."""

    def exposed(self) -> list[str]:
        return []

    def penalty(self, tensors: Tensors) -> Tensor | float:
        return 0.0

    def at_watch(self, student: Network) -> None:
        """May change the student's parameters."""


@dataclass
class Progress:
    step: int = 0
    seconds: float = 0.0
    rate_factor: float = 1.0
    loss: float = 0.0
    """A running mean of the training loss."""
    highest_loss: float = math.inf
    next_refresh: int = OBSERVED_FIRST
    kept_step: int = 0
    curve: list[LossPoint] = field(default_factory=list)


def train(
    student: Model, teacher: Model, config: TrainingConfig, regulariser: Regulariser | None = None
) -> Trained:
    threads = torch.get_num_threads()
    torch.set_num_threads(config.runtime.thread_count)
    try:
        distillation = Distillation(
            student, teacher, config, regulariser.exposed() if regulariser else None
        )
        with reusing_freed_memory():
            return Run(distillation, regulariser).finish()
    except torch.OutOfMemoryError as error:
        raise InputError("The GPU's memory is full. Give a smaller --batch.") from error
    finally:
        torch.set_num_threads(threads)


class Run:
    def __init__(self, distillation: Distillation, regulariser: Regulariser | None) -> None:
        self.distillation, self.config, self.regulariser = (
            distillation,
            distillation.config,
            regulariser,
        )
        student = distillation.student
        self.weights = student.parameters
        zeros = zeros_of(student.model).items()
        masks = {name: torch.from_numpy(~flags).to(distillation.device) for name, flags in zeros}
        self.optimiser = Optimiser(self.weights, masks, distillation.paces, student.low_precision)
        self.average = {name: weight.detach().clone() for name, weight in self.weights.items()}
        self.best = {name: weight.clone() for name, weight in self.average.items()}
        self.setup: dict[str, object] = {
            "device": distillation.device.type,
            "precision": "bfloat16" if student.low_precision else "float32",
            "batch": distillation.views.size,
            "training_samples": len(distillation.views.items),
            "label_weight": distillation.task_loss.label_weight,
            "known_objects": known.count if (known := self.config.objects) else 0,
            "learned_scales": len(self.weights.get(RANGES, ())),
            "inner_tensors": [tap.name for tap in distillation.taps],
        }
        self.progress, self.checkpoint = Progress(), None
        if folder := self.config.checkpoints:
            models = student.model, distillation.teacher.model
            more = (
                self.setup,
                regulariser,
                self.config.objects and self.config.objects.fingerprint(),
                list(map(distillation.views.label_of, distillation.views.items)),
            )
            self.checkpoint = Checkpoint.of(folder, models, self.config, *more)
            if facts := self.checkpoint.restore(self._tensors()):
                curve = [LossPoint(**point) for point in facts.pop("curve")]
                self.progress = Progress(**facts, curve=curve)
                log.info("Resuming at step %d.", self.progress.step)

    @property
    def done(self) -> float:
        steps, minutes = self.config.steps or math.inf, self.config.minutes or math.inf
        return min(1.0, max(self.progress.step / steps, self.progress.seconds / 60 / minutes))

    def finish(self) -> Trained:
        progress, setup = self.progress, self.setup
        log.info("Training on %(device)s in %(precision)s, %(batch)d samples a step", setup)
        if not progress.curve:
            self._watch()
        workers = max(1, self.config.runtime.thread_count // 2)
        with contextlib.closing(self.distillation.views.stream(progress.step, workers)) as batches:
            self._loop(batches)
        model = self.distillation.student.trained_model(self.best)
        path = self.checkpoint.path if self.checkpoint else None
        return Trained(model, progress.curve, progress.kept_step, setup, path)

    def _loop(self, batches: Iterator[Batch]) -> None:
        progress, saved = self.progress, time.monotonic()
        started = saved - progress.seconds
        while (done := self.done) < 1:
            self._step(next(batches), done)
            progress.seconds = time.monotonic() - started
            is_at_a_watch = bisect.bisect(WATCHES, self.done) > bisect.bisect(WATCHES, done)
            if is_at_a_watch and self._is_worth_a_watch():
                self._watch()
            is_due = time.monotonic() - saved >= SECONDS_BETWEEN_CHECKPOINTS or self.done == 1
            if self.checkpoint and is_due:
                self.checkpoint.save(self._tensors(), dataclasses.asdict(progress))
                saved = time.monotonic()

    def _is_worth_a_watch(self) -> bool:
        """In a short run, watching would take more of the time than training does."""
        last = max(self.progress.curve[-1].step, OBSERVED_FIRST)
        is_new = self.progress.step - last >= self.distillation.watched_batches
        return is_new or self.done == 1 or self.regulariser is not None

    def _step(self, batch: Batch, done: float) -> None:
        progress, optimiser = self.progress, self.optimiser
        loss, tensors = self.distillation.loss(batch)
        loss = loss + (self.regulariser.penalty(tensors) if self.regulariser else 0)
        found = torch.autograd.grad(loss, list(self.weights.values()), materialize_grads=True)
        gradients, value = dict(zip(self.weights, found, strict=True)), float(loss.detach())
        progress.step += 1
        if not math.isfinite(value + float(torch.nn.utils.get_total_norm(found).square())):
            return
        progress.loss += (value - progress.loss) * max(1 / progress.step, 0.02)
        if progress.step <= 4 * OBSERVED_FIRST or progress.step % OBSERVE_EVERY == 0:
            optimiser.observe(gradients)
        if progress.step >= progress.next_refresh:
            optimiser.refresh()
            progress.next_refresh = progress.step + min(2 * progress.step, LONGEST_WITHOUT_REFRESH)
            # A rising loss must not lengthen the steps that may be its cause.
            progress.highest_loss = min(progress.highest_loss, progress.loss)
        if progress.step > OBSERVED_FIRST:
            schedule = min(done / WARM_UP, 1 - done) * progress.rate_factor * BASE_RATE
            schedule *= UNLIKE_TEACHER_RATE if self.config.has_own_temperature else 1
            optimiser.step(gradients, schedule * min(progress.loss, progress.highest_loss))
            for name, weight in self.weights.items():
                self.average[name].lerp_(weight.detach(), 1 / (1 + AVERAGED_SHARE * progress.step))

    @torch.no_grad()
    def _watch(self) -> None:
        progress = self.progress
        if self.regulariser:
            self.regulariser.at_watch(self.distillation.student)
        candidate = self.weights if self.regulariser else self.average
        loss = self.distillation.watch(candidate)
        first = progress.curve[0].loss if progress.curve else loss
        lowest = min((point.loss for point in progress.curve), default=loss)
        if loss < (math.inf if self.regulariser else min(first, WATCH_NOISE * lowest)):
            _copy(candidate, self.best)
            progress.kept_step = progress.step
            if loss < TOO_TIMID * lowest and self.done <= SEARCH and not self.regulariser:
                progress.rate_factor = min(2 * progress.rate_factor, MOST_RATE_FACTOR)
        elif loss > (TOO_BOLD if self.done <= SEARCH else DIVERGED) * lowest:
            _copy(self.best, self.weights)
            _copy(self.best, self.average)
            self.optimiser.forget()
            progress.rate_factor /= 3
            progress.next_refresh = progress.step + OBSERVED_FIRST * OBSERVE_EVERY
        progress.curve.append(LossPoint(progress.step, round(progress.seconds, 1), loss))
        log.info(
            "%4.0f%%  step %6d  %5.0f s  held-out loss %-9.4g %s",
            *(100 * self.done, progress.step, progress.seconds, loss),
            "#" * round(min(30 * loss / first, 40)) if 0 < first < math.inf else "",
        )

    def _tensors(self) -> Tensors:
        parts = self.weights, self.average, self.best, self.optimiser.state
        return {f"{i} {name}": x for i, part in enumerate(parts) for name, x in part.items()}


def _copy(source: Tensors, target: Tensors) -> None:
    for name, values in source.items():
        target[name].copy_(values)
