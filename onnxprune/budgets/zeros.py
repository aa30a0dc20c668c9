"""How many weights each layer keeps, for a share of zeros over all of them."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from onnxprune import tuning
from onnxprune.budgets.allocate import least_damage
from onnxprune.calibration.calibration import Calibration
from onnxprune.calibration.positions import Patches
from onnxprune.cuts.splits import rank_curve
from onnxprune.graph.layers import Layer
from onnxprune.graph.runtime import Session
from onnxprune.progress import track
from onnxprune.repair.regression import Regression
from onnxprune.repair.sparse import Loss, eigen, largest

PROBED_SHARES = np.array([0.1, 0.3, 0.5, 0.75])
PROBE_STEPS = 12
SHARES = np.geomspace(0.01, 1, 200)
PATCHES_PER_INPUT = 4
PROBE_BYTES = 2**29


def weights_to_keep(
    calibration: Calibration, layers: Sequence[Layer], total: int
) -> dict[str, int]:
    """Split `total` weights among `layers`, which must be the calibration's studied ones."""
    rank_damages = calibration.curves(
        {s.name: rank_curve(calibration, s) for s in calibration.studied}
    )
    choices, damages = [], []
    for layer, patches in track(_patches(calibration, layers), "Probing layers", len(layers)):
        size = layer.weight.stored.values.size
        choices.append(np.unique(np.ceil(SHARES * size).astype(int).clip(1, size)))
        curvature = calibration.curvatures[layer.name]
        care = calibration.effort.mask_care(layer)
        probed = _probe(layer, patches, curvature, rank_damages[layer.name], care)
        damages.append(_interpolated(probed, choices[-1] / size))
    counts = least_damage(choices, damages, lambda kept: kept.sum(1), total)
    return {layer.name: int(count) for layer, count in zip(layers, counts, strict=True)}


def _probe(
    layer: Layer, patches: np.ndarray, curvature: np.ndarray, rank_damage: np.ndarray, care: float
) -> np.ndarray:
    """The damage at each probed share, from the share `care` of the filters.

    The layer's own loss misses how errors add up across an image. For a cut in rank both are
    known, and their ratio carries over.
    """
    centre = patches.mean(1, keepdims=True)
    flat, weights = np.ones(patches.shape[1], "f"), layer.filters()[None]
    # The damping that the real fit will have, on its four times as many patches.
    ridge = tuning.SPARSE_RIDGE / 4
    regression = Regression((patches - centre)[None], centre, flat, ridge)
    rows = np.linspace(0, len(curvature) - 1, math.ceil(care * len(curvature))).round().astype(int)
    loss = Loss(regression.gram() / regression.count, curvature[np.ix_(rows, rows)])
    some, parts = weights[:, rows], len(curvature) / len(rows)
    counts = (math.ceil(share * some.size) for share in PROBED_SHARES)
    errors = [parts * loss(loss.search(some, largest(n), PROBE_STEPS)[0] - some) for n in counts]
    (values,), (vectors,) = eigen(regression.covariance(weights[0])[None])
    root = vectors * np.sqrt(values.clip(0))
    spectrum = np.linalg.eigvalsh(root.T @ curvature @ root)
    tails = np.cumsum(np.sort(spectrum)[1 - len(rank_damage) :])[::-1]
    middle = slice(len(tails) // 8, len(tails) // 2 + 1)
    ratios = (rank_damage[middle] + 1e-30) / (tails[middle].clip(0) + 1e-30)
    return np.array(errors) * np.exp(np.log(ratios).mean())


def _interpolated(probed: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Small weights go first, so damage starts as the cube of the share removed."""
    steepness = np.log(probed.clip(1e-30) / (1 - PROBED_SHARES) ** 3)
    beyond = np.log(PROBED_SHARES[0] / shares).clip(0)
    return np.exp(np.interp(shares, PROBED_SHARES, steepness) + beyond) * (1 - shares) ** 3


def _patches(
    calibration: Calibration, layers: Sequence[Layer]
) -> Iterator[tuple[Layer, np.ndarray]]:
    """A few patches for each layer, in as many passes as keep them within `PROBE_BYTES`."""
    batch: list[tuple[Layer, int]] = []
    size = 0
    for layer in layers:
        inputs = layer.filters().shape[1]
        batch.append((layer, PATCHES_PER_INPUT * max(inputs, 512)))
        size += 4 * inputs * batch[-1][1]
        if size > PROBE_BYTES or layer is layers[-1]:
            yield from _gather(calibration, batch)
            batch, size = [], 0


def _gather(
    calibration: Calibration, wanted: Sequence[tuple[Layer, int]]
) -> Iterator[tuple[Layer, np.ndarray]]:
    workers, references = calibration.workers, calibration.references
    inputs = [layer.input for layer, _ in wanted if layer.input.inputs]
    session = Session(calibration.channels.model, workers.runtime, inputs) if inputs else None
    takers = [(Patches(layer), references[layer.name], count) for layer, count in wanted]

    def work(number: int) -> list[np.ndarray | None]:
        values = calibration.views[number]
        values = values | (session(values) if session else {})
        return [
            take(values[reference.block.layer.input.name], reference.positions[number])
            if number * reference.per_sample < count
            else None
            for take, reference, count in takers
        ]

    needed = max(math.ceil(count / reference.per_sample) for _, reference, count in takers)
    found = list(workers.map(work, range(min(needed, len(calibration.views)))))
    for index, (layer, _) in enumerate(wanted):
        yield layer, np.concatenate([row[index] for row in found if row[index] is not None], 1)
