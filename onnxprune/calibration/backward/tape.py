"""Building the backward graph."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from onnxprune.graph.layers import Layer
from onnxprune.graph.model import Model, Node, ancestors, is_float, is_static, operator
from onnxprune.graph.operators import swish_input
from onnxprune.graph.runtime import runnable_outputs
from onnxprune.registry import Registry

OPSET = 18

# From the gradient of a node's first output to that of the input in a slot; None if it has none.
Derivative = Callable[["Tape", gs.Node, int, gs.Tensor], gs.Tensor | None]

DERIVATIVES: Registry[Derivative] = Registry("derivative")


class Tape:
    """The backward graph of `forward`, which gains nodes for what only it can compute.

    Gradients start at `seeds`: the outputs, and the inputs of operators with no derivative.
    """

    def __init__(self, forward: Model) -> None:
        self.forward = forward
        opsets = [onnx.helper.make_opsetid("", OPSET), onnx.helper.make_opsetid("com.microsoft", 1)]
        header = onnx.helper.make_model(onnx.GraphProto(), opset_imports=opsets)
        self.model = Model(gs.Graph(opset=OPSET), header)
        self.saved: dict[str, tuple[gs.Tensor, gs.Variable]] = {}
        self.seeds: dict[str, tuple[gs.Tensor, gs.Variable]] = {}
        self.gradients: dict[str, gs.Tensor] = {}
        self.through_layers: dict[str, gs.Tensor] = {}
        """By layer: the part of its input's gradient that comes through it."""
        self.forward_extra: list[gs.Node] = []
        self._parts: dict[str, list[gs.Tensor]] = defaultdict(list)
        self._walk()

    def op(self, op: str, *inputs: Any, **attrs: Any) -> gs.Tensor:
        """Add a node. A plain number becomes an FP32 constant, and a list or tuple an int64 one."""
        return self.multi_op(op, 1, inputs, attrs)[0]

    def multi_op(
        self, op: str, outputs: int, inputs: Sequence[Any], attrs: dict[str, Any]
    ) -> list[gs.Variable]:
        node = _node(self.model, op, outputs, inputs, attrs)
        self.model.graph.nodes.append(node)
        return list(node.outputs)

    def forward_op(self, op: str, *inputs: Any, **attrs: Any) -> gs.Tensor:
        """Add an elementwise node to the forward pass, at the model's own opset."""
        self.forward_extra.append(_node(self.forward, op, 1, inputs, attrs))
        output = self.forward_extra[-1].outputs[0]
        output.shape, output.dtype = inputs[0].shape, np.dtype(np.float32)
        return output

    def value(self, tensor: gs.Tensor) -> gs.Tensor:
        """A tensor of the forward pass, for use in the backward one."""
        fixed = self.forward.value(tensor)
        if fixed is not None:
            return self.model.constant("constant", fixed)
        if tensor.name not in self.saved:
            self.saved[tensor.name] = (tensor, self._input(tensor))
        return self.saved[tensor.name][1]

    def output_gradient(self, tensor: gs.Tensor) -> gs.Tensor:
        zeros = self.gradients.get(tensor.name)
        return self.op("Expand", 0.0, tensor.shape) if zeros is None else zeros

    def unbroadcast(
        self, gradient: gs.Tensor, full: Sequence[int], shape: Sequence[int]
    ) -> gs.Tensor:
        padded = (1,) * (len(full) - len(shape)) + tuple(shape)
        axes = [axis for axis, size in enumerate(full) if size != padded[axis]]
        summed = self.op("ReduceSum", gradient, axes) if axes else gradient
        return summed if len(full) == len(shape) else self.op("Reshape", summed, shape)

    def _input(self, tensor: gs.Tensor) -> gs.Variable:
        twin = gs.Variable(self.model.fresh_name("input"), tensor.dtype, tensor.shape)
        self.model.graph.inputs.append(twin)
        return twin

    def _walk(self) -> None:
        ends = runnable_outputs(self.forward)
        outputs = {tensor.name for tensor in ends}
        nodes = _nodes_after_layers(self.forward, ends)
        varying = {t.name for n in nodes for t in n.outputs if _is_continuous(n, t)}
        for node in reversed(nodes):
            for tensor in node.outputs:
                reached = tensor.name in self._parts
                read = any(_differentiates(reader, tensor) for reader in tensor.outputs)
                if tensor.name in varying and (tensor.name in outputs or (read and not reached)):
                    self._seed(tensor)
                if parts := self._parts.pop(tensor.name, None):
                    total = parts[0] if len(parts) == 1 else self.op("Sum", *parts)
                    self.gradients[tensor.name] = total
            if any(tensor.name in self.gradients for tensor in node.outputs):
                self._propagate(node, varying)

    def _propagate(self, node: gs.Node, varying: set[str]) -> None:
        derivative = DERIVATIVES.get(operator(node))
        known = all(is_static(t) for t in (*node.inputs, *node.outputs) if t.name)
        for slot, tensor in enumerate(node.inputs):
            if tensor.name not in varying or not _differentiates(node, tensor):
                continue
            part = None
            if derivative and known:
                part = derivative(self, node, slot, self.output_gradient(node.outputs[0]))
            if part is None:
                self._seed(tensor)
                continue
            self._parts[tensor.name].append(part)
            if Layer.of(node):
                self.through_layers[node.name] = part

    def _seed(self, tensor: gs.Tensor) -> None:
        if tensor.name not in self.seeds:
            self.seeds[tensor.name] = (tensor, self._input(tensor))
            self._parts[tensor.name].append(self.seeds[tensor.name][1])


def _differentiates(reader: gs.Node, tensor: gs.Tensor) -> bool:
    swished = swish_input(reader)
    return reader.op not in ("Shape", "Size") and (swished is None or swished is tensor)


def _is_continuous(node: gs.Node, output: gs.Tensor) -> bool:
    """Gradients pass through a Q/DQ pair as if it did not round."""
    paired = node.op == "QuantizeLinear" and all(r.op == "DequantizeLinear" for r in output.outputs)
    return is_static(output) and (is_float(output) or (paired and bool(output.outputs)))


def _nodes_after_layers(model: Model, ends: Sequence[gs.Tensor]) -> list[gs.Node]:
    """The layers, and the nodes between them and `ends`, whose values a cut can change."""
    needed, nodes = ancestors(ends), []
    changed: set[str] = set()
    for node in model.graph.nodes:
        follows = node.op not in ("Shape", "Size") and any(t.name in changed for t in node.inputs)
        if node.name in needed and (follows or Layer.of(node)):
            nodes.append(node)
            changed.update(tensor.name for tensor in node.outputs if tensor.name)
    return nodes


def _node(
    model: Model, op: str, outputs: int, inputs: Sequence[Any], attrs: dict[str, Any]
) -> gs.Node:
    def tensor(given: Any) -> gs.Tensor:
        if isinstance(given, gs.Tensor):
            return given
        dtype = np.int64 if isinstance(given, list | tuple) else getattr(given, "dtype", np.float32)
        return model.constant("constant", np.asarray(given, dtype))

    domain, _, op = op.rpartition("::")
    written = [gs.Variable(model.fresh_name(f"{op}_output")) for _ in range(outputs)]
    return Node(op, model.fresh_name(op), attrs, list(map(tensor, inputs)), written, domain or None)
