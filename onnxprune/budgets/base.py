"""What a budget is given, and what it gives."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from onnxprune.channels.costs import Cost
from onnxprune.channels.cut import cut
from onnxprune.channels.narrow import nearest
from onnxprune.criteria.base import Evidence
from onnxprune.graph.model import Model
from onnxprune.registry import Registry

BISECTIONS = 30
MOST_UNSPENT = 0.02


@dataclass(frozen=True)
class Ranking:
    """For each prunable group: its units, the best first, and the counts that it may keep.

    `choices` and all counts go on with a rank for each layer that may be split, a side for each
    kernel that may shrink, and the number of a schedule if tokens may be dropped.
    """

    evidence: Evidence
    orders: list[np.ndarray]
    choices: list[np.ndarray]
    repaired: bool
    """Whether a refit follows the cut."""

    def keep(self, counts: np.ndarray) -> np.ndarray:
        return self.evidence.channels.keep(self.orders, counts[: len(self.orders)])

    def cut(self, counts: np.ndarray) -> Model:
        return cut(self.evidence.channels, self.keep(counts))

    def counts_at(self, shares: np.ndarray | float) -> np.ndarray:
        """The allowed counts nearest to a share of each group."""
        wanted = self.evidence.channels.sizes * shares
        return np.array([*map(nearest, self.choices, wanted)], int)


# Gives the units that each group keeps: within `limit` of the cost, or else as near as it can.
Allocator = Callable[[Cost, float], np.ndarray]

# Measures what it needs, once. Its allocator then serves any number of goals.
Budget = Callable[[Ranking], Allocator]

BUDGETS: Registry[Budget] = Registry("budget")


def by_pressure(ranking: Ranking, shares: Callable[[float], np.ndarray | float]) -> Allocator:
    """Kept shares fall from 1 to 0 as a pressure rises from 0 to 1. Take the least that fits."""

    def counts_at(pressure: float) -> np.ndarray:
        return ranking.counts_at(shares(pressure))

    def allocate(cost: Cost, limit: float) -> np.ndarray:
        over, counts = _around_limit(counts_at, cost, limit)
        if cost(counts[None])[0] >= (1 - MOST_UNSPENT) * limit:
            return counts
        # The last step was a coarse one, so the other groups get back what it saved too much.
        stepped = counts != over
        return _around_limit(lambda p: np.where(stepped, counts, counts_at(p)), cost, limit)[1]

    return allocate


def _around_limit(
    counts_at: Callable[[float], np.ndarray], cost: Cost, limit: float
) -> tuple[np.ndarray, np.ndarray]:
    """The last counts that cost too much, and the first that do not."""
    low, high = 0.0, 1.0
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        low, high = (low, middle) if cost(counts_at(middle)[None])[0] <= limit else (middle, high)
    return counts_at(low), _fewest_steps(counts_at(low), counts_at(high), cost, limit)


def _fewest_steps(over: np.ndarray, under: np.ndarray, cost: Cost, limit: float) -> np.ndarray:
    """Groups of one size all step at the same pressure, so step only as many of them as needed."""
    stepping = np.flatnonzero(over != under)[::-1]
    low, high = -1, len(stepping)
    counts = under
    while high - low > 1:
        middle, candidate = (low + high) // 2, over.copy()
        candidate[stepping[:middle]] = under[stepping[:middle]]
        if cost(candidate[None])[0] <= limit:
            high, counts = middle, candidate
        else:
            low = middle
    return counts
