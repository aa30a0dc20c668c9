"""The objects in each training image, known better than the teacher knows them from one look."""

import contextlib
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxprune.data.edits import Edit
from onnxprune.data.items import ImageItem, Item
from onnxprune.data.samples import Samples
from onnxprune.evaluation.boxes import Detections, joined, overlaps
from onnxprune.evaluation.layout import Task
from onnxprune.evaluation.other_sizes import samples_for, task_for
from onnxprune.evaluation.truth import true_answers
from onnxprune.evaluation.witnesses import CENTRE, witness
from onnxprune.graph.model import Model
from onnxprune.graph.resize import ResizeError, input_size, resized
from onnxprune.graph.runtime import Runtime

SAME_OBJECT = 0.55
ENLARGED, PADDED, STRIDE = 1.25, 1.18, 32
# A class has no mirror image if this many objects of it agree so much less with that view.
FEWEST_OBJECTS, LEAST_MIRROR_SHARE = 3.0, 0.5

# One answer for each image, in the image's own pixels.
Opinion = list[Detections]


@dataclass(frozen=True)
class KnownObjects:
    by_source: Mapping[object, Detections]
    """In each image's own pixels. A score of 0 marks a region about which nothing is known."""
    survive_mirroring: bool

    def of(self, item: Item) -> Detections:
        return self.by_source[_source(item)]

    @property
    def count(self) -> int:
        return sum(map(len, self.by_source.values()))

    def fingerprint(self) -> str:
        every = joined(list(self.by_source.values()))
        return hashlib.sha256(
            b"".join(x.tobytes() for x in (every.boxes, every.scores))
        ).hexdigest()


def known_objects(
    model: Model,
    task: Task,
    samples: Samples,
    runtime: Runtime,
    classes: Sequence[int] | None = None,
    label_weight: float = 0.0,
) -> KnownObjects:
    """From three views of `model`, and from the labels. `samples` and `task` are at its size."""

    def opinion(own: Model, view: Edit) -> Opinion:
        seen = samples if own is model else samples_for(own, samples)
        own_task = task if own is model else task_for(own, task)
        return _in_own_pixels(witness(own, seen, own_task, runtime, classes, view), seen)

    larger = model
    with contextlib.suppress(ResizeError):
        height, width = (round(side * ENLARGED / STRIDE) * STRIDE for side in input_size(model))
        larger = resized(model, height, width, runtime)
    close, far = opinion(larger, Edit(False)), opinion(model, Edit(False, (PADDED,) * 2, CENTRE))
    mirrored = opinion(model, Edit(True))
    mirrors = survive_mirroring(close, far, mirrored, len(task.class_names))
    opinions = [close, far, mirrored] if mirrors else [close, far]
    found = [fused(own, [1] * len(own)) for own in zip(*opinions, strict=True)]
    if label_weight:
        labels = _in_own_pixels(true_answers(samples.items, task, only_known=True), samples)
        labelled = np.unique(joined(labels).classes)
        labelled = labelled if classes is None else np.intersect1d(labelled, classes)
        found = [_with_labels(*x, labelled, label_weight) for x in zip(found, labels, strict=True)]
    return KnownObjects(dict(zip(map(_source, samples.items), found, strict=True)), mirrors)


def survive_mirroring(first: Opinion, second: Opinion, mirrored: Opinion, classes: int) -> bool:
    """Not if any class turns into another, as a left arrow does, or vanishes, as text does."""
    usual, in_mirror = (_agreed(first, other, classes) for other in (second, mirrored))
    return not any((usual >= FEWEST_OBJECTS) & (in_mirror < LEAST_MIRROR_SHARE * usual))


def fused(opinions: Sequence[Detections], weights: Sequence[float]) -> Detections:
    """Weighted boxes fusion (Solovyev et al., 2021): a mean in which a miss counts as 0."""
    every, voters = joined(opinions), np.repeat(range(len(opinions)), list(map(len, opinions)))
    votes = every.scores * np.divide(weights, sum(weights))[voters]
    iou, is_free = overlaps(every, every), votes > 0
    leaders, members = [], np.zeros((len(every), len(every)), np.float32)
    for leader in np.argsort(-votes, kind="stable"):
        near = np.flatnonzero(is_free & (iou[leader] > SAME_OBJECT))
        if leader in near:
            near = near[np.argsort(-iou[leader, near], kind="stable")]
            one_each = near[np.unique(voters[near], return_index=True)[1]]
            members[leader, one_each], is_free[one_each] = votes[one_each], False
            leaders.append(leader)
    scores = members[leaders].sum(1)
    boxes = members[leaders] @ every.boxes / scores[:, None]
    return Detections(boxes.astype(np.float32), scores, every.classes[leaders])


def _source(item: Item) -> object:
    """It stays the same when the item is fitted to another model."""
    assert isinstance(item, ImageItem)
    return item.source


def _with_labels(
    found: Detections, labels: Detections, labelled: np.ndarray, weight: float
) -> Detections:
    """Labels have no say on a class that none of them names, since nobody may have marked it."""
    labels, is_labelled = (
        labels[np.isin(labels.classes, labelled)],
        np.isin(found.classes, labelled),
    )
    voted = fused([found[is_labelled], labels], [1 - weight, weight])
    return joined([voted, found[~is_labelled], labels[labels.scores == 0]])


def _in_own_pixels(answers: Sequence[Detections], samples: Samples) -> Opinion:
    placements = (item.placement for item in samples.items)
    return [
        replace(found, boxes=placement.to_original(found.boxes))
        for found, placement in zip(answers, placements, strict=True)
        if placement
    ]


def _agreed(first: Opinion, second: Opinion, classes: int) -> np.ndarray:
    """For each class, how many objects both saw, weighed by the lower score."""
    counts = np.zeros(classes)
    for one, other in zip(first, second, strict=True):
        both = np.minimum.outer(one.scores, other.scores) * (overlaps(one, other) > SAME_OBJECT)
        counts += np.bincount(one.classes, both.max(1, initial=0), classes)
    return counts
