"""What every step starts from and is judged against. Nothing changes it once it is open."""

import contextlib
import functools
import importlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from threadpoolctl import threadpool_limits

from onnxprune.calibration.calibration import Calibration
from onnxprune.calibration.effort import EFFORTS, Effort
from onnxprune.calibration.forecast import announce
from onnxprune.channels.graph import ChannelGraph
from onnxprune.channels.trace import left_out
from onnxprune.commands.base import runtime_of
from onnxprune.commands.on_board import DEFAULT_SAMPLES, preparer, refuse_guessed_sizes
from onnxprune.criteria.base import Evidence
from onnxprune.cuts.tokens import places_of
from onnxprune.data.annotations import class_names
from onnxprune.data.open import open_data
from onnxprune.data.samples import Samples
from onnxprune.errors import InputError, unknown_name
from onnxprune.evaluation.retention import Retention
from onnxprune.evaluation.scorer import Scorer
from onnxprune.graph.costs import count_macs
from onnxprune.graph.layers import layers_of
from onnxprune.graph.load import ModelSource, load, source_sha256
from onnxprune.graph.model import Model
from onnxprune.graph.resize import ResizeError, allowed_sizes
from onnxprune.graph.runtime import Feed, Runtime, blank_feed
from onnxprune.limits import reusing_freed_memory, usable_memory_bytes
from onnxprune.options.gate import GateOptions
from onnxprune.options.prune import JobOptions, LayerOptions, MethodOptions
from onnxprune.passes.classes import keep_classes
from onnxprune.passes.target_precision import check_int8_pays
from onnxprune.progress import log
from onnxprune.recovery.config import weight_of_labels
from onnxprune.targets.board.session import BoardSession, EngineRun, connect
from onnxprune.targets.latency.estimate import estimate
from onnxprune.targets.latency.model import LatencyModel
from onnxprune.targets.latency.roofline import cpu_roofline
from onnxprune.targets.latency.source import latency_model
from onnxprune.targets.target import Target, resolve

MEMORY_SHARE = 0.6
MOST_TRAINING_SAMPLES = 50_000


@dataclass(frozen=True)
class Baseline:
    source: ModelSource
    options: JobOptions
    dense: Model
    runtime: Runtime
    target: Target
    effort: Effort
    scorer: Scorer | None = None
    """With the data and the task; None without data."""
    training: Samples | None = None
    """Training takes far more samples than a cut, and none of them is held out."""
    label_weight: float = 0.0
    """For a training that leaves it open."""
    board: BoardSession | None = None

    @classmethod
    @contextlib.contextmanager
    def opened(
        cls, source: ModelSource, options: JobOptions, label_weights: Sequence[float | None] = ()
    ) -> Iterator["Baseline"]:
        """Connected to the `--board`, if there is one, for as long as the block lasts."""
        if options.board and options.latency_table:
            raise InputError("--board measures the table that --latency-table gives. Give one.")
        # With no data, much of the time goes to making copies of the weights, one after another.
        has_data = options.data is not None or options.val is not None
        memory = contextlib.nullcontext() if has_data else reusing_freed_memory()
        with connect(options.board) as board, memory:
            baseline = cls.open(source, options, label_weights, board)
            if has_data:
                # It brings a BLAS of its own, and only one that is loaded can be limited.
                importlib.import_module("scipy.linalg")
            with threadpool_limits(baseline.runtime.thread_count):
                yield baseline

    @classmethod
    def open(
        cls,
        source: ModelSource,
        options: JobOptions,
        label_weights: Sequence[float | None] = (),
        board: BoardSession | None = None,
    ) -> "Baseline":
        """Refuses all that it can. `label_weights` has what each training to come asks for."""
        runtime, target = runtime_of(options), board.target(options) if board else resolve(options)
        dense = load(source, options.input_shapes())
        # A long video takes a minute to read, so what the model alone rules out comes first.
        _refuse_unknown_names(dense, options)
        if is_sized := not dense.assumed_inputs:
            _refuse_at_its_size(dense, options, target, runtime)
        baseline = cls(
            source, options, dense, runtime, target, EFFORTS[options.effort], board=board
        )
        if options.data is not None or options.val is not None:
            baseline = baseline._with_data(label_weights)
        elif options.max_drop not in (None, 100) or options.max_class_drop or options.classes:
            raise InputError("Accuracy can be checked only on data. Give --data.")
        elif options.precision == "int8":
            raise InputError("--precision int8 takes its ranges from data. Give --data.")
        if board:
            refuse_guessed_sizes(dense)
        if not is_sized:
            _refuse_at_its_size(dense, options, target, runtime)
        for name in sorted(dense.assumed_inputs):
            shape = list(dense.input_shapes[name])
            log.warning("Input %r is taken to be %s. --input-shape sets its size.", name, shape)
        return baseline

    @functools.cached_property
    def source_sha256(self) -> str:
        return source_sha256(self.source, self.dense)

    @functools.cached_property
    def start(self) -> Model:
        """The model to change: the dense one, less the classes that were not asked for."""
        if not (scorer := self.scorer) or scorer.classes is None:
            return self.dense
        feed = scorer.data.held_out[0]
        gpu_ms = None if self.target.is_cpu else lambda x: estimate(x, self.target.slowest).ms
        return keep_classes(self.dense, scorer.task, scorer.classes, feed, self.runtime, gpu_ms)

    @functools.cached_property
    def latency(self) -> LatencyModel:
        if self.board:
            prepare = preparer(self.target, self.feeds_for(self.dense, 1), self.runtime)
            return self.board.latency_model(self.dense, self.target, prepare, self.runtime)
        return latency_model(self.target, self.dense, self.runtime, self.options.latency_table)

    @property
    def prices(self) -> LatencyModel:
        """`latency` if it is at hand, and else a rough model that needs no timing."""
        if "latency" in vars(self) or not self.target.is_cpu:
            return self.latency
        return LatencyModel(cpu_roofline(self.runtime.thread_count), measured=False)

    @property
    def has_target(self) -> bool:
        """Without one, the plan is for size, and this CPU only times it."""
        return bool(self.options.target or self.board)

    @functools.cached_property
    def dense_engine(self) -> EngineRun:
        """The given file as the board would run it: in FP16, even where INT8 is allowed."""
        floats = (
            replace(self.target, precision="fp16")
            if self.target.precision == "int8"
            else self.target
        )
        return self.engine_of(preparer(floats, [], self.runtime)(self.dense))

    def engine_of(self, model: Model) -> EngineRun:
        assert self.board
        return self.board.run_engine(
            model, self.target, self.feeds_for(model, DEFAULT_SAMPLES), self.runtime
        )

    def samples_for(self, model: Model) -> Samples:
        """To calibrate on, at the model's own size."""
        return (
            self.scorer.fitted(self.scorer.data.calibration, model) if self.scorer else Samples([])
        )

    def feeds_for(self, model: Model, count: int) -> list[Feed]:
        return list(self.samples_for(model).first(count)) or [blank_feed(model)]

    def evidence(self, channels: ChannelGraph, layers: LayerOptions | None = None) -> Evidence:
        if not (scorer := self.scorer):
            return Evidence(channels)
        layers, model = layers or LayerOptions(), channels.model
        damage = scorer.damage_of(model)
        calibration = Calibration(
            channels,
            self.samples_for(model),
            damage,
            self.runtime,
            self.effort,
            self.options.seed,
            min(self.options.max_memory * 1e9, usable_memory_bytes() * MEMORY_SHARE),
            positions_differ=scorer.task.kind in ("detection", "segmentation")
            or bool(places_of(model)),
            protected=frozenset(left_out(layers_of(model), layers.include, layers.exclude)),
            cache_key=damage,
            on_start=functools.partial(announce, at_most_seconds=scorer.inference_seconds),
        )
        return Evidence(channels, calibration, damage.task)

    def retention(self, model: Model, gates: GateOptions) -> Retention:
        """How much of the dense score `model` keeps on the held-out samples."""
        assert self.scorer
        return self.scorer.retention(self.scorer.predict(model), gates)

    def _with_data(self, label_weights: Sequence[float | None]) -> "Baseline":
        options, effort = self.options, self.effort.affordable(macs := count_macs(self.dense))
        wanted = MOST_TRAINING_SAMPLES if label_weights else effort.samples
        data = open_data(self.dense, options, wanted)
        scorer = Scorer.open(self.dense, data, options, self.runtime)
        effort = effort.with_care(macs, scorer.task.kind == "classification")
        if not label_weights:
            return replace(self, effort=effort, scorer=scorer)
        weights = {asked: weight_of_labels(asked, scorer) for asked in set(label_weights)}
        # Labels lead away from the teacher where it is wrong, which agreement counts as a loss.
        labelled, fewer = (
            data.labelled or any(weights.values()),
            data.calibration.first(effort.samples),
        )
        return replace(
            self,
            effort=effort,
            scorer=replace(scorer, data=replace(data, calibration=fewer, labelled=labelled)),
            training=data.calibration,
            label_weight=weights.get(None, 0.0),
        )


def _refuse_unknown_names(dense: Model, options: JobOptions) -> None:
    if options.classes and (names := class_names(dense)):
        named = [each for each in options.classes if not str(each).isdecimal()]
        if unknown := next((each for each in named if each not in names.values()), None):
            raise unknown_name("class", str(unknown), names.values())
    if isinstance(options, LayerOptions):
        left_out(layers_of(dense), options.include, options.exclude)


def _refuse_at_its_size(
    dense: Model, options: JobOptions, target: Target, runtime: Runtime
) -> None:
    reshapes = isinstance(options, MethodOptions) and options.reshape
    if reshapes and (refusal := allowed_sizes(dense, runtime).refusal):
        raise ResizeError(refusal)
    check_int8_pays(dense, target, runtime)
