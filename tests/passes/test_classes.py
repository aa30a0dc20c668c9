import numpy as np
import onnx
import pytest
from scipy import special

from onnxprune.errors import InputError
from onnxprune.evaluation.layout import Field, Task
from onnxprune.evaluation.tasks import choose_task, with_names
from onnxprune.graph.costs import count_macs
from onnxprune.graph.export import to_proto
from onnxprune.graph.layers import layers_of
from onnxprune.graph.load import load
from onnxprune.graph.runtime import Runtime, Session, blank_feed
from onnxprune.passes.classes import keep_classes
from tests.graphs import parse, run

RUNTIME = Runtime(threads=1)


def task_of(name, *parts, **settings):
    return with_names(Task(name, parts, **settings), {})


def narrow(proto, task, classes):
    """The new model, and its outputs and the dense ones on a feed that it has not seen."""
    dense = load(proto)
    model = keep_classes(dense, task, classes, blank_feed(dense), RUNTIME)
    onnx.checker.check_model(to_proto(model), full_check=True)
    port = dense.inputs[0]
    feed = {port.name: np.random.default_rng(1).normal(size=port.shape).astype(port.dtype)}
    return model, run(model, feed), run(dense, feed)


def last_width(model):
    return layers_of(model)[-1].out_channels


@pytest.mark.parametrize(
    ("head", "width"),
    [
        ("y = Gemm(x, w, b)", 3),
        ("y = Gemm(x, w)", 3),
        ("m = MatMul(x, w) y = Add(b, m)", 3),
        ("m = MatMul(x, w) y = BatchNormalization(m, b, b, b, b)", 3),
        ("y = MatMul(x, w)", 3),
        ("m = Gemm(x, w, b) y = LogSoftmax(m)", 6),
    ],
)
def test_logits_of_other_classes_always_lose(head, width):
    proto = parse(f"g (float[N, 4] x) => (float[N, 6] y) {{ {head} }}", w=(4, 6), b=(6,))
    task = task_of("classification", Field("y", 1, 0, 6, "classes", "softmax-logit"))
    model, (found,), (dense,) = narrow(proto, task, [1, 4])
    np.testing.assert_allclose(found[:, [1, 4]], dense[:, [1, 4]], atol=1e-6)
    assert found[:, [0, 2, 3, 5]].max() < -900
    assert last_width(model) == width


def test_probabilities_after_a_softmax_are_not_inflated():
    text = "g (float[1, 4] x) => (float[1, 6] y) { m = Gemm(x, w, b) y = Softmax(m) }"
    task = task_of("classification", Field("y", 1, 0, 6, "classes", "softmax"))
    _, (found,), (dense,) = narrow(parse(text, w=(4, 6), b=(6,)), task, [2])
    np.testing.assert_allclose(found, dense * (np.arange(6) == 2))


def test_objectness_that_multiplies_every_class_stays():
    text = """g (float[1, 3, 4, 4] x) => (float[1, 2, 5, 16] y) {
        c = Conv(x, w, b)  r = Reshape(c, shape)  s = Sigmoid(r)
        sure, classes = Split<axis = 2>(s, sizes)  y = Mul(classes, sure) }"""
    proto = parse(text, w=(12, 3, 1, 1), b=(12,), shape=[1, 2, 6, 16], sizes=[1, 5])
    task = task_of("yolov4", Field("y", 2, 0, 5, "classes", "probability"))
    model, (found,), (dense,) = narrow(proto, task, [3])
    np.testing.assert_allclose(found, dense * (np.arange(5) == 3)[:, None], atol=1e-6)
    assert last_width(model) == 2 * 3


@pytest.mark.parametrize("opset", [11, 13, 18])
@pytest.mark.parametrize(
    ("last", "encoding"), [("Identity", "softmax-logit"), ("Softmax<axis = 2>", "softmax")]
)
def test_a_detectors_background_takes_over_the_other_classes(last, encoding, opset):
    text = f"g (float[1, 7, 4] x) => (float[1, 7, 5] y) {{ m = MatMul(x, w) y = {last}(m) }}"
    part = Field("y", 2, 0, 5, "classes", encoding)
    _, found, dense = narrow(parse(text, opset, w=(4, 5)), task_of("detr", part, background=4), [1])
    found, dense = part.probabilities(found[0]), part.probabilities(dense[0])
    np.testing.assert_allclose(found[..., 1], dense[..., 1], atol=1e-6)
    np.testing.assert_allclose(found[..., 4], 1 - dense[..., 1], atol=1e-6)


def test_other_classes_pixels_become_background():
    text = """g (float[1, 3, 8, 8] x) => (int64[1, 16, 16] y) {
        c = Conv(x, w)  u = Resize(c, , scales)  t = Transpose<perm = [0, 2, 3, 1]>(u)
        y = ArgMax<axis = 3, keepdims = 0>(t) }"""
    proto = parse(text, w=(5, 3, 1, 1), scales=np.float32([1, 1, 2, 2]))
    task = task_of("segmentation", Field("y", 3, 0, 1, "classes", "plain"))
    model, (found,), (dense,) = narrow(proto, task, [3])
    assert len(np.unique(dense)) > 3
    np.testing.assert_array_equal(found, np.where(dense == 3, 3, 0))
    assert [node.op for node in model.graph.nodes[-3:]] == ["Resize", "Transpose", "ArgMax"]
    model, (found,), _ = narrow(proto, task, [0, 3])
    assert set(found.ravel()) == {0, 3}
    assert last_width(model) == 3


@pytest.mark.parametrize(
    "selection",
    [
        "f = Flatten(s)  score, i = TopK(f, three)  y = Mod(i, five)",
        """best = ReduceMax<axes = [2], keepdims = 0>(s)  score, i = TopK(best, three)
           a = ArgMax<axis = 2, keepdims = 0>(s)  y = GatherElements<axis = 1>(a, i)""",
        """t = Transpose<perm = [0, 2, 1]>(s)  rows = NonMaxSuppression(x, t, three, one, least)
           classes = Gather<axis = 1>(rows, column)  y = Transpose(classes)""",
    ],
)
def test_classes_that_the_graph_selects(selection):
    text = f"""g (float[1, 9, 4] x) => (int64[1, K] y) {{
        m = MatMul(x, w)  l = Add(m, b)  s = Sigmoid(l)  {selection} }}"""
    numbers = {"one": np.float32([1]), "least": np.float32([0.01]), "column": [1]}
    proto = parse(text, w=(4, 5), b=(5,), three=[3], five=[5], **numbers)
    task = task_of("rtdetr", Field("y", 2, 0, 1, "classes", "plain"))
    model, (found,), (dense,) = narrow(proto, task, [2])
    assert set(dense.ravel()) != {2}
    assert found.tolist() == [[2, 2, 2]]
    assert last_width(model) == 2


def test_indices_with_no_scores_behind_them_are_refused():
    text = "g (float[1, 4] x) => (float[1, 6] y) { m = MatMul(x, w) y = Round(m) }"
    task = task_of("rtdetr", Field("y", 2, 0, 1, "classes", "plain"))
    with pytest.raises(InputError, match="cannot find this model's class scores"):
        narrow(parse(text, w=(4, 6)), task, [0])


def test_raw_heads_keep_their_boxes():
    text = "g (float[1, 3, 4, 4] x) => (float[1, 16, 4, 4] y) { y = Conv(x, w, b) }"
    parts = [Field("y", 1, start, start + 3, "classes", "logit") for start in (5, 13)]
    proto = parse(text, w=(16, 3, 1, 1), b=(16,))
    model, (found,), (dense,) = narrow(proto, task_of("yolov4", *parts), [0])
    others = np.isin(np.arange(16), [6, 7, 14, 15])
    np.testing.assert_allclose(found[:, ~others], dense[:, ~others], atol=1e-6)
    assert special.expit(found[:, others]).max() < 1e-8
    assert last_width(model) == 13


@pytest.mark.parametrize(
    ("file", "saved"),
    [("yolov5n.onnx", 0.07), ("yolov5n_fp16.onnx", 0.07), ("yolox_nano.onnx", 0.03)],
)
def test_real_detectors_for_people_and_cars(real_data, file, saved):
    dense = load(real_data / "models" / file)
    feed = blank_feed(dense)
    (before,) = (outputs := Session(dense, RUNTIME)(feed)).values()
    model = keep_classes(dense, choose_task(dense, outputs), [0, 2], feed, RUNTIME)
    (after,) = Session(model, RUNTIME)(feed).values()
    kept = np.isin(np.arange(85), [0, 1, 2, 3, 4, 5, 7])
    np.testing.assert_allclose(after, before * kept, rtol=1e-4, atol=1e-5)
    assert count_macs(model) < (1 - saved) * count_macs(dense)


@pytest.mark.parametrize(
    ("decoding", "width"),
    [("s = Sigmoid(c)", 2), ("m = Mul(c, c) t = Tanh(m) g = Sigmoid(c) s = Min(g, t)", 2),
     ("k = CumSum(c, last) z = Mul(k, zero) a = Add(c, z) s = Sigmoid(a)", 6)],
)  # fmt: skip
def test_on_a_gpu_only_the_kept_classes_are_decoded_if_that_can_be_followed(decoding, width):
    text = f"""g (float[1, 3, 4, 4] x) => (float[1, 6, 16] y) {{
        c = Conv(x, w, b) {decoding} y = Reshape(s, rows)
    }}"""
    fixed = {"rows": np.array([1, -1, 16]), "last": np.array(3), "zero": np.float32(0)}
    dense = load(parse(text, w=(6, 3, 1, 1), b=(6,), **fixed))
    task, feed = task_of("yolov8", Field("y", 1, 0, 6, "classes", "probability")), blank_feed(dense)
    model = keep_classes(dense, task, [4], feed, RUNTIME, gpu_ms=count_macs)
    (found,), (before,) = run(model, feed), run(dense, feed)
    np.testing.assert_allclose(found, before * (np.arange(6) == 4)[:, None], atol=1e-6)
    assert last_width(model) == width
    assert (model.graph.nodes[-1].op == "Gather") == (width == 2)
