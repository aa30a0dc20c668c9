"""Checking a whole pipeline, before any of it runs."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from onnxprune.commands.baseline import Baseline
from onnxprune.commands.pipeline.read import Pipeline, Settings
from onnxprune.commands.pipeline.settings import check_keys, option_values, pass_arguments
from onnxprune.commands.steps.base import Step, StepResult
from onnxprune.commands.steps.plain import (
    CheckStep,
    CheckStepOptions,
    GateStep,
    PassStep,
    PrecisionStep,
)
from onnxprune.commands.steps.prune import PruneStep
from onnxprune.commands.steps.sparsify import SparsifyStep
from onnxprune.commands.steps.train import Course, TrainingPass
from onnxprune.errors import GoalMissedError, InputError, unknown_name
from onnxprune.graph.costs import count_macs, count_parameters
from onnxprune.graph.load import ModelSource
from onnxprune.graph.model import Model
from onnxprune.options.prune import GOALS, JobOptions, PruneOptions
from onnxprune.options.recover import RecoverOptions
from onnxprune.options.sparsify import SparsifyOptions
from onnxprune.passes.registry import PASSES
from onnxprune.progress import log
from onnxprune.report.pipeline import StepRow
from onnxprune.report.result import plain

JOB_OPTIONS = [field.name for field in dataclasses.fields(JobOptions)]
# They belong to one run on one machine, not in a file that is shared.
COMMAND_LINE_ONLY = ("output", "report", "provider", "threads")
# These passes are short for a precision step.
CONVERSIONS = ("fp16", "int8")
TRAINING_SETTINGS = ("minutes", "steps", "label_weight", "batch", "device")

# The options that name a model, which in a pipeline is the one that it was given.
MODELS = ("model", "pruned", "teacher")


def _own_fields(options_type: type) -> list[str]:
    others = {*MODELS, "save_plan", *JOB_OPTIONS}
    return [field.name for field in dataclasses.fields(options_type) if field.name not in others]


# By name: the type of its options, the settings that a file may give, and what makes the step.
STEPS: dict[str, tuple[type, list[str], Callable[[Any], Step]]] = {
    "prune": (PruneOptions, [*_own_fields(PruneOptions), "max_drop"], PruneStep),
    "sparsify": (SparsifyOptions, _own_fields(SparsifyOptions), SparsifyStep),
    "recover": (RecoverOptions, _own_fields(RecoverOptions), lambda own: Course(own).steps()),
    "precision": (JobOptions, ["precision"], PrecisionStep),
    "gate": (JobOptions, ["max_drop", "max_class_drop", "metric", "conf"], GateStep),
    "check": (CheckStepOptions, ["dla"], CheckStep),
}


class NamedStep(Step):
    """A step as a pipeline lists it: errors name it, and it has a row in the report."""

    def __init__(
        self, number: int, name: str, settings: Settings, options: JobOptions, step: Step
    ) -> None:
        self.name, self.settings, self.options, self._step = name, settings, options, step
        self.place, self.label_weights = f"Step {number} ({name})", step.label_weights
        self.changes_layers = step.changes_layers

    def run(self, baseline: Baseline, model: Model) -> StepResult:
        log.info("%s", self.place)
        self._step.is_last = self.is_last
        try:
            with blamed(self.place):
                return self._with_row(self._step.run(baseline, model))
        except GoalMissedError as miss:
            reached = self._with_row(miss.result or StepResult(model))
            raise GoalMissedError(f"{self.place}: {miss}", reached) from None

    def _with_row(self, result: StepResult) -> StepResult:
        sizes = count_parameters(result.model), count_macs(result.model)
        row = StepRow(self.name, plain(self.settings), *sizes, result.accuracy, result.check)
        return dataclasses.replace(result, rows=(row,))


def prepare(
    pipeline: Pipeline, model: ModelSource, stated: Settings
) -> tuple[JobOptions, list[NamedStep]]:
    """The options of the whole run, with `stated` over the file's, and its steps."""
    listed = [
        ("precision", {"precision": name} | settings) if name in CONVERSIONS else (name, settings)
        for name, settings in pipeline.steps
    ]
    shared = _shared(pipeline, stated)
    converts = next((i for i, (name, _) in enumerate(listed) if name == "precision"), None)
    if converts is not None:
        # Earlier steps plan for it too: INT8 wants other widths than FP16.
        with blamed(_place(pipeline, converts)):
            own = option_values(JobOptions, ["precision"], listed[converts][1], Path())
            shared |= {} if "precision" in stated else own
            if precision := JobOptions(**shared).precision:
                listed[converts] = ("precision", {"precision": precision})
    steps: list[NamedStep] = []
    for index, (name, settings) in enumerate(listed):
        is_later = converts is not None and index > converts
        as_it_stands = is_later or (converts is not None and name in ("gate", "check"))
        inherited = shared | dict.fromkeys(MODELS, model)
        inherited |= {"precision": None} if as_it_stands else {}
        with blamed(_place(pipeline, index)):
            parts = _step(name, settings, inherited, pipeline.path.parent)
            steps.append(NamedStep(index + 1, name, *parts))
            if is_later and (name == "precision" or steps[-1].label_weights):
                raise InputError("An earlier step has set the precision. Do that once, afterwards.")
    return JobOptions(**shared), steps


@contextlib.contextmanager
def blamed(place: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from error


def _place(pipeline: Pipeline, index: int) -> str:
    return f"{pipeline.path}, step {index + 1} ({pipeline.steps[index][0]})"


def _shared(pipeline: Pipeline, stated: Settings) -> Settings:
    with blamed(f"{pipeline.path}, [options]"):
        if misplaced := [key for key in COMMAND_LINE_ONLY if key in pipeline.options]:
            raise InputError(f"{misplaced[0]!r} belongs to one run. Give it on the command line.")
        shared = option_values(JobOptions, JOB_OPTIONS, pipeline.options, pipeline.path.parent)
        JobOptions(**shared)
    return shared | {key: stated[key] for key in stated.keys() & JOB_OPTIONS}


def _step(
    name: str, settings: Settings, inherited: Settings, folder: Path
) -> tuple[Settings, JobOptions, Step]:
    if name in STEPS:
        options_type, allowed, make = STEPS[name]
        own = option_values(options_type, allowed, settings, folder)
        if name == "prune" and "max_drop" in own and own.keys() & set(GOALS):
            raise InputError("It has two goals. Move max_drop to a gate step or to [options].")
        options = _options(options_type, inherited | own)
        return {key: getattr(options, key) for key in own}, options, make(options)
    if (function := PASSES.get(name)) is None:
        raise unknown_name("pass", name, [*STEPS, *PASSES.names()])
    return _pass_step(function, settings, inherited)


def _pass_step(
    function: Callable[..., Model], settings: Settings, inherited: Settings
) -> tuple[Settings, JobOptions, Step]:
    """After the model, a pass takes settings and, if it trains, a `config` and a `teacher`."""
    parameters = dict(list(inspect.signature(function, eval_str=True).parameters.items())[1:])
    trains, is_taught = (bool(parameters.pop(key, None)) for key in ("config", "teacher"))
    check_keys(settings, [*parameters, *TRAINING_SETTINGS * trains])
    arguments = pass_arguments(parameters, {k: v for k, v in settings.items() if k in parameters})
    rest = {key: value for key, value in settings.items() if key not in parameters}
    training = option_values(RecoverOptions, TRAINING_SETTINGS, rest, Path())
    options = _options(RecoverOptions if trains else JobOptions, inherited | training)
    step = (
        TrainingPass(options, function, arguments, is_taught)
        if trains
        else PassStep(function, arguments)
    )
    return arguments | {key: getattr(options, key) for key in training}, options, step


def _options(options_type: type, values: Settings) -> Any:
    names = {field.name for field in dataclasses.fields(options_type)}
    return options_type(**{key: value for key, value in values.items() if key in names})
