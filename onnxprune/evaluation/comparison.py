"""Setting a model's answers beside the dense model's, by labels, by an estimate or by agreement."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxprune.data.items import Item
from onnxprune.errors import InputError
from onnxprune.evaluation.intervals import drops, resampled
from onnxprune.evaluation.layout import Task
from onnxprune.evaluation.measures import Tally
from onnxprune.evaluation.retention import AtThreshold, Basis, ClassDrop, Figure, Retention
from onnxprune.evaluation.scoring import ATTACHED_METRICS, Predictions, Truth, metric_name, tally
from onnxprune.evaluation.witnesses import Witness, estimated
from onnxprune.options.gate import DEFAULT_CONF, MetricFunction

WORST_CLASSES = 5
SHOWN_BESIDE = ("map50_95", "map50", "small_map50_95", "oks", "mask_iou")
# Whatever the metric, a model must keep these too, if it has them.
ALWAYS_GATED = (*(names[0] for names in ATTACHED_METRICS.values()), "other_columns", "fidelity")


@dataclass(frozen=True)
class Comparer:
    pruned: Predictions
    dense: Predictions
    task: Task
    labelled: Sequence[Item] | None = None
    """The items, if their labels are the truth."""
    witnesses: Sequence[Witness] = ()
    distinct: Sequence[int] | None = None
    """The items that count, if not all do."""
    metric: str | MetricFunction | None = None
    conf: float = DEFAULT_CONF
    classes: Sequence[int] | None = None
    matching: str = "hungarian"
    seed: int = 0

    def retention(self, blind_spot: str | None = None) -> Retention:
        name, plain = metric_name(self.metric, self.task), next(iter(self._tallies))
        if name not in self._tallies[plain][0].measures:
            plain = "agreement"
        (dense, _), (pruned, _) = self._scores(plain, name)
        if not dense[0] > 0:
            raise InputError(
                f"The dense model's {name} is {dense[0]:g} on these {self._count} samples, so no "
                "drop can be measured. Check --preprocess, --conf and --classes, or give more data."
            )
        best = plain if callable(self.metric) else self._basis(name) or plain
        found, rows = self._drops(plain, name), self._class_drops(best, name, plain)
        others = (each for each in (*ALWAYS_GATED, *SHOWN_BESIDE) if each != name)
        fallen = (row for row in rows if row.drop > 0)
        expected = self._drops(best, name) if plain != "labels" else (None,) * 3
        return Retention(
            name,
            plain == "labels",
            float(dense[0]),
            float(pruned[0]),
            *found,
            self._count,
            sorted(fallen, key=lambda row: (-row.drop, -row.count))[:WORST_CLASSES],
            self._at_threshold(plain),
            expected_drop=expected[0],
            expected_drop_low=expected[1],
            expected_drop_high=expected[2],
            is_estimated=best == "estimate",
            beside=list(filter(None, map(self._figure, others))),
            commonest_class=max(rows, key=lambda row: row.count) if len(rows) > 1 else None,
            unchecked_classes=self._unchecked(plain),
            empty_samples=self._count - self._telling,
            blind_spot=blind_spot,
        )

    @functools.cached_property
    def _tallies(self) -> dict[Basis, list[Tally]]:
        """Of the dense and the pruned model. The first basis is the truth that is shown."""

        def against(truth: Truth) -> list[Tally]:
            settings = self.task, self.metric, self.conf, self.classes, self.matching
            return [tally(side, truth, *settings) for side in (self.dense, self.pruned)]

        found: dict[Basis, list[Tally]] = (
            {"labels": against(self.labelled)} if self.labelled else {}
        )
        has_more = any(self.dense.traces) or any(len(h.attached) > 1 for h in self.task.heads)
        if has_more or not self.labelled:
            found["agreement"] = against(self.dense)
        if self.witnesses:
            sides = (self.dense.answers, self.pruned.answers)
            found["estimate"] = [
                estimated(a, self.witnesses, self.task, self.classes) for a in sides
            ]
        return found

    @functools.cached_property
    def _weights(self) -> np.ndarray:
        items = np.arange(len(self.dense.answers))
        return resampled(
            np.isin(items, items if self.distinct is None else self.distinct), self.seed
        )

    @property
    def _count(self) -> int:
        return int(self._weights[0].sum())

    @property
    def _telling(self) -> int:
        flags = next(iter(self._tallies.values()))[0].telling
        return self._count if flags is None else int(self._weights[0] @ flags)

    @functools.cached_property
    def _measured(self) -> dict[tuple[Basis, str], list[tuple[np.ndarray, np.ndarray]]]:
        return {}

    def _scores(self, basis: Basis, name: str) -> list[tuple[np.ndarray, np.ndarray]]:
        if (basis, name) not in self._measured:
            sides = self._tallies[basis]
            self._measured[basis, name] = [side.measures[name](self._weights) for side in sides]
        return self._measured[basis, name]

    def _basis(self, name: str) -> Basis | None:
        """The best that knows the metric, and on which the dense model scores anything."""
        order: tuple[Basis, ...] = ("labels", "estimate", "agreement")
        known = (b for b in order if b in self._tallies and name in self._tallies[b][0].measures)
        return next((basis for basis in known if self._scores(basis, name)[0][0][0] > 0), None)

    def _drops(self, basis: Basis, name: str) -> tuple[float, float, float]:
        (dense, _), (pruned, _) = self._scores(basis, name)
        return drops(dense, pruned, self._telling)

    def _figure(self, name: str) -> Figure | None:
        basis = self._basis(name)
        return (
            Figure(name, basis, *self._drops(basis, name), name in ALWAYS_GATED) if basis else None
        )

    def _class_drops(self, basis: Basis, name: str, plain: Basis) -> list[ClassDrop]:
        dense, pruned = (np.nan_to_num(each[0]) for _, each in self._scores(basis, name))
        counts = self._tallies[plain][0].counts[: len(dense)]
        return [
            ClassDrop(
                self.task.class_names[index],
                round(counts[index]),
                float(dense[index]),
                float(pruned[index]),
                round(100 * float(1 - pruned[index] / dense[index]), 6),
                {"detection": "objects", "segmentation": "pixels"}.get(self.task.kind, "samples"),
            )
            for index in np.flatnonzero((dense > 0) & (counts > 0))
        ]

    def _unchecked(self, plain: Basis) -> list[str]:
        task, counts = self.task, self._tallies[plain][0].counts
        wanted = range(len(counts)) if self.classes is None else self.classes
        # Class numbers with no names do not tell which classes exist.
        is_open = all(f.encoding == "plain" for f in task.fields("classes")) and not self.classes
        absent = (i for i in wanted if i < len(counts) and not counts[i] and i != task.background)
        names = (task.class_names[index] for index in absent)
        return [name for name in names if not (is_open and name.isdecimal())]

    def _at_threshold(self, plain: Basis) -> AtThreshold | None:
        if self.task.kind != "detection":
            return None
        sides, once = self._tallies[plain], self._weights[:1]
        measures = (side.measures[name] for side in sides for name in ("precision", "recall"))
        return AtThreshold(self.conf, *(float(measure(once)[0][0]) for measure in measures))
