"""The two passes that a plan rests on: one for statistics, one for the damage of each cut."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

import numpy as np

from onnxprune.calibration.curves import squared_tails
from onnxprune.calibration.gradients import Directions, Gradients, Probe
from onnxprune.calibration.sites import Moments, MomentSums, Site, SplitSite, moment_bytes
from onnxprune.calibration.spill import SpillStore
from onnxprune.data.samples import Samples
from onnxprune.graph.model import Model
from onnxprune.graph.runtime import Feed
from onnxprune.graph.workers import Workers
from onnxprune.progress import track

T = TypeVar("T")

# Less room than this would cost many passes to save little.
LEAST_ROOM = 2**28


class Effects(Protocol):
    """Gives `g · e` for each term of one cut's error."""

    @property
    def needs(self) -> tuple[list[str], dict[str, Probe]]: ...

    def effects(self, values: Feed, gradients: Feed) -> np.ndarray: ...


@dataclass(frozen=True)
class DamageCurve:
    """A request for the damage when 0, 1, … all of a cut's `terms` are kept."""

    terms: int
    prepare: Callable[[], Sequence[Effects]]
    held_bytes: int = 0
    key: object = None
    """What it depends on besides its name, the model and the samples."""


class StoredMoments:
    """By site. Those for which there is no room are in temporary files."""

    def __init__(self, sites: Sequence[Site | SplitSite], room_bytes: float) -> None:
        self._numbers, store = (
            {site: number for number, site in enumerate(sites)},
            SpillStore(room_bytes),
        )
        self._rows = [store.row() for _ in Moments.__dataclass_fields__]

    def __setitem__(self, site: Site | SplitSite, moments: Moments) -> None:
        for row, values in zip(self._rows, vars(moments).values(), strict=True):
            row[self._numbers[site]] = values

    def __getitem__(self, site: Site | SplitSite) -> Moments:
        return Moments(*(row[self._numbers[site]] for row in self._rows))


@dataclass(frozen=True)
class BackwardPasses:
    """What does not fit into `room_bytes` at once takes a further pass over the samples."""

    model: Model
    samples: Samples
    directions: Directions
    workers: Workers
    seed: int
    room_bytes: float

    def moments(self, sites: Sequence[Site | SplitSite], numbers: range) -> StoredMoments:
        found, count = StoredMoments(sites, self.room_bytes / 2), len(numbers)
        for batch in self._batches(sites, [moment_bytes(site) for site in sites]):
            sums = [MomentSums(site, count) for site in batch]
            self._accumulate(batch, sums, numbers)

            def finish(index: int, sums: list = sums, batch: list = batch) -> None:
                found[batch[index]], sums[index] = sums[index].finish(), None

            list(self.workers.map(finish, range(len(batch))))
        return found

    def damages(self, cuts: Sequence[DamageCurve], numbers: range) -> list[np.ndarray]:
        """For each cut: the mean damage when 0, 1, … all of its terms are kept."""
        batches = self._batches(cuts, [cut.held_bytes for cut in cuts])
        return [curve for batch in batches for curve in self._curves(batch, numbers)]

    def _accumulate(
        self, sites: Sequence[Site | SplitSite], sums: Sequence[MomentSums], numbers: range
    ) -> None:
        def sample(values: Feed, gradients: Feed, random: np.random.Generator) -> list:
            return [each.sample(values, gradients, random) for each in sums]

        names, probes = [s.tensor.name for s in sites], {s.key: s.probe for s in sites}
        for sampled in self._pass(names, probes, numbers, sample, "Measuring channels"):
            for each, columns in zip(sums, sampled, strict=True):
                each.add(columns)

    def _curves(self, cuts: Sequence[DamageCurve], numbers: range) -> list[np.ndarray]:
        parts = list(self.workers.map(lambda index: cuts[index].prepare(), range(len(cuts))))
        needs = [part.needs for own in parts for part in own]
        names = [name for own, _ in needs for name in own]
        probes = {key: probe for _, own in needs for key, probe in own.items()}

        def tails(values: Feed, gradients: Feed, _: np.random.Generator) -> list[np.ndarray]:
            return [
                squared_tails(sum((p.effects(values, gradients) for p in own), np.zeros(cut.terms)))
                for own, cut in zip(parts, cuts, strict=True)
            ]

        totals = [np.zeros(cut.terms + 1) for cut in cuts]
        for found in self._pass(names, probes, numbers, tails, "Measuring sensitivity"):
            for total, damage in zip(totals, found, strict=True):
                total += damage / len(numbers)
        return totals

    def _pass(
        self,
        names: Sequence[str],
        probes: Mapping[str, Probe],
        numbers: range,
        reduce: Callable[[Feed, Feed, np.random.Generator], T],
        description: str,
    ) -> Iterator[T]:
        run = Gradients(self.model, self.workers.runtime, self.directions, names, probes)

        def work(number: int) -> T:
            random = np.random.default_rng([self.seed, number])
            return reduce(*run(self.samples[number], random), random)

        return track(self.workers.map(work, numbers), description, len(numbers))

    def _batches(self, items: Sequence[T], sizes: Sequence[int]) -> Iterator[list[T]]:
        batch: list[T] = []
        held = 0
        for item, size in zip(items, sizes, strict=True):
            if batch and held + size > max(self.room_bytes, LEAST_ROOM):
                yield batch
                batch, held = [], 0
            batch.append(item)
            held += size
        yield from [batch] if batch else ()
