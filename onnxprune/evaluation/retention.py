"""How much of the dense model's score another model keeps, and how sure that figure is."""

from dataclasses import dataclass, field
from typing import Literal

Basis = Literal["labels", "estimate", "agreement"]

NAMED_CLASSES = 8
BASES: dict[Basis, str] = {
    "labels": "by labels",
    "estimate": "estimated without labels",
    "agreement": "against the dense model",
}


@dataclass(frozen=True)
class ClassDrop:
    name: str
    count: int
    dense: float
    pruned: float
    drop: float
    unit: str = "samples"
    """What `count` counts."""


@dataclass(frozen=True)
class AtThreshold:
    """A detector as it is deployed: only the boxes at `conf` or above."""

    conf: float
    dense_precision: float
    dense_recall: float
    precision: float
    recall: float


@dataclass(frozen=True)
class Figure:
    """The drop in one metric, in percent of the dense score, with its 90% interval."""

    metric: str
    basis: Basis
    drop: float
    drop_low: float
    drop_high: float
    gated: bool

    def __str__(self) -> str:
        return (
            f"Drop in {self.metric}, {BASES[self.basis]}: {self.drop:.1f}% "
            f"(90% interval {self.drop_low:.1f} to {self.drop_high:.1f})"
        )


@dataclass(frozen=True)
class Retention:
    """Drops are in percent of the dense score; `_low` and `_high` bound a 90% interval."""

    metric: str
    labelled: bool
    dense: float
    pruned: float
    drop: float
    drop_low: float
    drop_high: float
    samples: int
    """Near-duplicates count as one."""
    worst_classes: list[ClassDrop]
    at_threshold: AtThreshold | None = None
    expected_drop: float | None = None
    """Without labels, an estimate of the drop that labels would show, or else the plain drop."""
    expected_drop_low: float | None = None
    expected_drop_high: float | None = None
    is_estimated: bool = False
    beside: list[Figure] = field(default_factory=list)
    """Other metrics. Those of keypoints, masks and further outputs are gated too."""
    commonest_class: ClassDrop | None = None
    unchecked_classes: list[str] = field(default_factory=list)
    """Those that no sample shows."""
    empty_samples: int = 0
    """Of `samples`, those with nothing to score, such as frames with no object."""
    blind_spot: str | None = None
    """What no figure here could have shown."""

    @property
    def telling_samples(self) -> int:
        return self.samples - self.empty_samples

    @property
    def figure(self) -> Figure:
        """The best that is known of the drop in `metric`."""
        if self.is_estimated:
            low, high = self.expected_drop_low or 0.0, self.expected_drop_high or 0.0
            return Figure(self.metric, "estimate", self.expected_drop or 0.0, low, high, True)
        basis: Basis = "labels" if self.labelled else "agreement"
        return Figure(self.metric, basis, self.drop, self.drop_low, self.drop_high, True)

    @property
    def gated_figures(self) -> list[Figure]:
        return [self.figure, *(each for each in self.beside if each.gated)]

    @property
    def worst(self) -> Figure:
        return max(self.gated_figures, key=lambda figure: figure.drop)

    @property
    def gated(self) -> tuple[float, float]:
        """The largest drop that a gate judges, and the highest end of their intervals."""
        return self.worst.drop, max(figure.drop_high for figure in self.gated_figures)

    def unchecked_sentence(self) -> str:
        names = self.unchecked_classes
        rest = f" and {len(names) - NAMED_CLASSES} more" if len(names) > NAMED_CLASSES else ""
        listed = ", ".join(map(repr, names[:NAMED_CLASSES]))
        return f"No held-out sample shows these classes, so they are unchecked: {listed}{rest}."

    def summary(self) -> str:
        truth = "labels" if self.labelled else "the dense model's answers"
        plain = (
            f"{self.metric} against {truth}, on {self.samples} samples: "
            f"{self.dense:.3f} -> {self.pruned:.3f}, a drop of {self.drop:.1f}% "
            f"(90% interval {self.drop_low:.1f} to {self.drop_high:.1f})"
        )
        lines = [plain, *map(str, self.beside)]
        if self.is_estimated:
            # The figure that the gate judges comes first.
            lines = [str(self.figure), *lines[1:], f"Not gated, as any change counts: {plain}"]
        if at := self.at_threshold:
            lines.append(
                f"At confidence {at.conf:g}: precision {at.dense_precision:.3f} -> "
                f"{at.precision:.3f}, recall {at.dense_recall:.3f} -> {at.recall:.3f}"
            )
        if self.commonest_class:
            lines.append(f"Commonest class: {_class_line(self.commonest_class)}")
        if worst := [
            row for row in self.worst_classes if f"{row.dense:.3f}" != f"{row.pruned:.3f}"
        ]:
            lines += ["Worst classes:", *(f"  {_class_line(row)}" for row in worst)]
        return "\n".join(lines + [self.unchecked_sentence()] * bool(self.unchecked_classes))


def _class_line(row: ClassDrop) -> str:
    return f"{row.name!r} ({row.unit}: {row.count:,}): {row.dense:.3f} -> {row.pruned:.3f}"
