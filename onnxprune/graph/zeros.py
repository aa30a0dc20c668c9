"""Weights that are zero, and the multiplications that hardware could skip for them."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from onnxprune.graph.costs import node_macs
from onnxprune.graph.layers import layers_of
from onnxprune.graph.model import Model


@dataclass(frozen=True)
class Zeros:
    weights: int
    zeros: int
    sparsity: float
    skipped_macs: int


def count_zeros(model: Model, operators: Collection[str] | None = None) -> Zeros:
    """A shared weight counts once, and its skipped multiplications at every use."""
    stored, skipped = {}, 0
    for layer in layers_of(model):
        if operators is None or layer.node.op in operators:
            values = layer.weight.read()
            zeros = int(np.count_nonzero(values == 0))
            stored[layer.weight.stored.name] = values.size, zeros
            skipped += node_macs(layer.node) * zeros // max(values.size, 1)
    weights, zeros = (sum(counts[part] for counts in stored.values()) for part in (0, 1))
    return Zeros(weights, zeros, zeros / max(weights, 1), skipped)
