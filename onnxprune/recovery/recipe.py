"""What a training run is given, and what it gives back."""

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from onnxprune.data.samples import Samples
from onnxprune.errors import InputError
from onnxprune.evaluation.layout import Task
from onnxprune.graph.model import Model
from onnxprune.graph.runtime import Runtime


@dataclass(frozen=True)
class Recipe:
    """Training ends after `steps` or `minutes`, whichever is given and comes first."""

    samples: Samples
    watched: Samples
    """Held out from the repair too: what a repair has seen starts with a loss too low to beat."""
    task: Task
    steps: int | None = None
    minutes: float | None = None
    classes: Sequence[int] | None = None
    class_weights: Sequence[float] | None = None
    label_weight: float | None = None
    """The labels' share of a classifier's loss. None goes by how many there are."""
    batch: int | None = None
    device: str = "auto"
    seed: int = 0
    runtime: Runtime = field(default_factory=Runtime)
    checkpoints: Path | None = None
    """A folder in which the run keeps its state, and looks for it."""

    def __post_init__(self) -> None:
        if not (self.steps or self.minutes):
            raise InputError("Training has no end. Give a number of steps or minutes.")


@dataclass(frozen=True)
class Point:
    step: int
    seconds: float
    loss: float
    """On the samples that are watched and never trained on."""


@dataclass(frozen=True)
class Trained:
    model: Model
    curve: list[Point]
    kept_step: int
    """The step whose weights `model` has."""
    setup: dict[str, object]
    """What the run chose by itself."""
    checkpoint: Path | None
    """Left for the caller to delete, once the result is safe."""


def require_torch() -> None:
    if importlib.util.find_spec("torch") is None:
        raise InputError(
            "Training needs torch, which is not installed. "
            "In onnxprune's folder, run: pip install '.[recover]'"
        )
