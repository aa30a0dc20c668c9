import numpy as np
import pytest

from onnxprune.calibration.gradients import Gradients, total
from onnxprune.graph.model import tensors_of
from onnxprune.graph.runtime import Runtime, Session
from tests.channels.blocks import BLOCKS
from tests.channels.checks import analysed, feeds, sandwich

# What they hold is differentiated only roughly, or not at all, on purpose.
INEXACT = {
    "spatial_pyramid": "the border of an AveragePool",
    "resize_on_named_axes": "LpPool",
    "unknown_operator": "LRN",
    "channels_as_the_scale_of_a_norm": "a norm's scale",
}


def pool(op, **attrs):
    return lambda n, x: n(op, x, **attrs)


def conv(**attrs):
    return lambda n, x: n("Conv", x, n.normal(6, x.c // attrs.get("group", 1), 2, 3), c=6, **attrs)


def conv_transpose(**attrs):
    return lambda n, x: n("ConvTranspose", x, n.normal(x.c, 6, 3, 2), c=6, **attrs)


def attention_with_a_mask(mask):
    def build(n, x):
        q, k, v = (n.conv(x, c) for c in (4, 2, 2))
        return n("Attention", q, k, v, mask, scale=0.7)

    return build


def top_rows(n, x):
    values, rows = n("TopK", x, [2], axis=2, outputs=2)
    return n("Add", values, n("GatherElements", n("Sin", x), rows, axis=2))


WINDOWS = {
    "strided conv": conv(strides=[2, 3], pads=[0, 2, 1, 0]),
    "dilated conv": conv(dilations=[2, 2], group=2),
    "overpadded conv": conv(pads=[3, 3, 0, 4]),
    "same upper": conv(auto_pad="SAME_UPPER", strides=[3, 2]),
    "same lower": conv(auto_pad="SAME_LOWER"),
    "padded transpose": conv_transpose(strides=[2, 2], pads=[1, 0, 1, 1], output_padding=[1, 1]),
    "overhanging transpose": conv_transpose(strides=[3, 3], output_padding=[2, 1]),
    "same transpose": conv_transpose(strides=[2, 2], auto_pad="SAME_UPPER"),
    "sized transpose": conv_transpose(strides=[2, 2], output_shape=[8, 16]),
    "ceiling max": pool("MaxPool", kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1),
    "counted padding": pool("AveragePool", kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1),
    "boolean mask": attention_with_a_mask(np.tri(4, dtype=bool).T),
    "added mask": attention_with_a_mask(np.eye(4, dtype=np.float32)),
    "top k": top_rows,
}
CASES = {name: block.build for name, block in BLOCKS.items() if name not in INEXACT} | WINDOWS


def gradient_of_first(model, feed):
    """Of the output's product with a fixed direction, which is returned too."""
    output = model.graph.outputs[0]
    direction = np.random.default_rng(1).standard_normal(output.shape, np.float32)

    def directions(values, random):
        return {name: direction if name == output.name else 0 * v for name, v in values.items()}

    probes = {"first_0": total(tensors_of(model.graph.nodes)["first_0"])}
    run = Gradients(model, Runtime(threads=1), directions, ["first_0"], probes)
    values, gradients = run(feed, np.random.default_rng(0))
    return values["first_0"], gradients["first_0"], direction


@pytest.mark.parametrize("name", CASES)
def test_gradient_matches_finite_differences(name):
    proto = sandwich(CASES[name], opset=23, dynamic=False)
    model, feed = analysed(proto), feeds(proto)[0]
    value, gradient, direction = gradient_of_first(model, feed)
    first = tensors_of(model.graph.nodes)["first_0"]
    session = Session(model, Runtime(threads=1), inputs=[first, *model.graph.inputs])

    def score(change):
        (output,) = session(feed | {"first_0": value + change}).values()
        return np.vdot(output.astype(float), direction)

    steps = np.random.default_rng(2).standard_normal((12, *value.shape), np.float32) * 1e-3
    measured = np.array([(score(step) - score(-step)) / 2 for step in steps])
    predicted = np.tensordot(steps, gradient, value.ndim)
    assert np.linalg.norm(predicted - measured) < 0.05 * np.linalg.norm(measured)


def test_gradient_passes_straight_through_quantizers():
    def quantized(n, x):
        return n("DequantizeLinear", n("QuantizeLinear", x, 0.05, np.int8(0)), 0.05, np.int8(0))

    protos = [sandwich(build) for build in (quantized, lambda n, x: x)]
    found, expected = (gradient_of_first(analysed(p), feeds(p)[0])[1] for p in protos)
    assert expected.any()
    np.testing.assert_allclose(found, expected, rtol=1e-5)
