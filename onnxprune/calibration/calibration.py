"""Everything that is measured on the dense model, each thing once and only when asked for."""

import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import onnx_graphsurgeon as gs

from onnxprune import tuning
from onnxprune.cache import Arrays, cached
from onnxprune.calibration.backprop import BackwardPasses, DamageCurve, StoredMoments
from onnxprune.calibration.effort import EFFORTS, Effort
from onnxprune.calibration.fused import FusedLayer, fused_layers, is_fixed_decoder
from onnxprune.calibration.gradients import Directions, Gradients, saliency
from onnxprune.calibration.references import Reference
from onnxprune.calibration.responses import Responses, measure_responses
from onnxprune.calibration.sites import Site, SplitSite, sites_of
from onnxprune.calibration.spill import SpillStore
from onnxprune.channels.graph import ChannelGraph
from onnxprune.data.samples import Samples
from onnxprune.graph.export import node_proto
from onnxprune.graph.factor import Split
from onnxprune.graph.model import ancestors, is_static, tensors_of
from onnxprune.graph.runtime import Feed, Runtime, Session, runnable_outputs
from onnxprune.graph.workers import Workers
from onnxprune.progress import track

# A backward pass holds about this many bytes for each value that the forward pass computes.
BYTES_PER_ACTIVATION = 8
MOST_CHECKS = 8
# Shares of the memory. The rest is for the models, their sessions and the work in hand.
STATISTICS_SHARE, REFERENCES_SHARE = 1 / 3, 1 / 12

Stage = Literal["analysis", "records", "fits"]


@dataclass(frozen=True)
class Calibration:
    channels: ChannelGraph
    samples: Samples
    directions: Directions
    runtime: Runtime
    effort: Effort = EFFORTS["normal"]
    seed: int = 0
    memory_bytes: float = 3e9
    positions_differ: bool = True
    """Whether some parts of an image matter far more than others, as they do to a detector."""
    cuts_channels: bool = True
    plain_views: bool = False
    """Whether the `views` are just the samples: none added, none held back."""
    protected: frozenset[str] = frozenset()
    """Layers that are refitted only if they lose inputs."""
    studied: Sequence[Split] = ()
    """The layers whose outputs are measured too, to be split or thinned."""
    cache_key: object = None
    """What `directions` depends on. With one, findings are kept for later runs."""
    on_start: "Callable[[Calibration, Stage], None] | None" = None
    """Called once, as the long work begins, with the first stage that is not cached."""

    @functools.cached_property
    def blocks(self) -> dict[str, FusedLayer]:
        """By layer name: those that can be measured and refitted."""
        runnable = ancestors(runnable_outputs(self.channels.model))
        return {
            name: block
            for name, block in fused_layers(self.channels.model).items()
            if name in runnable
            and not isinstance(block.layer.input, gs.Constant)
            and not is_fixed_decoder(block.layer)
        }

    @functools.cached_property
    def sites(self) -> list[list[Site]]:
        read = {block.layer.input.name for block in self.blocks.values() if self.cuts_channels}
        groups = sites_of(self.channels, len(self.halves[0]), self.effort.widest_matrix)
        return [[site for site in group if site.tensor.name in read] for group in groups]

    @functools.cached_property
    def sample_bytes(self) -> int:
        """The memory that a worker needs."""
        tensors = tensors_of(self.channels.model.graph.nodes).values()
        values = sum(math.prod(t.shape) for t in tensors if t.inputs and is_static(t))
        return values * BYTES_PER_ACTIVATION

    @functools.cached_property
    def workers(self) -> Workers:
        return Workers(self.runtime, int(self.memory_bytes / 2 / (self.sample_bytes + 1)))

    @functools.cached_property
    def is_informative(self) -> bool:
        """False for copies of one sample, and for flat images: nothing can be learned from them."""

        def pattern(values: np.ndarray) -> np.ndarray:
            space = tuple(np.flatnonzero(np.array(values.shape) > 4)) if values.ndim > 3 else ()
            flat = bool(space) and not np.ptp(values.astype(np.float32), axis=space).any()
            return np.zeros(0) if flat else values

        first = self.samples[0]
        return any(
            not np.array_equal(pattern(values), pattern(first[name]))
            for feed in self.samples
            for name, values in feed.items()
        )

    @functools.cached_property
    def checks(self) -> Samples:
        """Samples on which a repair must beat the plain cut."""
        count = len(self.samples)
        return self.samples.take(range(count - min(max(count // 8, 1), MOST_CHECKS), count))

    @functools.cached_property
    def views(self) -> Samples:
        """What the repair is fitted on: the samples, then mirrored and cropped copies of them."""
        if self.plain_views:
            return self.samples
        count = len(self.samples)
        spared = len(self.checks) if 1 < count < tuning.FEW_SAMPLES else 0
        originals = self.samples.first(count - spared)
        return self._made_up(originals, max(self.effort.views, len(originals)))

    @functools.cached_property
    def responses(self) -> dict[str, Responses]:
        """By layer name."""
        samples = self.samples.first(self.effort.response_samples)
        blocks = list(self.blocks.values())
        return measure_responses(self.channels.model, blocks, samples, self.runtime)

    @functools.cached_property
    def moments(self) -> StoredMoments:
        self._start("analysis")
        sites = dict.fromkeys(site for group in self.sites for site in group)
        every: list[Site | SplitSite] = [*sites, *self.layer_sites.values()]
        return self._passes.moments(every, range(len(self.halves[0])))

    @functools.cached_property
    def curvatures(self) -> Arrays:
        """By studied layer: an error `e` in its output costs about `eᵀ · curvature · e`."""
        sites = self.layer_sites

        def measure() -> Arrays:
            return {str(i): self.moments[site].curvature for i, site in enumerate(sites.values())}

        return dict(zip(sites, self.remembered(measure, "curvatures").values(), strict=True))

    def curves(self, wanted: Mapping[str, DamageCurve]) -> Arrays:
        """What each cut alone does to the task, all from one backward pass."""

        def measure() -> Arrays:
            _ = self.moments  # Before the threads that prepare the curves ask for them.
            ranked, measured = map(len, self.halves)
            curves = self._passes.damages(list(wanted.values()), range(ranked, ranked + measured))
            return {str(index): curve for index, curve in enumerate(curves)}

        found = self.remembered(measure, "curves", [(n, c.key) for n, c in wanted.items()])
        falling = (np.maximum.accumulate(curve[::-1])[::-1] for curve in found.values())
        return dict(zip(wanted, falling, strict=True))

    @functools.cached_property
    def references(self) -> dict[str, Reference]:
        # The repair needs the memory more, and what it needs of the moments is small.
        _ = self.curvatures
        vars(self).pop("moments", None)
        references = self.blank_references()
        size = sum(each.nbytes for each in references.values())
        # Without a backward pass, recording them again costs little.
        if not self.positions_differ or size > self.memory_bytes * REFERENCES_SHARE:
            return self._recorded(references)

        def measure() -> Arrays:
            recorded = self._recorded(self.blank_references()).values()
            arrays = (array for each in recorded for array in each.stacked())
            return {str(index): array for index, array in enumerate(arrays)}

        stacked = iter(self.remembered(measure, "references", self.plain_views).values())
        for each in references.values():
            each.restore(stacked)
        self._start("fits")
        return references

    def _recorded(self, references: dict[str, Reference]) -> dict[str, Reference]:
        self._start("records")
        count = len(self.views)
        exposed = [name for each in references.values() for name in each.tensors]
        weighted = [r.block for r in references.values() if self.positions_differ]
        maps = {
            b.linear_output.name: saliency(b.linear_output, b.layer.channel_axis) for b in weighted
        }
        model, runtime = self.channels.model, self.workers.runtime
        run = Gradients(model, runtime, self.directions, exposed, maps)

        def record(number: int) -> None:
            random = np.random.default_rng([self.seed, number])
            values, found = run(self.views[number], random)
            for reference in references.values():
                reference.record(number, values, found, random)

        list(track(self.workers.map(record, range(count)), "Recording the dense model", count))
        return references

    def picks(self, names: Collection[str]) -> Iterator[Feed]:
        """For each view, the dense model's values of these tensors."""
        model, views = self.channels.model, self.views
        tensors = tensors_of(model.graph.nodes)
        session = Session(model, self.workers.runtime, [tensors[name] for name in names])
        return self.workers.map(lambda number: session(views[number]), range(len(views)))

    def blank_references(self) -> dict[str, Reference]:
        store = SpillStore(self.memory_bytes * REFERENCES_SHARE)
        return {
            name: Reference(block, store, len(self.views), self.effort.positions_per_input)
            for name, block in self.blocks.items()
            if is_static(block.layer.input)
        }

    def remembered(self, measure: Callable[[], Arrays], *key: object) -> Arrays:
        """`measure`, or what it gave in an earlier run on the same model, data and settings."""
        return measure() if self.cache_key is None else cached([*self._identity, *key], measure)

    def _start(self, stage: Stage) -> None:
        if self.on_start and "has_started" not in vars(self):
            vars(self)["has_started"] = True
            self.on_start(self, stage)

    @functools.cached_property
    def _identity(self) -> list[object]:
        model = self.channels.model
        return [
            b"".join(node_proto(node).SerializeToString() for node in model.graph.nodes),
            [tensor.values for tensor in model.constants()],
            [model.input_shapes, [group.units for group in self.channels.groups]],
            tuning.values(),
            [(split.name, split.by_axis) for split in self.studied],
            [self.cuts_channels, self.samples.fingerprint(), self.cache_key],
            [self.effort, self.seed, self.runtime.provider, self.workers.runtime.threads],
        ]

    @functools.cached_property
    def layer_sites(self) -> dict[str, SplitSite]:
        return {split.name: SplitSite(split) for split in self.studied}

    @property
    def _passes(self) -> BackwardPasses:
        model, room = self.channels.model, self.memory_bytes * STATISTICS_SHARE
        samples = self.halves[0] + self.halves[1]
        return BackwardPasses(model, samples, self.directions, self.workers, self.seed, room)

    @functools.cached_property
    def halves(self) -> tuple[Samples, Samples]:
        """Samples to rank on, and others to measure on: a cut looks free where it was chosen.

        Each gives one random direction of damage, so few of them make a plan of much luck.
        """
        samples, effort = self.samples, self.effort
        middle = max(1, min(effort.ranking_samples, len(samples) // 2))
        rest = samples.take(range(middle, len(samples))) if len(samples) > 1 else samples
        return (
            self._made_up(samples.first(middle), effort.ranking_samples),
            self._made_up(rest, effort.sensitivity_samples),
        )

    def _made_up(self, originals: Samples, count: int) -> Samples:
        """Up to `count`: the originals, then mirrored and cropped copies of them."""
        views, rounds = originals, 0 if self.plain_views else self.effort.views_per_sample - 1
        for round_ in range(rounds if len(originals.mirrored()) else 0):
            if len(views) < count:
                views += originals.augmented(self.seed + round_) if round_ else originals.mirrored()
        return views.first(count)
