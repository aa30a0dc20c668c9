"""`onnxprune eval`: a model's costs and scores."""

import os
from dataclasses import dataclass, field

from onnxprune.commands.base import command, runtime_of
from onnxprune.data.open import open_samples
from onnxprune.data.samples import Samples
from onnxprune.data.sources import Reader
from onnxprune.errors import GoalMissedError, InputError
from onnxprune.evaluation.gate import missed_gate
from onnxprune.evaluation.layout import Task
from onnxprune.evaluation.retention import Retention, retention
from onnxprune.evaluation.sanity import check_dense
from onnxprune.evaluation.scoring import (
    ClassMetrics,
    Metrics,
    Predictions,
    Truth,
    metric_name,
    predict,
    score,
)
from onnxprune.evaluation.tasks import choose_task, with_names
from onnxprune.evaluation.truth import has_labels
from onnxprune.graph.costs import count_macs, count_parameters
from onnxprune.graph.load import load, set_input_shapes
from onnxprune.graph.model import Model
from onnxprune.graph.runtime import Session
from onnxprune.graph.zeros import count_zeros
from onnxprune.options.data import DataSource
from onnxprune.options.eval import EvalOptions
from onnxprune.progress import log
from onnxprune.report.result import Result
from onnxprune.report.text import count, table

MOST_CLASS_ROWS = 100


@dataclass(frozen=True)
class Costs:
    """Of one run. `flops` is twice `macs`, and `co` is `flops` plus `parameters`."""

    parameters: int
    macs: int
    flops: int
    co: int
    zeros: int
    sparsity: float
    skipped_macs: int

    @classmethod
    def of(cls, model: Model) -> "Costs":
        parameters, macs, zeros = count_parameters(model), count_macs(model), count_zeros(model)
        totals = parameters, macs, 2 * macs, 2 * macs + parameters
        return cls(*totals, zeros.zeros, zeros.sparsity, zeros.skipped_macs)

    def rows(self) -> dict[str, str]:
        return {
            "parameters": count(self.parameters),
            "MACs": count(self.macs),
            "FLOPs": count(self.flops),
            "Co (FLOPs + parameters)": count(self.co),
            "zero weights": f"{count(self.zeros)} ({self.sparsity:.1%})",
            "multiplications by zero": count(self.skipped_macs),
        }


@dataclass
class EvalResult(Result):
    costs: Costs
    dense_costs: Costs | None = None
    task: str | None = None
    samples: int = 0
    labelled: bool = False
    metrics: dict[str, float] = field(default_factory=dict)
    dense_metrics: dict[str, float] = field(default_factory=dict)
    classes: list[ClassMetrics] = field(default_factory=list)
    retention: Retention | None = None

    def summary(self) -> str:
        columns = {
            "dense": (self.dense_costs, self.dense_metrics),
            "model": (self.costs, self.metrics),
        }
        cells = {
            title: costs.rows() | {name: f"{value:.4f}" for name, value in metrics.items()}
            for title, (costs, metrics) in columns.items()
            if costs
        }
        rows = [[name, *(c.get(name, "") for c in cells.values())] for name in cells["model"]]
        truth = "labels" if self.labelled else "the dense model's answers"
        heading = f"Task {self.task}, scored on {self.samples} samples against {truth}."
        parts = [
            heading if self.task else "Accuracy is unchecked. Give --val to score the model.",
            table(["", *cells], rows),
            *([self._class_table()] if self.classes else []),
            *([self.retention.summary()] if self.retention else []),
        ]
        return "\n\n".join(parts)

    def _class_table(self) -> str:
        header = ["class", "count", *self.classes[0].metrics]
        if len(self.classes) > MOST_CLASS_ROWS:
            return f"For each of the {len(self.classes)} classes, see --json or --classes."
        rows = [[c.name, c.count, *(f"{v:.3f}" for v in c.metrics.values())] for c in self.classes]
        return table(header, rows)


@command(EvalOptions)
def eval(options: EvalOptions) -> EvalResult:
    source = options.data if options.val is None else options.val
    is_gated = options.max_drop is not None or options.max_class_drop is not None
    if is_gated and (source is None or options.against is None):
        raise InputError(
            "A drop is measured from the dense model on data. Give --against and --val."
        )
    model = load(options.model, options.input_shapes())
    dense = None if options.against is None else load(options.against, options.input_shapes())
    samples = None
    if source is not None:
        samples = open_samples(source, dense or model, options, options.samples, "val")
    if dense and samples:
        _match_ports(model, dense)
    result = EvalResult(Costs.of(model), Costs.of(dense) if dense else None)
    if source is not None and samples is not None:
        task = _task(dense or model, samples, source, options)
        _score(result, model, dense, samples, task, options)
    if result.retention and (missed := missed_gate(result.retention, options)):
        raise GoalMissedError(missed, result)
    return result


def _match_ports(model: Model, dense: Model) -> None:
    def described(which: Model) -> str:
        return ", ".join(f"{p.name!r} {list(p.shape)}" for p in (*which.inputs, *which.outputs))

    if model.input_shapes != dense.input_shapes and model.assumed_inputs:
        set_input_shapes(model, dense.input_shapes)
    if described(model) != described(dense):
        raise InputError(
            f"The model has {described(model)}, but the dense model has {described(dense)}. "
            "Give --against the model that this one was made from."
        )


def _task(model: Model, samples: Samples, source: DataSource, options: EvalOptions) -> Task:
    outputs = Session(model, runtime_of(options))(samples[0])
    task = choose_task(model, outputs, options.task, options.preprocess)
    metric_name(options.metric, task)
    if task.takes_names_from_data and isinstance(source, str | os.PathLike):
        labels = Reader(model, options).read(source, "val", None).labels()
        return with_names(task, labels.names) if labels and labels.names else task
    return task


def _score(
    result: EvalResult,
    model: Model,
    dense: Model | None,
    samples: Samples,
    task: Task,
    options: EvalOptions,
) -> None:
    result.task, result.samples = task.name, len(samples.items)
    result.labelled = has_labels(samples.items, task)
    if not (result.labelled or dense):
        raise InputError(
            f"The data has no labels that score the task {task.name!r}. "
            "Give labelled data, another --task, or --against DENSE to compare two models."
        )
    classes = options.class_indices(task.class_names)
    reference = predict(dense, samples, task, runtime_of(options), classes) if dense else None
    if reference:
        check_dense(reference, samples, task, classes)
    found = predict(model, samples, task, runtime_of(options), classes)
    truth: Truth = reference if reference and not result.labelled else samples.items
    settings = {name: getattr(options, name) for name in ("metric", "conf", "matching")}

    def scored(predictions: Predictions) -> Metrics:
        return score(predictions, truth, task, classes=classes, **settings)

    metrics = scored(found)
    if task.class_names and not metrics.by_class:
        raise InputError(
            "The samples hold nothing to score: no object or label of the classes asked for. "
            "Check --classes and --conf, or give other data."
        )
    result.metrics, result.classes = metrics.overall, metrics.by_class
    if reference is None:
        _warn_if_near_chance(found, samples, task, classes)
        return
    result.dense_metrics = scored(reference).overall
    if dense_iou := result.dense_metrics.get("mean_iou"):
        result.metrics["normalised_iou"] = result.metrics["mean_iou"] / dense_iou
    settings |= {"use_labels": result.labelled, "classes": classes, "seed": options.seed}
    result.retention = retention(found, reference, samples, task, **settings)


def _warn_if_near_chance(
    found: Predictions, samples: Samples, task: Task, classes: list[int] | None
) -> None:
    """Only a warning, since a model that is scored alone may really be ruined."""
    try:
        check_dense(found, samples, task, classes)
    except InputError as error:
        log.warning("%s", error)
