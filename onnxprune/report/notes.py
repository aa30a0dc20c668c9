"""Sections for what a method found on the way, from an outcome's `notes`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from onnxprune.report.charts import SMALL, Point, bars, line_chart
from onnxprune.report.document import Block, Section, Table, element
from onnxprune.report.outcome import LayerChange

Notes = Mapping[str, Any]


def note_sections(notes: Notes, layers: Sequence[LayerChange]) -> Iterator[Section]:
    kept = {layer.name: layer.channels[1] / (layer.channels[0] or 1) for layer in layers}
    for key, title, blocks in (
        ("dropped_blocks", "Removed blocks", _dropped(notes)),
        ("split_layers", "Split layers", _split(notes)),
        ("cropped_kernels", "Cropped kernels", _cropped(notes)),
        ("kept_tokens", "Dropped tokens", _tokens(notes)),
        ("search", "Search for the deepest cut", _search(notes)),
        ("curve", "Training", _recovery(notes)),
        ("sensitivity", "Sensitivity", _sensitivity(notes, kept)),
        ("redundancy", "Redundancy", _redundancy(notes)),
        ("bmi_profile", "BMI profile", _bmi(notes)),
        ("frozen", "Frozen groups", _frozen(notes)),
    ):
        if notes.get(key):
            yield Section(title, list(blocks), is_detail=True)


def _dropped(notes: Notes) -> Iterator[Block]:
    yield Table(["residual branch that ended at"], [[join] for join in notes["dropped_blocks"]])


def _split(notes: Notes) -> Iterator[Block]:
    yield "Each became two thinner layers, with this many channels between them."
    yield Table(["layer", "rank"], list(notes["split_layers"].items()))


def _cropped(notes: Notes) -> Iterator[Block]:
    yield Table(["layer", "side kept"], list(notes["cropped_kernels"].items()))


def _tokens(notes: Notes) -> Iterator[Block]:
    yield Table(["after", "tokens kept"], list(notes["kept_tokens"].items()))


def _search(notes: Notes) -> Iterator[Block]:
    rows = [
        [number, f"{trial['kept']:.3f}", f"{trial['share_of_allowed_drop']:.0%}"]
        for number, trial in enumerate(notes["search"], 1)
    ]
    yield Table(["trial", "share of the cost kept", "share of the allowed drop used"], rows)


def _recovery(notes: Notes) -> Iterator[Block]:
    yield "The loss on samples that are never trained on. A red dot marks the weights kept."
    charts = []
    for number, training in enumerate(notes["trainings"]):
        kept_step = training["kept_step"] if training.get("kept", True) else 0
        points = [
            Point(point["step"], point["loss"], marked=point["step"] == kept_step)
            for point in notes["curve"]
            if point["training"] == number
        ]
        charts.append(line_chart(f"{number + 1}. {training['kind']}", "step", "loss", points))
    yield element("div", *charts, class_="charts")


def _sensitivity(notes: Notes, kept: Mapping[str, float]) -> Iterator[Block]:
    yield (
        "The damage to the task from narrowing each group alone, in percent of the most that any "
        "group does. Groups with only one legal width are left out."
        + (" A red dot marks the choice." if kept else "")
    )
    curves = {name: c for name, c in notes["sensitivity"].items() if len(c["kept"]) > 1}
    worst = max((max(curve["damage"]) for curve in curves.values()), default=0) or 1
    ranks = {f"{name} (rank)": rank for name, rank in notes.get("split_layers", {}).items()}
    ranks |= {f"{name} (kernel)": side for name, side in notes.get("cropped_kernels", {}).items()}
    charts = []
    for name, curve in curves.items():
        chosen = ranks.get(name) or round(kept.get(name, -1) * max(curve["kept"]))
        points = [
            Point(width, 100 * damage / worst, marked=width == chosen)
            for width, damage in zip(curve["kept"], curve["damage"], strict=True)
        ]
        charts.append(line_chart(name, "units kept", "damage, %", points, SMALL))
    yield element("div", *charts, class_="charts")


def _redundancy(notes: Notes) -> Iterator[Block]:
    yield "The error from narrowing each group alone. Redundancy is the area above the curve."
    charts = (
        line_chart(
            f"{name}: {curve['redundancy']:.2f}",
            "share removed",
            "error",
            list(map(Point, curve["removed"], curve["error"])),
            SMALL,
        )
        for name, curve in notes["redundancy"].items()
    )
    yield element("div", *charts, class_="charts")


def _bmi(notes: Notes) -> Iterator[Block]:
    yield "How much of each layer's ranking rests on magnitude, the rest on class information."
    if stand_in := notes.get("bmi_classes", {}).get("note"):
        yield stand_in
    rows = [
        [
            name,
            f"{layer['magnitude_share']:.1%}",
            bars(1, layer["magnitude_share"], 1),
            f"{layer['mean_bmi_bits']:.3f}",
        ]
        for name, layer in notes["bmi_profile"].items()
    ]
    yield Table(["layer", "magnitude", "", "mean BMI, bits"], rows)


def _frozen(notes: Notes) -> Iterator[Block]:
    yield Table(["group", "stays whole because"], list(notes["frozen"].items()), left=2)
