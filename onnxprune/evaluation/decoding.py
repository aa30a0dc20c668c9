"""From a detector's outputs to its boxes."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import scipy

from onnxprune.evaluation.boxes import MOST_CANDIDATES, Detections, survivors
from onnxprune.evaluation.keypoints import as_points
from onnxprune.evaluation.layout import Field, Task
from onnxprune.evaluation.masks import assembled
from onnxprune.graph.runtime import Feed

LOWEST_SCORE = 0.001
FINEST_STRIDE = 8
LARGEST_LOG_SIZE = 10


def detect(outputs: Feed, task: Task, classes: Sequence[int] | None = None) -> Detections:
    """The final boxes of a batch of one. Each candidate counts for its best class only."""
    heads = [_candidates(outputs, task, head) for head in range(len(task.fields("box")))]
    rows, *columns = map(np.concatenate, zip(*heads, strict=True))
    found = Detections(*columns)
    for part in task.fields("angle"):
        found = replace(found, angles=np.nan_to_num(_table(outputs, part)[rows, 0]))
    wanted = np.isfinite(found.boxes).all(axis=1) & (found.scores > LOWEST_SCORE)
    wanted &= np.isin(found.classes, range(len(task.class_names)) if classes is None else classes)
    kept = np.flatnonzero(wanted)
    kept = kept[np.argsort(-found.scores[kept], kind="stable")[:MOST_CANDIDATES]]
    if task.name not in ("yolov10", "rtdetr", "detr"):
        kept = kept[survivors(found[kept])]
    return _with_attached(found[kept], rows[kept], outputs, task)


def _with_attached(found: Detections, rows: np.ndarray, outputs: Feed, task: Task) -> Detections:
    def values(part: Field) -> np.ndarray:
        return np.nan_to_num(_table(outputs, part)[rows].astype(np.float32), posinf=0, neginf=0)

    others = list(map(values, task.fields("other")))
    for part in task.fields("keypoints"):
        points = as_points(part, values(part))
        points[..., :2] *= 1 if task.boxes_in_pixels else task.size[::-1]
        found = replace(found, keypoints=points)
        others += [points[..., 2]] if part.encoding == "visible-points" else []
    for part, maps in zip(task.fields("mask-weights"), task.fields("prototypes"), strict=True):
        shares = found.boxes / (task.size[::-1] * 2)
        found = replace(found, masks=assembled(values(part), outputs[maps.output][0], shares))
    return replace(found, others=np.hstack(others)) if others else found


def _table(outputs: Feed, field: Field) -> np.ndarray:
    return field.read(outputs[field.output]).reshape(-1, field.width)


@functools.cache
def grid_cells(size: tuple[int, int], levels: int) -> np.ndarray:
    """Column, row and stride of each cell of the finest `levels` scales."""
    cells = []
    for stride in (FINEST_STRIDE << level for level in range(levels)):
        rows, columns = np.indices([math.ceil(side / stride) for side in size]).reshape(2, -1)
        cells.append(np.stack([columns, rows, np.full_like(rows, stride)], axis=1))
    return np.concatenate(cells).astype(np.float32)


def _candidates(outputs: Feed, task: Task, head: int) -> tuple[np.ndarray, ...]:
    """The rows that may hold an object, with their boxes, scores and classes."""
    boxes, classes = _table(outputs, task.fields("box")[head]), task.fields("classes")[head]
    rows, scores = np.arange(len(boxes)), np.ones(1, np.float32)
    chances = _table(outputs, classes)
    for objectness in task.fields("objectness")[head : head + 1]:
        scores = objectness.probabilities(_table(outputs, objectness)[:, 0])
        rows = np.flatnonzero(scores > LOWEST_SCORE)
        scores, chances = scores[rows], chances[rows]
    if classes.encoding == "plain":
        indices = np.nan_to_num(chances[:, 0], nan=-1).round().astype(int)
        return rows, corners_of(boxes, rows, outputs, task, head), scores, indices
    chances = classes.probabilities(chances)
    if task.background is not None:
        chances = chances * (np.arange(chances.shape[1]) != task.background)
    scores = scores * chances.max(axis=1)
    likely = np.flatnonzero(scores > LOWEST_SCORE)
    corners = corners_of(boxes, rows[likely], outputs, task, head)
    return rows[likely], corners, scores[likely], chances[likely].argmax(axis=1)


def corners_of(
    table: np.ndarray, rows: np.ndarray, outputs: Feed, task: Task, head: int
) -> np.ndarray:
    field, values = task.fields("box")[head], table[rows].astype(np.float32)
    sides = np.array(task.size[::-1], np.float32)
    first, second = values[:, :2], values[:, 2:]
    if field.encoding != "grid":
        unit = 1 if task.boxes_in_pixels else sides
        first, second = first * unit, second * unit
    elif task.anchors:
        anchor, (height, width) = task.anchors[head], outputs[field.output].shape[2:]
        cells = np.stack(np.divmod(rows, width)[::-1], axis=1)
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
