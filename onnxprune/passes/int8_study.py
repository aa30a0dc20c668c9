"""INT8 fitted to the task: one backward pass gives the ranges, the weights and the worst layers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from onnxprune import tuning
from onnxprune.calibration.fused import fused_layers
from onnxprune.calibration.gradients import Directions, Gradients, total
from onnxprune.calibration.positions import Patches, columns, pick
from onnxprune.calibration.spill import Row, SpillStore
from onnxprune.data.samples import Samples
from onnxprune.graph.layers import Layer, layers_of
from onnxprune.graph.model import Model, is_static, producer
from onnxprune.graph.workers import Workers
from onnxprune.passes.int8_ranges import Int8Guide, histogram
from onnxprune.progress import track
from onnxprune.repair.rescale import add_to_shift
from onnxprune.repair.rounding import rounded_layer

PATCH_BYTES = 5e8
MOST_PATCH_VALUES = 2**24


@dataclass(frozen=True)
class Int8Grid:
    scale: float
    low: int
    high: int
    """The lowest and highest steps from zero."""

    def __call__(self, values: np.ndarray) -> np.ndarray:
        steps = np.rint(values / np.float32(self.scale))
        return np.multiply(
            steps.clip(self.low, self.high, out=steps), np.float32(self.scale), out=steps
        )


class Int8Study(Int8Guide):
    """Its `histograms` count each value by the square of its gradient. They are measured once."""

    def __init__(self, samples: Samples, directions: Directions, workers: Workers) -> None:
        super().__init__(samples)
        self._samples, self._directions, self._workers = samples, directions, workers
        self._store = SpillStore(PATCH_BYTES)
        self.counts: dict[str, np.ndarray] = {}
        self.damages: dict[str, float] = {}
        """By layer, once it is `refitted`: what its own rounding costs the task."""
        self._patches: dict[str, tuple[Row, Row]] = {}
        self._curvatures: dict[str, np.ndarray] = {}

    def histograms(self, model: Model, tensors: Sequence[gs.Tensor]) -> dict[str, np.ndarray]:
        if not {tensor.name for tensor in tensors} <= self.counts.keys():
            self._measure(model, tensors)
        return self.counts

    def refitted(self, model: Model, quantized: Model) -> Model:
        """The float `model`, with weights that suit the grids of its `quantized` copy."""
        result = model.copy()
        blocks, twins = fused_layers(result), {node.name: node for node in quantized.graph.nodes}
        for name in track(
            sorted(self._patches.keys() & blocks.keys() & twins.keys()), "Rounding weights"
        ):
            layer, grid = blocks[name].layer, grid_of(quantized, twins[name].inputs[0])
            # A layer that stays in floats may still read what an INT8 one wrote.
            is_float_layer = not _is_dequantized(twins[name].inputs[1])
            if grid is None or is_float_layer or len(layer.weight.stored.outputs) > 1:
                continue
            patches, importance = (
                np.concatenate([row[n] for n in range(len(self._samples))], -1)
                for row in self._patches[name]
            )
            exact = patches.reshape(layer.groups, -1, len(importance))
            weights = layer.matrix().reshape(layer.groups, -1, exact.shape[1]).astype(np.float32)
            found = rounded_layer(weights, exact, grid(exact), importance, _levels(twins[name]))
            gain, _ = blocks[name].scale_and_shift()
            layer.set_matrix(found.weights.reshape(layer.matrix().shape))
            add_to_shift(result, blocks[name], gain * found.shift)
            self.damages[name] = float(self._curvatures[name] @ found.errors)
        return result

    def _measure(self, model: Model, tensors: Sequence[gs.Tensor]) -> None:
        names, count = {tensor.name for tensor in tensors}, len(self._samples)
        layers = [x for x in layers_of(model) if x.input.name in names and is_static(x.input)]
        probes = {t.name: total(t) for t in tensors if is_static(t)}
        probes |= {layer.output.name: total(layer.output) for layer in layers}
        run = Gradients(model, self._workers.runtime, self._directions, sorted(names), probes)
        self._patches = {x.name: (self._store.row(), self._store.row()) for x in layers}
        takers = {x.name: Patches(x) for x in layers}

        def work(number: int) -> list[dict[str, np.ndarray]]:
            random = np.random.default_rng(number)
            values, gradients = run(self._samples[number], random)
            curvatures = {}
            for layer in layers:
                squares = np.square(columns(gradients[layer.output.name], layer.channel_axis))
                curvatures[layer.name] = np.nan_to_num(squares.sum(1), posinf=0)
                wanted = math.ceil(_positions(layer) / count)
                chosen, weights = pick(squares.sum(0), wanted, random)
                patches, importance = self._patches[layer.name]
                patches[number] = takers[layer.name](values[layer.input.name], chosen)
                importance[number] = weights
            return [{n: _weighted(values[n], gradients.get(n)) for n in names}, curvatures]

        self.counts, self._curvatures = {}, {}
        for found in track(self._workers.map(work, range(count)), "Measuring for INT8", count):
            for totals, own in zip((self.counts, self._curvatures), found, strict=True):
                totals |= {name: totals.get(name, 0) + each / count for name, each in own.items()}


def _weighted(values: np.ndarray, gradient: np.ndarray | None) -> np.ndarray:
    weights = np.zeros(1) if gradient is None else np.nan_to_num(np.square(gradient), posinf=0)
    weights = weights + (tuning.UNIFORM_SHARE * weights.mean() + 1e-20)
    return histogram(values, np.broadcast_to(weights, values.shape))


def _positions(layer: Layer) -> int:
    inputs = layer.in_channels * math.prod(layer.kernel)
    wanted = tuning.ROUNDING_POSITIONS * max(inputs // layer.groups, 256)
    return min(wanted, MOST_PATCH_VALUES // inputs)


def grid_of(model: Model, tensor: gs.Tensor) -> Int8Grid | None:
    """That of the Q/DQ pair which gave the tensor."""
    if not _is_dequantized(tensor):
        return None
    scale, zero = (np.asarray(model.value(each)) for each in tensor.inputs[0].inputs[1:3])
    limits = np.iinfo(zero.dtype)
    return Int8Grid(
        float(scale.item()), limits.min - int(zero.item()), limits.max - int(zero.item())
    )


def _is_dequantized(tensor: gs.Tensor) -> bool:
    return (node := producer(tensor)) is not None and node.op == "DequantizeLinear"


def _levels(layer: gs.Node) -> int:
    """The steps on either side of zero: all 127, unless the stored weights keep to 7 bits."""
    stored = layer.inputs[1].inputs[0].inputs[0]
    return int(np.abs(stored.values).max()) if isinstance(stored, gs.Constant) else 127
