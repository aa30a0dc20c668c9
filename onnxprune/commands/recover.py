"""`onnxprune recover`."""

import contextlib
from pathlib import Path

from onnxprune.commands.base import command
from onnxprune.commands.baseline import Baseline
from onnxprune.commands.deliver import deliver, outcome_of, perform
from onnxprune.commands.steps.train import Course
from onnxprune.errors import InputError
from onnxprune.graph.load import load
from onnxprune.graph.model import Model
from onnxprune.graph.resize import ResizeError, input_size, resized
from onnxprune.options.recover import RecoverOptions
from onnxprune.report.outcome import Outcome


@command(RecoverOptions)
def recover(options: RecoverOptions) -> Outcome:
    """Train `pruned`, a path or a proto. With no `output`, the result is only `Outcome.model`."""
    checkpoints = None if options.output is None else Path(f"{options.output}.checkpoints")
    steps = (course := Course(options, checkpoints)).steps()
    teacher = options.pruned if options.teacher is None else options.teacher
    with Baseline.opened(teacher, options, steps.label_weights) as baseline:
        student = None if options.teacher is None else _student(options, baseline.dense)
        course.teaching(baseline)  # Refuses a wrong --larger-teacher before any cut.
        minutes = options.total_minutes
        outcome = outcome_of(baseline, options, {"minutes": minutes} if minutes else {})
        return deliver(
            baseline, perform(baseline, steps, outcome, student), outcome, options.output
        )


def _student(options: RecoverOptions, dense: Model) -> Model:
    model = load(options.pruned)
    if _interface(model) == _interface(dense):
        is_settled = model.input_shapes == dense.input_shapes
        return model if is_settled else load(options.pruned, dense.input_shapes)
    with contextlib.suppress(ResizeError):
        if _interface(resized(dense, *input_size(model))) == _interface(model):
            return model
    raise InputError(
        "The model and its teacher take different inputs. "
        "Give the model that this one was pruned from as --teacher."
    )


def _interface(model: Model) -> list[object]:
    return [(port.name, port.declared) for port in model.inputs]
