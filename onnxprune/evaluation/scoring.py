"""Running a model over samples, and scoring its answers."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from onnxprune.data.items import Item
from onnxprune.data.samples import Samples
from onnxprune.errors import unknown_name
from onnxprune.evaluation.answers import Answer, answer
from onnxprune.evaluation.box_metrics import tally_boxes
from onnxprune.evaluation.class_metrics import certainly, tally_pixels, tally_rankings
from onnxprune.evaluation.fidelity import Trace, fidelity, traces_of
from onnxprune.evaluation.layout import Role, Task
from onnxprune.evaluation.measures import Measure, Tally
from onnxprune.evaluation.sequence_metrics import tally_sequences
from onnxprune.evaluation.truth import labelled_pixels, true_answers
from onnxprune.evaluation.value_metrics import tally_values
from onnxprune.graph.model import Model
from onnxprune.graph.runtime import Feed, Runtime, Session
from onnxprune.graph.workers import Workers
from onnxprune.options.gate import DEFAULT_CONF, MetricFunction
from onnxprune.progress import track

# Each holds a set of activations.
MOST_RUNS_AT_ONCE = 4
# The first of each is its default.
METRICS = {
    "classification": ("top1", "top5"),
    "detection": (
        "map50_95",
        "map50",
        "small_map50_95",
        "precision",
        "recall",
        "f1",
        "f1_by_count",
        "mean_iou",
    ),
    "segmentation": ("miou", "pixel_accuracy"),
    "sequence": ("symbol_accuracy", "exact_match"),
    "image": ("psnr", "cosine"),
    "features": ("cosine", "psnr"),
}
# A detector's further metrics, by the field that they score. The first of each is always gated.
ATTACHED_METRICS: dict[Role, tuple[str, ...]] = {
    "keypoints": ("pose_map50_95", "pose_map50", "oks"),
    "mask-weights": ("mask_map50_95", "mask_map50", "mask_iou"),
}


@dataclass(frozen=True)
class Predictions:
    """One answer for each item, in the samples' order."""

    answers: list[Answer]
    traces: list[list[Trace]] = field(default_factory=list)
    """For each item, of the outputs that the task does not explain."""


Truth = Sequence[Item] | Predictions


@dataclass(frozen=True)
class ClassMetrics:
    name: str
    index: int
    count: int
    """Images, boxes or pixels of this class in the truth."""
    metrics: dict[str, float]


@dataclass(frozen=True)
class Metrics:
    overall: dict[str, float]
    by_class: list[ClassMetrics]


def predict(
    model: Model,
    samples: Samples,
    task: Task,
    runtime: Runtime | None = None,
    classes: Sequence[int] | None = None,
    dense: Predictions | None = None,
) -> Predictions:
    """With `classes`, a detector's other classes take none of an image's hundred boxes.

    Give the `dense` model's predictions if these are to be compared with them.
    """
    workers = Workers(runtime or Runtime(), min(max(len(samples), 1), MOST_RUNS_AT_ONCE))
    session = Session(model, workers.runtime)
    counts = [len(samples.items_of(index)) for index in range(len(samples))]
    starts = np.cumsum([0, *counts]).tolist()

    def run(index: int) -> list[tuple[Answer, list[Trace]]]:
        outputs = session(samples[index])
        rows = (row_of(outputs, row, samples.batch) for row in range(counts[index]))
        return [
            (answer(own, task, classes), traces_of(own, task, dense.traces[at] if dense else None))
            for at, own in enumerate(rows, starts[index])
        ]

    feeds = track(workers.map(run, range(len(samples))), "Running the model", len(samples))
    found = [row for rows in feeds for row in rows]
    return Predictions([own for own, _ in found], [traces for _, traces in found])


def score(
    predictions: Predictions,
    truth: Truth,
    task: Task,
    *,
    metric: str | MetricFunction | None = None,
    conf: float = DEFAULT_CONF,
    classes: Sequence[int] | None = None,
    matching: str = "hungarian",
) -> Metrics:
    """Every metric of the task, and `metric` beside them if it is a function."""
    compared = tally(predictions, truth, task, metric, conf, classes, matching)
    once = np.ones((1, len(predictions.answers)), np.float32)
    results = {name: measure(once) for name, measure in compared.measures.items()}
    each = {name: values[0] for name, (_, values) in results.items() if values.size}
    by_class = [
        ClassMetrics(
            task.class_names[index],
            index,
            round(compared.counts[index]),
            {name: float(np.nan_to_num(values[index])) for name, values in each.items()},
        )
        for index in np.flatnonzero(compared.counts).tolist()
    ]
    return Metrics({name: float(value[0]) for name, (value, _) in results.items()}, by_class)


def metric_name(metric: str | MetricFunction | None, task: Task) -> str:
    if callable(metric):
        return getattr(metric, "__name__", "custom")
    known = list(METRICS[task.kind])
    known += [name for role, own in ATTACHED_METRICS.items() if task.fields(role) for name in own]
    if metric is not None and metric not in known:
        raise unknown_name(f"{task.kind} --metric", metric, known)
    return metric or known[0]


def tally(
    predictions: Predictions,
    truth: Truth,
    task: Task,
    metric: str | MetricFunction | None,
    conf: float,
    classes: Sequence[int] | None,
    matching: str,
) -> Tally:
    found: list[Any] = predictions.answers
    width = len(task.class_names)
    real = (
        _trusted(truth, task, conf)
        if isinstance(truth, Predictions)
        else true_answers(truth, task, only_known=classes is not None)
    )
    if task.kind == "classification":
        compared = tally_rankings(found, [certainly(np.array(n)) for n in real], width, classes)
    elif task.kind == "detection":
        compared = tally_boxes(found, real, width, classes, conf, matching)
    elif task.kind == "segmentation":
        pixels = (
            (mine.mask.ravel(), theirs.mask.ravel())
            if isinstance(truth, Predictions)
            else labelled_pixels(mine.mask, theirs, task)
            for mine, theirs in zip(found, real, strict=True)
        )
        compared = tally_pixels(((a, certainly(b)) for a, b in pixels), width, classes)
    elif task.kind == "sequence":
        compared = tally_sequences(found, real)
    else:
        compared = tally_values(found, real)
    if isinstance(truth, Predictions) and any(truth.traces) and predictions.traces:
        compared.measures["fidelity"] = fidelity(predictions.traces, truth.traces)
    if callable(metric):
        compared.measures[metric_name(metric, task)] = _as_measure(metric, found, real)
    return compared


def _trusted(dense: Predictions, task: Task, conf: float) -> list[Any]:
    """The dense model's answers in the place of labels."""
    answers: list[Any] = dense.answers
    if task.kind == "classification":
        return [int(ranking.classes[0]) for ranking in answers]
    if task.kind != "detection":
        return answers
    sure = (boxes.above(conf) for boxes in answers)
    return [replace(boxes, scores=np.ones(len(boxes))) for boxes in sure]


def _as_measure(function: MetricFunction, found: list[Any], truth: list[Any]) -> Measure:
    def measure(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        draws = (np.repeat(np.arange(len(found)), row.astype(int)) for row in weights)
        scores = [function([found[i] for i in draw], [truth[i] for i in draw]) for draw in draws]
        return np.array(scores, float), np.zeros((len(weights), 0))

    return measure


def row_of(outputs: Feed, row: int, batch: int) -> Feed:
    def own(values: np.ndarray) -> np.ndarray:
        if values.shape[:1] == (batch,):
            return values[row : row + 1]
        is_time_first = values.ndim == 3 and values.shape[1] == batch
        return values[:, row : row + 1] if is_time_first else values

    return {name: own(values) for name, values in outputs.items()}
