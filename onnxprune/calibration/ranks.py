"""The error that is left when a layer is split, for every rank at once."""

import math

import numpy as np
import onnx_graphsurgeon as gs

from onnxprune.calibration.backward.linear import layer_input
from onnxprune.calibration.backward.tape import Tape
from onnxprune.calibration.components import halves, works_from_inputs
from onnxprune.calibration.gradients import Probe
from onnxprune.calibration.sites import Moments
from onnxprune.graph.factor import Split
from onnxprune.graph.runtime import Feed


class Components:
    """Like `Terms`, with a term for each channel between the halves.

    The backward graph computes the terms of the ranks that save something. The last term takes
    all that is left of the layer's output.
    """

    def __init__(self, split: Split, moments: Moments) -> None:
        self._split, self._key, filters = split, f"{split.name} by rank", split.layer.filters()
        self.needs: tuple[list[str], dict[str, Probe]] = [], {self._key: self._probe}
        self._rank = rank = min(split.full_rank, math.floor(split.break_even) + 1)
        first, second, encoder = halves(split, filters, moments.relations, moments.curvature, rank)
        self._weights, mean = split.weights(first, second), moments.mean
        level = filters @ mean.repeat(split.taps) if works_from_inputs(split) else mean
        levels = second.reshape(len(filters), rank, -1).sum(2) * (encoder @ mean)
        scale = split.layer.node.attrs.get("alpha", 1.0)
        self._levels = (np.column_stack([levels, level]).T * scale).astype(np.float32)

    def _probe(self, tape: Tape) -> gs.Tensor:
        """`g · e` for each term and for the whole layer, then each channel's sum of `g`."""
        split, layer, (first, second) = self._split, self._split.layer, self._weights
        given, gradient = tape.value(layer.input), tape.output_gradient(layer.output)
        op, attrs, shape = layer.node.op, split.attrs, split.middle_shape(self._rank)
        operands = [gs.Variable("middle", np.float32, shape), gs.Constant("second", second)]
        result = gs.Variable("result", np.float32, layer.output.shape)
        pulled = layer_input(tape, gs.Node(op, "second", attrs[1], operands, [result]), 0, gradient)
        terms = tape.op("Mul", tape.op(op, given, first, **attrs[0]), pulled)
        whole = tape.through_layers.get(layer.name) or layer_input(tape, layer.node, 0, gradient)
        positions = [axis for axis in range(len(shape)) if axis != layer.channel_axis]
        sums = [
            tape.op("ReduceSum", part, positions, keepdims=0, noop_with_empty_axes=1)
            for part in (terms, tape.op("Mul", given, whole), gradient)
        ]
        return tape.op("Concat", *sums, axis=0)

    def effects(self, values: Feed, gradients: Feed) -> np.ndarray:
        ends = self._rank, -self._split.layer.out_channels
        terms, whole, gradient = np.split(gradients[self._key], ends)
        centred = np.append(terms, whole.sum(dtype=float)) - self._levels @ gradient
        effects = np.zeros(self._split.full_rank)
        effects[: self._rank] = centred[:-1]
        effects[-1] += centred[-1] - centred[:-1].sum()
        return effects
