"""`--speedup` and `--latency-ms`."""

import tempfile
from pathlib import Path

import numpy as np

from onnxprune.commands.deliver import JUDGED_SECONDS, Judge, cpu_timings, missed
from onnxprune.commands.goals.size import smallest
from onnxprune.commands.job import Job
from onnxprune.graph.save import write
from onnxprune.options.prune import PruneOptions
from onnxprune.passes.prune import Pruner
from onnxprune.progress import log
from onnxprune.report.outcome import Outcome

CORRECTIONS = 4
# A plan is taken once its measured speed lies this far above the goal, and no further.
ACCEPTED = (1.01, 1.04)
# Two timings of one file differ by about this much, so less than it is no miss.
TIMING_NOISE = 0.03


def counts_for_speed(
    job: Job, pruner: Pruner, options: PruneOptions, outcome: Outcome
) -> np.ndarray:
    cost = pruner.costs.latency(job.latency, pruner.branches)
    dense_ms, least_ms = job.latency.predict(job.dense), smallest(pruner, cost)
    limit = options.latency_ms or dense_ms / (options.speedup or 1)
    if least_ms > limit:
        raise missed(
            outcome,
            f"{limit:.3g} ms on {job.target} is out of reach: the model takes {dense_ms:.3g} ms, "
            f"and {least_ms:.3g} ms ({dense_ms / least_ms:.2f}x) with every layer at its "
            "narrowest. Ask for less, or export it with a smaller input.",
        )
    if not job.target.is_cpu or options.latency_table:
        return pruner.allocate(cost, limit)
    tried = []
    for _ in range(CORRECTIONS):
        counts = pruner.allocate(cost, limit / np.mean(ACCEPTED))
        ratio = _measured_over_wanted(job, pruner, counts, options)
        tried.append((ratio, counts))
        if ACCEPTED[0] <= ratio <= ACCEPTED[1] or (ratio > 1 and limit >= dense_ms):
            break
        log.info("The plan runs at %.0f%% of the speed asked for. Correcting it.", 100 * ratio)
        limit = max(limit * ratio / np.mean(ACCEPTED), least_ms)
    return min(tried, key=lambda trial: (trial[0] < 1, abs(trial[0] - 1)))[1]


def _measured_over_wanted(
    job: Job, pruner: Pruner, counts: np.ndarray, options: PruneOptions
) -> float:
    """Speed does not depend on the weights, so the plain cut is timed."""
    with tempfile.TemporaryDirectory(prefix="onnxprune-") as scratch:
        write(
            pruner.build(pruner.select(counts), repaired=False), path := Path(scratch) / "cut.onnx"
        )
        timings = cpu_timings(job, path, JUDGED_SECONDS)
    return _speed_ratio(options, timings[1].speedup, timings[1].median_ms) if timings else 1.0


def _speed_ratio(options: PruneOptions, speedup: float, latency_ms: float) -> float:
    return (
        options.latency_ms / latency_ms if options.latency_ms else speedup / (options.speedup or 1)
    )


def speed_judge(job: Job, options: PruneOptions) -> Judge:
    def judge(outcome: Outcome) -> None:
        latency_ms = outcome.after.cpu_latency_ms if outcome.after else None
        if job.target.includes_cpu and outcome.cpu_speedup and latency_ms:
            ratio = _speed_ratio(options, outcome.cpu_speedup, latency_ms)
            if ratio < 1 - TIMING_NOISE:
                raise missed(
                    outcome,
                    f"The result runs at {ratio:.0%} of the speed asked for on this CPU. "
                    "Run again on an idle machine, or ask for less.",
                )
        if job.target.is_cpu and latency_ms is None:
            outcome.verdict = "unverified"
            outcome.reason = "ONNX Runtime lacks one of the model's operators, so it was not timed."
        elif not job.latency.measured:
            outcome.verdict = "unverified"
            outcome.reason = (
                f"The latency on {job.target} is an estimate. "
                "Measure the board with `onnxprune probe` and give --latency-table."
            )

    return judge
