"""`--fps`, `--speedup` and `--latency-ms`."""

import numpy as np

from onnxprune.commands.baseline import Baseline
from onnxprune.commands.form import Form
from onnxprune.commands.goals.planner import Planner
from onnxprune.commands.steps.base import FinalCheck
from onnxprune.commands.timing import is_timed, stopwatch
from onnxprune.data.inputs import batch_size
from onnxprune.errors import GoalMissedError
from onnxprune.graph.model import Model
from onnxprune.options.prune import PruneOptions
from onnxprune.progress import log
from onnxprune.report.outcome import Outcome
from onnxprune.targets.latency.estimate import file_ms
from onnxprune.targets.target import Target

CORRECTIONS = 4
# A plan is taken once its speed lies this far above the goal, and no further.
TIMED, ESTIMATED = (1.01, 1.04), (1.0, 1.015)
# Two timings of one file differ by about this much, so less than it is no miss.
TIMING_NOISE = 0.03


def could_add_int8(target: Target) -> bool:
    on_boards = not target.includes_cpu and all("int8" in b.tflops for b in target.boards)
    return (target.is_cpu or on_boards) and target.precision != "int8"


class SpeedGoal:
    """Plans by the latency model, and moves its `limit` by as much as each timing disagrees."""

    def __init__(self, baseline: Baseline, options: PruneOptions, form: Form) -> None:
        self.baseline, self.options, self.form = baseline, options, form
        self._accepted = TIMED if is_timed(baseline) else ESTIMATED
        self._aim = float(np.mean(self._accepted))
        self.dense_ms = file_ms(baseline.dense, baseline.target, baseline.latency)
        self._frames = batch_size(baseline.dense)
        asked_ms = 1000 * self._frames / options.fps if options.fps else options.latency_ms
        self._wanted_ms = asked_ms or self.dense_ms / (options.speedup or 1)
        self.limit = self._wanted_ms / self._aim
        self.dense_fps = 1000 * self._frames / self.dense_ms
        self.wanted_speedup = self.dense_ms / self._wanted_ms

    def assured(self, speedup: float) -> float:
        """A goal for which a search would take a file of that speed-up, or a better one."""
        return speedup / self._accepted[1]

    def price(self, model: Model) -> float:
        return self.baseline.latency.predict(model)

    def is_met_by(self, model: Model) -> bool:
        return self._ratio(model, self.price(model)) >= self._accepted[0]

    def candidate(self, planner: Planner) -> np.ndarray:
        cost, tried = planner.milliseconds, dict[bytes, tuple[float, np.ndarray]]()
        for _ in range(CORRECTIONS):
            is_cut = cost(planner.space.whole)[0] > self.limit
            limit = max(self.limit, planner.least(cost)) if is_cut else self.limit
            if (candidate := planner.within(cost, limit)).tobytes() in tried:
                break
            ratio = self._ratio(planner.for_timing(candidate), float(cost(candidate)[0]))
            tried[candidate.tobytes()] = ratio, candidate
            if self._accepted[0] <= ratio <= self._accepted[1]:
                break
            log.info("The plan runs at %.0f%% of the speed asked for. Correcting it.", 100 * ratio)
        ratio, candidate = min(tried.values(), key=lambda t: (t[0] < 1, abs(t[0] - self._aim)))
        if ratio < 1 - TIMING_NOISE * is_timed(self.baseline):
            raise GoalMissedError(self._out_of_reach(self._wanted_ms / ratio))
        return candidate

    def check_reach(self, planner: Planner) -> None:
        """Refuses before anything is measured what not even the deepest cut would reach."""
        cost = planner.milliseconds
        if (
            cost(planner.space.whole)[0] > self.limit
            and (least := planner.least(cost)) > self.limit
        ):
            raise GoalMissedError(self._out_of_reach(self._wanted_ms * least / self.limit))

    @property
    def final_checks(self) -> tuple[FinalCheck, ...]:
        return (self._check,)

    def _ratio(self, model: Model, priced_ms: float) -> float:
        """The speed of the model's file, as a share of the speed asked for."""
        timed = stopwatch(self.baseline)(self.form.of(self.baseline, model, for_timing=True))
        ratio = self._share_reached(*timed)
        self.limit = priced_ms * ratio / self._aim
        return ratio

    def _share_reached(self, speedup: float, latency_ms: float) -> float:
        wanted = self.options.speedup
        return speedup / wanted if wanted else self._wanted_ms / latency_ms

    def _out_of_reach(self, least_ms: float) -> str:
        def speed(ms: float) -> str:
            return f"{1000 * self._frames / ms:.4g} fps" if self.options.fps else f"{ms:.3g} ms"

        levers = ["--reshape"] * (not (self.options.reshape or self.options.channels_only))
        levers += ["--precision int8"] * could_add_int8(self.baseline.target)
        return (
            f"{speed(self._wanted_ms)} on {self.baseline.target} is out of reach: the model runs "
            f"at {speed(self.dense_ms)}, and at {speed(least_ms)} "
            f"({self.dense_ms / least_ms:.2f}x) at its smallest. "
            f"Ask for less{', or allow ' * bool(levers)}{' and '.join(levers)}."
        )

    def _check(self, outcome: Outcome) -> None:
        baseline, before, after = self.baseline, outcome.before, outcome.after
        assert after
        timings = []
        if baseline.target.includes_cpu and outcome.cpu_speedup and after.cpu_latency_ms:
            timings.append(("this CPU", outcome.cpu_speedup, after.cpu_latency_ms))
        if before.board_latency_ms and (ms := after.board_latency_ms):
            timings.append(("the board", before.board_latency_ms / ms, ms))
        for where, *timed in timings:
            if (ratio := self._share_reached(*timed)) < 1 - TIMING_NOISE:
                raise GoalMissedError(
                    f"The result runs at {ratio:.0%} of the speed asked for on {where}. "
                    "Run again while nothing else does, or ask for less."
                )
        # A table holds for the size that was probed.
        is_tabled = baseline.latency.measured and not outcome.notes.get("input_size")
        if baseline.target.is_cpu and not timings:
            outcome.doubt("ONNX Runtime lacks one of the model's operators, so it was not timed.")
        elif not (baseline.target.is_cpu or baseline.board or is_tabled):
            outcome.doubt(
                f"The latency on {baseline.target} is an estimate. Measure it with --board, "
                "or with `onnxprune probe`."
            )
