"""COCO's average precision, with boxes matched once and images then counted any number of times."""

from collections.abc import Sequence

import numpy as np
import scipy

from onnxprune.evaluation.boxes import Detections, areas, intersections, overlaps
from onnxprune.evaluation.measures import Measure, class_mean

IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
RECALLS = np.linspace(0, 1, 101)


def match(found: Detections, truth: Detections) -> np.ndarray:
    """`[thresholds, found]`: 1 for a true box, 0 for a false one, NaN for one that is ignored."""
    overlap = overlaps(found, truth[truth.scores > 0])
    hits = np.zeros((len(IOU_THRESHOLDS), len(found)), np.float32)
    free = np.ones((len(IOU_THRESHOLDS), overlap.shape[1]), bool)
    for row in np.flatnonzero((overlap >= IOU_THRESHOLDS[0]).any(axis=1)):
        offers = overlap[row] * free
        levels = np.flatnonzero(offers.max(axis=1) >= IOU_THRESHOLDS)
        hits[levels, row] = 1
        free[levels, offers.argmax(axis=1)[levels]] = False
    hits[(hits == 0) & (share_ignored(found, truth) >= IOU_THRESHOLDS[:, None])] = np.nan
    return hits


def share_ignored(found: Detections, truth: Detections) -> np.ndarray:
    """How much of each box lies in a crowd."""
    inside = intersections(found, truth[truth.scores == 0]).max(axis=1, initial=0)
    return inside / np.maximum(areas(found.boxes), 1e-12)


def mean_average_precisions(
    found: Sequence[Detections], hits: Sequence[np.ndarray], objects: "scipy.sparse.csr_array"
) -> dict[str, Measure]:
    """`hits` are as from `match`, or chances; `objects` is the truth by image and class."""
    order = np.argsort(-np.concatenate([boxes.scores for boxes in found]), kind="stable")
    images = np.repeat(np.arange(len(found)), list(map(len, found)))[order]
    classes = np.concatenate([boxes.classes for boxes in found])[order]
    ranked = np.concatenate(hits, axis=1)[:, order]

    def over(levels: np.ndarray) -> Measure:
        def measure(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            totals = weights @ objects
            each = np.where(totals > 0, 0.0, np.nan)
            for index in np.flatnonzero(totals.any(axis=0)):
                own = classes == index
                counted = weights[:, images[own]]
                areas = [_area(level[own], counted, totals[:, index]) for level in levels]
                each[:, index] += np.mean(areas, axis=0)
            return class_mean(each), each

        return measure

    return {"map50": over(ranked[:1]), "map50_95": over(ranked)}


def _area(hits: np.ndarray, weights: np.ndarray, totals: np.ndarray) -> np.ndarray:
    """The mean of the best precision at or beyond each of `RECALLS`, for each row of `weights`."""
    true = np.flatnonzero(hits > 0)
    claimed = np.cumsum(weights * np.isfinite(hits), axis=1)[:, true]
    right = np.cumsum(weights[:, true] * hits[true], axis=1, dtype=float)
    precision = right / np.maximum(claimed, 1)
    envelope = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
    reached = np.searchsorted(RECALLS, right / np.maximum(totals, 1e-12)[:, None], side="right")
    return (envelope * np.diff(reached, axis=1, prepend=0)).sum(axis=1) / len(RECALLS)
