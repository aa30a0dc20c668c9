"""What `recover` learns from besides the dense model at the student's size."""

import shutil

import numpy as np
import pytest

pytest.importorskip("torch")

import onnxprune
from onnxprune.commands.baseline import Baseline
from onnxprune.commands.steps.teaching import Teaching
from onnxprune.errors import InputError
from onnxprune.graph.export import to_proto
from onnxprune.graph.layers import layers_of
from onnxprune.graph.load import load
from onnxprune.graph.resize import resized
from onnxprune.options.recover import RecoverOptions
from onnxprune.passes.precision import to_int8
from onnxprune.passes.train import distil
from onnxprune.recovery.distillation import Distillation
from tests.commands.test_recover import arrays, dense, error, two_of_four, untimed  # noqa: F401
from tests.demo import DETECTOR, pictures_in
from tests.graphs import parse

FAST = {"threads": 1, "max_drop": 100, "effort": "quick"}


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    return pictures_in(tmp_path_factory.mktemp("labelled"), 48)


@pytest.fixture(scope="module")
def unlabelled(labelled, tmp_path_factory):
    return shutil.copytree(labelled / "images", tmp_path_factory.mktemp("unlabelled") / "frames")


def timid():
    """The demo detector, with its objectness pushed far down."""
    model = load(DETECTOR)
    for layer in (layer for layer in layers_of(model) if layer.name.startswith("/head")):
        layer.bias.write(layer.bias.read() - 5 * (np.arange(layer.out_channels) % 9 == 4))
    return to_proto(model)


def recall(model, labelled):
    return onnxprune.eval(model, val=labelled, threads=1).metrics["recall"]


@pytest.mark.parametrize("source", ["labels", "a larger teacher"])
def test_a_detector_learns_what_its_own_teacher_misses(source, labelled, unlabelled):
    given = {"data": labelled}
    if source != "labels":
        given = {"data": unlabelled, "larger_teacher": DETECTOR}
    options = RecoverOptions(timid(), teacher=timid(), steps=40, batch=2, **given, **FAST)
    teaching = Teaching(Baseline.open(timid(), options, [None]), options)
    assert teaching.label_weight == (0.5 if source == "labels" else 0)

    trained = distil(load(timid()), *teaching.lesson(load(timid())))
    before, after = (recall(model, labelled) for model in (timid(), to_proto(trained.model)))
    assert after > before + 0.1


def classifier(classes=4, gain=1.0):
    text = f"""g (float[1,3,32,32] x) => (float[1,{classes}] y) {{
        a = Conv<pads=[1,1,1,1]>(x, w1) r = Relu(a) p = GlobalAveragePool(r) f = Flatten(p)
        z = Gemm<transB=1>(f, w2) y = Mul(z, gain)
    }}"""
    return parse(text, w1=(8, 3, 3, 3), w2=(classes, 8), gain=np.float32(10 * gain))


def test_the_scale_of_a_shrunk_classifiers_logits_is_no_loss(unlabelled):
    options = RecoverOptions(
        classifier(), teacher=classifier(), data=unlabelled, scale=1 / 255, task="classification"
    )
    teaching = Teaching(Baseline.open(classifier(), options, [None]), options)

    def gain(model):
        return Distillation(model, *teaching.lesson(model)).task_loss.logit_gain

    assert gain(resized(load(classifier(gain=2)), 24, 24)) == pytest.approx(0.5, rel=0.15)
    assert gain(load(classifier(gain=2))) == 1


def test_a_larger_classifier_of_another_aspect_teaches_at_the_students_size(unlabelled):
    larger = to_proto(resized(load(classifier(gain=3)), 32, 64))
    given = {"data": unlabelled, "scale": 1 / 255, "task": "classification"}
    options = RecoverOptions(classifier(), teacher=classifier(), larger_teacher=larger, **given)
    teaching = Teaching(Baseline.open(classifier(), options, [None]), options)
    student = resized(load(classifier()), 24, 24)
    teacher, config = teaching.lesson(student)
    assert teacher.input_shapes == student.input_shapes
    assert Distillation(student, teacher, config).task_loss.logit_gain == pytest.approx(3, rel=0.1)


@pytest.mark.parametrize(
    ("larger", "message"),
    [(lambda: classifier(5), "not the dense model's"), (lambda: DETECTOR, "other inputs")],
)
def test_a_larger_teacher_that_does_not_fit_is_refused(unlabelled, larger, message):
    given = {
        "data": unlabelled,
        "scale": 1 / 255,
        "task": "classification",
        "keep_macs": 0.5,
        **FAST,
    }
    with pytest.raises(InputError, match=message):
        onnxprune.recover(classifier(), larger_teacher=larger(), **given)


def test_a_shrunk_student_learns_its_rounding_from_itself(unlabelled):
    options = RecoverOptions(DETECTOR, teacher=DETECTOR, data=unlabelled, steps=4, **FAST)
    teaching = Teaching(baseline := Baseline.open(DETECTOR, options, [None]), options)
    for student, is_own in ((resized(baseline.dense, 96, 96), True), (load(timid()), False)):
        rounded = to_int8(student, baseline.feeds_for(student, 2))
        teacher, config = teaching.lesson(rounded, in_floats=student)
        assert teacher is (student if is_own else baseline.dense) and config.objects is None


def test_training_through_int8_keeps_two_of_four():
    quantized = to_proto(to_int8(load(two_of_four()), [{"x": x} for x in arrays(8)]))
    given = {"teacher": dense(), "data": arrays(), "steps": 100, "batch": 16, **FAST}
    outcome = onnxprune.recover(quantized, **given)
    assert outcome.notes["trainings"][0]["learned_scales"]
    assert error(to_proto(outcome.model), dense()) < 0.85 * error(quantized, dense())
    before, after = (layers_of(m)[1].weight.read() for m in (load(two_of_four()), outcome.model))
    assert not after[before == 0].any()
    shapes = [
        {c.name: c.values.shape for c in m.constants()} for m in (load(quantized), outcome.model)
    ]
    assert shapes[0] == shapes[1]
