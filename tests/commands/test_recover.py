import importlib
import json
import logging
import subprocess
import sys

import numpy as np
import onnx
import pytest

import onnxprune
from onnxprune.commands.baseline import Baseline
from onnxprune.commands.steps.teaching import Teaching
from onnxprune.commands.steps.train import Course, Recovery
from onnxprune.errors import InputError
from onnxprune.graph.export import to_proto
from onnxprune.graph.layers import layers_of
from onnxprune.graph.load import load
from onnxprune.graph.resize import resized
from onnxprune.options.prune import PruneOptions
from onnxprune.options.recover import RecoverOptions
from tests.demo import pictures_in
from tests.graphs import parse, run

BODY = """g (float[1,3,8,8] x) => (float[1,4] y) {{
    a = Conv<pads=[1,1,1,1]>(x, w1, b1) {norm} r = Relu({normed})
    c = Conv<strides=[2,2]>(r, w2, b2) s = Relu(c) f = Reshape(s, flat)
    y = Gemm<transB=1>(f, w3, b3)
}}"""
FAST = {"threads": 1, "batch": 16, "max_drop": 100, "effort": "quick"}


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    monkeypatch.setattr("onnxprune.commands.deliver.cpu_timings", lambda *_: None)


@pytest.fixture
def training():
    pytest.importorskip("torch")
    return importlib.import_module("onnxprune.recovery.training")


def dense(norm=False):
    text = BODY.format(norm="", normed="a")
    weights = {"w1": (16, 3, 3, 3), "b1": (16,), "w2": (16, 16, 3, 3), "b2": (16,), "w3": (4, 144)}
    if norm:
        text = BODY.format(norm="n = BatchNormalization(a, g, b, m, v)", normed="n")
        weights |= dict.fromkeys("gbmv", (16,))
    model = parse(text, **weights, flat=np.array([1, 144]), b3=np.zeros(4, np.float32))
    mean = np.mean([run(model, {"x": x})[0][0] for x in arrays(32)], 0)
    model.graph.initializer[-1].CopyFrom(onnx.numpy_helper.from_array(-mean, "b3"))
    return model


def arrays(count=240, seed=0):
    return list(np.random.default_rng(seed).normal(size=(count, 1, 3, 8, 8)).astype(np.float32))


def two_of_four():
    model = load(dense())
    layer = layers_of(model)[1]
    blocks = layer.matrix().reshape(16, 4, 4, 9)
    layer.set_matrix((blocks * (np.abs(blocks).argsort(2).argsort(2) >= 2)).reshape(1, 16, 16, 9))
    return to_proto(model)


def error(model, reference):
    feeds = [{"x": x} for x in arrays(16, seed=1)]
    return np.mean([np.var(run(model, feed)[0] - run(reference, feed)[0]) for feed in feeds])


def weights(model):
    return [layer.weight.read() for layer in layers_of(model)]


def test_training_wins_back_accuracy_and_keeps_the_zeros(training, tmp_path):
    out = tmp_path / "out.onnx"
    outcome = onnxprune.recover(
        two_of_four(), teacher=dense(), data=arrays(), output=out, steps=150, **FAST
    )
    assert error(str(out), dense()) < 0.8 * error(two_of_four(), dense())
    assert np.array_equal(weights(load(out))[1] == 0, weights(load(two_of_four()))[1] == 0)
    curve = json.loads(outcome.to_json())["notes"]["curve"]
    assert [point["step"] for point in curve] == [0, 12, 23, *range(30, 151, 15)]
    assert list(tmp_path.iterdir()) == [out]


def test_a_run_that_diverges_returns_what_it_was_given(training, monkeypatch, caplog):
    monkeypatch.setattr(training, "BASE_RATE", 1e12)
    outcome = onnxprune.recover(two_of_four(), teacher=dense(), data=arrays(), steps=20, **FAST)
    assert all(map(np.array_equal, weights(outcome.model), weights(load(two_of_four()))))
    assert "stay as they were" in caplog.text


def test_an_interrupted_run_resumes_to_the_same_bytes(training, monkeypatch, tmp_path, caplog):
    def recover(name):
        options = {"teacher": dense(), "data": arrays(), "steps": 30, **FAST}
        onnxprune.recover(two_of_four(), output=tmp_path / name, **options)
        return (tmp_path / name).read_bytes()

    def killed_at_18(run, *arguments, step=training.Run._step):
        if run.progress.step == 18:
            raise KeyboardInterrupt
        step(run, *arguments)

    whole = recover("whole.onnx")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(training, "SECONDS_BETWEEN_CHECKPOINTS", 0)
        patch.setattr(training.Run, "_step", killed_at_18)
        recover("out.onnx")
    (checkpoint,) = (tmp_path / "out.onnx.checkpoints").iterdir()
    state = checkpoint.read_bytes()
    checkpoint.write_bytes(state[:-50])
    with pytest.raises(InputError, match="is damaged"):
        recover("out.onnx")
    checkpoint.write_bytes(state)
    with caplog.at_level(logging.INFO, "onnxprune"):
        assert recover("out.onnx") == whole
    assert "Resuming at step 18" in caplog.text


def test_rounds_cut_equal_shares_and_train_after_each(training):
    outcome = onnxprune.recover(dense(), data=arrays(), keep_macs=0.4, rounds=2, steps=40, **FAST)
    first, second = (t["macs"] / outcome.before.macs for t in outcome.notes["trainings"])
    assert second <= 0.4 < first <= 0.4**0.5
    assert outcome.after.macs / outcome.before.macs == second


def test_soft_pruning_ends_in_a_real_cut(training):
    options = {"keep_macs": 0.5, "soft": True, "steps": 40, **FAST}
    outcome = onnxprune.recover(dense(), data=arrays(), **options)
    assert [t["kind"] for t in outcome.notes["trainings"]] == ["soft pruning", "recovery"]
    assert outcome.after.macs <= 0.5 * outcome.before.macs
    assert outcome.after.sparsity == 0


@pytest.mark.parametrize("norm", [False, True], ids=["folded", "unfolded"])
def test_sparsity_training_shrinks_the_scales(training, norm):
    def scales(model):
        proto = onnx.ModelProto.FromString(model.SerializeToString())
        proto.graph.output.append(onnx.ValueInfoProto(name="n" if norm else "a"))
        return np.concatenate([run(proto, {"x": x})[1] for x in arrays(64)]).std((0, 2, 3))

    outcome = onnxprune.recover(dense(norm), data=arrays(), scale_penalty=0.01, steps=60, **FAST)
    after = scales(to_proto(outcome.model))
    assert after.sum() < 0.8 * scales(dense(norm)).sum()
    if norm:
        stored = next(c.values for c in outcome.model.constants() if c.name == "g")
        np.testing.assert_allclose(np.abs(stored), after, rtol=0.1, atol=0.01)


def test_labels_are_used_when_they_are_given(training):
    model = dense()
    right = [(x, int(run(model, {"x": x})[0].argmax())) for x in arrays()]

    def label_weight(data):
        outcome = onnxprune.recover(two_of_four(), teacher=model, data=data, steps=2, **FAST)
        return outcome.notes["trainings"][0]["label_weight"]

    assert label_weight(right) > 0.1
    assert label_weight(arrays()) == 0


def test_a_model_that_learns_from_labels_is_judged_by_them(training):
    right, biased = dense(), load(dense())
    labelled = [(x, int(run(right, {"x": x})[0].argmax())) for x in arrays(400)]
    bias = layers_of(biased)[-1].bias
    bias.write(bias.read() + np.float32([0.6, 0, 0, 0]))
    model = to_proto(biased)
    outcome = onnxprune.recover(model, teacher=model, data=labelled, steps=100, **FAST)
    assert outcome.notes["trainings"][0]["kept"]
    assert outcome.accuracy.labelled
    assert outcome.accuracy.pruned > outcome.accuracy.dense


def test_no_watched_sample_is_one_that_prune_repaired_on(training):
    data = arrays(600)
    repaired = Baseline.open(
        dense(), PruneOptions(dense(), data=data, keep_macs=0.5)
    ).scorer.data.calibration
    step = Recovery(Course(RecoverOptions(dense(), teacher=dense(), data=data)))
    baseline = Baseline.open(dense(), step.options, step.label_weights)
    _, config = Teaching(baseline, step.options).lesson(load(dense()))
    distillation = training.Distillation(load(two_of_four()), load(dense()), config)
    watched = {item.digest for item in distillation._watched}
    assert len(watched) > 100
    assert watched.isdisjoint(item.digest for item in (*repaired.items, *distillation.views.items))


def test_a_classifier_with_few_samples_spares_its_wide_layers(training):
    def changed(count):
        given = two_of_four()
        outcome = onnxprune.recover(given, teacher=dense(), data=arrays(count), steps=60, **FAST)
        pairs = zip(weights(outcome.model), weights(load(given)), strict=True)
        return [not np.array_equal(*pair) for pair in pairs]

    assert changed(80) == [True, True, False]
    assert changed(240) == [True, True, True]


def test_a_detector_recovers_from_a_folder_of_images(training, tmp_path, pytestconfig):
    models = pytestconfig.rootpath / "models"
    command = [sys.executable, models / "demo_pictures.py", tmp_path, "--count", "48"]
    subprocess.run(command, check=True, capture_output=True)
    damaged = load(models / "demo_detector.onnx")
    for layer in layers_of(damaged)[:4]:
        layer.set_matrix(layer.matrix() * 0.8)
    options = FAST | {"teacher": models / "demo_detector.onnx", "batch": 2, "steps": 40}
    outcome = onnxprune.recover(to_proto(damaged), data=tmp_path / "images", **options)
    losses = [point["loss"] for point in outcome.notes["curve"]]
    assert min(losses) < 0.7 * losses[0]


def test_another_models_teacher_is_refused(training):
    text = "g (float[1,3,8,8] x) => (float[1,5] y) { f = Flatten(x) y = MatMul(f, w) }"
    with pytest.raises(InputError, match="pruned from as --teacher"):
        onnxprune.recover(parse(text, w=(192, 5)), teacher=dense(), data=arrays(), **FAST)


def test_the_input_is_not_overwritten(training, tmp_path):
    onnx.save(two_of_four(), path := tmp_path / "pruned.onnx")
    with pytest.raises(InputError, match="also an input"):
        onnxprune.recover(path, teacher=dense(), data=arrays(), output=path, **FAST)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"teacher": "d", "minutes": 1, "steps": 5}, "--minutes and --steps conflict"),
        ({"teacher": "d", "rounds": 2}, "--rounds is for pruning"),
        ({"teacher": "d", "steps": 1.5}, "whole number"),
        ({"teacher": "d", "data": None}, "nothing to train on"),
        ({"keep_macs": 0.5, "soft": True, "criterion": "l1"}, "conflict"),
        ({}, "no teacher"),
    ],
)
def test_bad_requests_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        onnxprune.recover("p", **{"data": "images"} | options)


def test_without_torch_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(InputError, match=r"\.\[recover\]"):
        onnxprune.recover("p", teacher="d", data="images")


def test_a_classifier_that_was_shrunk_learns_from_the_full_size_teacher(training, tmp_path):
    text = """g (float[1,3,32,32] x) => (float[1,4] y) {
        a = Conv<pads=[1,1,1,1]>(x, w1) r = Relu(a) c = Conv<strides=[2,2]>(r, w2) s = Relu(c)
        p = GlobalAveragePool(s) f = Flatten(p) y = Gemm<transB=1>(f, w3)
    }"""
    teacher = parse(text, w1=(8, 3, 3, 3), w2=(8, 8, 3, 3), w3=(4, 8))
    student = to_proto(resized(load(teacher), 16, 16))
    images = sorted((pictures_in(tmp_path, 60) / "images").iterdir())
    given = {"data": images, "scale": 1 / 255, "steps": 60, **FAST}
    curve = onnxprune.recover(student, teacher=teacher, **given).notes["curve"]
    assert 0 < min(point["loss"] for point in curve) < 0.7 * curve[0]["loss"]
