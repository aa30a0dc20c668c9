"""How much an error in each output value matters to the task.

Damage is a quadratic form in the error. It is given as a random direction whose covariance is that
form, so that one backward pass carries it to every layer.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy

from onnxprune.evaluation.layout import Field, Task, are_probabilities
from onnxprune.graph.runtime import Feed

TINY = 1e-7
# A box that is off by a tenth of its size costs about as much as a score off by 0.4 in its logit.
BOX_WEIGHT = 4.0
# A crowded image counts for more than an empty one, but by the root of its objects.
CROWD_POWER = 0.25
# mAP is a mean over classes, so an object of a rare one counts for more.
RARITY_POWER = 0.7
PRIOR_OBJECTS = 2
FAINTEST_OBJECT = 0.1
# Of each head and image, those that score highest. The rest are plainly background.
MOST_ROWS = 2048


def class_weights(detections: Sequence[Any], classes: int) -> np.ndarray:
    """From the dense model's detections. The average object has a weight of 1."""
    counts = np.zeros(classes)
    for found in detections:
        sure = found.above(FAINTEST_OBJECT)
        counts += np.bincount(sure.classes, sure.scores, classes)[:classes]
    weights = (counts + PRIOR_OBJECTS) ** -RARITY_POWER
    return (weights / np.average(weights, weights=counts + TINY)).astype(np.float32)


@dataclass(frozen=True)
class Damage:
    task: Task
    classes: Sequence[int] | None = None
    """The only ones that count."""
    class_weights: np.ndarray | None = None

    def __call__(self, outputs: Feed, random: np.random.Generator) -> Feed:
        fields = self.task.fields()
        if not all(part.output in outputs for part in fields):
            fields = []
        known = {part.output for part in fields if part.encoding != "plain"}
        directions = {
            name: np.zeros(values.shape, np.float32) if name in known else _unknown(values, random)
            for name, values in outputs.items()
        }
        if fields and self.task.kind == "detection":
            self._detections(outputs, directions, random)
            return directions
        for part in fields:
            if part.encoding != "plain":
                scores = part.read(outputs[part.output])
                part.read(directions[part.output])[...] = self._margins(part, scores, random)
        return directions

    def _margins(self, part: Field, scores: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """The lead of the best class over its likely rivals, however sure the model is."""
        if scores.shape[-1] == 1:
            return _independent(part, scores, random)
        as_logits = part.encoding.endswith("logit")
        logits = scores.astype(np.float32) if as_logits else np.log(scores.clip(0) + TINY**2)
        if self.classes is not None and len(self.classes) > 1 and self.task.kind != "segmentation":
            logits = np.where(self._counted(part, scores) > 0, logits, -np.inf)
        best = logits.argmax(-1)[..., None]
        rivals = logits.copy()
        np.put_along_axis(rivals, best, -np.inf, -1)
        direction = np.sqrt(scipy.special.softmax(rivals, -1)) * _signs(logits, random)
        np.put_along_axis(direction, best, -direction.sum(-1, keepdims=True), -1)
        if self.task.kind == "segmentation":
            doubt = 1 / (1 + logits.max(-1, keepdims=True) - rivals.max(-1, keepdims=True))
            direction *= doubt / np.linalg.norm(doubt)
        return direction if as_logits else direction / (scores + TINY**2)

    def _detections(self, outputs: Feed, directions: Feed, random: np.random.Generator) -> None:
        """Scores count by their Fisher information, and a box by the chance that it is real."""

        def read(part: Field) -> np.ndarray:
            view = part.read(outputs[part.output])
            return view[np.unravel_index(rows, view.shape[:-1])]

        def write(part: Field, direction: np.ndarray) -> None:
            view = part.read(directions[part.output])
            view[np.unravel_index(rows, view.shape[:-1])] = direction

        objects, fields = 0.0, self.task.fields
        presences = fields("objectness") or itertools.repeat(None)
        for box, classes, presence in zip(
            fields("box"), fields("classes"), presences, strict=False
        ):
            rows = self._likeliest_rows(presence or classes, outputs)
            boxes, scores = read(box), read(classes)
            counted, are_indices = self._counted(classes, scores), classes.encoding == "plain"
            chances = counted if are_indices else classes.probabilities(scores) * counted
            best, sure = chances.max(-1, keepdims=True), np.ones(1, np.float32)
            if presence is not None:
                sure = presence.probabilities(read(presence)).clip(0, 1).reshape(best.shape)
                write(presence, _independent(presence, read(presence), random) * np.sqrt(best))
            if not are_indices:
                write(classes, _independent(classes, scores, random) * np.sqrt(sure * counted))
            found = (sure * best).clip(0).reshape(*boxes.shape[:-1], 1)
            weight = np.sqrt(found * BOX_WEIGHT)
            write(box, _signs(boxes, random) * weight / box_scale(box, boxes))
            objects += float(found.sum())
        for values in directions.values():
            values /= (objects + 1) ** CROWD_POWER

    def _likeliest_rows(self, part: Field, outputs: Feed) -> np.ndarray:
        scores = part.read(outputs[part.output])
        count, most = scores[..., 0].size, MOST_ROWS * len(scores)
        if count <= most or part.encoding not in ("probability", "logit"):
            return np.arange(count)
        return np.sort(np.argpartition(scores.max(-1), -most, None)[-most:])

    def _counted(self, part: Field, scores: np.ndarray) -> np.ndarray:
        """The weight of each class, in the form of `scores`."""
        indices = scores.astype(int) if part.encoding == "plain" else np.arange(scores.shape[-1])
        weights = (indices != self.task.background).astype(np.float32)
        if self.classes is not None:
            weights *= np.isin(indices, self.classes)
        if self.class_weights is not None:
            weights *= self.class_weights.take(indices, mode="clip")
        return weights


def _signs(like: np.ndarray, random: np.random.Generator) -> np.ndarray:
    bits = np.unpackbits(random.integers(0, 256, -(-like.size // 8), np.uint8), count=like.size)
    return (bits * np.float32(2) - 1).reshape(like.shape)


def _independent(part: Field, scores: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """The Fisher information of scores that are each the chance of something."""
    chances = part.probabilities(scores).clip(0, 1)
    spread = np.sqrt(chances * (1 - chances))
    gain = spread if part.encoding.endswith("logit") else 1 / (spread + 1e-3)
    return _signs(scores, random) * gain


def box_scale(part: Field, boxes: np.ndarray) -> np.ndarray | float:
    """An error in a box counts in proportion to the box's size."""
    if part.encoding == "grid":
        return np.concatenate([np.exp(boxes[..., 2:].clip(0, 4)), np.ones_like(boxes[..., 2:])], -1)
    if part.encoding not in ("centre-size", "corners"):
        return 1.0
    sizes = np.abs(boxes[..., 2:] - (boxes[..., :2] if part.encoding == "corners" else 0))
    return np.tile(sizes + sizes.mean() * 0.02 + TINY, 2)


def _unknown(values: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """Each tensor counts alike, against its own spread. Rare events are taken for chances."""
    direction = _signs(values, random)
    if are_probabilities(values) and values.mean() < 0.1:
        spread = np.sqrt(values * (1 - values).clip(0)) + 1e-3
        return direction / spread / np.sqrt(values.sum() + 1)
    finite = np.nan_to_num(values, posinf=0, neginf=0)
    return direction / np.float32((finite.std() or np.abs(finite).mean() or 1) * values.size**0.5)
