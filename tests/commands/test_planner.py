from dataclasses import replace

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import onnxprune
from onnxprune.commands.baseline import Baseline
from onnxprune.commands.goals.planner import Planner
from onnxprune.commands.goals.routes import RouteSearch
from onnxprune.commands.goals.size import for_size
from onnxprune.commands.goals.variants import Variants
from onnxprune.graph.costs import count_macs
from onnxprune.graph.layers import layers_of
from onnxprune.graph.load import load
from onnxprune.options.prune import PruneOptions
from tests.demo import DETECTOR, QUICK, brief_timing, pictures_in  # noqa: F401


@pytest.fixture(scope="module")
def common(tmp_path_factory):
    return {"data": pictures_in(tmp_path_factory.mktemp("planner")), "max_drop": 100, **QUICK}


@pytest.fixture(autouse=True)
def one_thread():
    with threadpool_limits(1):
        yield


@pytest.mark.parametrize("goal", ["keep_macs", "keep_params"])
def test_with_a_target_no_option_is_taken_that_costs_time_there(goal, common):
    def planned(**target):
        options = PruneOptions(DETECTOR, **{goal: 0.5}, align=8, **target, **common)
        baseline = Baseline.open(DETECTOR, options)
        planner = Planner(baseline, baseline.start, options, goal)
        return planner, for_size(planner, goal, 0.5, baseline.dense)

    def slowing(candidate):
        undone = np.where(np.eye(len(candidate), dtype=bool), planner.space.whole, candidate)
        return (planner.milliseconds(undone) < planner.milliseconds(candidate) - 1e-9).sum()

    planner, candidate = planned(target="orin-nano")
    assert slowing(planned()[1]) > 0 == slowing(candidate)
    latency = planner.baseline.latency
    assert latency.predict(planner.for_timing(candidate)) < latency.predict(planner.model)


@pytest.mark.parametrize(
    "goal",
    [
        {"latency_ms": 1000, "target": "orin-nano"},
        {"latency_ms": 1000, "target": "cpu"},
        {"keep_macs": 1},
        {"keep_channels": 1},
    ],
)
def test_a_goal_that_is_already_met_cuts_nothing_and_says_so(goal, common):
    result = onnxprune.prune(DETECTOR, **goal, **common)
    for new, old in zip(layers_of(result.model), layers_of(load(DETECTOR)), strict=True):
        assert np.array_equal(new.weight.read(), old.weight.read())
    assert "already met the goal" in result.summary()
    assert "sensitivity" not in result.notes


def test_a_milder_goal_comes_from_the_same_analysis(common, monkeypatch):
    options = PruneOptions(DETECTOR, keep_macs=0.5, **common)
    baseline = Baseline.open(DETECTOR, options)
    variants = Variants(baseline, baseline.start, options, options.goal)
    RouteSearch(variants, options).best()
    monkeypatch.setattr(Baseline, "evidence", lambda *_: pytest.fail("analysed again"))
    milder = RouteSearch(variants, replace(options, keep_macs=0.8)).best()
    assert 0.75 < count_macs(milder.cut) / count_macs(baseline.dense) <= 0.8


def test_a_missed_gate_names_a_share_that_passes_it(common):
    request = {**common, "max_drop": 40, "criterion": "l2", "budget": "uniform"}
    with pytest.raises(onnxprune.GoalMissedError, match=r"--keep-macs 0\.\d+ passes it"):
        onnxprune.prune(DETECTOR, keep_macs=0.1, **request)
