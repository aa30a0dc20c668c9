import json

import numpy as np
import onnx
import pytest

import onnxprune
from onnxprune.calibration.forks import forks_of
from onnxprune.cuts.branches import MergeBranches, fastest_merges, merged
from onnxprune.errors import GoalMissedError, InputError
from onnxprune.graph.costs import count_macs
from onnxprune.graph.export import to_proto
from onnxprune.graph.layers import layers_of
from onnxprune.graph.load import load
from onnxprune.graph.runtime import blank_feed
from tests.demo import brief_timing  # noqa: F401
from tests.graphs import parse, run

PADDED = "<pads=[1,1,1,1]>"
JOINED = "y = Concat<axis=1>(b2, a2)"


def heads(end=JOINED, second="b = Relu(b0)", window=PADDED, outputs="", opset=17, batch="1"):
    """Two branches of two layers. The one that comes first in the graph is last in the Concat."""
    model = parse(
        f"""net (float[{batch},8,6,6] x) => (float[{batch},7,6,6] y {outputs}) {{
            a0 = Conv{PADDED}(x, wa, ba) a = Relu(a0) a2 = Conv(a, va)
            b0 = Conv{window}(x, wb) {second} b2 = Conv(b, vb, bb) {end}
        }}""",
        opset,
        wa=(8, 8, 3, 3), ba=(8,), va=(3, 8, 1, 1), wb=(6, 8, 3, 3), vb=(4, 6, 1, 1), bb=(4,),
    )  # fmt: skip
    model.graph.node[0].name = "first"
    return model


def ops(model):
    return [node.op for node in model.graph.nodes]


def assert_same_answers(model, dense, feed):
    onnx.checker.check_model(to_proto(model), full_check=True)
    for found, true in zip(run(model, feed), run(dense, feed), strict=True):
        np.testing.assert_allclose(found, true, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("opset", [11, 17, 18])
@pytest.mark.parametrize(
    ("end", "depth", "expected"),
    [
        (JOINED, 2, "Conv Relu Conv"),
        (JOINED, 1, "Conv Relu Split Conv Conv Concat"),
        ("n = Flatten(b2) s = Shape(n) " + JOINED, 2, "Conv Relu Conv"),
        ("t = Transpose<perm=[0,1,3,2]>(a2) y = Concat<axis=1>(b2, t)", 2,
         "Conv Relu Conv Split Transpose Concat"),
    ],
)  # fmt: skip
def test_a_merge_changes_no_answer_at_any_batch(end, depth, expected, opset):
    dense = load(heads(end, opset=opset, batch="n"))
    model = merged(dense, [MergeBranches("first", depth)])
    assert ops(model) == expected.split()
    feed = {"x": np.random.default_rng(0).normal(size=(3, 8, 6, 6)).astype(np.float32)}
    assert_same_answers(model, dense, feed)


@pytest.mark.parametrize(
    ("changes", "depths"),
    [
        ({}, [2]),
        ({"outputs": ", float[1,8,6,6] a"}, [1]),
        ({"end": "y0 = Concat<axis=1>(b2, a2) y = Sigmoid(y0)"}, [2]),
        ({"end": "s = Sigmoid(b2) y = Concat<axis=1>(s, a2)"}, [1]),
        ({"second": "b = Tanh(b0)"}, []),
        ({"window": "<pads=[2,2,2,2], dilations=[2,2]>"}, []),
        ({"window": "<pads=[0,0,2,2]>"}, []),
    ],
)
def test_branches_merge_only_as_far_as_they_are_alike(changes, depths):
    dense = load(heads(**changes))
    assert [len(fork.levels) for fork in forks_of(dense).values()] == depths
    for depth in depths:
        model = merged(dense, [MergeBranches("first", depth)])
        assert_same_answers(model, dense, blank_feed(dense))


def test_time_alone_sets_the_depth():
    dense = load(heads())
    assert fastest_merges(dense, lambda model: len(layers_of(model))) == [MergeBranches("first", 2)]
    assert not fastest_merges(dense, count_macs)


@pytest.mark.parametrize("file", ["yolov8n", "yolov5n", "yolo11n-pose"])
def test_real_detectors_keep_their_answers(real_data, file):
    dense = load(real_data / "models" / f"{file}.onnx")
    model = merged(dense, fastest_merges(dense, lambda model: len(layers_of(model))))
    assert len(layers_of(model)) <= len(layers_of(dense)) - 8
    for found, true in zip(*(run(each, blank_feed(dense)) for each in (model, dense)), strict=True):
        np.testing.assert_allclose(found, true, rtol=1e-3, atol=1e-3)


@pytest.fixture
def job(tmp_path):
    onnx.save(heads(), path := tmp_path / "dense.onnx")
    data = list(np.random.default_rng(0).normal(size=(40, 1, 8, 6, 6)).astype(np.float32))
    settings = {"task": "features", "effort": "quick", "threads": 1, "max_drop": 100}
    return {"model": path, "data": data, "target": "orin-nano", **settings}


def test_it_alone_meets_a_small_goal_and_its_plan_replays(job, tmp_path):
    outcome = onnxprune.prune(**job, speedup=1.03, save_plan=(plan := tmp_path / "plan.json"))
    assert_same_answers(outcome.model, heads(), blank_feed(outcome.model))
    assert outcome.before.target_latency_ms / outcome.after.target_latency_ms >= 1.03
    assert outcome.notes["merged_branches"] == {"first": 2}
    content = json.loads(plan.read_text())
    assert content["edits"] == [{"edit": "merge-branches", "node": "first", "depth": 2}]
    assert ops(onnxprune.prune(**job, plan=plan).model) == ops(outcome.model)

    for wrong, message in (({"node": "other"}, "parallel layers"), ({"depth": 0}, "below 1")):
        plan.write_text(json.dumps(content | {"edits": [content["edits"][0] | wrong]}))
        with pytest.raises(InputError, match=message):
            onnxprune.prune(**job, plan=plan)


def test_it_is_left_out_where_it_is_not_needed_or_allowed(job):
    assert ops(onnxprune.prune(**job, latency_ms=100).model) == ops(load(heads()))
    for limit in ({"exclude": ["first"]}, {"cuts": ["channels"]}):
        with pytest.raises(GoalMissedError, match=r"out of reach|Nothing can be cut"):
            onnxprune.prune(**job, speedup=1.05, **limit)
    assert onnxprune.prune(**job, speedup=1.05).notes["merged_branches"]
