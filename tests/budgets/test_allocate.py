import itertools
from types import SimpleNamespace

import numpy as np
import pytest

from onnxprune.budgets.allocate import least_damage
from onnxprune.budgets.base import Ranking, by_pressure
from onnxprune.channels.graph import ChannelGraph
from onnxprune.criteria.base import Evidence
from onnxprune.graph.costs import count_macs, count_parameters
from onnxprune.graph.factor import Split, can_split_axes
from onnxprune.graph.layers import layers_of
from onnxprune.graph.load import load
from onnxprune.options.target import DeviceOptions
from onnxprune.passes.prune import Method, Pruner
from onnxprune.targets.latency.source import latency_model
from onnxprune.targets.target import resolve
from tests.demo import DETECTOR


@pytest.mark.parametrize("seed", range(8))
def test_the_greedy_budget_comes_near_the_best_one(seed):
    random = np.random.default_rng(seed)
    choices = [np.arange(1, 9)] * 4
    damages = [np.cumsum(np.sort(random.exponential(size=8)))[::-1] for _ in choices]

    def cost(counts):
        return (counts[:, :-1] * counts[:, 1:]).sum(1)

    def damage(counts):
        return sum(curve[counts[:, group] - 1] for group, curve in enumerate(damages))

    every = np.array(list(itertools.product(*choices)))
    found = least_damage(choices, damages, cost, 90)[None]
    assert cost(found) <= 90
    assert damage(found) <= 1.15 * damage(every[cost(every) <= 90]).min()


@pytest.mark.parametrize("seed", range(4))
def test_predicted_costs_are_those_of_the_model_that_is_built(seed):
    channels = ChannelGraph(model := load(DETECTOR))
    pruner = Pruner(Evidence(channels), Method("l2", "uniform", "none", 8, drops_blocks=True))
    pruner.splits = [Split(x, seed % 2 and can_split_axes(x)) for x in layers_of(model)[1:]]
    random = np.random.default_rng(seed)
    counts = np.array([random.choice(each) for each in pruner.choices])
    latency = latency_model(resolve(DeviceOptions(target="orin-nano")), model, None)
    built = pruner.build(selection := pruner.select(counts), repaired=False)
    assert selection.ranks
    predicted = pruner.costs.latency(latency, pruner.branches)(counts)
    assert predicted == pytest.approx(latency.predict(built), rel=0.01)
    built = pruner.build(pruner.select(counts := counts.clip(8)), repaired=False)
    assert pruner.costs.macs()(counts) == pytest.approx(count_macs(built), rel=1e-3)
    assert pruner.costs.parameters()(counts) == pytest.approx(count_parameters(built), rel=1e-3)


def test_harmless_cuts_stop_at_the_limit():
    choices = [np.arange(1, 11)] * 2
    found = least_damage(choices, [np.zeros(10)] * 2, lambda counts: counts.sum(1), 14)
    assert found.sum() == 14


def test_what_a_coarse_step_saves_too_much_goes_back_to_the_other_groups():
    sizes, prices = np.array([100, 100]), np.array([1, 1])
    choices = [np.array([50, 100]), np.arange(1, 101)]
    evidence = SimpleNamespace(channels=SimpleNamespace(sizes=sizes))
    allocate = by_pressure(Ranking(evidence, [], choices, False), lambda pressure: 1 - pressure)
    assert allocate(lambda counts: counts @ prices, 145).tolist() == [50, 95]
