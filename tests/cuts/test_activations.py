import json

import numpy as np
import onnx
import pytest

import onnxprune
from onnxprune import tuning
from onnxprune.cuts.activations import slow_activations, with_relus
from onnxprune.data.open import open_samples
from onnxprune.errors import GoalMissedError
from onnxprune.graph.export import to_proto
from onnxprune.graph.load import load
from onnxprune.graph.runtime import Runtime
from onnxprune.options.data import DataOptions
from tests.demo import brief_timing  # noqa: F401
from tests.graphs import parse, run

SILU = "g = Sigmoid(a) b = Mul(a, g)"


def network(activation=SILU, then="c = Conv<pads=[1,1,1,1], strides=[2,2]>(b, w2)", side=16):
    model = parse(
        f"""net (float[1,3,{side},{side}] x) => (float[1,8] y) {{
            a = Conv<pads=[1,1,1,1]>(x, w1, b1) {activation} {then}
            p = GlobalAveragePool(c) y = Flatten(p)
        }}""",
        w1=np.random.default_rng(0).normal(size=(8, 3, 3, 3)).astype(np.float32),
        b1=(8,),
        w2=(8, 8, 3, 3),
    )
    model.graph.node[0].name = "first"
    return model


def arrays(count, side=16, seed=0):
    random = np.random.default_rng(seed)
    shifts = random.normal(size=(count, 1, 3, 1, 1))
    return list((random.normal(size=(count, 1, 3, side, side)) + shifts).astype(np.float32))


@pytest.mark.parametrize(
    ("activation", "is_offered"),
    [
        (SILU, True),
        ("b = HardSwish(a)", True),
        ("b = LeakyRelu<alpha=0.1>(a)", True),
        ("b = Relu(a)", False),
        ("b = Tanh(a)", False),
        ("b = Softplus(a)", False),
    ],
)
def test_only_what_is_like_a_relu_and_slower_is_offered(activation, is_offered):
    assert slow_activations(load(network(activation))) == ({"first"} if is_offered else set())


def test_it_is_not_offered_where_no_layer_can_make_up_for_it():
    pooled = network(then="m = MaxPool<kernel_shape=[2,2]>(b) c = Conv(m, w2)")
    assert not slow_activations(load(pooled))
    assert not slow_activations(load(network()), protected={"first"})


def test_the_refit_removes_most_of_the_error():
    model = load(dense := network())

    def error(count):
        samples = open_samples(arrays(8), model, DataOptions(), None).first(count)
        changed = to_proto(with_relus(model, {"first"}, samples, Runtime(threads=1)))
        assert {node.op_type for node in changed.graph.node} >= {"Relu"}
        assert "Sigmoid" not in {node.op_type for node in changed.graph.node}
        feeds = [{"x": x} for x in arrays(8, seed=1)]
        return np.mean([np.square(run(changed, x)[0] - run(dense, x)[0]) for x in feeds])

    assert error(8) < 0.3 * error(0)


def ops(outcome):
    return {node.op for node in outcome.model.graph.nodes}


@pytest.fixture
def job(tmp_path):
    onnx.save(network(side=96), path := tmp_path / "dense.onnx")
    settings = {"data": arrays(40, 96), "task": "features", "effort": "quick", "threads": 1}
    return {"model": path, "target": "orin-nano", "max_drop": 100, **settings}


def test_it_alone_meets_a_small_goal_and_its_plan_replays(job, tmp_path):
    outcome = onnxprune.prune(**job, speedup=1.03, save_plan=(plan := tmp_path / "plan.json"))
    assert "Sigmoid" not in ops(outcome) and outcome.after.macs == outcome.before.macs
    assert outcome.before.target_latency_ms / outcome.after.target_latency_ms >= 1.03
    assert json.loads(plan.read_text())["edits"] == [{"edit": "use-relu", "node": "first"}]
    assert ops(onnxprune.prune(**job, plan=plan)) == ops(outcome)


def test_it_is_left_out_where_it_is_not_needed_allowed_or_cheap(job, monkeypatch):
    assert "Sigmoid" in ops(onnxprune.prune(**job, latency_ms=100))
    assert "Sigmoid" in ops(onnxprune.prune(**job, latency_ms=100, precision="int8"))
    monkeypatch.setattr(tuning, "RELU_DROP_PER_PERCENT", -1)
    with pytest.raises(GoalMissedError, match="out of reach"):
        onnxprune.prune(**job, speedup=1.03)
