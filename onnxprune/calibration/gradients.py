"""Activations of the dense model, with the gradient of a random direction of damage."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from onnxprune.calibration import backward  # noqa: F401  (registers the derivatives)
from onnxprune.calibration.backward.tape import Tape
from onnxprune.graph.model import Model, tensors_of
from onnxprune.graph.runtime import Feed, Runtime, Session

# Draws, for the given outputs, a direction whose covariance is the curvature of the task's loss.
Directions = Callable[[Feed, np.random.Generator], Feed]

# Adds to the backward graph what is wanted of it.
Probe = Callable[[Tape], gs.Tensor]


class Gradients:
    """For one feed: the `values` named, and what each of the `probes` gives, by its key.

    A change `d` to a tensor with gradient `g` costs the task about the mean of `(g · d)²`.
    """

    def __init__(
        self,
        model: Model,
        runtime: Runtime,
        directions: Directions,
        values: Sequence[str],
        probes: Mapping[str, Probe],
    ) -> None:
        tape = Tape(model.copy())
        tensors = tensors_of(tape.forward.graph.nodes)
        self._directions, self._keys = directions, list(probes)
        wanted = [tape.op("Identity", probe(tape)) for probe in probes.values()]
        self._backward = Session(tape.model, runtime, wanted) if wanted else None
        used = self._backward.inputs if self._backward else {}
        self._saved = {name: t.name for name, (_, t) in tape.saved.items() if t.name in used}
        self._seeds = {name: t.name for name, (_, t) in tape.seeds.items()}
        exposed = [tensors[name] for name in values]
        exposed += [tape.saved[name][0] for name in self._saved]
        exposed += [tensor for tensor, _ in tape.seeds.values()]
        self._forward = Session(tape.forward, runtime, exposed, extra=tape.forward_extra)

    def __call__(self, feed: Feed, random: np.random.Generator) -> tuple[Feed, Feed]:
        values = self._forward(feed)
        if self._backward is None:
            return values, {}
        directions = self._directions({name: values[name] for name in self._seeds}, random)
        given = {twin: values[name] for name, twin in self._saved.items()}
        given |= {twin: directions[name] for name, twin in self._seeds.items()}
        return values, dict(zip(self._keys, self._backward(given).values(), strict=True))


def total(tensor: gs.Tensor) -> Probe:
    return lambda tape: tape.output_gradient(tensor)


def through_readers(tensor: gs.Tensor) -> Probe:
    """The part of its gradient that comes through the layers that read it."""

    def probe(tape: Tape) -> gs.Tensor:
        parts = [part for node in tensor.outputs if (part := tape.through_layers.get(node.name))]
        if not parts:
            return tape.op("Expand", 0.0, tensor.shape)
        return parts[0] if len(parts) == 1 else tape.op("Sum", *parts)

    return probe


def saliency(tensor: gs.Tensor, axis: int) -> Probe:
    """The squared gradient at each position, summed over the channels on `axis`."""

    def probe(tape: Tape) -> gs.Tensor:
        gradient = tape.output_gradient(tensor)
        # Twice as fast as ReduceSumSquare.
        return tape.op("ReduceSum", tape.op("Mul", gradient, gradient), [axis])

    return probe
