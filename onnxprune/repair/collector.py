"""Between the graph and a layer's regression: gathering its samples, and writing its weights."""

import math

import numpy as np

from onnxprune.calibration.calibration import Calibration
from onnxprune.calibration.fused import FusedLayer, activation_of
from onnxprune.calibration.positions import Patches, columns
from onnxprune.graph.model import Model
from onnxprune.graph.runtime import Feed
from onnxprune.repair.fit import Problem
from onnxprune.repair.rescale import add_to_shift, bias_holder

SMALLEST_SCALE = 1e-8


class Collector:
    """The regression sees the layer with the scale and shift that follow it folded in."""

    def __init__(
        self, model: Model, block: FusedLayer, kept: np.ndarray, calibration: Calibration
    ) -> None:
        self.block, self.kept, self.model = block, kept, model
        self._runtime, layer = calibration.runtime, block.layer
        self._reference = calibration.references[layer.name]
        self._patches = Patches(layer)
        count = self._reference.per_sample * len(calibration.views)
        self._inputs = np.empty((layer.in_channels * math.prod(layer.kernel), count), np.float32)
        self._dense = np.empty((layer.out_channels, count), np.float32)
        self._shortcut = np.empty_like(self._dense) if block.shortcut else None
        scale, self._shift = block.scale_and_shift()
        self._usable = np.abs(scale) > SMALLEST_SCALE
        self.scale = np.where(self._usable, scale, SMALLEST_SCALE).astype(np.float32)[:, None]

    def add(self, number: int, values: Feed) -> None:
        block, reference = self.block, self._reference
        positions = reference.positions[number]
        span = slice(number * len(positions), (number + 1) * len(positions))
        self._inputs[:, span] = self._patches(values[block.layer.input.name], positions)
        self._dense[:, span] = reference.linear_output[number][self.kept]
        if self._shortcut is not None and block.shortcut is not None:
            shortcut = columns(values[block.shortcut.name], block.layer.channel_axis)
            self._shortcut[:, span] = shortcut.take(positions, 1)
            if block.shortcut_is_last:
                self._shortcut[:, span] -= reference.shortcut[number][self.kept]

    def problem(self) -> Problem:
        block, layer = self.block, self.block.layer

        def grouped(array: np.ndarray) -> np.ndarray:
            return array.reshape(layer.groups, -1, array.shape[-1]).astype(np.float32, copy=False)

        shortcut = None if self._shortcut is None else grouped(self._shortcut)
        importance = self._reference.importance.ravel()
        return Problem(
            inputs=grouped(self._inputs),
            importance=importance / importance.mean(),
            weights=grouped(layer.filters() * self.scale),
            bias=grouped(self._shift[:, None]),
            has_bias=layer.node.op != "MatMul" or bias_holder(block) is not None,
            target=grouped(self._dense),
            shortcut=None if block.shortcut_is_last else shortcut,
            activation=activation_of(self.model, block, self._runtime),
            late_error=shortcut if block.shortcut_is_last else None,
        )

    def write_weights(self, weights: np.ndarray) -> None:
        layer = self.block.layer
        filters = self.unscaled(weights.reshape(layer.out_channels, -1))
        layer.set_matrix(filters.reshape(layer.matrix().shape))

    def unscaled(self, filters: np.ndarray) -> np.ndarray:
        return filters / self.scale * self._usable[:, None]

    def write_bias(self, bias: np.ndarray) -> None:
        add_to_shift(self.model, self.block, bias.ravel() - self._shift)
