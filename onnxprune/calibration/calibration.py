"""Everything that is measured on the dense model, each thing once and only when asked for."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from onnxprune.cache import Arrays, cached
from onnxprune.calibration.blocks import Block, blocks_of, is_fixed_decoder
from onnxprune.calibration.curves import Terms
from onnxprune.calibration.effort import EFFORTS, Effort
from onnxprune.calibration.gradients import Directions, Gradients, saliency
from onnxprune.calibration.ranks import Components
from onnxprune.calibration.references import Reference
from onnxprune.calibration.responses import Responses, measure_responses
from onnxprune.calibration.rings import Rings
from onnxprune.calibration.shelf import Shelf
from onnxprune.calibration.sites import Site, SplitSite, sites_of
from onnxprune.calibration.sweeps import Cut, StoredMoments, Sweeps
from onnxprune.calibration.tokens import measure_tokens
from onnxprune.calibration.workers import Workers
from onnxprune.channels.graph import ChannelGraph
from onnxprune.data.samples import Samples
from onnxprune.graph.export import node_proto
from onnxprune.graph.factor import Split
from onnxprune.graph.layers import Layer
from onnxprune.graph.model import ancestors, is_static, tensors_of
from onnxprune.graph.runtime import Runtime, Session, runnable_outputs
from onnxprune.graph.tokens import Schedule, picks_of
from onnxprune.progress import track

# A backward pass holds about this many bytes for each value that the forward pass computes.
BYTES_PER_ACTIVATION = 8
MOST_CHECKS = 8
# With fewer, a repair can overfit, so it does not see the samples that check it.
FEW_SAMPLES = 64
# Shares of the memory. The rest is for the models, their sessions and the work in hand.
STATISTICS_SHARE, REFERENCES_SHARE = 1 / 3, 1 / 12


@dataclass(frozen=True)
class Damages:
    """For each number of units, components or kernel rows kept, from none to all."""

    groups: list[np.ndarray]
    ranks: dict[str, np.ndarray]
    sides: dict[str, np.ndarray]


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
    cropped: Sequence[Layer] = ()
    """The layers whose kernels may shrink."""
    schedules: Sequence[Schedule] = ()
    """The ways in which tokens may be dropped."""
    cache_key: object = None
    """What `directions` depends on. With one, findings are kept for later runs."""

    @functools.cached_property
    def blocks(self) -> dict[str, Block]:
        """By layer name: those that can be measured and refitted."""
        runnable = ancestors(runnable_outputs(self.channels.model))
        return {
            name: block
            for name, block in blocks_of(self.channels.model).items()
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
        spared = len(self.checks) if 1 < count < FEW_SAMPLES else 0
        views = originals = self.samples.first(count - spared)
        most = max(self.effort.views, len(originals))
        for round_ in range(self.effort.views_per_sample - 1 if len(originals.mirrored()) else 0):
            if len(views) < most:
                views += originals.augmented(self.seed + round_) if round_ else originals.mirrored()
        return views.first(most)

    @functools.cached_property
    def responses(self) -> dict[str, Responses]:
        """By layer name."""
        samples = self.samples.first(self.effort.response_samples)
        blocks = list(self.blocks.values())
        return measure_responses(self.channels.model, blocks, samples, self.runtime)

    @functools.cached_property
    def moments(self) -> StoredMoments:
        sites = dict.fromkeys(site for group in self.sites for site in group)
        return self._sweeps.moments([*sites, *self._split_sites.values()], self.halves[0])

    @functools.cached_property
    def curvatures(self) -> Arrays:
        """By studied layer: an error `e` in its output costs about `eᵀ · curvature · e`."""
        sites = self._split_sites

        def measure() -> Arrays:
            return {str(i): self.moments[site].curvature for i, site in enumerate(sites.values())}

        return dict(zip(sites, self.remembered(measure, "curvatures").values(), strict=True))

    @functools.cached_property
    def token_damages(self) -> np.ndarray:
        """For each of the `schedules`."""
        model, samples = self.channels.model, self.samples.first(self.effort.ranking_samples // 2)

        def measure() -> Arrays:
            found = measure_tokens(model, self.schedules, samples, self.directions, self.workers)
            return {"damages": found}

        return self.remembered(measure, "tokens", self.schedules)["damages"]

    def damages(self, orders: Sequence[np.ndarray], repaired: bool) -> Damages:
        """What each cut alone does to the task: of groups in `orders`, and of studied layers."""
        found = self.remembered(
            lambda: self._damages(orders, repaired), "damages", orders, repaired
        )
        curves = [np.maximum.accumulate(curve[::-1])[::-1] for curve in found.values()]
        ranks = dict(zip(self._split_sites, curves[len(orders) :], strict=False))
        sides = {x.name: curves[i - len(self.cropped)] for i, x in enumerate(self.cropped)}
        return Damages(curves[: len(orders)], ranks, sides)

    @functools.cached_property
    def references(self) -> dict[str, Reference]:
        # The repair needs the memory more, and what it needs of the moments is small.
        _ = self.curvatures
        vars(self).pop("moments", None)
        references, count = self.blank_references(), len(self.views)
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

    @functools.cached_property
    def picks(self) -> dict[str, list[np.ndarray]]:
        """If the model already drops tokens: for each view, those that it kept."""
        model, views = self.channels.model, self.views
        if not (tensors := picks_of(model)):
            return {}
        session = Session(model, self.workers.runtime, tensors)
        found = list(self.workers.map(lambda number: session(views[number]), range(len(views))))
        return {name: [each[name].copy() for each in found] for name in session.outputs}

    def blank_references(self) -> dict[str, Reference]:
        shelf = Shelf(self.memory_bytes * REFERENCES_SHARE)
        return {
            name: Reference(block, shelf, len(self.views), self.effort.positions_per_input)
            for name, block in self.blocks.items()
            if is_static(block.layer.input)
        }

    def remembered(self, measure: Callable[[], Arrays], *key: object) -> Arrays:
        """`measure`, or what it gave in an earlier run on the same model, data and settings."""
        return measure() if self.cache_key is None else cached([*self._identity, *key], measure)

    @functools.cached_property
    def _identity(self) -> list[object]:
        model = self.channels.model
        return [
            b"".join(node_proto(node).SerializeToString() for node in model.graph.nodes),
            [tensor.values for tensor in model.constants()],
            [model.input_shapes, [group.units for group in self.channels.groups]],
            [layer.name for layer in self.cropped],
            [(split.name, split.by_axis) for split in self.studied],
            [self.cuts_channels, self.samples.fingerprint(), self.cache_key],
            [self.effort, self.seed, self.runtime.provider, self.workers.runtime.threads],
        ]

    @functools.cached_property
    def _split_sites(self) -> dict[str, SplitSite]:
        return {split.name: SplitSite(split) for split in self.studied}

    @property
    def _sweeps(self) -> Sweeps:
        model, room = self.channels.model, self.memory_bytes * STATISTICS_SHARE
        return Sweeps(model, self.samples, self.directions, self.workers, self.seed, room)

    @property
    def halves(self) -> tuple[range, range]:
        """Samples to rank on, and others to measure on: a cut looks free where it was chosen."""
        count, effort = len(self.samples), self.effort
        ranking = max(1, min(effort.ranking_samples, count // 2))
        measuring = min(effort.sensitivity_samples, count - ranking)
        return range(ranking), range(ranking, ranking + measuring) if measuring else range(1)

    def _damages(self, orders: Sequence[np.ndarray], repaired: bool) -> Arrays:
        moments, (_, measuring) = self.moments, self.halves

        def of_units(sites: Sequence[Site], order: np.ndarray) -> Cut:
            full = [site for site in sites if repaired and site.has_matrices]
            size = sum(8 * site.channels_of(order).size * len(site.units) for site in full)
            return Cut(
                len(order), size, lambda: [Terms.of(s, moments[s], order, repaired) for s in sites]
            )

        def of_rank(site: SplitSite) -> Cut:
            size = 12 * math.prod(site.split.shape)
            return Cut(site.split.full_rank, size, lambda: [Components(site.split, moments[site])])

        def of_side(layer: Layer) -> Cut:
            model, runtime = self.channels.model, self.workers.runtime
            return Cut(layer.kernel[0], 0, lambda: [Rings(model, layer, self.samples, runtime)])

        cuts = [*map(of_units, self.sites, orders), *map(of_rank, self._split_sites.values())]
        curves = self._sweeps.damages([*cuts, *map(of_side, self.cropped)], measuring)
        return {str(index): curve for index, curve in enumerate(curves)}
