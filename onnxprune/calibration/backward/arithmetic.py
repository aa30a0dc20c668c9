"""Derivatives of elementwise operators."""

import onnx
import onnx_graphsurgeon as gs

from onnxprune.calibration.backward.tape import DERIVATIVES, Tape
from onnxprune.graph.model import operator
from onnxprune.graph.operators import ACTIVATIONS, FUSED_ACTIVATIONS, swish_input
from onnxprune.graph.weights import QUANTIZERS

STEP = 1e-2


def _to_slot(tape: Tape, node: gs.Node, slot: int, gradient: gs.Tensor) -> gs.Tensor:
    return tape.unbroadcast(gradient, node.outputs[0].shape, node.inputs[slot].shape)


@DERIVATIVES.register("Identity", "Dropout", "Cast", "Add", "Sum", *QUANTIZERS)
def passed_on(tape: Tape, node: gs.Node, slot: int, gradient: gs.Tensor) -> gs.Tensor:
    return _to_slot(tape, node, slot, gradient)


@DERIVATIVES.register("Mean")
def mean(tape: Tape, node: gs.Node, slot: int, gradient: gs.Tensor) -> gs.Tensor:
    return _to_slot(tape, node, slot, tape.op("Mul", gradient, 1 / len(node.inputs)))


@DERIVATIVES.register("Sub")
def difference(tape: Tape, node: gs.Node, slot: int, gradient: gs.Tensor) -> gs.Tensor:
    return _to_slot(tape, node, slot, tape.op("Neg", gradient) if slot else gradient)


@DERIVATIVES.register("Mul")
def product(tape: Tape, node: gs.Node, slot: int, gradient: gs.Tensor) -> gs.Tensor:
    if (source := swish_input(node)) is not None:
        # From its input alone, so that the forward pass can still fuse it and keeps half as much.
        given = tape.value(source)
        mirrored = tape.op("com.microsoft::QuickGelu", given, alpha=-1.0)
        scaled = tape.op("Mul", gradient, tape.op("Add", mirrored, 1.0))
        return tape.op("Mul", scaled, tape.op("Sigmoid", given))
    return _to_slot(tape, node, slot, tape.op("Mul", gradient, tape.value(node.inputs[1 - slot])))


@DERIVATIVES.register("Div")
def quotient(tape: Tape, node: gs.Node, slot: int, gradient: gs.Tensor) -> gs.Tensor:
    scaled = tape.op("Div", gradient, tape.value(node.inputs[1]))
    if slot:
        scaled = tape.op("Neg", tape.op("Mul", scaled, tape.value(node.outputs[0])))
    return _to_slot(tape, node, slot, scaled)


@DERIVATIVES.register("Where")
def choice(tape: Tape, node: gs.Node, slot: int, gradient: gs.Tensor) -> gs.Tensor:
    branches = (gradient, 0.0) if slot == 1 else (0.0, gradient)
    return _to_slot(tape, node, slot, tape.op("Where", tape.value(node.inputs[0]), *branches))


@DERIVATIVES.register("Max", "Min")
def extreme(tape: Tape, node: gs.Node, slot: int, gradient: gs.Tensor) -> gs.Tensor:
    won = tape.op("Equal", tape.value(node.inputs[slot]), tape.value(node.outputs[0]))
    return _to_slot(tape, node, slot, tape.op("Where", won, gradient, 0.0))


@DERIVATIVES.register("Relu")
def relu(tape: Tape, node: gs.Node, slot: int, gradient: gs.Tensor) -> gs.Tensor:
    active = tape.op("Greater", tape.value(node.outputs[0]), 0.0)
    return tape.op("Mul", gradient, tape.op("Cast", active, to=onnx.TensorProto.FLOAT))


@DERIVATIVES.register("Sigmoid")
def sigmoid(tape: Tape, node: gs.Node, slot: int, gradient: gs.Tensor) -> gs.Tensor:
    output = tape.value(node.outputs[0])
    return tape.op("Mul", tape.op("Mul", gradient, output), tape.op("Sub", 1.0, output))


@DERIVATIVES.register("Sqrt")
def root(tape: Tape, node: gs.Node, slot: int, gradient: gs.Tensor) -> gs.Tensor:
    doubled = tape.op("Mul", tape.value(node.outputs[0]), 2.0)
    return tape.op("Div", gradient, tape.op("Add", doubled, 1e-12))


@DERIVATIVES.register(*ACTIVATIONS - {"Relu", "Sigmoid"}, "Abs", "Neg", "Exp", "Log", "Pow")
@DERIVATIVES.register("Sin", "Cos", "Tan", "Sinh", "Cosh", "Atan", "Asinh", "Reciprocal", "Shrink")
@DERIVATIVES.register(*FUSED_ACTIVATIONS)
def by_finite_difference(
    tape: Tape, node: gs.Node, slot: int, gradient: gs.Tensor
) -> gs.Tensor | None:
    if slot or node.inputs[0].shape != node.outputs[0].shape:
        return None
    nudged = tape.forward_op("Add", node.inputs[0], STEP)
    moved = tape.forward_op(operator(node), nudged, *node.inputs[1:], **node.attrs)
    rise = tape.value(tape.forward_op("Sub", moved, node.outputs[0]))
    return tape.op("Mul", tape.op("Mul", gradient, rise), 1 / STEP)
