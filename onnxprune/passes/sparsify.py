"""Zeroing weights by a second-order loss, with the same refit as a cut."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from onnxprune.budgets.zeros import weights_to_keep
from onnxprune.calibration.calibration import Calibration
from onnxprune.errors import InputError
from onnxprune.graph.factor import WIDEST_OUTPUT, Split
from onnxprune.graph.layers import Layer
from onnxprune.graph.model import Model, is_static
from onnxprune.repair.base import Changes, Solver, solve_from_weights
from onnxprune.repair.refit import refit
from onnxprune.repair.sparse import WIDEST_GRAM, Sparse, Support, largest, two_of_four
from onnxprune.targets.tensorrt.sparsity import zeros_in_fours


def allows_pattern(layer: Layer) -> bool:
    return layer.node.op != "ConvTranspose" and layer.in_channels // layer.groups % 4 == 0


def has_pattern(layer: Layer) -> bool:
    """Whether it holds 2:4 by design, not by chance or for being all but empty."""
    zeros = zeros_in_fours(layer.node)
    return zeros is not None and len(zeros) >= 16 and zeros.min() >= 2 and zeros.mean() < 3


def pattern_solver(layer: Layer) -> Solver:
    """For a layer that held 2:4 before it was cut."""
    if not allows_pattern(layer):
        raise InputError(
            f"{layer.name!r} has 2:4 weights, which {layer.in_channels} input channels cannot "
            "hold. Give --align 16, or prune first and sparsify afterwards."
        )
    return Sparse(two_of_four(math.prod(layer.kernel)))


def with_pattern(calibration: Calibration, layers: Sequence[Layer]) -> Model:
    calibration = replace(calibration, studied=list(map(Split, _measurable(layers))))
    return _refitted(calibration, {x.name: two_of_four(math.prod(x.kernel)) for x in layers})


def with_pattern_by_magnitude(model: Model, layers: Sequence[Layer]) -> Model:
    result = model.copy()
    solve_from_weights(result, {layer.name: pattern_solver(layer) for layer in layers})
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


def fittable(calibration: Calibration) -> list[Layer]:
    return [each.layer for each in calibration.blocks.values() if is_static(each.layer.input)]


def _measurable(layers: Sequence[Layer]) -> list[Layer]:
    return [
        layer
        for layer in layers
        if layer.groups == 1
        and layer.out_channels <= WIDEST_OUTPUT
        and layer.filters().shape[1] <= WIDEST_GRAM
    ]


def _refitted(calibration: Calibration, supports: Mapping[str, Support]) -> Model:
    care, blocks = calibration.effort.mask_care, calibration.blocks
    solvers: dict[str, Solver] = {
        name: Sparse(support, calibration.curvatures.get(name), care(blocks[name].layer))
        for name, support in supports.items()
    }
    model, keep = calibration.channels.model.copy(), np.ones(calibration.channels.unit_count, bool)
    refit(model, keep, calibration, Changes(solvers=solvers))
    return model
