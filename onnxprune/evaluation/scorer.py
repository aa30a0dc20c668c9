"""Scoring any model against one dense model, on the samples that were held out."""

import functools
import time
from dataclasses import dataclass, replace

import numpy as np

from onnxprune.data.duplicates import distinct
from onnxprune.data.open import Data
from onnxprune.data.samples import Samples
from onnxprune.errors import GoalMissedError, InputError
from onnxprune.evaluation.comparison import Comparer
from onnxprune.evaluation.damage import Damage
from onnxprune.evaluation.gate import hopeless
from onnxprune.evaluation.layout import Task
from onnxprune.evaluation.object_damage import class_weights
from onnxprune.evaluation.other_sizes import in_dense_terms, samples_for, task_for
from onnxprune.evaluation.response import check_bit_depth, check_response, sameness
from onnxprune.evaluation.retention import Retention
from onnxprune.evaluation.sanity import check_dense
from onnxprune.evaluation.scoring import Predictions, metric_name, predict
from onnxprune.evaluation.tasks import choose_task, with_names
from onnxprune.evaluation.truth import has_labels, true_answers
from onnxprune.evaluation.witnesses import Witness, witnesses_of
from onnxprune.graph.blind_spots import blind_spots
from onnxprune.graph.model import Model
from onnxprune.graph.runtime import Runtime, Session
from onnxprune.options.eval import EvalOptions
from onnxprune.options.gate import GateOptions
from onnxprune.options.prune import JobOptions
from onnxprune.progress import log

CLASS_COUNT_SAMPLES = 96
# A detector's layout is told from this many samples, since one may hold no object.
LAYOUT_SAMPLES = 8


@dataclass(frozen=True)
class Scorer:
    """To score by other labels or options, make another with `dataclasses.replace`."""

    dense: Model
    data: Data
    task: Task
    classes: list[int] | None
    options: JobOptions | EvalOptions
    runtime: Runtime
    dense_answers: Predictions
    inference_seconds: float

    @classmethod
    def open(
        cls, dense: Model, data: Data, options: JobOptions | EvalOptions, runtime: Runtime
    ) -> "Scorer":
        """Refuses data on which no result could be judged."""
        samples = data.held_out
        check_bit_depth(samples)
        task = task_of(dense, data, options, runtime)
        _check_options(task, data, options)
        classes = options.class_indices(task.class_names)
        is_labelled = data.labelled and has_labels(samples.items, task)
        if is_labelled:
            true_answers(samples.items, task, classes is not None)  # Refuses unknown classes.
        is_checked = options.scale is None and not is_labelled
        if is_checked:
            check_response(dense, samples.take(_spread(samples)), task, runtime)
        started = time.perf_counter()
        answers = predict(dense, samples, task, runtime, classes)
        seconds = (time.perf_counter() - started) / len(samples)
        try:
            check_dense(answers, samples, task, classes)
        except InputError as error:
            if not is_checked or not has_labels(samples.items, task):
                raise
            # The model responds to the images, and nothing was asked that needs their labels.
            data = data.without_labels()
            check_dense(answers, data.held_out, task, classes)
            log.warning("Going on without the labels of --data, which do not fit. %s", error)
        scorer = cls(dense, data, task, classes, options, runtime, answers, seconds)
        if isinstance(options, JobOptions):
            if reason := hopeless(len(scorer.distinct), options):
                raise GoalMissedError(reason)
            if scorer.blind_spot:
                log.warning("%s", scorer.blind_spot)
        return scorer

    @property
    def uses_labels(self) -> bool:
        return self.data.labelled and has_labels(self.data.held_out.items, self.task)

    @functools.cached_property
    def distinct(self) -> list[int]:
        return distinct(self.data.held_out.items)

    @functools.cached_property
    def blind_spot(self) -> str | None:
        answers = [self.dense_answers.answers[index] for index in self.distinct]
        return blind_spots(self.dense) or sameness(answers, self.task)

    @functools.cached_property
    def damage(self) -> Damage:
        """What an error in each output costs. All of it belongs in a cache key."""
        if self.task.kind != "detection":
            return Damage(self.task, self.classes)
        counted = self.data.calibration.first(CLASS_COUNT_SAMPLES)
        found: list = predict(self.dense, counted, self.task, self.runtime, self.classes).answers
        weights = class_weights(found, len(self.task.class_names))
        return Damage(self.task, self.classes, weights, metric_name(self.options.metric, self.task))

    def damage_of(self, model: Model) -> Damage:
        """For a model that may take another size."""
        if not self._is_resized(model):
            return self.damage
        return replace(self.damage, task=replace(task_for(model, self.task), pieces={}))

    def fitted(self, samples: Samples, model: Model) -> Samples:
        return samples_for(model, samples) if self._is_resized(model) else samples

    def predict(self, model: Model) -> Predictions:
        samples, dense = self.data.held_out, self.dense_answers
        if model is self.dense:
            return dense
        if not self._is_resized(model):
            return predict(model, samples, self.task, self.runtime, self.classes, dense)
        seen, task = samples_for(model, samples), task_for(model, self.task)
        found = predict(model, seen, task, self.runtime, self.classes, dense)
        rows = zip(found.answers, seen.items, samples.items, dense.answers, strict=True)
        answers = [
            in_dense_terms(answer, own.placement, item.placement, task, self.task, like)
            for answer, own, item, like in rows
            if own.placement and item.placement
        ]
        return replace(found, answers=answers)

    def _is_resized(self, model: Model) -> bool:
        return model.input_shapes != self.dense.input_shapes

    def retention(self, answers: Predictions, gates: GateOptions | None = None) -> Retention:
        """How much of the dense score `answers` keep, by the metric of `gates`."""
        gates = gates or self.options
        return Comparer(
            answers,
            self.dense_answers,
            self.task,
            self.data.held_out.items if self.uses_labels else None,
            () if self.uses_labels else self._witnesses,
            self.distinct,
            gates.metric,
            gates.conf,
            self.classes,
            getattr(self.options, "matching", "hungarian"),
            self.options.seed,
        ).retention(self.blind_spot)

    @functools.cached_property
    def _witnesses(self) -> list[Witness]:
        answers, samples = self.dense_answers.answers, self.data.held_out
        return witnesses_of(self.dense, answers, samples, self.task, self.runtime, self.classes)


def task_of(model: Model, data: Data, options: JobOptions | EvalOptions, runtime: Runtime) -> Task:
    session, samples = Session(model, runtime), data.held_out
    first = session(samples[0])
    if any(values.dtype.kind == "f" and np.isnan(values).any() for values in first.values()):
        raise InputError("The model gives NaN on this data. Check --preprocess and the data.")
    has_rows = any(
        values.ndim == 3 or values.shape[-1:] in ((4,), (6,), (7,)) for values in first.values()
    )
    more = [session(samples[i]) for i in _spread(samples)[1 : LAYOUT_SAMPLES * has_rows]]
    task = choose_task(model, first, options.task, options.preprocess, more)
    metric_name(options.metric, task)
    return with_names(task, data.class_names) if task.takes_names_from_data else task


def _spread(samples: Samples) -> list[int]:
    """All positions, in an order that soon covers the whole of sorted data."""
    return [0, *(1 + np.random.default_rng(0).permutation(len(samples) - 1)).tolist()]


def _check_options(task: Task, data: Data, options: JobOptions | EvalOptions) -> None:
    if options.max_class_drop is not None and task.kind in ("features", "image", "sequence"):
        raise InputError(
            f"--max-class-drop needs scores by class, and the model is scored as {task.name!r}. "
            "Drop the option, or give --task."
        )
    is_unused = data.labelled and not has_labels(data.held_out.items, task)
    if is_unused and options.val is not None and options.task is None:
        raise InputError(
            f"The labels of --val cannot score this model, which is taken for {task.name!r}. "
            f"Give the right --task, or --task {task.name} to compare with the dense model instead."
        )
