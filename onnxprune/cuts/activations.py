"""Activations: a Relu in place of the first layer's SiLU or its like.

TensorRT runs such an activation as a pass of its own over the model's largest tensor, and a Relu
inside the layer. There the values lie mostly far from zero, where the two agree.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from onnxprune import tuning
from onnxprune.calibration.fused import FusedLayer, activation_of, fused_layers
from onnxprune.calibration.positions import Patches, position_count
from onnxprune.cuts.base import CUTS, CutKind, Decision, PlanEdit
from onnxprune.data.samples import Samples
from onnxprune.errors import unknown_name
from onnxprune.graph.layers import Layer
from onnxprune.graph.model import Model, is_static
from onnxprune.graph.runtime import Runtime, Session
from onnxprune.notes import Listing
from onnxprune.repair.fit import Fit, Problem
from onnxprune.repair.rescale import add_to_shift
from onnxprune.targets.latency.engine import NATIVE, reads_the_image
from onnxprune.targets.latency.kernels import kernels

# An activation has to come this near to a Relu at these values, in shares of them.
PROBES, RELU_LIKE = np.array([-20, 0, 20], np.float32), 0.125
SPARSE_SHARE = 0.25


@dataclass(frozen=True)
class UseRelu(PlanEdit):
    """The activation of the layer `node` becomes a Relu."""

    name = "use-relu"


@CUTS.register("activations")
class ActivationCuts(CutKind):
    """It is fitted in a second, so it is tried as a route and needs no analysis."""

    edits, order, is_budgeted = (UseRelu,), 95, False
    listing = Listing("relu_layers", "Activations replaced by Relu", ["layer"])

    def offer(self) -> list[Decision]:
        return []

    def check(self, edits: Sequence[UseRelu]) -> None:
        names = slow_activations(self.scope.model)
        if unknown := {edit.node for edit in edits} - names:
            raise unknown_name("first layer that can take a Relu", min(unknown), names)


def slow_activations(model: Model, protected: Collection[str] = ()) -> frozenset[str]:
    """The layers whose activation can be replaced, and takes a pass of its own."""
    blocks = fused_layers(model)

    def can_change(block: FusedLayer) -> bool:
        readers = [blocks.get(node.name) for node in block.response.outputs]
        if block.join or not (readers and all(readers)):
            return False
        layers = [each.layer for each in (block, *filter(None, readers))]
        are_plain = all(_is_plain(layer) and layer.name not in protected for layer in layers)
        function = activation_of(model, block, Runtime(threads=1))
        if not (are_plain and function) or {node.op for node in block.activation} <= NATIVE:
            return False
        return bool(np.all(np.abs(function(PROBES) - PROBES.clip(0)) <= RELU_LIKE * np.abs(PROBES)))

    first = (kernel.name for kernel in kernels(model) if reads_the_image(kernel))
    return frozenset(name for name in first if name in blocks and can_change(blocks[name]))


def with_relus(model: Model, names: Collection[str], samples: Samples, runtime: Runtime) -> Model:
    """The layers that read them are refitted on `samples`, if there are any."""
    if not (names := slow_activations(model).intersection(names) if names else ()):
        return model
    result = model.copy()
    for name in sorted(names):
        blocks = fused_layers(result)
        block = blocks[name]
        if len(samples):
            _refit(
                result, block, [blocks[n.name] for n in block.response.outputs], samples, runtime
            )
        last = block.activation[-1]
        last.op, last.attrs, last.inputs = "Relu", {}, [block.linear_output]
        result.remove_dead_nodes()
    return result


def _is_plain(layer: Layer) -> bool:
    """A Conv with float weights of its own, none of which has to stay zero."""
    is_own = len(layer.weight.stored.outputs) == 1 and not layer.weight.decoders
    is_sparse = np.mean(layer.weight.stored.values == 0) > SPARSE_SHARE
    return layer.node.op == "Conv" and is_static(layer.input) and is_own and not is_sparse


def _refit(
    model: Model, block: FusedLayer, readers: list[FusedLayer], samples: Samples, runtime: Runtime
) -> None:
    function = activation_of(model, block, runtime)
    assert function
    session, random = Session(model, runtime, [block.linear_output]), np.random.default_rng(0)
    takers = [(Patches(each.layer), each.layer) for each in readers]
    seen: list[list[np.ndarray]] = [[] for _ in readers]
    for feed in samples:
        values = session(feed)[block.linear_output.name]
        for own, (take, layer) in zip(seen, takers, strict=True):
            count = position_count(layer.output.shape, 1)
            positions = random.integers(count, size=math.ceil(tuning.RELU_POSITIONS / len(samples)))
            own.append(take(values, positions))
    # Padding reads as zero before the activation and after it.
    for reader, patches in zip(readers, map(np.hstack, seen), strict=True):
        before, after = function(patches), patches.clip(0)
        _refit_reader(model, reader, before.astype(np.float32), after.astype(np.float32))


def _refit_reader(model: Model, block: FusedLayer, before: np.ndarray, after: np.ndarray) -> None:
    layer = block.layer
    weights = layer.filters().reshape(layer.groups, layer.out_channels // layer.groups, -1)
    before, after = (x.reshape(layer.groups, weights.shape[-1], -1) for x in (before, after))
    importance, bias = np.ones(after.shape[-1], np.float32), np.zeros_like(weights[..., :1])
    problem = Problem(after, importance, weights, bias, True, weights @ before, None, None, None)
    (fit := Fit(problem, tuning.RELU_RIDGE)).solve_linearly()
    layer.set_matrix(fit.weights.reshape(layer.matrix().shape))
    add_to_shift(model, block, block.scale_and_shift()[0] * fit.bias.ravel())
