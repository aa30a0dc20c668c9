"""`onnxprune run`: a chain of passes and gates."""

import dataclasses
from pathlib import Path

from onnxprune.commands.base import command
from onnxprune.commands.deliver import NOT_SETTINGS, deliver, missed, outcome_of
from onnxprune.commands.job import Job
from onnxprune.commands.pipeline.prepare import Step, blamed, prepare
from onnxprune.commands.pipeline.read import read_pipeline
from onnxprune.commands.pipeline.steps import State
from onnxprune.commands.recover import Course
from onnxprune.errors import GoalMissedError
from onnxprune.evaluation.scoring import metric_name
from onnxprune.files import check_writable
from onnxprune.graph.costs import count_macs, count_parameters
from onnxprune.graph.load import ModelSource
from onnxprune.options.prune import JobOptions
from onnxprune.options.recover import RecoverOptions
from onnxprune.options.run import RunOptions
from onnxprune.progress import log
from onnxprune.report.outcome import Outcome
from onnxprune.report.pipeline import PipelineOutcome, StepResult
from onnxprune.report.result import plain


@command(RunOptions)
def run(options: RunOptions) -> PipelineOutcome:
    """Run `pipeline` on `model`. With no `output`, the result is only `PipelineOutcome.model`."""
    pipeline = read_pipeline(options.pipeline).changed(options.set)
    if options.output is not None:
        check_writable(Path(options.output), pipeline.path)
    whole, steps = prepare(pipeline, options.model, options.stated())
    job = _job(options.model, whole, steps)
    for number, step in enumerate(steps, 1):
        with blamed(f"Step {number} ({step.name})"):
            if job.task:
                metric_name(step.options.metric, job.task)
    recorded = [
        {"pass": step.name} | {k: v for k, v in step.settings.items() if k not in NOT_SETTINGS}
        for step in steps
    ]
    outcome = PipelineOutcome(**vars(outcome_of(job, {"steps": recorded})))
    state = State(job, job.start, outcome)
    for number, step in enumerate(steps, 1):
        log.info("Step %d of %d: %s", number, len(steps), step.name)
        _take(step, state, f"Step {number} ({step.name})")
    is_converted = any(step.name == "precision" for step in steps)
    job.options = dataclasses.replace(whole, precision=None) if is_converted else whole

    def judge(measured: Outcome) -> None:
        for each in state.judges:
            each(measured)

    deliver(job, state.model, outcome, judge if state.judges else None)
    return outcome


def _job(model: ModelSource, whole: JobOptions, steps: list[Step]) -> Job:
    """Training takes far more samples than a cut, and the gates must hold out none of those."""
    for step in steps:
        if isinstance(step.options, RecoverOptions):
            job = Course(step.options).job
            job.options = whole
            return job
    return Job(model, whole)


def _take(step: Step, state: State, place: str) -> None:
    state.job.options = step.options
    state.outcome.steps.append(result := StepResult(step.name, plain(step.settings)))
    try:
        with blamed(place):
            step.act(state)
    except GoalMissedError as miss:
        raise missed(state.outcome, f"{place}: {miss}") from None
    finally:
        result.parameters, result.macs = count_parameters(state.model), count_macs(state.model)
