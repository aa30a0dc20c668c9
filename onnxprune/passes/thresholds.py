"""The six threshold rules of "Exploring Runtime Sparsification of YOLO Model Weights".

Each turns a factor into one threshold a Conv; weights no larger than it become zero (equation 5).
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from onnxprune.errors import InputError, unknown_name
from onnxprune.graph.layers import layers_of
from onnxprune.graph.model import Model
from onnxprune.graph.weights import Weight
from onnxprune.passes.registry import PASSES

OUTLIER_IQRS = 1.5
BISECTIONS = 60


@dataclass(frozen=True)
class Distribution:
    """One layer's weights, as in the paper's Figure 6 and Table 2."""

    layer: str
    weights: int
    minimum: float
    q1: float
    median: float
    q3: float
    maximum: float
    iqr: float
    spread_adjustment: float
    density_adjustment: float
    outliers: int

    @property
    def range(self) -> float:
        return self.maximum - self.minimum


@dataclass(frozen=True)
class Thresholds:
    factor: float
    by_layer: dict[str, float]


class _Layers:
    """What the rules read. `whole_percents` is the floor in equations 7, 11 and 13."""

    def __init__(self, model: Model, whole_percents: bool) -> None:
        self._model, self._whole_percents, weights = model, whole_percents, _conv_weights(model)
        self.names = list(weights)
        self.magnitudes = [np.abs(_finite(*each)).ravel() for each in weights.items()]
        for own in self.magnitudes:
            own.sort()

    @functools.cached_property
    def pooled(self) -> np.ndarray:
        (pooled := np.concatenate(self.magnitudes)).sort()
        return pooled

    @functools.cached_property
    def distributions(self) -> list[Distribution]:
        return weight_distributions(self._model)

    def percentile(self, magnitudes: np.ndarray, level: float) -> float:
        if self._whole_percents:
            level = math.floor(round(level * 100, 9)) / 100
        return _quantile(magnitudes, level) if level else 0.0

    def sparsity(self, thresholds: Sequence[float]) -> float:
        pairs = zip(self.magnitudes, np.asarray(thresholds, np.float32), strict=True)
        zeros = sum(int(own.searchsorted(limit, "right")) for own, limit in pairs)
        return zeros / sum(map(len, self.magnitudes))


def _homogeneous_threshold(layers: _Layers, factor: float) -> list[float]:
    return [factor * min(layer.range for layer in layers.distributions)] * len(layers.magnitudes)


def _homogeneous_sparsity(layers: _Layers, factor: float) -> list[float]:
    return [layers.percentile(layers.pooled, factor)] * len(layers.magnitudes)


def _progressive_threshold(layers: _Layers, factor: float) -> list[float]:
    count, highest = len(layers.distributions), layers.distributions[0].range
    lowest = highest / count
    ends = {1: lowest, count: highest}
    return [factor * ends.get(at, at * (highest - lowest) / count) for at in range(1, count + 1)]


def _progressive_sparsity(layers: _Layers, factor: float) -> list[float]:
    count = len(layers.magnitudes)
    lowest = factor / count
    return [
        layers.percentile(magnitudes, lowest + (factor - lowest) / count * at)
        for at, magnitudes in enumerate(layers.magnitudes, 1)
    ]


def _interquartile(layers: _Layers, factor: float) -> list[float]:
    # With batch norm folded in, an IQR can pass 1 and turn equation 12 negative.
    return [
        factor * d.density_adjustment * max(d.spread_adjustment, 0) for d in layers.distributions
    ]


def _layer_sparsity(layers: _Layers, factor: float) -> list[float]:
    return [layers.percentile(magnitudes, factor) for magnitudes in layers.magnitudes]


METHODS: dict[str, Callable[[_Layers, float], list[float]]] = {
    "htm": _homogeneous_threshold,
    "hsm": _homogeneous_sparsity,
    "ptm": _progressive_threshold,
    "psm": _progressive_sparsity,
    "iqr": _interquartile,
    "lsm": _layer_sparsity,
}


@PASSES.register("threshold-weights")
def threshold_weights(
    model: Model, method: str, *, factor: float | None = None, sparsity: float | None = None
) -> Model:
    """Zero small Conv weights, by the paper's `factor` or until `sparsity` of them are zero."""
    return thresholded(model, choose_thresholds(model, method, factor=factor, sparsity=sparsity))


def thresholded(model: Model, thresholds: Thresholds) -> Model:
    result = model.copy()
    for layer, weight in _conv_weights(result).items():
        values, stored = weight.read(), weight.stored.values
        # A float weight that the graph quantizes keeps its stored values, not their rounded ones.
        decoded = weight.decoders and weight.decoders[0].op == "DequantizeLinear"
        large = np.abs(values) > np.float32(thresholds.by_layer[layer])
        # Adding zero leaves no negative zeros, which would compress worse.
        weight.write((values if decoded else stored) * large + 0)
    return result


def choose_thresholds(
    model: Model,
    method: str,
    *,
    factor: float | None = None,
    sparsity: float | None = None,
    distributions: list[Distribution] | None = None,
) -> Thresholds:
    """For `sparsity`, the smallest factor that reaches it, with no rounding to whole percents."""
    if method not in METHODS:
        raise unknown_name("threshold method", method, METHODS)
    given = [value for value in (factor, sparsity) if value is not None]
    if len(given) != 1 or not 0 <= given[0] <= 1:
        raise InputError(f"{method} needs one of --factor and --sparsity. Give it from 0 to 1.")
    layers = _Layers(model, whole_percents=factor is not None)
    if distributions is not None:
        layers.distributions = distributions
    factor = _solve(layers, method, given[0]) if factor is None else factor
    return Thresholds(factor, dict(zip(layers.names, METHODS[method](layers, factor), strict=True)))


def weight_distributions(model: Model) -> list[Distribution]:
    return [_distribution(name, _finite(name, w)) for name, w in _conv_weights(model).items()]


def _solve(layers: _Layers, method: str, sparsity: float) -> float:
    def reached(factor: float) -> float:
        return layers.sparsity(METHODS[method](layers, factor))

    if reached(1) < sparsity:
        raise InputError(
            f"{method} zeroes at most {math.floor(reached(1) * 1000) / 1000} of this model's Conv "
            f"weights, short of --sparsity {sparsity:g}. Ask for less, or use --method hsm."
        )
    low, high = 0.0, float(reached(0) < sparsity)
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        low, high = (middle, high) if reached(middle) < sparsity else (low, middle)
    return high


def _finite(layer: str, weight: Weight) -> np.ndarray:
    if not np.isfinite(values := weight.read()).all():
        raise InputError(f"The weights of {layer!r} are not all finite. Export the model again.")
    return values


def _quantile(ordered: np.ndarray, level: float) -> float:
    below, part = divmod(level * (len(ordered) - 1), 1)
    around = ordered[int(below) : int(below) + 2].tolist()
    return float(around[0] + part * (around[-1] - around[0]))


def _distribution(layer: str, values: np.ndarray) -> Distribution:
    # Several times faster than numpy's own percentile.
    ordered = np.sort(values, None)
    low, q1, median, q3, high = (_quantile(ordered, quarter / 4) for quarter in range(5))
    iqr = q3 - q1
    fences = np.array([q1 - OUTLIER_IQRS * iqr, q3 + OUTLIER_IQRS * iqr], ordered.dtype)
    inside = ordered.searchsorted(fences[1], "right") - ordered.searchsorted(fences[0])
    density = 1 - iqr / (high - low) if high > low else 0.0
    return Distribution(
        layer,
        values.size,
        low,
        q1,
        median,
        q3,
        high,
        iqr,
        1 - iqr,
        density,
        values.size - int(inside),
    )


def _conv_weights(model: Model) -> dict[str, Weight]:
    """By layer name. A weight that layers share belongs to the first."""
    first: dict[str, tuple[str, Weight]] = {}
    for layer in layers_of(model):
        if layer.node.op == "Conv":
            first.setdefault(layer.weight.stored.name, (layer.name, layer.weight))
    if not first:
        raise InputError(
            "The threshold methods act on Conv weights, and the model stores none. "
            "Leave out --method and give --data."
        )
    return dict(first.values())
