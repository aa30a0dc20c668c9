"""An ONNX graph as a differentiable torch function of any number of feeds at once.

The feeds' tensors lie end to end along axis 0. A node that treats the rows of that axis alike runs
on them directly, and any other is mapped over the feeds, so a batch size fixed at export is no bar.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs
import torch
from torch import Tensor

from onnxprune.graph.layers import Layer
from onnxprune.graph.model import Model, ancestors, is_static, operator, producer, tensors_of
from onnxprune.graph.operators import ELEMENTWISE, swish_input
from onnxprune.graph.runtime import Feed, Runtime, Session, blank_feed
from onnxprune.graph.weights import Weight
from onnxprune.recovery.operators.table import OPERATORS, Function, as_tensor, cannot_run
from onnxprune.recovery.rounding import Pairs

Tensors = dict[str, Tensor]

ON_IMAGES = {"Conv", "ConvTranspose", "MaxPool", "AveragePool", "BatchNormalization"}
ON_IMAGES |= {"InstanceNormalization", "GroupNormalization", "DepthToSpace", "SpaceToDepth"}
ON_IMAGES |= {"Pad", "Resize", "Upsample"}
PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
RANGES = "ranges of the activations"
CPU = torch.device("cpu")


@dataclass
class Operation:
    function: Function
    inputs: list[str]
    outputs: list[str]
    finished: Sequence[str] = ()
    """Tensors that no later step reads."""


class Network:
    """Computes the tensors named in `wanted`. The `trained` constants become `parameters`."""

    def __init__(
        self,
        model: Model,
        wanted: Sequence[str],
        trained: Collection[str] = (),
        device: torch.device = CPU,
    ) -> None:
        self.model, self.wanted, self.device = model, list(dict.fromkeys(wanted)), device
        self.low_precision = False
        tensors = tensors_of(model.graph.nodes)
        self._varying = {tensor.name for tensor in model.graph.inputs}
        live, nodes = self._varying | set(trained), []
        for node in model.graph.nodes:
            read = {tensor.name for tensor in node.inputs}
            decodes = any(map(Weight.behind, node.outputs))
            if node.op not in ("Shape", "Size") and (read & live or decodes):
                written = {tensor.name for tensor in node.outputs if tensor.name}
                live |= written
                self._varying |= written if read & self._varying else set()
                nodes.append(node)
        needed = ancestors([tensors[name] for name in wanted], known=tensors.keys() - live)
        self.nodes = [node for node in nodes if node.name in needed]
        self._pairs = Pairs(self.nodes, self._varying - set(self.wanted))
        self._steps = self._plan()
        fixed = [t for name, t in tensors_of(self.nodes).items() if name not in live]
        self._fixed = {name: self._placed(v) for name, v in _values(model, fixed).items()}
        self.parameters = {
            name: self._placed(tensors[name].values).float().requires_grad_() for name in trained
        }
        if self._pairs.scales:
            gains = torch.ones(len(self._pairs.scales), device=device)
            is_learned = bool(trained) and self._pairs.can_change
            (self.parameters if is_learned else self._fixed)[RANGES] = gains.requires_grad_(
                is_learned
            )

    def __call__(self, batch: Mapping[str, Tensor], parameters: Tensors | None = None) -> Tensors:
        values = {**self._fixed, **(parameters or self.parameters), **batch}
        with torch.autocast(self.device.type, torch.bfloat16, self.low_precision):
            for step in self._steps:
                results = step.function(*(values[name] if name else None for name in step.inputs))
                results = [results] if isinstance(results, Tensor) else results
                values.update(zip(step.outputs, results, strict=False))
                for name in step.finished:
                    del values[name]
        return {name: values[name] for name in self.wanted}

    def batch(self, feeds: Sequence[Feed]) -> Tensors:
        return {
            name: self._placed(np.concatenate([np.atleast_1d(feed[name]) for feed in feeds]))
            for name in feeds[0]
        }

    def trained_model(self, parameters: Tensors | None = None) -> Model:
        model = self.model.copy()
        constants = {constant.name: constant for constant in model.constants()}
        for name, values in (parameters or self.parameters).items():
            array = values.detach().cpu().numpy().copy()
            if name == RANGES:
                self._pairs.write(constants, array)
            else:
                Weight(constants[name], ()).write(array)
        return model

    def _placed(self, values: np.ndarray) -> Tensor:
        tensor = as_tensor(values).to(self.device)
        return tensor.contiguous(memory_format=torch.channels_last) if tensor.ndim == 4 else tensor

    def _plan(self) -> list[Operation]:
        layers = [node for node in self.nodes if node.op in PRODUCTS]
        before_a_layer = ancestors(node.inputs[0] for node in layers)
        steps: dict[str, Operation] = {}
        for node in self.nodes:
            step = self._step(node)
            if gate := self._own_gate(node):
                step = Operation(
                    torch.nn.functional.silu, steps.pop(gate.name).inputs, step.outputs
                )
            elif pair := self._pairs.ending_at.get(node.name):
                step = Operation(pair, [steps.pop(pair.start).inputs[0], RANGES], step.outputs)
            elif node.op == "Relu" and self._is_disposable(node.inputs[0]):
                step.function = torch.relu_
            elif Layer.of(node) and node.name not in before_a_layer:
                step.function = _widened(step.function)
            steps[node.name] = step
        seen = {"", *self.wanted}
        for step in reversed(steps.values()):
            step.finished = list(set(step.inputs) - seen)
            seen.update(step.inputs)
        return list(steps.values())

    def _step(self, node: gs.Node) -> Operation:
        make = OPERATORS.get(operator(node))
        if make is None:
            raise cannot_run(node)
        if not all(is_static(tensor) for tensor in node.outputs if tensor.name):
            raise cannot_run(node, ", whose output's size depends on the data")
        if node.op not in ("Split", "Dropout", "TopK") and any(t.outputs for t in node.outputs[1:]):
            raise cannot_run(node, " with more than one output in use")
        function, varying = make(self.model, node), [t.name in self._varying for t in node.inputs]
        if any(varying) and not _treats_rows_alike(node, varying):
            function = _for_each_feed(function, node, varying)
        return Operation(function, [t.name for t in node.inputs], [t.name for t in node.outputs])

    def _own_gate(self, node: gs.Node) -> gs.Node | None:
        """The Sigmoid, if `node` is the Mul of a SiLU."""
        given = swish_input(node)
        gate = next((tensor for tensor in node.inputs if tensor is not given), None)
        return producer(gate) if given is not None and self._has_one_use(gate) else None

    def _is_disposable(self, tensor: gs.Tensor) -> bool:
        source = producer(tensor)
        is_fresh = source is not None and source.op in ("Conv", "Add", "BatchNormalization")
        return is_fresh and self._has_one_use(tensor)

    def _has_one_use(self, tensor: gs.Tensor) -> bool:
        return len(tensor.outputs) == 1 and tensor.name not in self.wanted


def _values(model: Model, tensors: list[gs.Tensor]) -> Feed:
    """Of tensors that follow from constants and shapes alone."""
    values = {t.name: value for t in tensors if (value := model.value(t)) is not None}
    if rest := [tensor for tensor in tensors if tensor.name not in values]:
        values |= Session(model, Runtime(threads=1), rest)(blank_feed(model))
    return values


def _treats_rows_alike(node: gs.Node, varying: list[bool]) -> bool:
    shape, inputs = node.outputs[0].shape, list(zip(node.inputs, varying, strict=True))
    aligned = (len(t.shape) == len(shape) and t.shape[:1] == shape[:1] for t, v in inputs if v)
    if not shape or not all(aligned):
        return False
    if node.op in ELEMENTWISE or node.op == "Cast":
        fixed = (t.shape for t, varies in inputs if t.name and not varies)
        return all(len(other) < len(shape) or other[0] == 1 for other in fixed)
    if node.op == "Concat":
        return all(varying) and node.attrs["axis"] % len(shape) != 0
    if node.op == "Split":
        return node.attrs.get("axis", 0) % len(shape) != 0
    return operator(node) in ON_IMAGES and not any(varying[1:])


def _for_each_feed(function: Function, node: gs.Node, varying: list[bool]) -> Function:
    mapped = torch.vmap(function, tuple(0 if varies else None for varies in varying))
    rows = [t.shape[:1] if varies else () for t, varies in zip(node.inputs, varying, strict=True)]

    def run(*inputs: Tensor) -> list[Tensor]:
        apart = (x.unflatten(0, (-1, *n)) if n else x for x, n in zip(inputs, rows, strict=True))
        results = mapped(*apart)
        results = [results] if isinstance(results, Tensor) else results
        return [y.flatten(0, 1) if y.ndim > 1 else y for y in results]

    return run


def _widened(function: Function) -> Function:
    """What follows the last layers decodes boxes and scores, which bfloat16 is too coarse for."""

    def run(*inputs: Tensor) -> Tensor:
        result = function(*inputs)
        return (result if isinstance(result, Tensor) else result[0]).float()

    return run
