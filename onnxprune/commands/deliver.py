"""The one path from steps to a file: run them, save, measure the saved file, and judge it."""

import contextlib
import functools
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx

from onnxprune.commands.baseline import Baseline
from onnxprune.commands.deployment import deployment_of
from onnxprune.commands.form import for_target
from onnxprune.commands.pictures import sample_pictures
from onnxprune.commands.steps.base import FinalCheck, Step, StepResult
from onnxprune.commands.timing import BRIEF_SECONDS, JUDGED_SECONDS, cpu_timings
from onnxprune.data.inputs import batch_size
from onnxprune.errors import GoalMissedError
from onnxprune.evaluation.gate import rule
from onnxprune.files import scratch_folder, sha256_of, staged
from onnxprune.graph.costs import count_macs, count_parameters, node_macs
from onnxprune.graph.factor import reducer_name
from onnxprune.graph.layers import layers_of
from onnxprune.graph.load import load
from onnxprune.graph.model import Model
from onnxprune.graph.save import verify, write
from onnxprune.graph.zeros import count_zeros
from onnxprune.options.base import StrPath
from onnxprune.options.prune import JobOptions
from onnxprune.report.outcome import LayerChange, Outcome, Size
from onnxprune.report.pictures import Pictures
from onnxprune.report.result import plain
from onnxprune.targets.board.jobs import EngineBuildError
from onnxprune.targets.latency.estimate import estimate, file_ms, orin_speedup
from onnxprune.targets.latency.kernels import kernels
from onnxprune.version import __version__

# They say where files are or how fast to work, and would make equal results differ.
NOT_SETTINGS = {"model", "output", "data", "val", "report", "plan", "save_plan", "latency_table"}
NOT_SETTINGS |= {"teacher", "pruned", "pipeline", "threads", "max_memory", "provider", "board"}
NOT_SETTINGS |= {"larger_teacher"}


def outcome_of(baseline: Baseline, options: JobOptions, chosen: Mapping[str, Any]) -> Outcome:
    """What is known before there is a result. `chosen` are settings that `options` left open."""
    given = {
        name: getattr(value, "__name__", "custom") if callable(value) else value
        for name, value in vars(options).items()
        if name not in NOT_SETTINGS
        and value not in (None, (), [])
        and (name, value) != ("reshape", False)
    }
    file_bytes = sum(file.stat().st_size for file in baseline.dense.files) or None
    before = _size(baseline, baseline.dense, file_bytes)
    outcome = Outcome("met", "", baseline.source_sha256, plain({**given, **chosen}), before)
    outcome.target = str(baseline.target) if baseline.has_target else None
    outcome.task = baseline.scorer.task.name if baseline.scorer else None
    outcome.source, outcome.data = _name_of(baseline.source), _name_of(options.data)
    outcome.val, outcome.drop_limit = _name_of(options.val), options.drop_limit
    outcome.frames_per_run = batch_size(baseline.dense)
    return outcome


def _name_of(source: object) -> str | None:
    """Without the folders above it, which a report that is passed on should not give away."""
    return Path(source).absolute().name if isinstance(source, str | os.PathLike) else None


def perform(
    baseline: Baseline, step: Step, outcome: Outcome, model: Model | None = None
) -> StepResult:
    """Run `step`, on the baseline's model by default, and note in `outcome` how far it got."""
    try:
        result = step.run(baseline, model or baseline.start)
    except GoalMissedError as miss:
        if miss.result:
            outcome.record(miss.result.notes, miss.result.rows)
            outcome.accuracy = miss.result.accuracy
        raise _missed(outcome, str(miss)) from None
    outcome.record(result.notes, result.rows)
    return result


def deliver(
    baseline: Baseline, result: StepResult, outcome: Outcome, output: StrPath | None
) -> Outcome:
    """Fill in `outcome` from the saved file. Raises GoalMissedError in place of writing it."""
    options, scorer = baseline.options, baseline.scorer
    outcome.layers = _layer_changes(baseline, result.model)
    model = for_target(
        baseline, result.model.copy(), None if result.is_converted else options.precision
    )
    _stamp(model, outcome)
    with _draft(output) as draft:
        file_bytes = write(model, draft, came_apart=len(baseline.dense.files) > 1)
        verify(model, draft, baseline.runtime)
        saved = load(draft, model.input_shapes)
        outcome.after = _size(baseline, saved, file_bytes)
        pictures, answers = [], None
        if scorer:
            answers = scorer.predict(saved)
            outcome.accuracy = scorer.retention(answers, options)
            pictures = sample_pictures(scorer, answers)
        outcome.notes.add(Pictures(pictures))
        seconds = (
            JUDGED_SECONDS
            if result.final_checks and baseline.target.includes_cpu
            else BRIEF_SECONDS
            if scorer
            else 0
        )
        if timings := cpu_timings(baseline, saved, draft, seconds):
            dense, new = timings
            outcome.before.cpu_latency_ms = dense.median_ms
            outcome.after.cpu_latency_ms = new.median_ms
            outcome.cpu_speedup, outcome.cpu_speedup_interval = new.speedup, new.speedup_interval
        if not baseline.has_target and (outcome.after.macs != outcome.before.macs or scorer):
            outcome.orin_speedup = orin_speedup(baseline.dense, saved)
        on_board = [functools.partial(_on_the_board, baseline, saved)] * bool(baseline.board)
        _judge(outcome, options, [*on_board, *result.final_checks])
        digest = sha256_of([draft])
        outcome.notes.add(deployment_of(baseline, saved, answers, Path(output) if output else None))
    outcome.model = saved
    if output is not None:
        outcome.output, outcome.output_sha256 = Path(output), digest
    for path in result.checkpoints:
        path.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            path.parent.rmdir()
    return outcome


def _judge(outcome: Outcome, gates: JobOptions, checks: Sequence[FinalCheck]) -> None:
    ruling = rule(outcome.accuracy, gates)
    if ruling.verdict == "missed":
        raise _missed(outcome, ruling.reason)
    outcome.verdict, outcome.reason = ruling.verdict, ruling.reason
    try:
        for check in checks:
            check(outcome)
    except GoalMissedError as miss:
        raise _missed(outcome, str(miss)) from None


def _missed(outcome: Outcome, reason: str) -> GoalMissedError:
    outcome.verdict, outcome.reason = "missed", reason
    return GoalMissedError(reason, outcome)


@contextlib.contextmanager
def _draft(output: StrPath | None) -> Iterator[Path]:
    with contextlib.ExitStack() as stack:
        path = stack.enter_context(scratch_folder()) / "model.onnx" if output is None else output
        yield stack.enter_context(staged(Path(path)))


def _stamp(model: Model, outcome: Outcome) -> None:
    stamp = {
        "onnxprune_version": __version__,
        "onnxprune_source_sha256": outcome.source_sha256,
        "onnxprune_settings": json.dumps(outcome.settings, sort_keys=True),
    }
    onnx.helper.set_model_props(model.header, model.metadata | stamp)


def _size(baseline: Baseline, model: Model, file_bytes: int | None) -> Size:
    """The file is priced as what it is, whatever precision was asked for."""
    size = Size(count_parameters(model), count_macs(model), count_zeros(model).sparsity, file_bytes)
    if not (target := baseline.target).is_cpu:
        size.target_latency_ms = file_ms(model, target, baseline.latency)
        if not baseline.latency.measured:
            found = estimate(model, target.slowest, target.precision)
            size.target_latency_range = found.low_ms, found.high_ms
    return size


def _on_the_board(baseline: Baseline, saved: Model, outcome: Outcome) -> None:
    assert baseline.board and outcome.after
    try:
        run = baseline.engine_of(saved)
    except EngineBuildError as failure:
        raise GoalMissedError(f"The result does not build on the board. {failure}") from None
    outcome.measured_on = str(baseline.board.facts)
    outcome.before.board_latency_ms = baseline.dense_engine.timing.median_ms
    outcome.after.board_latency_ms = run.timing.median_ms
    if run.wrong_outputs:
        raise GoalMissedError(
            f"On the board, the engine's output {run.wrong_outputs[0]!r} differs from ONNX "
            "Runtime's. Try a wider --precision, and `onnxprune check --board` on the dense model."
        )
    if not run.outputs:
        outcome.doubt("ONNX Runtime cannot run the model, so the engine's outputs are unchecked.")


def _layer_changes(baseline: Baseline, model: Model) -> list[LayerChange]:
    latency = baseline.prices

    def rows(which: Model) -> dict[str, tuple[int, int, float]]:
        times = {kernel.name: float(latency.kernel_ms(kernel)) for kernel in kernels(which)}
        return {
            layer.name: (layer.out_channels, node_macs(layer.node), times.get(layer.name, 0.0))
            for layer in layers_of(which)
        }

    before, after, changes = rows(baseline.dense), rows(model), []
    for layer in layers_of(baseline.dense):
        # A split layer stands for both of its halves.
        parts = [after[name] for name in (layer.name, reducer_name(layer)) if name in after]
        width, macs, time = before[layer.name]
        changes.append(
            LayerChange(
                layer.name,
                layer.node.op,
                (width, parts[0][0] if parts else 0),
                (macs, sum(part[1] for part in parts)),
                (time, sum(part[2] for part in parts)),
            )
        )
    return changes
