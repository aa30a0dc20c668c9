"""A detector's answers, moved toward the objects that are known to be in the picture.

The teacher at the student's size says which rows answer for an object, and how the score falls off
around it, so no detector's own rule of assignment has to be known. The known object says how high
that score should peak, and where the box lies.
"""

from dataclasses import replace

import numpy as np
import scipy

from onnxprune.evaluation.boxes import Detections, areas, intersections, overlaps
from onnxprune.evaluation.decoding import corners_of
from onnxprune.evaluation.layout import Field, Task
from onnxprune.evaluation.witnesses import FAINTEST_OBJECT
from onnxprune.graph.runtime import Feed

FAINTEST_ROW = 1e-3
MOST_ROWS = 1024
# A row answers for the object with the highest score times this power of their overlap.
SAME_OBJECT, CLAIM_POWER = 0.5, 4
# A teacher's score already allows for a box that overlaps the truth by only this much.
USUAL_OVERLAP = 0.9
SUREST = 0.97
# How far an answer moves toward the known object, and how much its own box weighs against that one.
TRUST, OWN_BOX_WEIGHT = 0.7, 0.1


def can_be_corrected(task: Task) -> bool:
    """Whether its rows are upright boxes in fixed places, with independent scores."""
    encodings = {part.encoding for part in task.fields("classes")}
    is_plain = task.kind == "detection" and not (task.rows_move or task.fields("angle"))
    return is_plain and encodings <= {"probability", "logit"}


def correct(outputs: Feed, task: Task, known: Detections) -> None:
    """In place, on a batch of one. A known object with a score of 0 marks a region to leave."""
    heads = [_Rows(outputs, task, head) for head in range(len(task.heads))]
    scores = np.concatenate([head.scores for head in heads])
    boxes = np.concatenate([head.corners for head in heads])
    scores, boxes = _targets(scores, boxes, known)
    ends = np.cumsum([len(head.rows) for head in heads])[:-1]
    for head, *own in zip(heads, np.split(scores, ends), np.split(boxes, ends), strict=True):
        head.write(*own)


def _targets(
    scores: np.ndarray, boxes: np.ndarray, known: Detections
) -> tuple[np.ndarray, np.ndarray]:
    """For rows with `scores` by class."""
    rows = Detections(boxes, scores.max(1, initial=0), np.zeros(len(boxes), int))
    regions = replace(known, classes=known.classes * 0)
    is_left = known.scores == 0
    inside = intersections(rows, regions[is_left]).max(1, initial=0) > SAME_OBJECT * areas(boxes)
    known, regions = known[~is_left], regions[~is_left]
    wanted, moved = np.minimum(scores, FAINTEST_OBJECT), boxes.copy()
    if len(known) and len(rows):
        iou = np.nan_to_num(overlaps(rows, regions))
        own = scores[:, known.classes]
        claims = (iou > SAME_OBJECT) * iou**CLAIM_POWER * known.scores
        # A row answers for one object of each class.
        for index in np.unique(known.classes):
            rivals = claims[:, same := known.classes == index]
            claims[:, same] = rivals * (rivals == rivals.max(1, keepdims=True))
        shape = (claims > 0) * own
        shape /= shape.max(0) + 1e-12
        peak = known.scores * np.minimum(iou / USUAL_OVERLAP, 1)
        np.maximum.at(wanted.T, known.classes, (shape * peak).T)
        best = claims.argmax(1)
        lead = known.scores[best] / (known.scores[best] + OWN_BOX_WEIGHT * rows.scores)
        moved += (known.boxes[best] - boxes) * (lead * claims.any(1))[:, None]
        inside &= ~claims.any(1)
    trust = TRUST * ~inside[:, None]
    return (
        scores + trust * (wanted - scores),
        boxes + trust * (moved - boxes),
    )


class _Rows:
    """Those of one head that may hold an object."""

    def __init__(self, outputs: Feed, task: Task, index: int) -> None:
        self.outputs, self.task, self.head = outputs, task, task.heads[index]
        self.box = task.fields("box")[index]
        classes, objectness = self.head.classes, self.head.objectness
        ranked = objectness or classes
        likely = ranked.probabilities(self._table(ranked).max(1))
        rows = np.flatnonzero(likely > FAINTEST_ROW)
        self.rows = rows = rows[np.argsort(-likely[rows])[:MOST_ROWS]]
        self.presence = likely[rows, None] if objectness else np.ones((len(rows), 1))
        self.scores = self.presence * classes.probabilities(self._table(classes)[rows])
        self.corners = corners_of(self._table(self.box), rows, outputs, task, index)

    def write(self, scores: np.ndarray, corners: np.ndarray) -> None:
        presence = self.presence
        if objectness := self.head.objectness:
            gain = scores.max(1, keepdims=True) / (self.scores.max(1, keepdims=True) + 1e-12)
            presence = (presence * gain).clip(1e-12, np.maximum(presence, SUREST))
            self._put_chances(objectness, presence)
        self._put_chances(self.head.classes, scores / presence)
        if not self.task.anchors:
            self._put(self.box, self._encoded(corners))

    def _encoded(self, corners: np.ndarray) -> np.ndarray:
        def centred(boxes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]

        if self.box.encoding != "grid":
            values = corners if self.box.encoding == "corners" else np.hstack(centred(corners))
            return values / (1 if self.task.boxes_in_pixels else self.task.size[::-1] * 2)
        (centre, size), (old_centre, old_size) = centred(corners), centred(self.corners)
        values = self._table(self.box)[self.rows]
        stride = old_size / np.exp(values[:, 2:])
        return values + np.hstack([(centre - old_centre) / stride, np.log(size / old_size)])

    def _table(self, part: Field) -> np.ndarray:
        return part.read(self.outputs[part.output]).reshape(-1, part.width)

    def _put_chances(self, part: Field, chances: np.ndarray) -> None:
        chances = chances.clip(1e-12, 1 - 1e-6)
        self._put(part, scipy.special.logit(chances) if part.encoding == "logit" else chances)

    def _put(self, part: Field, values: np.ndarray) -> None:
        view = part.read(self.outputs[part.output])
        view[np.unravel_index(self.rows, view.shape[:-1])] = values
