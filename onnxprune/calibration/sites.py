"""Statistics of the tensors at which a cut first shows."""

import functools
import math
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs
import scipy

from onnxprune import tuning
from onnxprune.calibration.components import measured_widths, works_from_inputs
from onnxprune.calibration.gradients import Probe, through_readers, total
from onnxprune.calibration.positions import Patches, columns, pick, position_count
from onnxprune.channels.graph import ChannelGraph
from onnxprune.graph.factor import Split
from onnxprune.graph.layers import Layer
from onnxprune.graph.model import is_static
from onnxprune.graph.runtime import Feed

COLUMNS_AT_ONCE = 1024

Sampled = tuple[np.ndarray, np.ndarray, np.ndarray]


@dataclass(frozen=True, eq=False)
class Site:
    """A tensor that layers read, with the unit of each channel."""

    tensor: gs.Tensor
    axis: int
    units: np.ndarray
    has_matrices: bool
    """If not, it is too wide for them or for its samples, and only their diagonals are measured."""
    is_normalised: bool

    @property
    def key(self) -> str:
        return f"{self.tensor.name} as layers read it"

    @property
    def probe(self) -> Probe:
        return through_readers(self.tensor)

    @property
    def widths(self) -> tuple[int, int]:
        """Of its values and of its gradient."""
        return len(self.units), len(self.units)

    @property
    def positions(self) -> int:
        return position_count(self.tensor.shape, self.axis)

    def values_at(self, values: Feed, positions: np.ndarray) -> np.ndarray:
        return columns(values[self.tensor.name], self.axis).take(positions, 1)

    def channels_of(self, order: np.ndarray) -> np.ndarray:
        """[units, channels of a unit]: where the units in `order`, all of one group, lie."""
        by_unit = np.argsort(self.units, kind="stable")
        starts = np.searchsorted(self.units, order, sorter=by_unit)
        return by_unit[starts[:, None] + np.arange(np.count_nonzero(self.units == order[0]))]


class SplitSite:
    """What a layer's components are found from, and the gradient of its output."""

    has_matrices = True

    def __init__(self, split: Split) -> None:
        self.split, layer = split, split.layer
        self.tensor, self.axis, self.key = layer.input, layer.channel_axis, layer.output.name
        self.probe, self.widths = total(layer.output), measured_widths(split)
        self.positions = position_count(layer.output.shape, self.axis)

    @functools.cached_property
    def _patches(self) -> Patches:
        return Patches(self.split.layer, self.split.middle_column)

    def values_at(self, values: Feed, positions: np.ndarray) -> np.ndarray:
        patches = self._patches(values[self.tensor.name], positions)
        return patches if works_from_inputs(self.split) else self.split.layer.filters() @ patches


def sites_of(channels: ChannelGraph, samples: int, widest: int) -> list[list[Site]]:
    """For each group, the tensors through which it is read."""
    sites: dict[str, Site] = {}
    by_group = []

    def site_of(layer: Layer, units: np.ndarray, is_normalised: bool) -> Site:
        positions = samples * position_count(layer.input.shape, layer.channel_axis)
        is_narrow = len(units) <= min(widest, max(positions, tuning.ALWAYS_NARROW))
        return Site(layer.input, layer.channel_axis, units, is_narrow, is_normalised)

    for group in channels.groups:
        reads = {
            layer.input.name: site_of(layer, units, group.normalised)
            for layer, units in group.readers
            if is_static(layer.input)
        }
        by_group.append([sites.setdefault(name, site) for name, site in reads.items()])
    return by_group


@dataclass(frozen=True)
class Moments:
    """Those of a `Site` are in terms of channels standardised by `mean` and `spread`."""

    mean: np.ndarray
    spread: np.ndarray
    relations: np.ndarray
    """The inverse covariance of a `Site`, and the covariance of a `SplitSite`."""
    curvature: np.ndarray
    """An error `e` in the channels costs the task about `eᵀ · curvature · e`."""


def moment_bytes(site: Site | SplitSite) -> int:
    """Of its matrices, and of the columns that wait to be added to them."""
    return sum(4 * n * (n * site.has_matrices + COLUMNS_AT_ONCE) for n in site.widths)


class MomentSums:
    """Streams a site's values and gradients, at the positions that matter most, into `Moments`."""

    def __init__(self, site: Site | SplitSite, samples: int) -> None:
        wanted = max(tuning.FEWEST_POSITIONS, tuning.POSITIONS_PER_CHANNEL * max(site.widths))
        self._site, self._positions = site, math.ceil(wanted / samples)
        self._samples = samples
        self._full = site.has_matrices
        self._count, self._sum, self._origin = 0.0, np.zeros(site.widths[0]), np.zeros(0)
        self._squared_weights = 0.0
        self._squares = [np.zeros((n, n) if self._full else n, np.float32) for n in site.widths]
        self._pending: list[Sampled] = []

    def sample(self, values: Feed, gradients: Feed, random: np.random.Generator) -> Sampled:
        """The columns to `add`, and their weights. Their gradient stands for all positions."""
        gradient = columns(gradients[self._site.key], self._site.axis)
        saliency = np.einsum("cp,cp->p", gradient, gradient)
        chosen, weights = pick(saliency, self._positions, random)
        scale = np.sqrt((saliency.sum() + 1e-30) / (saliency[chosen].sum() + 1e-30))
        scaled = gradient.take(chosen, 1) * scale
        scaled = scaled if np.isfinite(scale) else np.zeros_like(scaled)
        return self._site.values_at(values, chosen), scaled, weights

    def add(self, sampled: Sampled) -> None:
        self._pending.append(sampled)
        if len(self._pending) * len(sampled[2]) >= COLUMNS_AT_ONCE:
            self._flush()

    def _flush(self) -> None:
        values, gradient, weights = (np.hstack(side) for side in zip(*self._pending, strict=True))
        self._pending = []
        if not self._count:
            self._origin = values.mean(1)
        values -= self._origin[:, None]
        self._count += weights.sum(dtype=float)
        self._squared_weights += (weights.astype(float) ** 2).sum()
        self._sum += values @ weights
        values *= np.sqrt(weights)
        for squares, side in zip(self._squares, (values, gradient), strict=True):
            squares += side @ side.T if self._full else np.vecdot(side, side)

    def finish(self) -> Moments:
        if self._pending:
            self._flush()
        offset, (squares, curvature) = self._sum / self._count, self._squares
        powers = squares.diagonal() if self._full else squares
        variance = (powers / self._count - offset**2).clip(0)
        spread = np.sqrt(variance + variance.mean() * 1e-8 + 1e-20)
        mean, width = self._origin + offset, len(offset)
        if not self._full:
            return Moments(mean, spread, np.ones(width), curvature * spread**2)
        covariance = squares / self._count - np.outer(offset, offset)
        # With few samples for its width, a covariance promises relations that are not there.
        doubt = self._squared_weights / self._count**2
        np.fill_diagonal(
            covariance,
            spread**2 * (1 + tuning.COVARIANCE_DAMPING * width**0.5 + (width * doubt) ** 2),
        )
        doubt = max(doubt, 1 / (tuning.DIRECTIONS_PER_SAMPLE * self._samples))
        curvature[np.diag_indices(len(curvature))] *= 1 + len(curvature) * doubt
        if isinstance(self._site, SplitSite):
            return Moments(mean, spread, covariance.astype(np.float32), curvature)
        scales = np.outer(spread, spread)
        # Centred channels sum to a constant, so each seems to follow from the others. After a cut
        # it does not, since the mean is then taken without it.
        correlation = covariance / scales + self._site.is_normalised / width
        precision = scipy.linalg.inv(correlation, overwrite_a=True, check_finite=False)
        return Moments(
            mean, spread, *(m.astype(np.float32) for m in (precision, curvature * scales))
        )
