"""From a detector's outputs to its boxes."""

import functools
import math
from collections.abc import Sequence

import numpy as np
import scipy

from onnxprune.evaluation.boxes import MOST_CANDIDATES, Detections, suppress
from onnxprune.evaluation.layout import Field, Task
from onnxprune.graph.runtime import Feed

LOWEST_SCORE = 0.001
FINEST_STRIDE = 8
LARGEST_LOG_SIZE = 10


def detect(outputs: Feed, task: Task, classes: Sequence[int] | None = None) -> Detections:
    """The final boxes of a batch of one. Each candidate counts for its best class only."""
    heads = [_candidates(outputs, task, head) for head in range(len(task.fields("box")))]
    found = Detections(*map(np.concatenate, zip(*heads, strict=True)))
    wanted = np.isfinite(found.boxes).all(axis=1) & (found.scores > LOWEST_SCORE)
    wanted &= np.isin(found.classes, range(len(task.class_names)) if classes is None else classes)
    rows = np.flatnonzero(wanted)
    found = found[rows[np.argsort(-found.scores[rows], kind="stable")[:MOST_CANDIDATES]]]
    is_end_to_end = task.name in ("yolov10", "rtdetr", "detr")
    return found if is_end_to_end else suppress(found)


@functools.cache
def grid_cells(size: tuple[int, int], levels: int) -> np.ndarray:
    """Column, row and stride of each cell of the finest `levels` scales."""
    cells = []
    for stride in (FINEST_STRIDE << level for level in range(levels)):
        rows, columns = np.indices([math.ceil(side / stride) for side in size]).reshape(2, -1)
        cells.append(np.stack([columns, rows, np.full_like(rows, stride)], axis=1))
    return np.concatenate(cells).astype(np.float32)


def _candidates(outputs: Feed, task: Task, head: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    def table(field: Field) -> np.ndarray:
        return field.read(outputs[field.output]).reshape(-1, field.stop - field.start)

    box, classes = task.fields("box")[head], task.fields("classes")[head]
    rows: np.ndarray | slice = slice(None)
    scores = np.ones(1, np.float32)
    for objectness in task.fields("objectness")[head : head + 1]:
        scores = objectness.probabilities(table(objectness)[:, 0])
        rows = np.flatnonzero(scores > LOWEST_SCORE)
        scores = scores[rows]
    chances = classes.probabilities(table(classes)[rows])
    if classes.encoding == "plain":
        return _corners(table(box), rows, outputs, task, head), scores, chances[:, 0].astype(int)
    if task.background is not None:
        chances = chances * (np.arange(chances.shape[1]) != task.background)
    scores = scores * chances.max(axis=1)
    likely = np.flatnonzero(scores > LOWEST_SCORE)
    rows = likely if isinstance(rows, slice) else rows[likely]
    boxes = _corners(table(box), rows, outputs, task, head)
    return boxes, scores[likely], chances[likely].argmax(axis=1)


def _corners(
    table: np.ndarray, rows: np.ndarray | slice, outputs: Feed, task: Task, head: int
) -> np.ndarray:
    field, values = task.fields("box")[head], table[rows].astype(np.float32)
    sides = np.array(task.size[::-1], np.float32)
    first, second = values[:, :2], values[:, 2:]
    if field.encoding != "grid":
        unit = 1 if task.boxes_in_pixels else sides
        first, second = first * unit, second * unit
    elif task.anchors:
        anchor, (height, width) = task.anchors[head], outputs[field.output].shape[2:]
        cells = np.stack(np.divmod(np.arange(len(table))[rows], width)[::-1], axis=1)
        offsets = (scipy.special.expit(first) - 0.5) * anchor.reach + 0.5
        first = (cells + offsets) * sides / (width, height)
        second = np.exp(second.clip(max=LARGEST_LOG_SIZE)) * (anchor.width, anchor.height)
    else:
        cells = grid_cells(task.size, 4)[: len(table)][rows]
        first = (first + cells[:, :2]) * cells[:, 2:]
        second = np.exp(second.clip(max=LARGEST_LOG_SIZE)) * cells[:, 2:]
    if field.encoding != "corners":
        first, second = first - second / 2, first + second / 2
    return np.hstack([first, second]).astype(np.float32)
