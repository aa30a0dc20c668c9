"""What the commands that change a model share: the dense model, its data and its answers."""

import functools
import time
from pathlib import Path

import numpy as np

from onnxprune.calibration.calibration import Calibration
from onnxprune.calibration.effort import EFFORTS
from onnxprune.calibration.forecast import forecast
from onnxprune.channels.graph import ChannelGraph
from onnxprune.channels.trace import left_out
from onnxprune.commands.base import runtime_of
from onnxprune.criteria.base import Evidence
from onnxprune.data.open import Data, open_data
from onnxprune.errors import InputError
from onnxprune.evaluation.damage import Damage, class_weights
from onnxprune.evaluation.layout import Task
from onnxprune.evaluation.retention import Retention, retention
from onnxprune.evaluation.sanity import check_dense
from onnxprune.evaluation.scoring import Predictions, metric_name, predict
from onnxprune.evaluation.tasks import choose_task, with_names
from onnxprune.evaluation.truth import has_labels
from onnxprune.files import check_writable
from onnxprune.graph.costs import count_macs
from onnxprune.graph.layers import layers_of
from onnxprune.graph.load import ModelSource, load, source_sha256
from onnxprune.graph.model import Model
from onnxprune.graph.runtime import Session
from onnxprune.graph.tokens import places_of
from onnxprune.limits import usable_memory_bytes
from onnxprune.options.prune import JobOptions, LayerOptions
from onnxprune.passes.classes import keep_classes
from onnxprune.progress import log
from onnxprune.targets.latency.model import LatencyModel
from onnxprune.targets.latency.source import latency_model
from onnxprune.targets.target import resolve

MEMORY_SHARE = 0.6
LONG_RUN_SECONDS = 45


class Job:
    """Everything that can be refused is refused here, before the long work starts."""

    def __init__(self, source: ModelSource, options: JobOptions) -> None:
        self.source, self.options = source, options
        self.runtime, self.target = runtime_of(options), resolve(options)
        self.effort = EFFORTS[options.effort]
        self.dense = load(source, options.input_shapes())
        if options.output is not None:
            check_writable(Path(options.output), *self.dense.files)
        self.data: Data | None = None
        self.task: Task | None = None
        self.classes: list[int] | None = None
        if options.data is not None or options.val is not None:
            self._open_data()
        elif options.max_drop not in (None, 100) or options.max_class_drop or options.classes:
            raise InputError("Accuracy can be checked only on data. Give --data.")
        if options.precision == "int8" and self.data is None:
            raise InputError("--precision int8 takes its ranges from data. Give --data.")
        for name in sorted(self.dense.assumed_inputs):
            shape = list(self.dense.input_shapes[name])
            log.warning("Input %r is taken to be %s. --input-shape sets its size.", name, shape)

    @functools.cached_property
    def source_sha256(self) -> str:
        return source_sha256(self.source, self.dense)

    @functools.cached_property
    def start(self) -> Model:
        """The model to change: the dense one, less the classes that were not asked for."""
        if self.classes is None or self.task is None or self.data is None:
            return self.dense
        return keep_classes(
            self.dense, self.task, self.classes, self.data.held_out[0], self.runtime
        )

    @functools.cached_property
    def latency(self) -> LatencyModel:
        return latency_model(self.target, self.dense, self.runtime, self.options.latency_table)

    def evidence(self, channels: ChannelGraph, layers: LayerOptions | None = None) -> Evidence:
        if self.data is None or self.task is None or self.options.data is None:
            return Evidence(channels)
        layers = layers or LayerOptions()
        calibration = Calibration(
            channels,
            self.data.calibration,
            Damage(self.task, self.classes, self.class_weights),
            self.runtime,
            self.effort,
            self.options.seed,
            min(self.options.max_memory * 1e9, usable_memory_bytes() * MEMORY_SHARE),
            positions_differ=self.task.kind in ("detection", "segmentation")
            or bool(places_of(channels.model)),
            protected=frozenset(
                left_out(layers_of(channels.model), layers.include, layers.exclude)
            ),
            cache_key=(self.task, self.classes),
        )
        seconds, memory = forecast(calibration, self._inference_seconds)
        if seconds > LONG_RUN_SECONDS:
            log.info(
                "An analysis and a repair take about %.0f min and up to %.1f GB of memory here.",
                *(max(1, seconds / 60), memory / 1e9),
            )
        return Evidence(channels, calibration, self.task)

    def retention(self, model: Model) -> Retention | None:
        """How much of the dense score `model` keeps on the held-out samples."""
        return self.retention_of(self.predict(model)) if self.data else None

    def retention_of(self, answers: Predictions) -> Retention:
        assert self.data and self.task
        options, samples = self.options, self.data.held_out
        return retention(
            answers,
            self.dense_answers,
            samples,
            self.task,
            use_labels=self.data.labelled and has_labels(samples.items, self.task),
            metric=options.metric,
            conf=options.conf,
            classes=self.classes,
            seed=options.seed,
        )

    def predict(self, model: Model) -> Predictions:
        assert self.data and self.task
        return predict(model, self.data.held_out, self.task, self.runtime, self.classes)

    @functools.cached_property
    def class_weights(self) -> np.ndarray | None:
        assert self.data and self.task
        if self.task.kind != "detection":
            return None
        samples = self.data.calibration
        counted = samples.first(self.effort.sensitivity_samples)
        found = predict(self.dense, counted, self.task, self.runtime, self.classes)
        return class_weights(found.answers, len(self.task.class_names))

    def _open_data(self) -> None:
        options = self.options
        self.effort = self.effort.affordable(macs := count_macs(self.dense))
        # With no promise to keep, checking should not take longer than the work itself.
        brief = options.max_drop in (None, 100)
        self.data = open_data(self.dense, options, self.effort.samples, brief)
        outputs = Session(self.dense, self.runtime)(self.data.held_out[0])
        if any(values.dtype.kind == "f" and np.isnan(values).any() for values in outputs.values()):
            raise InputError(
                "The dense model gives NaN on this data. Check --preprocess and the data."
            )
        task = choose_task(self.dense, outputs, options.task, options.preprocess)
        if task.takes_names_from_data:
            task = with_names(task, self.data.class_names)
        self.effort = self.effort.with_care(macs, task.kind == "classification")
        metric_name(options.metric, task)
        self.task, self.classes = task, options.class_indices(task.class_names)
        started = time.perf_counter()
        self.dense_answers = self.predict(self.dense)
        self._inference_seconds = (time.perf_counter() - started) / len(self.data.held_out)
        check_dense(self.dense_answers, self.data.held_out, task, self.classes)
