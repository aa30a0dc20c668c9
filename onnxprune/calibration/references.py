"""What the dense model's layers gave, at the positions on which they will be refitted."""

import math
from collections.abc import Iterator

import numpy as np

from onnxprune.calibration.fused import FusedLayer
from onnxprune.calibration.positions import columns, pick, position_count
from onnxprune.calibration.spill import Row, SpillStore
from onnxprune.graph.runtime import Feed

FEWEST_INPUTS = 256
# A layer's patches are held in memory whole: at most this many values, times `per_input`.
LARGEST_PATCH_MATRIX = 2**21


class Reference:
    def __init__(self, block: FusedLayer, store: SpillStore, samples: int, per_input: int) -> None:
        self.block = block
        layer = block.layer
        inputs = layer.in_channels * math.prod(layer.kernel)
        wanted = per_input * max(inputs // layer.groups, FEWEST_INPUTS)
        wanted = min(wanted, LARGEST_PATCH_MATRIX * per_input // inputs)
        available = position_count(layer.output.shape, layer.channel_axis)
        self.per_sample = min(math.ceil(wanted / samples), available)
        self.importance = np.ones((samples, self.per_sample), np.float32)
        self.positions, self.linear_output, self.shortcut = store.row(), store.row(), store.row()

    @property
    def tensors(self) -> list[str]:
        block = self.block
        late = [block.shortcut.name] if block.shortcut and block.shortcut_is_last else []
        return [block.linear_output.name, *late]

    def record(self, number: int, values: Feed, maps: Feed, random: np.random.Generator) -> None:
        found = [columns(values[name], self.block.layer.channel_axis) for name in self.tensors]
        saliency = maps.get(self.tensors[0], np.ones(found[0].shape[1], np.float32))
        chosen, self.importance[number] = pick(saliency, self.per_sample, random)
        self.positions[number] = chosen
        for row, each in zip((self.linear_output, self.shortcut), found, strict=False):
            row[number] = each.take(chosen, 1)

    @property
    def nbytes(self) -> int:
        return self.importance.nbytes * (2 + len(self.tensors) * self.block.layer.out_channels)

    def stacked(self) -> list[np.ndarray]:
        """All that was recorded, with the samples along the first axis."""
        numbers = range(len(self.importance))
        return [self.importance, *(np.stack([row[n] for n in numbers]) for row in self._rows)]

    def restore(self, stacked: Iterator[np.ndarray]) -> None:
        self.importance = next(stacked)
        for row in self._rows:
            for number, values in enumerate(next(stacked)):
                row[number] = values

    @property
    def _rows(self) -> list[Row]:
        return [self.positions, self.linear_output, self.shortcut][: 1 + len(self.tensors)]
