"""Boxes: their overlap, and non-maximum suppression."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxprune.evaluation.rotated import rotated_intersections

NMS_IOU = 0.6
MOST_CANDIDATES = 3000
MOST_DETECTIONS = 100
NMS_BLOCK = 128


@dataclass(frozen=True)
class Detections:
    """One image's boxes as corners in pixels of the model's input, the most confident first.

    As truth, `scores` is the chance that each box is an object, and 0 marks a region to ignore.
    """

    boxes: np.ndarray
    scores: np.ndarray
    classes: np.ndarray
    angles: np.ndarray | None = None
    """How far each box is turned about its centre: in radians, from the x axis toward y."""
    keypoints: np.ndarray | None = None
    """`[boxes, keypoints, 3]`: x, y and the chance of being visible."""
    masks: np.ndarray | None = None
    """One `bytes` for each box, which `masks.unpacked` reads."""
    others: np.ndarray | None = None
    """`[boxes, columns]`: the rest of each box's row, which no label could score."""

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, which: np.ndarray | slice) -> "Detections":
        return Detections(**{name: x[which] for name, x in vars(self).items() if x is not None})

    def above(self, conf: float) -> "Detections":
        return self[self.scores >= conf]


def joined(parts: Sequence[Detections]) -> Detections:
    """Their boxes, scores and classes."""
    columns = zip(*((part.boxes, part.scores, part.classes) for part in parts), strict=True)
    return Detections(*map(np.concatenate, columns))


def areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def intersections(first: Detections, second: Detections) -> np.ndarray:
    """The area that each pair shares, or 0 where their classes differ."""
    same = first.classes[:, None] == second.classes
    if first.angles is not None or second.angles is not None:
        return rotated_intersections(first.boxes, first.angles, second.boxes, second.angles, same)
    a, b = first.boxes.T[:, :, None], second.boxes.T[:, None, :]
    width = np.maximum(np.minimum(a[2], b[2]) - np.maximum(a[0], b[0]), 0)
    height = np.maximum(np.minimum(a[3], b[3]) - np.maximum(a[1], b[1]), 0)
    return width * height * same


def overlaps(first: Detections, second: Detections) -> np.ndarray:
    """The IoU of each pair, or 0 where their classes differ."""
    shared = intersections(first, second)
    return shared / np.maximum(areas(first.boxes)[:, None] + areas(second.boxes) - shared, 1e-12)


def survivors(candidates: Detections) -> np.ndarray:
    """Greedy NMS within each class, a block at a time so that most pairs are never compared."""
    kept = np.zeros(0, int)
    for start in range(0, len(candidates), NMS_BLOCK):
        block = np.arange(start, min(start + NMS_BLOCK, len(candidates)))
        block = block[~(overlaps(candidates[kept], candidates[block]) > NMS_IOU).any(axis=0)]
        covers = np.triu(overlaps(candidates[block], candidates[block]) > NMS_IOU, 1)
        covered = np.zeros(len(block), bool)
        for row in np.flatnonzero(covers.any(axis=1)):
            if not covered[row]:
                covered |= covers[row]
        kept = np.concatenate([kept, block[~covered]])
        if len(kept) >= MOST_DETECTIONS:
            break
    return kept[:MOST_DETECTIONS]
