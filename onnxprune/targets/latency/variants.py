"""The narrower copies of a model that show how each layer's time follows its width."""

import numpy as np

from onnxprune.channels.narrow import narrowed
from onnxprune.graph.factor import Split, can_factor, factor_for_timing, suits_axes
from onnxprune.graph.layers import layers_of
from onnxprune.graph.model import Model

NARROWEST = 0.4
# Of the rank at which a split saves nothing.
RANK_SHARES = (0.4, 0.85)


def variants_of(model: Model, align: int, count: int = 4) -> list[Model]:
    """Widths are random around each share, so that a layer's inputs and outputs vary apart.

    In every other one, the layers are split too.
    """
    shares = np.linspace(1, NARROWEST, count + 1)[1:].tolist()
    return [variant(model, share, align, seed, seed % 2 == 0) for seed, share in enumerate(shares)]


def variant(model: Model, share: float, align: int, seed: int, splits: bool) -> Model:
    result, random = narrowed(model, share, align, seed), np.random.default_rng(seed)
    layers = [x for x in layers_of(result) if can_factor(x) and splits]
    ranks = [
        (split, rank)
        for split in (
            Split(x, suits_axes(x))
            for x in layers
            if suits_axes(x) or max(x.kernel, default=1) == 1
        )
        if (rank := int(split.break_even * random.uniform(*RANK_SHARES)) // align * align)
    ]
    factor_for_timing(result, ranks)
    return result
