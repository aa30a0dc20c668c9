"""What a training run is given, and what it gives back."""

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from onnxprune.data.samples import Samples
from onnxprune.errors import InputError
from onnxprune.evaluation.layout import Task
from onnxprune.evaluation.sanity import check_dense
from onnxprune.evaluation.scorer import Scorer
from onnxprune.evaluation.scoring import predict
from onnxprune.evaluation.truth import has_labels, true_answers
from onnxprune.graph.model import Model
from onnxprune.graph.runtime import Runtime
from onnxprune.progress import log
from onnxprune.recovery.correction import can_be_corrected
from onnxprune.recovery.objects import KnownObjects

LABELS_CHECKED = 16
MOST_LABEL_WEIGHT = 0.5
LABELS_PER_CLASS_FOR_HALF_WEIGHT = 100


@dataclass(frozen=True)
class TrainingConfig:
    """Training ends after `steps` or `minutes`, whichever is given and comes first."""

    samples: Samples
    watched: Samples
    """Held out from the repair too: what a repair has seen starts with a loss too low to beat."""
    task: Task
    steps: int | None = None
    minutes: float | None = None
    classes: Sequence[int] | None = None
    class_weights: Sequence[float] | None = None
    label_weight: float = 0.0
    """The labels' share of a classifier's loss, or of the vote on a detector's `objects`."""
    batch: int | None = None
    device: str = "auto"
    seed: int = 0
    runtime: Runtime = field(default_factory=Runtime)
    checkpoints: Path | None = None
    """A folder in which the run keeps its state, and looks for it."""
    objects: KnownObjects | None = None
    """Of all `samples` and `watched`, to correct a detector's teacher by."""
    has_own_temperature: bool = False
    """Whether a classifier's logits are on another scale than its teacher's, as at another size."""

    def __post_init__(self) -> None:
        if not (self.steps or self.minutes):
            raise InputError("Training has no end. Give a number of steps or minutes.")


@dataclass(frozen=True)
class LossPoint:
    step: int
    seconds: float
    loss: float
    """On the samples that are watched and never trained on."""


@dataclass(frozen=True)
class Trained:
    model: Model
    curve: list[LossPoint]
    kept_step: int
    """The step whose weights `model` has."""
    setup: dict[str, object]
    """What the run chose by itself."""
    checkpoint: Path | None
    """Left for the caller to delete, once the result is safe."""


def weight_of_labels(asked: float | None, scorer: Scorer) -> float:
    """What was `asked`, if the labels allow it. None goes by how many there are."""
    task, samples, watched = scorer.task, scorer.data.calibration, scorer.data.held_out.items
    if asked == 0:
        return 0.0
    can_learn = task.kind == "classification" or (can_be_corrected(task) and samples.are_images)
    if not can_learn or not has_labels([*samples.items, *watched], task):
        if asked:
            raise InputError(
                "--label-weight needs a classifier, or a detector with no NMS or TopK of its own, "
                "and labels for every sample of --data and --val. Give such data, or drop the "
                "option."
            )
        return 0.0
    # Refuses a class that a classifier lacks.
    true_answers([*samples.items, *watched], task, only_known=True)
    if asked is not None:
        return asked
    some = samples.first(LABELS_CHECKED)
    try:
        check_dense(predict(scorer.dense, some, task, scorer.runtime), some, task)
    except InputError:
        log.warning("The labels of --data do not fit the teacher, so they are not trained on.")
        return 0.0
    if task.kind == "detection":
        return MOST_LABEL_WEIGHT
    each = len(samples.items) / len(task.class_names)
    return round(MOST_LABEL_WEIGHT * each / (each + LABELS_PER_CLASS_FOR_HALF_WEIGHT), 2)


def require_torch() -> None:
    if importlib.util.find_spec("torch") is None:
        raise InputError(
            "Training needs torch, which is not installed. "
            "In onnxprune's folder, run: pip install '.[recover]'"
        )
