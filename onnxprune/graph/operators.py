"""Families of ONNX operators."""

import onnx_graphsurgeon as gs

from onnxprune.graph.model import operator, producer

ACTIVATIONS = frozenset(
    {"Celu", "Clip", "Elu", "Erf", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Mish", "Relu"}
    | {"Selu", "Sigmoid", "Softplus", "Softsign", "Swish", "Tanh", "ThresholdedRelu", "PRelu"}
)
ARITHMETIC = frozenset(
    {"Abs", "Add", "Cos", "Div", "Exp", "Log", "Max", "Mean", "Min", "Mul", "Neg", "Pow"}
    | {"Reciprocal", "Sin", "Sqrt", "Sub", "Sum", "Atan", "Shrink", "Where"}
    | {"Acos", "Acosh", "Asin", "Asinh", "Atanh", "Cosh", "Sinh", "Tan"}
)
STEPWISE = frozenset(
    {"And", "Ceil", "Equal", "Floor", "Greater", "GreaterOrEqual", "IsInf", "IsNaN", "Less"}
    | {"LessOrEqual", "Mod", "Not", "Or", "Round", "Sign", "Xor"}
)
ELEMENTWISE = ACTIVATIONS | ARITHMETIC | STEPWISE
# ONNX Runtime's optimiser writes these. A second input is a bias, added first.
FUSED_ACTIVATIONS = frozenset(
    f"com.microsoft::{name}" for name in ("BiasGelu", "FastGelu", "Gelu", "QuickGelu")
)

RESHAPES = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze"})
REDUCTIONS = frozenset(
    {"ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMax", "ReduceMean"}
    | {"ReduceMin", "ReduceProd", "ReduceSum", "ReduceSumSquare"}
)


def swish_input(node: gs.Node) -> gs.Tensor | None:
    """`x`, if the node is the product in `x · sigmoid(x)`."""
    for given, gate in (node.inputs, node.inputs[::-1]) if operator(node) == "Mul" else ():
        source = producer(gate)
        if source is not None and operator(source) == "Sigmoid" and source.inputs[0] is given:
            return given
    return None
