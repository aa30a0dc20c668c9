import json
from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

import onnxprune
from onnxprune.channels.graph import ChannelGraph
from onnxprune.cuts.base import Method
from onnxprune.cuts.plan import Plan, structure_of
from onnxprune.cuts.splits import KeepRank, SplitKernel, rank_curve
from onnxprune.evaluation.layout import Task
from onnxprune.graph.factor import Split
from onnxprune.graph.layers import layers_of
from onnxprune.graph.load import load
from onnxprune.passes.prune import Pruner
from onnxprune.repair.base import Changes
from onnxprune.repair.collector import Collector
from onnxprune.repair.compare import error_ratio
from onnxprune.repair.fit import Fit, Problem
from onnxprune.repair.refit import refit
from onnxprune.repair.sparse import Loss, largest, two_of_four
from tests.graphs import parse, run
from tests.methods import built, evidence_of, pictures, pruner_of, small_network

FRESH = np.float32(pictures(260)[200:])


def error_of(model, proto, inputs=FRESH):
    dense, changed = ([run(m, {"x": x[None]})[0] for x in inputs[:12]] for m in (proto, model))
    return np.square(np.subtract(dense, changed)).sum() / np.square(dense).sum()


def replaying(evidence, *edits):
    pruner = Pruner(evidence, Method("l2", "uniform", "refit"), Plan("", "", list(edits)))
    return pruner.build(edits).model


def with_dead_channels():
    proto = small_network(folded=True)
    weight = next(tensor for tensor in proto.graph.initializer if tensor.name == "w2")
    values = np.frombuffer(weight.raw_data, np.float32).reshape(8, -1).copy()
    values[::3] = 0
    weight.raw_data = values.tobytes()
    return proto


@pytest.mark.parametrize(
    ("proto", "inputs"),
    [
        (with_dead_channels(), pictures(40)),
        (small_network(), pictures(2)),
        (small_network(), pictures(1).repeat(20, 0)),
        (small_network(), np.zeros((20, 3, 6, 6))),
        (small_network(), np.ones((20, 3, 6, 6)) * np.arange(60).reshape(20, 3, 1, 1)),
    ],
    ids=["dead channels", "two samples", "one image", "black images", "flat images"],
)
def test_repair_is_never_worse_than_the_plain_cut(proto, inputs):
    pruner = pruner_of(evidence_of(proto, inputs, task="features"), repair="refit")
    plain, repaired = (built(pruner, pruner.space.counts_at(0.5), r) for r in (False, True))
    assert error_of(repaired, proto) <= error_of(plain, proto)


@pytest.mark.parametrize(
    ("layer", "shape", "transposed"),
    [
        ("a = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(x, w, b)", (24, 3, 3, 3), False),
        ("f = Flatten(x)  a = Gemm<transB = 1, alpha = 2.0>(f, w, b)", (24, 108), False),
        ("f = Flatten(x)  m = MatMul(f, w)  a = Add(m, b)", (24, 108), True),
    ],
)
def test_a_layer_of_low_rank_splits_without_loss(layer, shape, transposed):
    random = np.random.default_rng(0)
    weight = (random.normal(size=(24, 4)) @ random.normal(size=(4, np.prod(shape[1:])))).reshape(
        shape
    )
    text = f"g (float[1,3,6,6] x) => (float[] y) {{ {layer}  y = Relu(a) }}"
    proto = parse(text, w=np.float32(weight.T if transposed else weight), b=(24,))
    evidence = evidence_of(proto, pictures(200) + 1, task="features")
    model = replaying(evidence, KeepRank(layers_of(evidence.channels.model)[0].name, 4))
    assert [x.out_channels for x in layers_of(model)] == [4, 24]
    assert error_of(model, proto) < 1e-3


def test_fitting_through_the_activation_beats_the_linear_fit():
    random = np.random.default_rng(0)
    inputs = np.float32(random.normal(size=(1, 6, 4000)))
    target = (
        inputs[:, :1] - 1.5 + np.float32(random.normal(size=(1, 1, 4000))) * (inputs[:, :1] < 0)
    )

    def error(refinements):
        zeros = np.zeros((1, 1, 6), np.float32)
        flat = np.ones(4000, np.float32)
        bent = np.where(target < 0, 3 * target, target)
        fit = Fit(Problem(inputs.copy(), flat, zeros, zeros[..., :1], True, bent, None, relu, None))
        fit.solve_linearly()
        fit.refine(refinements)
        return np.square(relu(fit.weights @ inputs + fit.bias) - relu(target)).mean()

    def relu(values):
        return values.clip(0)

    assert error(4) < 0.7 * error(0)


def test_two_of_four_runs_along_the_input_channels_and_breaks_ties():
    sizes = np.float32([[[1, 9], [4, 9], [3, 9], [2, 9]]]).reshape(1, 1, 8)
    assert two_of_four(2)(sizes).reshape(4, 2).T.tolist() == [[0, 1, 1, 0], [1, 1, 0, 0]]


def test_a_sparse_weight_takes_over_from_its_twin():
    gram = np.float32([[[1, 0.999, 0], [0.999, 1, 0], [0, 0, 1]]])
    ideal, loss = np.float32([[[1, 1.1, 0.5]]]), Loss(gram, None)
    sparse, mask = loss.search(ideal, largest(2))
    assert np.sort(loss.polish(sparse, ideal, mask), None) == pytest.approx([0, 0.5, 2.1], abs=0.01)


def test_fixed_decoders_and_excluded_layers_keep_their_weights():
    text = """g (float[1,3,6,6] x) => (float[1,1,6,6] y) {
        a = Conv(x, w1)  ar = Relu(a)  b = Conv(ar, w2)  br = Relu(b)  c = Conv(br, w3)
        d = Conv(c, w4)  p = Softmax<axis = 1>(d)  y = Conv(p, bins) }"""
    shapes = {"w1": (16, 3, 1, 1), "w2": (8, 16, 1, 1), "w3": (8, 8, 1, 1), "w4": (4, 8, 1, 1)}
    proto = parse(text, **shapes, bins=np.arange(4, dtype=np.float32).reshape(1, 4, 1, 1))
    common = {"data": np.float32(pictures(40)), "task": "features", "max_drop": 100, "threads": 1}
    dense = [layer.weight.read() for layer in layers_of(load(proto))]
    pruned = onnxprune.prune(proto, keep_channels=0.25, exclude="w[23]", **common).model
    sparse = onnxprune.sparsify(proto, pattern="2:4", exclude="w3", **common).model
    for model, same in ((pruned, [0, 0, 1, 0, 1]), (sparse, [1, 0, 1, 0, 1])):
        found = [layer.weight.read() for layer in layers_of(model)]
        assert list(map(np.array_equal, dense, found)) == same


def test_a_large_kernel_on_smooth_images_loses_its_outer_ring(tmp_path):
    text = """g (float[1,3,24,24] x) => (float[1,8,12,12] y) {
        a = Conv<strides = [2, 2], pads = [2, 2, 2, 2]>(x, w)  y = Relu(a) }"""
    proto = parse(text, w=(8, 3, 6, 6))
    noise = np.random.default_rng(0).normal(size=(60, 3, 24, 24))
    images = np.float32(ndimage.gaussian_filter(noise, (0, 0, 2, 2), mode="constant"))
    common = {"data": images[12:], "task": "features", "threads": 1}
    result = onnxprune.prune(proto, keep_macs=0.5, save_plan=tmp_path / "plan.json", **common)
    assert result.after.macs * 9 == result.before.macs * 4
    assert error_of(result.model, proto, images) < 0.05
    replayed = onnxprune.prune(proto, plan=tmp_path / "plan.json", **common)
    assert layers_of(replayed.model)[0].kernel == (4, 4)


@pytest.mark.parametrize(
    "attributes",
    [
        "pads = [1, 2, 1, 2]",
        "strides = [2, 1], pads = [0, 1, 2, 3], dilations = [2, 1]",
        'strides = [2, 2], auto_pad = "SAME_UPPER"',
    ],
)
def test_a_separable_kernel_splits_without_loss_and_is_measured_so(attributes):
    random = np.random.default_rng(0)
    halves = random.normal(size=(16, 5, 4)), random.normal(size=(4, 3, 3))
    text = f"""g (float[1,3,6,6] x) => (float[] y) {{
        a = Conv<{attributes}>(x, w, b)  y = Relu(a) }}"""
    proto = parse(text, w=np.float32(np.einsum("owr,rih->oihw", *halves)), b=(16,))
    evidence = evidence_of(proto, pictures(200) + 1, task="features")
    (layer,) = layers_of(evidence.channels.model)
    calibration = replace(evidence.calibration, studied=[split := Split(layer, by_axis=True)])
    (curve,) = calibration.curves({layer.name: rank_curve(calibration, split)}).values()
    assert curve[4] < 1e-3 * curve[3]
    model = replaying(evidence, SplitKernel(layer.name, 4))
    assert [x.weight.stored.shape for x in layers_of(model)] == [(4, 3, 3, 1), (16, 4, 1, 5)]
    assert error_of(model, proto) < 1e-3


@pytest.mark.parametrize(
    ("edit", "kernels"), [("keep-rank", [(3, 3), (1, 1)]), ("split-kernel", [(3, 1), (1, 3)])]
)
def test_a_plan_says_which_way_a_kernel_splits(edit, kernels, tmp_path):
    proto, plan = small_network(), tmp_path / "plan.json"
    channels = ChannelGraph(load(proto))
    edits = [{"edit": edit, "node": layers_of(channels.model)[1].name, "rank": 4}]
    head = {"format_version": 1, "structure": structure_of(channels)}
    plan.write_text(json.dumps(head | {"source_sha256": "", "edits": edits}))
    common = {"data": np.float32(pictures(40)), "task": "features", "max_drop": 100, "threads": 1}
    model = onnxprune.prune(proto, plan=plan, **common).model
    assert [layer.kernel for layer in layers_of(model)[1:3]] == kernels


def picking_queries():
    """Layers work on the rows that score highest, in the order of their scores."""
    text = """g (float[1,3,6,6] x) => (float[1,8,5] y) {
        a = Conv(x, w1)  ar = Relu(a)  b = Conv(ar, w2)  f = Reshape(b, flat)
        cells = Transpose<perm = [0, 2, 1]>(f)  s = MatMul(cells, ws)  best = Reshape(s, row)
        top, picks = TopK<axis = 0>(best, k)  q = Gather<axis = 1>(cells, picks)
        h = MatMul(q, w3)  r = Relu(h)  y = MatMul(r, w4) }"""
    shapes = {"w1": (32, 3, 1, 1), "w2": (8, 32, 1, 1), "ws": (8, 1), "w3": (8, 32), "w4": (32, 5)}
    return parse(text, **shapes, flat=np.array([1, 8, 36]), row=np.array([36]), k=np.array([8]))


def test_layers_after_topk_are_fitted_on_the_rows_that_the_dense_model_picked():
    evidence = evidence_of(picking_queries(), pictures(100), task="features")
    changed = evidence.channels.model.copy()
    first, _, scores, queries, _ = layers_of(changed)
    scores.set_matrix(-scores.matrix())  # It now picks the very rows that were passed over.
    dense, changes = queries.filters(), Changes({first.output.name})
    calibration = replace(evidence.calibration, protected=frozenset([scores.name]))
    refit(changed, np.ones(evidence.channels.unit_count, bool), calibration, changes)
    np.testing.assert_allclose(queries.filters(), dense, atol=1e-3)


def test_a_model_that_ends_in_nms_is_repaired():
    text = """g (float[1,3,6,6] x) => (float[N,4] y) {
        a = Conv(x, w1)  r = Relu(a)  b = Conv(r, w2)  s = Conv(r, w3)  scores = Reshape(s, flat)
        rows = Reshape(b, flat)  boxes = Transpose<perm = [0, 2, 1]>(rows)
        picks = NonMaxSuppression(boxes, scores, most)  at = Gather<axis = 1>(picks, two)
        every = Squeeze(boxes)  y = Gather(every, at) }"""
    shapes = {"w1": (32, 3, 1, 1), "w2": (4, 32, 1, 1), "w3": (1, 32, 1, 1)}
    proto = parse(text, **shapes, flat=np.array([1, -1, 36]), most=np.array([5]), two=np.array(2))
    pruner = pruner_of(evidence_of(proto, pictures(40), task="features"), repair="refit")
    plain, repaired = (built(pruner, np.array([12]), each) for each in (False, True))
    calibration = pruner.space.evidence.calibration
    assert error_ratio(repaired, plain, calibration, calibration.checks) < 0.1


@pytest.mark.parametrize("case", ["channels", "split", "moving rows"])
def test_a_repair_that_goes_wrong_gives_way_to_the_plain_cut(case, monkeypatch, caplog):
    proto = picking_queries() if case == "moving rows" else small_network()
    evidence = evidence_of(proto, pictures(40), task="features")
    pruner = pruner_of(evidence, repair="refit")
    edits = pruner.space.edits(pruner.space.counts_at(0.75))
    if case == "split":
        edits = [KeepRank(layers_of(evidence.channels.model)[1].name, 6)]
    monkeypatch.setattr(Task, "rows_move", case == "moving rows")
    sound = error_of(replaying(evidence, *edits), proto)
    assert "plain cut" not in caplog.text
    write = Collector.write_weights
    monkeypatch.setattr(Collector, "write_weights", lambda self, weights: write(self, -weights))
    assert sound < error_of(replaying(evidence, *edits), proto) < 2
    assert "plain cut" in caplog.text


def test_one_wild_sample_does_not_undo_a_repair():
    def network(gain, top):
        text = """g (float[1,3,6,6] x) => (float[1,4,6,6] y) {
            a = Conv(x, w) b = Mul(a, gain) y = Min(b, top) }"""
        return parse(text, w=(4, 3, 1, 1), gain=np.float32(gain), top=np.float32(top))

    calibration = evidence_of(network(1, 1e9), pictures(40), task="features").calibration
    feeds = list(calibration.samples.first(8))
    feeds[0] = {"x": 1000 * feeds[0]["x"]}
    close, off = load(network(1.01, 50)), load(network(1.1, 1e9))
    assert error_ratio(close, off, calibration, feeds) < 0.1
    assert error_ratio(close, off, calibration, feeds[:1]) > 10
