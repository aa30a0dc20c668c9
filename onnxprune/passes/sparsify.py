"""Zeroing weights by a second-order loss, with the same refit as a cut."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from onnxprune.budgets.zeros import weights_to_keep
from onnxprune.calibration.calibration import Calibration
from onnxprune.errors import InputError
from onnxprune.graph.factor import WIDEST_OUTPUT, Split
from onnxprune.graph.layers import Layer, layers_of
from onnxprune.graph.model import Model, is_static
from onnxprune.repair.refit import refit
from onnxprune.repair.sparse import WIDEST_GRAM, Support, fit_sparse, largest, two_of_four


def allows_pattern(layer: Layer) -> bool:
    return layer.node.op != "ConvTranspose" and layer.in_channels // layer.groups % 4 == 0


def with_pattern(calibration: Calibration, layers: Sequence[Layer]) -> Model:
    calibration = replace(calibration, studied=list(map(Split, _measurable(layers))))
    return _refitted(calibration, {x.name: two_of_four(math.prod(x.kernel)) for x in layers})


def with_pattern_by_magnitude(model: Model, layers: Sequence[Layer]) -> Model:
    result, names = model.copy(), {layer.name for layer in layers}
    for layer in layers_of(result):
        if layer.name in names:
            matrix = layer.matrix()
            layer.set_matrix(matrix * two_of_four(matrix.shape[-1])(np.abs(matrix)))
    return result


def with_sparsity(calibration: Calibration, layers: Sequence[Layer], sparsity: float) -> Model:
    """At least `sparsity` of the weights of `layers` become zero.

    Depthwise layers, with few weights and all of them needed, stay dense. Layers whose damage
    cannot be measured get the overall share.
    """
    distinct = list({layer.weight.stored.name: layer for layer in reversed(layers)}.values())[::-1]
    sizes = {layer.name: layer.weight.stored.values.size for layer in distinct}
    measured = _measurable(distinct)
    calibration = replace(calibration, studied=list(map(Split, measured)))
    counts = {
        x.name: sizes[x.name] if x.groups == x.in_channels else int(sizes[x.name] * (1 - sparsity))
        for x in distinct
        if x not in measured
    }
    left = int(sum(sizes.values()) * (1 - sparsity)) - sum(counts.values())
    counts |= weights_to_keep(calibration, measured, left) if measured else {}
    if (reached := 1 - sum(counts.values()) / sum(sizes.values())) < sparsity - 1e-9:
        raise InputError(
            f"At most {math.floor(reached * 1000) / 1000} of these layers' weights can be zeroed "
            f"and refitted. Ask for less than --sparsity {sparsity:g}."
        )
    # Every user of a shared weight gets the solver, whichever of them is fitted first.
    owner = {layer.weight.stored.name: layer.name for layer in distinct}
    kept = {layer.name: owner[layer.weight.stored.name] for layer in layers}
    thinned = {name: largest(max(counts[o], 1)) for name, o in kept.items() if counts[o] < sizes[o]}
    return _refitted(calibration, thinned)


def fittable(calibration: Calibration, layers: Sequence[Layer]) -> list[Layer]:
    return [x for x in layers if x.name in calibration.blocks and is_static(x.input)]


def _measurable(layers: Sequence[Layer]) -> list[Layer]:
    return [
        layer
        for layer in layers
        if layer.groups == 1
        and layer.out_channels <= WIDEST_OUTPUT
        and layer.filters().shape[1] <= WIDEST_GRAM
    ]


def _refitted(calibration: Calibration, supports: Mapping[str, Support]) -> Model:
    solvers = {
        name: functools.partial(
            fit_sparse, support=support, curvature=calibration.curvatures.get(name)
        )
        for name, support in supports.items()
    }
    model, keep = calibration.channels.model.copy(), np.ones(calibration.channels.unit_count, bool)
    refit(model, keep, calibration, solvers)
    return model
