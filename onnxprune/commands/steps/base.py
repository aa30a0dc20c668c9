"""A step takes the baseline and a model, and gives a typed result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from onnxprune.commands.baseline import Baseline
from onnxprune.cuts.plan import Plan
from onnxprune.errors import GoalMissedError
from onnxprune.evaluation.retention import Retention
from onnxprune.graph.model import Model
from onnxprune.notes import Note
from onnxprune.report.outcome import Outcome
from onnxprune.report.pipeline import StepRow
from onnxprune.report.result import Result

# Of the saved file, once it is measured. It may lower the verdict, or raise GoalMissedError.
FinalCheck = Callable[[Outcome], None]


@dataclass(frozen=True)
class StepResult:
    """A step that misses raises GoalMissedError, with what it has of this as the `result`."""

    model: Model
    notes: tuple[Note, ...] = ()
    final_checks: tuple[FinalCheck, ...] = ()
    rows: tuple[StepRow, ...] = ()
    checkpoints: tuple[Path, ...] = ()
    """To delete once the result is safe."""
    is_converted: bool = False
    """Whether the model has the target's precision already."""
    plan: Plan | None = None
    accuracy: Retention | None = None
    check: Result | None = None

    def then(self, later: "StepResult") -> "StepResult":
        """Of both steps in turn. The last three fields speak of the later one's model alone."""
        return replace(
            later,
            notes=self.notes + later.notes,
            final_checks=self.final_checks + later.final_checks,
            rows=self.rows + later.rows,
            checkpoints=self.checkpoints + later.checkpoints,
            is_converted=self.is_converted or later.is_converted,
        )


class Step:
    """Its constructor refuses what it can from the options alone, before any work."""

    label_weights: Sequence[float | None] = ()
    """What each of its trainings asks for. A step that trains needs more samples, and floats."""
    changes_layers = True
    """If so, the steps before it must leave the model in floats and at its own size."""
    is_last = True
    """Whether no later step changes layers. A `StepChain` sets it."""

    def run(self, baseline: Baseline, model: Model) -> StepResult:
        raise NotImplementedError


class StepChain(Step):
    def __init__(self, steps: Sequence[Step]) -> None:
        self.steps = steps
        self.label_weights = [weight for step in steps for weight in step.label_weights]
        for index, step in enumerate(steps):
            step.is_last = not any(later.changes_layers for later in steps[index + 1 :])

    def run(self, baseline: Baseline, model: Model) -> StepResult:
        result = StepResult(model)
        for step in self.steps:
            try:
                result = result.then(step.run(baseline, result.model))
            except GoalMissedError as miss:
                reached = result.then(miss.result or StepResult(result.model))
                raise GoalMissedError(str(miss), reached) from None
        return result
