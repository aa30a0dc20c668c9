import logging
from dataclasses import replace

import numpy as np
import pytest

from onnxprune import tuning
from onnxprune.calibration import backprop, forecast
from onnxprune.calibration.positions import Patches, columns, pick
from onnxprune.calibration.spill import SpillStore
from onnxprune.cuts.channels import group_curve
from onnxprune.cuts.splits import rank_curve
from onnxprune.graph.factor import Split
from onnxprune.graph.layers import layers_of
from onnxprune.graph.load import load
from tests.graphs import parse, run
from tests.methods import built, evidence_of, pictures, pruner_of, small_network


@pytest.mark.parametrize(
    ("operator", "shape", "weight"),
    [
        (
            "Conv<strides = [2, 1], pads = [1, 0, 2, 1], dilations = [1, 2]>",
            "2,3,7,8",
            (5, 3, 3, 2),
        ),
        ('Conv<strides = [2, 2], auto_pad = "SAME_UPPER">', "1,3,8,7", (5, 3, 3, 3)),
        ('Conv<strides = [2], auto_pad = "SAME_LOWER">', "1,3,8", (5, 3, 3)),
        ("Conv<group = 3, pads = [1, 1, 1, 1, 1, 1]>", "1,6,3,4,5", (9, 2, 3, 3, 3)),
        ("ConvTranspose<strides = [2, 2], pads = [1, 1, 1, 1]>", "1,3,4,5", (3, 5, 4, 3)),
        ('ConvTranspose<strides = [2, 2], auto_pad = "SAME_UPPER">', "1,3,4,5", (3, 5, 3, 3)),
        ("MatMul", "2,4,3", (3, 5)),
    ],
)
def test_filters_times_patches_give_the_layers_output(operator, shape, weight):
    proto = parse(f"g (float[{shape}] x) => (float[] y) {{ y = {operator}(x, w) }}", w=weight)
    layer = layers_of(load(proto))[0]
    values = np.random.default_rng(0).random(layer.input.shape, np.float32)
    expected = columns(run(proto, {"x": values})[0], layer.channel_axis)
    patches = Patches(layer)(values, np.arange(expected.shape[1]))
    filters = layer.matrix().reshape(layer.groups, -1, len(patches) // layer.groups)
    found = filters @ patches.reshape(layer.groups, -1, patches.shape[1])
    assert found.reshape(expected.shape) == pytest.approx(expected, abs=1e-5)


def test_picked_positions_stand_for_all_of_the_saliency():
    random = np.random.default_rng(0)
    saliency = random.exponential(size=5000).astype(np.float32) ** 4
    chosen, weights = pick(saliency, 500, random)
    assert len(set(chosen)) == 500
    assert saliency.argmax() in chosen
    assert (weights**2).sum() == pytest.approx(1.1 * saliency.sum(), rel=0.1)


def test_a_shelf_gives_back_what_overflowed_to_disk():
    row = SpillStore(room_bytes=100).row()
    arrays = [np.full((2, 5), number, np.float32) for number in range(6)]
    for number in (5, 0, 3, 1, 4, 2):
        row[number] = arrays[number]
    assert all(np.array_equal(row[number], arrays[number]) for number in range(6))


def test_measured_damage_is_the_error_that_a_repaired_cut_leaves():
    text = """g (float[1, 12] x) => (float[1, 30] y) {
        a = Gemm<transB = 1>(x, w)  y = Gemm<transB = 1>(a, v, b) }"""
    proto = parse(text, w=(10, 12), v=(30, 10), b=(30,))
    inputs = np.random.default_rng(1).normal(size=(900, 12)).astype(np.float32)
    evidence = evidence_of(proto, inputs[:800], task="features", effort="best")
    pruner = pruner_of(evidence, "residual", repair="refit")
    curve = evidence.calibration.curves({"first": group_curve(pruner.space.scope, 0)})["first"]
    dense = np.vstack([run(proto, {"x": x[None]})[0] for x in inputs[800:]])
    for kept in (3, 7):
        model = built(pruner, np.array([kept]))
        cut = np.vstack([run(model, {"x": x[None]})[0] for x in inputs[800:]])
        assert curve[kept] == pytest.approx(
            tuning.RUIN * (np.square(cut - dense).mean(1) / dense.var(1)).mean(), rel=0.3
        )


def test_statistics_that_do_not_fit_take_further_passes_to_the_same_result(monkeypatch, caplog):
    def damages(**settings):
        evidence = evidence_of(small_network(), pictures(24), task="features", **settings)
        split = Split(layers_of(evidence.channels.model)[1], True)
        evidence.calibration = calibration = replace(evidence.calibration, studied=[split])
        scope = pruner_of(evidence, repair="refit").space.scope
        wanted = {str(index): group_curve(scope, index) for index in range(len(scope.orders))}
        found = calibration.curves(wanted | {"rank": rank_curve(calibration, split)})
        return np.concatenate(list(found.values()))

    monkeypatch.setenv("ONNXPRUNE_CACHE_GB", "0")
    monkeypatch.setattr(backprop, "LEAST_ROOM", 0)
    # Positions are drawn afresh in each pass, so the tensors here are small enough to give all.
    at_once = damages()
    with caplog.at_level(logging.INFO, "onnxprune"):
        assert damages(max_memory=1e-9) == pytest.approx(at_once, rel=1e-3)
    assert caplog.text.count("Measuring channels") > 1
    assert caplog.text.count("Measuring sensitivity") > 1


def test_the_forecast_follows_the_time_of_an_inference_and_keeps_to_the_memory():
    calibration = evidence_of(small_network(), pictures(24), task="features").calibration
    seconds, slower = (
        forecast.seconds_of(calibration, "analysis", each, 0) for each in (0.01, 0.03)
    )
    assert slower == pytest.approx(3 * seconds, rel=0.05)
    recording, fitting = (forecast.seconds_of(calibration, x, 0.01, 0) for x in ("records", "fits"))
    assert seconds > recording > fitting > 0.01 * 24
    assert forecast.bytes_of(calibration) <= calibration.memory_bytes


def test_a_forecast_comes_once_and_only_for_work_that_is_done(caplog, monkeypatch):
    monkeypatch.setattr(forecast, "LONG_SECONDS", 0)
    with caplog.at_level(logging.INFO, "onnxprune"):
        fresh, other = (
            evidence_of(small_network(), pictures(24), task="features").calibration
            for _ in range(2)
        )
        assert "about" not in caplog.text
        _ = fresh.moments, fresh.references, other.references
    told = [line.split(" about")[0] for line in caplog.messages if " about " in line]
    assert told == ["This analysis and its repair take", "This repair takes"]
