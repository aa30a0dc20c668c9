"""An estimate of a model's true score, with no labels.

Agreement counts every changed answer as a loss, though a flip between near-tied classes, or a box
that hovers at the threshold, costs next to nothing. Here the dense model's confidence is taken as
the chance that it is right, and both models are scored against those soft labels.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy

from onnxprune.evaluation.average_precision import IOU_THRESHOLDS, mean_average_precisions
from onnxprune.evaluation.boxes import Detections, overlaps
from onnxprune.evaluation.class_metrics import tally_pixels, tally_rankings
from onnxprune.evaluation.layout import Task
from onnxprune.evaluation.measures import Measure, by_class, only
from onnxprune.evaluation.value_metrics import tally_values

# A dense box is taken to miss the true one by this much IoU, give or take the spread.
BOX_ERROR = 0.2
BOX_ERROR_SPREAD = 0.08
# A class with fewer expected objects than this has an AP that is mostly noise.
FEWEST_OBJECTS = 2
# A dense image model is taken to be this far from the true image.
DENSE_PSNR = 30.0
# The share of a small estimated drop that labels do not confirm; see docs/evaluation.md.
CHURN = 0.35


def expected_measures(
    found: Sequence[Any],
    dense: Sequence[Any],
    task: Task,
    conf: float,
    classes: Sequence[int] | None,
) -> dict[str, Measure]:
    """The metrics that have an estimate, by name."""
    width = len(task.class_names)
    if task.kind == "classification":
        return tally_rankings(found, dense, width, classes).measures
    if task.kind == "segmentation":
        pixels = ((a.ranking.classes[:, 0], b.ranking) for a, b in zip(found, dense, strict=True))
        return tally_pixels(pixels, width, classes).measures
    if task.kind == "detection":
        # Fainter boxes come and go with any change, and the new ones are as often right as the old.
        dense = [boxes.above(conf) for boxes in dense]
        objects = by_class([b.classes for b in dense], width, [b.scores for b in dense])
        objects = objects @ only(classes, width)
        present = np.flatnonzero(objects.sum(axis=0) >= FEWEST_OBJECTS).tolist() or None
        hits = [_chances(*pair) for pair in zip(found, dense, strict=True)]
        return mean_average_precisions(found, hits, objects @ only(present, width))
    return tally_values(found, dense, DENSE_PSNR).measures


def less_churn(drop: float) -> float:
    """A detector's estimated drop, in percent, less the boxes that only traded places.

    The estimate counts each lost box, but not the faint true ones that rose in its stead.
    """
    return drop * (1 - CHURN * (1 - min(abs(drop), 100) / 100))


def _chances(found: Detections, dense: Detections) -> np.ndarray:
    """`[thresholds, found]`: the chance that each box is true, by the dense box that it claims."""
    overlap = overlaps(found, dense)
    true_iou = 1 - np.hypot(1 - overlap, BOX_ERROR)
    offers = dense.scores * _passes(true_iou, IOU_THRESHOLDS[0]) * (overlap > 0.2)
    chances = np.zeros((2, len(found)))
    for row in np.flatnonzero(offers.any(axis=1)):
        best = offers[row].argmax()
        if offers[row, best] > 0:
            chances[:, row] = dense.scores[best], true_iou[row, best]
            offers[:, best] = 0
    return chances[0] * _passes(chances[1], IOU_THRESHOLDS[:, None])


def _passes(iou: np.ndarray, threshold: np.ndarray) -> np.ndarray:
    return scipy.special.expit((iou - threshold) / BOX_ERROR_SPREAD)
