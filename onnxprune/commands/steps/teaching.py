"""What a student learns from: a teacher, and for a detector the objects that correct it."""

import functools
import math
from dataclasses import replace

from onnxprune.commands.baseline import Baseline
from onnxprune.data.samples import Samples
from onnxprune.errors import InputError
from onnxprune.evaluation.layout import Task
from onnxprune.evaluation.other_sizes import samples_for
from onnxprune.evaluation.scorer import task_of
from onnxprune.graph.load import load
from onnxprune.graph.model import Model
from onnxprune.graph.resize import resized
from onnxprune.options.recover import RecoverOptions
from onnxprune.passes.resolution import as_drop_in, working_size
from onnxprune.progress import log
from onnxprune.recovery.config import TrainingConfig
from onnxprune.recovery.correction import can_be_corrected
from onnxprune.recovery.objects import KnownObjects, known_objects

# Finding an image's objects takes about as long as a step, so a short run takes fewer images.
FEWEST_KNOWN_IMAGES, KNOWN_IMAGES_PER_MINUTE, KNOWN_IMAGES_PER_STEP = 500, 100, 0.5


class Teaching:
    def __init__(self, baseline: Baseline, options: RecoverOptions) -> None:
        """Refuses a `--larger-teacher` that does not fit."""
        assert baseline.scorer and baseline.training
        self.baseline, self.options, self.scorer = baseline, options, baseline.scorer
        self._samples = baseline.training
        self._larger = None if options.larger_teacher is None else self._opened_larger()
        asked = options.label_weight
        self.label_weight = baseline.label_weight if asked is None else asked

    def lesson(
        self, student: Model, share: float = 1.0, in_floats: Model | None = None
    ) -> tuple[Model, TrainingConfig]:
        """The teacher, and the settings of a run that takes that `share` of one training.

        `in_floats` is the student before it was rounded. It takes the place of a teacher that knows
        more, since that one's loss is mostly out of reach and would drown the rounding's.
        """
        options, scorer = self.options, self.scorer
        own = in_floats if self.knows_more_than(student) else None
        teacher = own or self._teacher_of(student)
        weights, minutes = scorer.damage.class_weights, options.total_minutes
        is_corrected = self._corrects(student) and not own
        is_unlike = bool(self._larger) or (self._is_smaller(student) and self._pairs_up(student))
        return teacher, TrainingConfig(
            scorer.fitted(self._known_samples if is_corrected else self._samples, teacher),
            scorer.fitted(scorer.data.held_out, teacher),
            scorer.damage_of(teacher).task,
            options.steps and max(1, int(share * options.steps / options.trainings)),
            minutes and share * minutes / options.trainings,
            scorer.classes,
            None if weights is None else weights.tolist(),
            0.0 if own else self.label_weight,
            options.batch,
            options.device,
            options.seed,
            self.baseline.runtime,
            objects=self._known_objects if is_corrected else None,
            has_own_temperature=is_unlike and not own and scorer.task.kind == "classification",
        )

    def knows_more_than(self, student: Model) -> bool:
        """Whether a student that is the dense model in all but size has anything to learn."""
        is_shown_more = self._is_smaller(student) and self._pairs_up(student)
        return bool(self.label_weight or self._larger or is_shown_more or self._corrects(student))

    @property
    def _source(self) -> Model:
        """A detector's larger teacher speaks through the known objects instead."""
        is_classifier = self.scorer.task.kind == "classification"
        return self._larger[0] if self._larger and is_classifier else self.baseline.start

    def _teacher_of(self, student: Model) -> Model:
        """At the student's size, unless their answers can be compared as they are."""
        baseline, source = self.baseline, self._source
        if not self._samples.are_images or self._pairs_up(student):
            return source
        if (own := working_size(student)) == working_size(source):
            return source
        small = resized(source, *own, baseline.runtime)
        is_drop_in = student.input_shapes == baseline.dense.input_shapes
        return as_drop_in(small, baseline.dense, self.scorer.task) if is_drop_in else small

    def _is_smaller(self, student: Model) -> bool:
        dense = self.baseline.start
        return self._samples.are_images and working_size(student) != working_size(dense)

    def _pairs_up(self, student: Model) -> bool:
        (height, width), own = working_size(self._source), working_size(student)
        return self.scorer.task.kind == "classification" and height * own[1] == width * own[0]

    def _corrects(self, student: Model) -> bool:
        if not (can_be_corrected(self.scorer.task) and self._samples.are_images):
            return False
        return bool(self._is_smaller(student) or self.label_weight or self._larger)

    @property
    def _known_samples(self) -> Samples:
        minutes, steps = self.options.total_minutes or 0, self.options.steps or 0
        most = minutes * KNOWN_IMAGES_PER_MINUTE + steps * KNOWN_IMAGES_PER_STEP
        return self._samples.first(math.ceil(max(most, FEWEST_KNOWN_IMAGES) / self._samples.batch))

    @functools.cached_property
    def _known_objects(self) -> KnownObjects:
        scorer, samples = self.scorer, self._known_samples + self.scorer.data.held_out
        model, task = self._larger or (self.baseline.start, scorer.task)
        log.info("Finding the objects in %d images, from three views.", len(samples.items))
        seen, runtime = samples_for(model, samples), self.baseline.runtime
        return known_objects(model, task, seen, runtime, scorer.classes, self.label_weight)

    def _opened_larger(self) -> tuple[Model, Task]:
        scorer, own = self.scorer, self.scorer.task
        if not self._samples.are_images or not (
            own.kind == "classification" or can_be_corrected(own)
        ):
            raise InputError(
                "--larger-teacher needs images, and a classifier or a detector with no NMS or "
                "TopK of its own. Drop the option."
            )
        model = load(self.options.larger_teacher)
        by_name = own.kind == "classification"
        if _ports(model, by_name) != _ports(scorer.dense, by_name):
            raise InputError(
                "--larger-teacher has other inputs or outputs than the dense model. "
                "Export both alike."
            )
        data = replace(scorer.data, held_out=samples_for(model, scorer.data.held_out))
        named = self.options.task if by_name else None
        task = task_of(model, data, replace(self.options, task=named), self.baseline.runtime)
        if (task.kind, task.class_names) != (own.kind, own.class_names) and not _is_alike(
            task, own
        ):
            raise InputError(
                f"--larger-teacher is taken for {task.name!r} with {len(task.class_names)} "
                "classes, which are not the dense model's. Give a model with the same classes."
            )
        return model, task


def _ports(model: Model, with_outputs: bool) -> list[tuple[str, int]]:
    ports = [*model.inputs, *(model.outputs if with_outputs else ())]
    return [(port.name, len(port.shape)) for port in ports]


def _is_alike(first: Task, second: Task) -> bool:
    """Where either does not name its classes, their number has to do."""
    is_unnamed = first.takes_names_from_data or second.takes_names_from_data
    counts = {(task.kind, len(task.class_names)) for task in (first, second)}
    return is_unnamed and len(counts) == 1
