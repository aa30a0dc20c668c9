"""Training through Q/DQ pairs, with their scales."""

import numpy as np
import pytest

pytest.importorskip("torch")

import torch

from onnxprune.graph.export import to_proto
from onnxprune.graph.load import load
from onnxprune.graph.runtime import Runtime
from onnxprune.passes.precision import to_cpu_int8, to_int8
from onnxprune.recovery.check import check_against_runtime
from onnxprune.recovery.network import RANGES, Network
from onnxprune.recovery.trainable import trainable_weights
from tests.graphs import parse, run

FEEDS = [{"x": x} for x in np.random.default_rng(0).normal(size=(4, 1, 8, 8, 8)).astype("f")]


def network(quantize):
    text = """g (float[1,8,8,8] x) => (float[1,8,8,8] y) {
        a = Conv(x, w1, b1) r = Relu(a) b = Conv(r, w2) s = Relu(b) c = Concat<axis=1>(r, s)
        d = Conv(c, w3) t = Relu(d) y = Conv(t, w4)
    }"""
    weights = {"w1": (8, 8, 1, 1), "b1": (8,), "w2": (8, 8, 1, 1), "w3": (8, 16, 1, 1)}
    weights["w4"] = (8, 8, 1, 1)
    model = quantize(load(parse(text, **weights)), FEEDS)
    return Network(model, ["y"], list(trainable_weights(model, model.graph.outputs)))


def scales(model):
    quantizers = (node for node in model.graph.nodes if node.op == "QuantizeLinear")
    return [node.inputs[1].values.item() for node in quantizers if node.inputs[1].values.size == 1]


def test_learned_scales_are_written_back_and_shared_ones_stay_equal():
    student = network(to_int8)
    check_against_runtime(student, FEEDS, Runtime())
    with torch.no_grad():
        student.parameters[RANGES] *= torch.linspace(0.3, 2, len(student.parameters[RANGES]))
        expected = student(student.batch(FEEDS[:1]))["y"].numpy()
    written = student.trained_model()
    before, after = scales(student.model), scales(written)
    assert len(set(after)) == len(set(before)) < len(before) and after != before
    np.testing.assert_allclose(run(to_proto(written), FEEDS[0])[0], expected, atol=1e-4)


def test_a_range_that_clips_is_pulled_wider():
    student = network(to_int8)
    given = student.batch(FEEDS)
    wanted = student(given)["y"].detach()
    with torch.no_grad():
        student.parameters[RANGES][0] = 0.3
    (student(given)["y"] - wanted).square().sum().backward()
    assert student.parameters[RANGES].grad[0] < 0


def test_scales_that_integer_biases_rest_on_stay():
    student = network(to_cpu_int8)
    check_against_runtime(student, FEEDS, Runtime())
    assert RANGES not in student.parameters
