"""The result of a command that writes a model."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onnxprune.evaluation.gate import Verdict
from onnxprune.evaluation.retention import Retention
from onnxprune.graph.model import Model
from onnxprune.notes import AlreadyMet, Levers, Note, Notes
from onnxprune.report.deployment import Deployment
from onnxprune.report.result import Result
from onnxprune.report.text import count, printable, table

SIZE_HEADER = ["", "before", "after", "ratio"]
MEASURES: dict[str, tuple[str, Callable[[float], str]]] = {
    "parameters": ("Parameters", count),
    "macs": ("MACs", count),
    "file_bytes": ("File size", lambda size: count(size, "B")),
    "sparsity": ("Zero weights", "{:.1%}".format),
    "cpu_latency_ms": ("Latency, measured on this CPU", "{:.3g} ms".format),
    "target_latency_ms": ("Latency, modelled for the target", "{:.3g} ms".format),
    "board_latency_ms": ("Latency, measured on the board", "{:.3g} ms".format),
}
RATES = {
    "board_latency_ms": "measured on the board",
    "target_latency_ms": "estimated for the target",
    "cpu_latency_ms": "measured on this CPU",
}
TABLED = "from timings of the board"
TABLED_AT_ANOTHER_SIZE = "estimated from timings of the board at another input size"


@dataclass
class Size:
    parameters: int
    macs: int
    sparsity: float
    """The share of the layers' weights that are zero."""
    file_bytes: int | None = None
    cpu_latency_ms: float | None = None
    """Measured on this machine."""
    target_latency_ms: float | None = None
    """From the latency model of a Jetson target."""
    target_latency_range: tuple[float, float] | None = None
    """Where that is an estimate, what the true time may be."""
    board_latency_ms: float | None = None


@dataclass
class LayerChange:
    """Each pair is before and after. A layer that was removed has 0 after."""

    name: str
    operator: str
    channels: tuple[int, int]
    macs: tuple[int, int]
    latency_ms: tuple[float, float]
    """From the target's latency model; a roofline estimate unless the run measured one."""


@dataclass
class Outcome(Result):
    verdict: Verdict
    reason: str
    """Why the verdict is not "met", else empty."""
    source_sha256: str
    settings: dict[str, Any]
    before: Size
    after: Size | None = None
    output: Path | None = None
    output_sha256: str | None = None
    cpu_speedup: float | None = None
    cpu_speedup_interval: tuple[float, float] | None = None
    target: str | None = None
    task: str | None = None
    accuracy: Retention | None = None
    """On held-out samples; None when there was no data."""
    layers: list[LayerChange] = field(default_factory=list)
    notes: Notes = field(default_factory=Notes)
    """What the method found on the way, such as sensitivity curves and frozen groups."""
    measured_on: str | None = None
    """The module, software, power mode and clocks of `--board`."""
    orin_speedup: float | None = None
    """With no target: an estimate of what the result would gain on an Orin Nano."""
    source: str | None = None
    """The name of the given file, as `data` and `val` are names too."""
    data: str | None = None
    val: str | None = None
    drop_limit: float | None = None
    """The gate, in percent of the dense score."""
    frames_per_run: int = 1
    model: Model | None = field(default=None, repr=False)

    def doubt(self, reason: str) -> None:
        self.verdict, self.reason = "unverified", f"{self.reason} {reason}".strip()

    def record(self, notes: Sequence[Note], rows: Sequence[Any]) -> None:
        """What the steps found. Only a pipeline has `rows`."""
        self.notes.add(*notes)

    def summary(self) -> str:
        parts = (
            ["\n".join([table(SIZE_HEADER, self.size_rows()), *self.speed_lines()])]
            if self.after
            else []
        )
        parts += [note.already_met for note in self.notes.of(AlreadyMet)]
        for note in self.notes.of(Levers):
            parts.append("\n".join([table(note.header, note.rows()), *note.unused_options]))
        if self.accuracy:
            parts.append(self.accuracy.summary())
        elif self.after:
            parts.append("Accuracy is unchecked: there was no data. Do not deploy this untested.")
        for deployment in self.notes.of(Deployment):
            commands = (f"Build it with: {printable(c)}" for c in deployment.trtexec.values())
            parts += filter(None, ["\n".join([*deployment.sentences(), *commands])])
        written = (
            f"Wrote {printable(str(self.output))}." if self.output else "No model was written."
        )
        verdict = " ".join(filter(None, (f"Verdict: {self.verdict}.", self.reason, written)))
        return "\n\n".join([*parts, verdict])

    def size_rows(self) -> list[list[str]]:
        """Under `SIZE_HEADER`."""
        rows = []
        for name, (label, shown) in MEASURES.items():
            old, new = getattr(self.before, name), getattr(self.after, name, None)
            if old is not None and (name != "sparsity" or max(old, new or 0) >= 0.005):
                ratio = f"{new / old:.3f}" if old and new and name != "sparsity" else ""
                rows.append([label, shown(old), "" if new is None else shown(new), ratio])
        return rows

    @property
    def speedup(self) -> float | None:
        """By the most direct figure that there is for the target."""
        return next((old / new for old, new, _ in self._latencies()), None)

    def frame_rate(self) -> str | None:
        for old, new, how in self._latencies():
            before, after = (f"{1000 * self.frames_per_run / ms:,.1f}" for ms in (old, new))
            return f"from {before} to {after} frames a second ({old / new:.2f}x), {how}"
        return None

    def _latencies(self) -> Iterator[tuple[float, float, str]]:
        for name, how in RATES.items():
            old, new = getattr(self.before, name), getattr(self.after, name, None)
            if name == "target_latency_ms" and not self.before.target_latency_range:
                how = TABLED_AT_ANOTHER_SIZE if self.notes.get("input_size") else TABLED
            if old and new:
                yield old, new, how

    def speed_lines(self) -> list[str]:
        lines = [f"The model alone goes {rate}." for rate in [self.frame_rate()] if rate]
        if self.cpu_speedup and self.cpu_speedup_interval:
            low, high = self.cpu_speedup_interval
            lines.append(
                f"Speed-up on this CPU: {self.cpu_speedup:.2f}x ({low:.2f} to {high:.2f})."
            )
        if self.after and self.after.target_latency_range:
            low, high = self.after.target_latency_range
            lines.append(
                f"The estimate for {self.target} lies between {low:.3g} and {high:.3g} ms."
            )
        if self.measured_on:
            lines.append(f"The board is {printable(self.measured_on)}.")
        if self.orin_speedup:
            lines.append(
                "This was planned for a CPU. On an Orin Nano it would run at an estimated "
                f"{self.orin_speedup:.2f}x; give --target orin-nano to plan for one."
            )
        return lines
