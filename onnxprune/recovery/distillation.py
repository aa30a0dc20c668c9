"""A student and its teacher: the data, the precision and the loss, all chosen from the two."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import scipy
import torch
from torch import Tensor
from torch.nn import functional

from onnxprune.errors import InputError
from onnxprune.evaluation.scoring import row_of
from onnxprune.graph.model import Model, tensors_of
from onnxprune.graph.resize import image_axes
from onnxprune.recovery.check import check_against_runtime
from onnxprune.recovery.config import TrainingConfig
from onnxprune.recovery.correction import correct
from onnxprune.recovery.device import choose_device, has_fast_bfloat16
from onnxprune.recovery.features import Tap, taps_of
from onnxprune.recovery.losses import TaskLoss
from onnxprune.recovery.network import RANGES, Network, Tensors
from onnxprune.recovery.trainable import answer_tensors, sparing_paces, trainable_weights
from onnxprune.recovery.views import Batch, Views

# The inner tensors' part of the loss at the start, against the answers'.
FEATURE_WEIGHT = 2.0
# A student that is to beat its teacher has to be free to leave that teacher's inner tensors.
LEAST_CORRECTED_ERROR = 1.0
# A longer run can afford to watch more of them.
FEWEST_WATCHED_BATCHES, MOST_WATCHED_BATCHES, STEPS_PER_WATCHED_BATCH = 8, 32, 100
USUAL_STEPS_PER_MINUTE = 100
# Scales have further to go than weights, in shares of their size.
RANGE_PACE = 10.0
# bfloat16 is used only if its rounding is small beside what there is to win.
MOST_ROUNDING = 0.2
TEMPERATURE_BATCHES, LOGIT_GAINS = 4, (0.25, 4.0)


class Distillation:
    """`exposed` is given where something else will push the student: the tensors that it needs."""

    def __init__(
        self,
        student: Model,
        teacher: Model,
        config: TrainingConfig,
        exposed: Sequence[str] | None = None,
    ) -> None:
        self.config, self.device = config, choose_device(config.device)
        answers = _shared_answers(student, teacher)
        self._smaller = {
            name: shape
            for name, shape in student.input_shapes.items()
            if shape != teacher.input_shapes[name]
        }
        tensors = tensors_of(student.graph.nodes)
        samples, size = config.samples, self._batch_size(student)
        label_weight = config.label_weight
        is_classifier, is_pushed = config.task.kind == "classification", exposed is not None
        # Matching a classifier's inner tensors shrinks them, which takes its answers further off.
        taps = {} if is_classifier or is_pushed else taps_of(student, teacher, answers)
        is_sparing = is_classifier and not label_weight and not is_pushed
        self.paces = sparing_paces(student, len(samples)) if is_sparing else {}
        weights = trainable_weights(student, [tensors[name] for name in answers])
        trained = [name for name in weights if self.paces.get(name, 1)]
        self.student = Network(student, [*answers, *taps, *(exposed or ())], trained, self.device)
        self.paces[RANGES] = RANGE_PACE
        self.teacher = Network(teacher, [*answers, *taps], device=self.device)
        feeds = [samples[index] for index in range(min(2, len(samples)))]
        check_against_runtime(self.teacher, feeds, config.runtime)
        seen = (self._shrunk(self.teacher.batch([feed])) for feed in feeds)
        own = [{name: x.cpu().numpy() for name, x in feed.items()} for feed in seen]
        check_against_runtime(self.student, own if self._smaller else feeds, config.runtime)
        self.task_loss = TaskLoss(
            config.task, answers, config.classes, label_weight, config.class_weights
        )
        mosaics, blends = config.task.kind == "detection", is_classifier and not label_weight
        self.views = Views(
            samples.items, size, config.seed, label_weight > 0, mosaics, blends, config.objects
        )
        steps = config.steps or USUAL_STEPS_PER_MINUTE * (config.minutes or 0)
        batches = min(steps // STEPS_PER_WATCHED_BATCH, MOST_WATCHED_BATCHES)
        self._watched = config.watched.items[: int(max(batches, FEWEST_WATCHED_BATCHES)) * size]
        self.taps: list[Tap] = []
        self.feature_weight = 0.0
        self._settle(taps, is_pushed)

    def loss(self, batch: Batch) -> tuple[Tensor, Tensors]:
        """With all that the student computed."""
        given, theirs, labels = self._lesson(batch)
        mine = self.student(given)
        loss = self.task_loss(mine, theirs, labels)
        return loss + self.feature_weight * sum(tap(mine, theirs) for tap in self.taps), mine

    @torch.no_grad()
    def watch(self, parameters: Tensors | None = None) -> float:
        """The answers' loss on samples that are never trained on."""
        losses = [
            float(self.task_loss(self.student(given, parameters), theirs, labels))
            for given, theirs, labels in self._watched_lessons
        ]
        loss = float(np.average(losses, weights=[len(x[2]) for x in self._watched_lessons]))
        return loss if math.isfinite(loss) else math.inf

    @property
    def watched_batches(self) -> int:
        return len(self._watched_lessons)

    @functools.cached_property
    def _watched_lessons(self) -> list[tuple[Tensors, Tensors, Tensor]]:
        lessons, size, fixed = [], self.views.size, self.config.samples.batch
        for start in range(0, len(self._watched), size):
            views = list(map(self.views.plain, self._watched[start : start + size]))
            filled = (views * fixed)[: math.ceil(len(views) / fixed) * fixed]
            given, theirs, labels = self._lesson(filled)
            lessons.append((given, {name: theirs[name] for name in self.task_loss.names}, labels))
        return lessons

    @torch.no_grad()
    def _lesson(self, batch: Batch) -> tuple[Tensors, Tensors, Tensor]:
        """What the student sees, what it should compute, and the labels."""
        given = self.teacher.batch([view.feed for view in batch])
        theirs = self.teacher(given)
        if self.views.known:
            answers = {name: theirs[name].float().cpu().numpy() for name in self.task_loss.names}
            for row, view in enumerate(batch):
                assert view.objects is not None
                correct(row_of(answers, row, len(batch)), self.config.task, view.objects)
            theirs |= {name: torch.from_numpy(x).to(self.device) for name, x in answers.items()}
        labels = torch.tensor([view.label for view in batch], device=self.device)
        return self._shrunk(given), theirs, labels

    @torch.no_grad()
    def _settle(self, taps: dict[str, int], is_pushed: bool) -> None:
        if self.config.has_own_temperature:
            self._fit_temperature()
        batch = self.views.batch(0)
        seen, theirs, labels = self._lesson(batch)
        mine = self.student(seen)
        loss = float(self.task_loss(mine, theirs, labels))
        if has_fast_bfloat16(self.device):
            self.teacher.low_precision = True
            rounding = TaskLoss(self.config.task, self.task_loss.names)(
                self._lesson(batch)[1], theirs
            )
            is_fine = is_pushed or float(rounding) < MOST_ROUNDING * loss
            self.student.low_precision = self.teacher.low_precision = is_fine
        found = (Tap.matched(name, axis, mine[name], theirs[name]) for name, axis in taps.items())
        self.taps = [tap for tap in found if tap]
        error = float(sum(tap(mine, theirs) for tap in self.taps))
        if (error := max(error, LEAST_CORRECTED_ERROR * bool(self.views.known))) > 1e-6:
            self.feature_weight = FEATURE_WEIGHT * self.watch() / error

    def _fit_temperature(self) -> None:
        """Else most of the loss is of the logits' scale, and mending that costs accuracy."""
        lessons = map(self._lesson, map(self.views.batch, range(TEMPERATURE_BATCHES)))
        pairs = [(self.student(given), theirs) for given, theirs, _ in lessons]
        plain = replace(self.task_loss, label_weight=0.0)

        def loss(gain: float) -> float:
            return sum(float(replace(plain, logit_gain=gain)(*pair)) for pair in pairs)

        gain = scipy.optimize.minimize_scalar(loss, bounds=LOGIT_GAINS).x
        self.task_loss = replace(self.task_loss, logit_gain=float(gain))

    def _shrunk(self, given: Tensors) -> Tensors:
        """The teacher's images, for a student that takes smaller ones."""
        shrunk = dict(given)
        for name, shape in self._smaller.items():
            axes = image_axes(shape)
            images = given[name].movedim(axes, (2, 3)).float()
            images = functional.interpolate(
                images, [shape[axis] for axis in axes], mode="bilinear", antialias=True
            )
            shrunk[name] = images.movedim((2, 3), axes).to(given[name].dtype)
        return shrunk

    def _batch_size(self, model: Model) -> int:
        """Small, since short runs gain more from many steps than from exact ones."""
        fixed, values = self.config.samples.batch, max(map(math.prod, model.input_shapes.values()))
        size = 2 ** min(max(round(math.log2(6000 / math.sqrt(values / fixed))), 1), 6)
        size = self.config.batch or size * (1 if self.device.type == "cpu" else 4)
        return math.ceil(size / fixed) * fixed


def _shared_answers(student: Model, teacher: Model) -> list[str]:
    names = answer_tensors(student)
    mine, theirs = tensors_of(student.graph.nodes), tensors_of(teacher.graph.nodes)
    for name in (*student.input_shapes, *names):
        is_alike = name in theirs and (name not in names or theirs[name].shape == mine[name].shape)
        if name in mine and not is_alike:
            raise InputError(
                f"The teacher has no tensor {name!r} of shape {list(mine[name].shape)}. "
                "Give the model that this one was pruned from as --teacher."
            )
    return names
