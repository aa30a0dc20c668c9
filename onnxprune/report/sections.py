"""The sections of a report, for each kind of result."""

import datetime
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

from onnxprune.evaluation.retention import BASES
from onnxprune.notes import AlreadyMet, Levers
from onnxprune.options.gate import NO_GATE
from onnxprune.report.charts import bars
from onnxprune.report.deployment import Deployment
from onnxprune.report.document import Block, Section, Table, Verbatim
from onnxprune.report.notes import note_sections
from onnxprune.report.outcome import SIZE_HEADER, Outcome
from onnxprune.report.pictures import Pictures, gallery
from onnxprune.report.pipeline import PipelineOutcome
from onnxprune.report.result import Result
from onnxprune.report.sweep import SweepResult
from onnxprune.report.text import count

HEADLINES = {
    "met": "Done",
    "unverified": "Done, but unverified",
    "missed": "A goal or gate was missed",
    "refused": "The input was refused",
    "interrupted": "Interrupted",
    "crashed": "Stopped by an unexpected error",
}


class Ending(Protocol):
    """A `Report`, as the page and the summary that it saves see it."""

    command: str
    result: Result | None

    @property
    def verdict(self) -> str: ...
    @property
    def reason(self) -> str: ...
    @property
    def output(self) -> Path | None: ...
    @property
    def output_sha256(self) -> str | None: ...
    @property
    def is_about_a_model(self) -> bool: ...


def gist(result: Result | None) -> str:
    """What was saved and what it cost, to stand beside the verdict."""
    if not (isinstance(result, Outcome) and result.after and result.before.macs):
        return ""
    size = f"The result has {result.after.macs / result.before.macs:.0%} of the MACs"
    if speedup := result.speedup:
        size += f" and {speedup:.2f} times the speed"
    if not (kept := result.accuracy):
        return f"{size}, and its accuracy is unchecked."
    worst = kept.worst
    a_drop = "an estimated drop" if worst.basis == "estimate" else "a drop"
    return f"{size}, with {a_drop} of {worst.drop:.1f}% in {worst.metric}."


def sections_of(result: Result | None) -> Iterator[Section]:
    if isinstance(result, Outcome):
        yield from _outcome(result)
    elif isinstance(result, SweepResult):
        yield Section(
            "Points", [result.caption(), result.table(), result.plot(), *result.remarks()]
        )
        yield from note_sections(result.notes)
        yield _settings(result.settings, result.source_sha256)
    elif result:
        yield Section("Result", [Verbatim(result.summary())])


def _outcome(outcome: Outcome) -> Iterator[Section]:
    yield Section("At a glance", [Table([], list(_glance(outcome)), left=2)])
    yield Section("Before and after", list(_sizes(outcome)))
    for note in outcome.notes.of(Levers):
        yield Section(
            "What each kind of cut did", [Table(note.header, note.rows()), *note.unused_options]
        )
    if outcome.after or outcome.accuracy:
        yield from _accuracy(outcome)
    for deployment in outcome.notes.of(Deployment):
        if blocks := list(deployment.blocks()):
            yield Section("To deploy it", blocks)
    if isinstance(outcome, PipelineOutcome):
        yield Section("Steps", [outcome.step_table(), *map(Verbatim, outcome.checks())])
    if pictures := [each for note in outcome.notes.of(Pictures) for each in note.pictures]:
        words = "Held-out images: first those on which the models differ most, then ordinary ones."
        yield Section("Samples", [words, gallery(pictures)], is_detail=True)
    if outcome.layers:
        words = "Grey is before and blue is after. The times are modelled, and a layer that was "
        words += "removed has 0 channels."
        yield Section("Layers", [words, _layers(outcome)], is_detail=True)
    yield from note_sections(outcome.notes)
    yield _settings(outcome.settings, outcome.source_sha256)


def _glance(outcome: Outcome) -> Iterator[tuple[str, str]]:
    """All that a decision to ship rests on."""
    kept, in_memory = outcome.accuracy, "given in memory"
    yield "Model", outcome.source or in_memory
    if kept:
        checked = f"of {outcome.val}" if outcome.val else "that were held out"
        yield "Data", f"{outcome.data or in_memory}; checked on {kept.samples} samples {checked}"
    yield "Date", datetime.date.today().isoformat()
    yield "Target", outcome.measured_on or outcome.target or "none given"
    if rate := outcome.frame_rate():
        yield "Frame rate", f"{rate}, for the model alone"
    if kept:
        worst = kept.worst
        span = _span(worst.drop_low, worst.drop_high)
        loss = f"{worst.drop:.1f}% of the dense {worst.metric} (90% interval {span})"
        yield "Drop", f"{loss}, {BASES[worst.basis]}"
        is_open = outcome.drop_limit is None or outcome.drop_limit >= NO_GATE
        yield "Gate", "none" if is_open else f"a drop of at most {outcome.drop_limit:g}%"
    yield "Unchecked", "; ".join(_unchecked(outcome)) or "nothing that is known"


def _unchecked(outcome: Outcome) -> Iterator[str]:
    if not (kept := outcome.accuracy):
        yield "the accuracy"
    elif not kept.labelled:
        yield "the accuracy by labels"
    if kept and kept.unchecked_classes:
        yield f"{len(kept.unchecked_classes)} of the classes, which no sample shows"
    if kept and kept.blind_spot:
        yield kept.blind_spot
    if outcome.before.target_latency_ms and not outcome.before.board_latency_ms:
        yield "the engine's speed and outputs on the board"


def _sizes(outcome: Outcome) -> Iterator[Block]:
    yield Table(SIZE_HEADER, outcome.size_rows())
    yield from outcome.speed_lines()
    yield from (note.already_met for note in outcome.notes.of(AlreadyMet))


def _accuracy(outcome: Outcome) -> Iterator[Section]:
    if not (kept := outcome.accuracy):
        yield Section("Accuracy", ["Unchecked: there was no data. Do not deploy this untested."])
        return
    truth = "their labels" if kept.labelled else "the dense model's answers, for want of labels"
    scores = [f"{kept.dense:.3f}", f"{kept.pruned:.3f}"]
    title = kept.metric + ", against the dense model (not gated)" * kept.is_estimated
    plain = [title, *scores, f"{kept.drop:.1f}", _span(kept.drop_low, kept.drop_high)]
    rows = [
        [
            f"{each.metric}, {BASES[each.basis]}",
            "",
            "",
            f"{each.drop:.1f}",
            _span(each.drop_low, each.drop_high),
        ]
        for each in [kept.figure] * kept.is_estimated + kept.beside
    ]
    rows.insert(len(rows) if kept.is_estimated else 0, plain)
    if at := kept.at_threshold:
        for name in ("precision", "recall"):
            pair = (f"{getattr(at, side + name):.3f}" for side in ("dense_", ""))
            rows.append([f"{name} at confidence {at.conf:g}", *pair, "", ""])
    words = f"On {kept.samples} held-out samples, against {truth}."
    unchecked = [kept.unchecked_sentence()] if kept.unchecked_classes else []
    header = ["dense", "pruned", "drop %"]
    yield Section("Accuracy", [words, Table(["", *header, "90% interval"], rows), *unchecked])
    if kept.worst_classes:
        worst = [
            [c.name, c.count, f"{c.dense:.3f}", f"{c.pruned:.3f}", f"{c.drop:.1f}"]
            for c in kept.worst_classes
        ]
        yield Section(
            "Worst classes", [Table(["class", kept.worst_classes[0].unit, *header], worst)]
        )


def _layers(outcome: Outcome) -> Table:
    slowest = max(max(layer.latency_ms) for layer in outcome.layers)
    rows = [
        [
            layer.name,
            layer.operator,
            "{} → {}".format(*layer.channels),
            bars(*layer.channels, max(layer.channels)),
            " → ".join(map(count, layer.macs)),
            "{:.3f} → {:.3f}".format(*layer.latency_ms),
            bars(*layer.latency_ms, slowest),
        ]
        for layer in outcome.layers
    ]
    return Table(["layer", "operator", "channels", "", "MACs", "latency, ms", ""], rows, left=2)


def _settings(settings: dict[str, Any], source_sha256: str) -> Section:
    rows = [
        (name, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
        for name, value in ({"source_sha256": source_sha256} | settings).items()
    ]
    return Section("Settings", [Table(["name", "value"], rows, left=2)], is_detail=True)


def _span(low: float | None, high: float | None) -> str:
    return f"{low:.1f} to {high:.1f}"
