"""EagleEye (Li et al., 2020): random widths, judged after their statistics are measured again."""

import math
from dataclasses import replace

import numpy as np

from onnxprune.budgets.base import BUDGETS, Allocator, Ranking, by_pressure
from onnxprune.budgets.trials import FEWEST_ITEMS, Referee, affordable_feeds, without_progress
from onnxprune.channels.costs import Cost
from onnxprune.evaluation.scoring import predict
from onnxprune.progress import track
from onnxprune.repair.bn_stats import restore_statistics

SAMPLES_A_CANDIDATE = 4
# Statistics take two passes over a quarter as many samples as the score.
PASSES_A_CANDIDATE = 1.5


def candidates(ranking: Ranking, cost: Cost, limit: float, count: int, seed: int) -> np.ndarray:
    """Distinct widths that meet the limit: the uniform ones, and those at random relative rates."""
    rates = 1 - np.random.default_rng(seed).random((count, len(ranking.choices)))
    rates[0] = 1

    def fitted(relative: np.ndarray) -> np.ndarray:
        return by_pressure(ranking, lambda pressure: (1 - pressure) ** relative)(cost, limit)

    return np.array(list(dict.fromkeys(tuple(fitted(relative)) for relative in rates)))


@BUDGETS.register("eagleeye")
def eagleeye(ranking: Ranking) -> Allocator:
    evidence = ranking.evidence
    calibration = evidence.measured("--budget eagleeye")
    count = max(2, calibration.effort.response_samples // SAMPLES_A_CANDIDATE)
    feeds = affordable_feeds(calibration, count * PASSES_A_CANDIDATE)
    referee = Referee(evidence, calibration, feeds)
    first = range(min(max(feeds // 4, math.ceil(FEWEST_ITEMS / calibration.samples.batch)), feeds))
    brief = replace(calibration, samples=calibration.samples.take(first))

    @without_progress()
    def error(counts: np.ndarray) -> float:
        model = ranking.cut(counts)
        restore_statistics(model, ranking.keep(counts), brief)
        return referee.error(predict(model, referee.samples, referee.task, calibration.runtime))

    def allocate(cost: Cost, limit: float) -> np.ndarray:
        tried = candidates(ranking, cost, limit, count, calibration.seed)
        errors = list(map(error, track(tried, "Trying candidates", len(tried))))
        evidence.notes["eagleeye"] = {"errors": errors, "samples": len(referee.samples.items)}
        return tried[np.argmin(errors)]

    return allocate
