"""The error that is left when a kernel loses its outer rings and the rest is refitted."""

import numpy as np
import onnx_graphsurgeon as gs

from onnxprune.calibration.backward.tape import Tape
from onnxprune.calibration.gradients import Probe
from onnxprune.calibration.positions import Patches, position_count
from onnxprune.data.samples import Samples
from onnxprune.graph.crop import inner_window, smaller_sides
from onnxprune.graph.layers import Layer
from onnxprune.graph.model import Model
from onnxprune.graph.runtime import Feed, Runtime, Session

SAMPLES = 24
POSITIONS = 1024
DAMPING = 1e-4


class Rings:
    """Like `Terms`, with a term for each unit of the kernel's side."""

    def __init__(self, model: Model, layer: Layer, samples: Samples, runtime: Runtime) -> None:
        self._layer, self._sides, self._key = layer, smaller_sides(layer), f"{layer.name} by side"
        self.needs: tuple[list[str], dict[str, Probe]] = [], {self._key: self._probe}
        patches = _patches(model, layer, samples, runtime)
        covariance = np.cov(patches)
        covariance += np.eye(len(covariance)) * (DAMPING * covariance.diagonal().mean() + 1e-12)
        entries = np.arange(len(covariance)).reshape(1, *layer.weight.stored.shape[1:])
        errors = []
        for side in self._sides:
            inner, error = entries[inner_window(layer, side)].ravel(), layer.filters().astype(float)
            gram = covariance[np.ix_(inner, inner)]
            error[:, inner] -= np.linalg.solve(gram, covariance[inner] @ error.T).T
            errors.append(error)
        stacked = np.vstack(errors).astype(np.float32)
        self._weights = stacked.reshape(-1, *entries.shape[1:]), -stacked @ patches.mean(1)

    def _probe(self, tape: Tape) -> gs.Tensor:
        """`g · e` for each smaller side, from one convolution that gives all of their errors."""
        layer = self._layer
        errors = tape.op("Conv", tape.value(layer.input), *self._weights, **layer.node.attrs)
        by_side = tape.op("Reshape", errors, [0, len(self._sides), -1])
        gradient = tape.op("Reshape", tape.output_gradient(layer.output), [0, 1, -1])
        return tape.op("ReduceSum", tape.op("Mul", by_side, gradient), [0, 2], keepdims=0)

    def effects(self, values: Feed, gradients: Feed) -> np.ndarray:
        totals, sides = np.append(gradients[self._key], 0), self._sides
        effects = np.zeros(self._layer.kernel[0])
        effects[list(sides)] = -np.diff(totals)
        return effects


def _patches(model: Model, layer: Layer, samples: Samples, runtime: Runtime) -> np.ndarray:
    session, take = Session(model, runtime, [layer.input]), Patches(layer)
    random, available = np.random.default_rng(0), position_count(layer.output.shape, 1)
    return np.hstack(
        [
            take(session(feed)[layer.input.name], random.integers(available, size=POSITIONS))
            for feed in samples.first(SAMPLES)
        ]
    )
