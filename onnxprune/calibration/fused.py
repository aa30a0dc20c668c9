"""A layer together with what follows it channel by channel."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import onnx_graphsurgeon as gs

from onnxprune.graph.layers import Layer, layers_of
from onnxprune.graph.model import Model, is_static, operator, producer
from onnxprune.graph.operators import ACTIVATIONS, ARITHMETIC, RESHAPES
from onnxprune.graph.runtime import Runtime, Session
from onnxprune.graph.weights import QUANTIZERS, Weight

LONGEST_ACTIVATION = 10


@dataclass(eq=False)
class FusedLayer:
    """`activation(scale · layer(x) + shift + shortcut)`, or with the shortcut added last."""

    layer: Layer
    affine: list[gs.Node] = field(default_factory=list)
    """BatchNormalization, and Mul and Add by constants."""
    join: gs.Node | None = None
    """The Add of a residual connection, if this layer is the last of its inputs to be ready."""
    shortcut: gs.Tensor | None = None
    shortcut_is_last: bool = False
    activation: list[gs.Node] = field(default_factory=list)

    @property
    def linear_output(self) -> gs.Tensor:
        """What the activation is applied to."""
        if self.join and not self.shortcut_is_last:
            return self.join.outputs[0]
        return self.affine[-1].outputs[0] if self.affine else self.layer.output

    @property
    def response(self) -> gs.Tensor:
        return self.activation[-1].outputs[0] if self.activation else self.linear_output

    def scale_and_shift(self) -> tuple[np.ndarray, np.ndarray]:
        """For each output channel, from the bare product with the weight to the end of `affine`."""
        node, width = self.layer.node, self.layer.out_channels
        scale, shift = np.full(width, node.attrs.get("alpha", 1.0)), np.zeros(width)
        if self.layer.bias:
            shift += node.attrs.get("beta", 1.0) * self.layer.bias.read().ravel()[-width:]
        for step in self.affine:
            gain, offset = affine_terms(step)
            scale, shift = scale * gain, shift * gain + offset
        return scale, shift


def affine_terms(node: gs.Node) -> tuple[np.ndarray | float, np.ndarray | float]:
    values = [w.read().ravel().astype(float) for t in node.inputs if (w := Weight.behind(t))]
    if node.op != "BatchNormalization":
        return (values[0], 0.0) if node.op == "Mul" else (1.0, values[0])
    scale, bias, mean, variance = values
    gain = scale / np.sqrt(variance + node.attrs.get("epsilon", 1e-5))
    return gain, bias - mean * gain


def fused_layers(model: Model) -> dict[str, FusedLayer]:
    """By layer name, in graph order."""
    outputs = {tensor.name for tensor in model.graph.outputs}
    depth = _depths(model)
    return {layer.name: _block(layer, outputs, depth) for layer in layers_of(model)}


def activation_of(
    model: Model, block: FusedLayer, runtime: Runtime
) -> Callable[[np.ndarray], np.ndarray] | None:
    """As a function of an array of any shape, unless it has a constant for each channel."""
    source = block.linear_output
    constants = [t for node in block.activation for t in node.inputs if Weight.behind(t)]
    if not block.activation or any(math.prod(tensor.shape) > 1 for tensor in constants):
        return None
    shape, source.shape = source.shape, None
    session = Session(model, runtime, [block.response], [source])
    source.shape = shape
    return lambda x: session({source.name: x.ravel()})[block.response.name].reshape(x.shape)


def is_fixed_decoder(layer: Layer) -> bool:
    """Whether it only takes a distribution's mean, as YOLOv8's DFL does. It was not learned."""
    node = producer(layer.input)
    while node is not None and node.op in RESHAPES | {"Transpose", "Cast", *QUANTIZERS}:
        node = producer(node.inputs[0])
    return layer.out_channels == 1 and node is not None and node.op == "Softmax"


def _depths(model: Model) -> dict[str, tuple[int, int]]:
    """For each tensor, the most layers on a path to it, and its node's place to break ties."""
    depth: dict[str, tuple[int, int]] = {}
    for place, node in enumerate(model.graph.nodes):
        layers = max((depth.get(tensor.name, (0, 0))[0] for tensor in node.inputs), default=0)
        depth |= {t.name: (layers + bool(Layer.of(node)), place) for t in node.outputs}
    return depth


def _block(layer: Layer, outputs: set[str], depth: dict[str, tuple[int, int]]) -> FusedLayer:
    def sole_reader(tensor: gs.Tensor) -> gs.Node | None:
        readers = [node for node in tensor.outputs if node.op != "Shape"]
        return readers[0] if len(readers) == 1 and tensor.name not in outputs else None

    def attach_shortcut(tensor: gs.Tensor) -> None:
        add = sole_reader(tensor)
        if add is not None and operator(add) == "Add" and is_static(tensor):
            other = add.inputs[add.inputs[0] is tensor]
            earlier = depth.get(other.name, (0, 0)) < depth[tensor.name]
            if earlier and other.shape == tensor.shape and isinstance(other, gs.Variable):
                block.join, block.shortcut = add, other

    block = FusedLayer(layer)
    while (node := sole_reader(block.linear_output)) is not None and _is_affine(node, layer):
        block.affine.append(node)
    attach_shortcut(block.linear_output)
    block.activation = _activation(block.linear_output, layer, outputs)
    if block.join is None and block.activation:
        attach_shortcut(block.response)
        block.shortcut_is_last = block.join is not None
    return block


def _is_per_channel(tensor: gs.Tensor, layer: Layer) -> bool:
    if Weight.behind(tensor) is None or len(tensor.shape) > len(layer.output.shape):
        return False
    from_end = layer.channel_axis - len(layer.output.shape)
    return all(
        size == 1 or axis == from_end for axis, size in enumerate(tensor.shape, -len(tensor.shape))
    )


def _is_affine(node: gs.Node, layer: Layer) -> bool:
    if operator(node) == "BatchNormalization":
        return layer.channel_axis == 1 and all(map(Weight.behind, node.inputs[1:]))
    constant = any(_is_per_channel(tensor, layer) for tensor in node.inputs)
    return operator(node) in ("Add", "Mul") and constant


def _activation(source: gs.Tensor, layer: Layer, outputs: set[str]) -> list[gs.Node]:
    """The longest run of elementwise nodes, on `source` and constants, that ends in one tensor."""
    inside, nodes, longest = {source.name: source}, {}, []

    def joins(node: gs.Node) -> bool:
        fed = all(not t.name or t.name in inside or _is_per_channel(t, layer) for t in node.inputs)
        return fed and node.name not in nodes and operator(node) in ACTIVATIONS | ARITHMETIC

    def escapes(tensor: gs.Tensor) -> bool:
        return tensor.name in outputs or any(r.name not in nodes for r in tensor.outputs)

    for _ in range(LONGEST_ACTIVATION):
        node = next((r for tensor in inside.values() for r in tensor.outputs if joins(r)), None)
        if node is None:
            break
        nodes[node.name] = node
        if not any(map(escapes, inside.values())):
            longest = list(nodes.values())
        inside[node.outputs[0].name] = node.outputs[0]
    return longest
