"""Timing saved models side by side, so that a busy machine slows all of them alike."""

import copy
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime as ort
import scipy

from onnxprune.graph.runtime import Feed, Runtime, explained

Interval = tuple[float, float]

CONFIDENCE = 0.95
TAIL = 0.95
WARM_UP_ROUNDS = 2
# The fewest samples whose range holds the median with that confidence.
MIN_ROUNDS = 6
FLOAT_TYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}


@dataclass(frozen=True)
class Timing:
    """Each interval holds its true value with 95% confidence, as far as `runs` allow."""

    median_ms: float
    median_interval: Interval
    tail_ms: float
    """The 95th percentile."""
    tail_interval: Interval
    speedup: float
    """The median, over rounds, of the first model's time over this one's."""
    speedup_interval: Interval
    runs: int


def time_models(
    paths: Sequence[Path],
    feed: Feed | Sequence[Feed],
    runtime: Runtime,
    seconds: float = 5.0,
    handled: bool = False,
) -> list[Timing]:
    """Time each file for about `seconds` in all, on one feed or on one feed each.

    If `handled`, a run includes the least that a program does around it: it writes each input
    and reads each output once.
    """
    sessions = [runtime.open(path) for path in paths]
    feeds = [feed] * len(paths) if isinstance(feed, Mapping) else feed
    times = time_sessions(sessions, feeds, seconds, handled=handled)
    return [summarise(own, times[0]) for own in times]


def time_sessions(
    sessions: Sequence[ort.InferenceSession],
    feeds: Sequence[Feed],
    seconds: float,
    max_rounds: int = 5000,
    handled: bool = False,
) -> np.ndarray:
    """Milliseconds by session and round."""
    pairs = [(s, _typed_for(s, feed)) for s, feed in zip(sessions, feeds, strict=True)]
    with explained():
        for session, feed in pairs * WARM_UP_ROUNDS:
            session.run(None, feed)
        rounds = [
            [_warm_run_ms(*pair, handled) for pair in pairs] for _ in _rounds(seconds, max_rounds)
        ]
    return np.array(rounds).T


def summarise(times_ms: np.ndarray, reference_ms: np.ndarray) -> Timing:
    """`reference_ms` is paired with `times_ms`, round by round."""
    return Timing(
        *quantile_with_interval(times_ms, 0.5),
        *quantile_with_interval(times_ms, TAIL),
        *quantile_with_interval(reference_ms / times_ms, 0.5),
        runs=len(times_ms),
    )


def quantile_with_interval(values: np.ndarray, share: float) -> tuple[float, Interval]:
    """The interval comes from order statistics, which assume nothing about the distribution."""
    ordered, risk = np.sort(values), (1 - CONFIDENCE) / 2
    below = scipy.special.bdtr(np.arange(len(ordered)), len(ordered), share)
    ranks = np.searchsorted(below, [risk, 1 - risk]) - [1, 0]
    low, high = ordered[ranks.clip(0, len(ordered) - 1)]
    return float(np.quantile(ordered, share)), (float(low), float(high))


def _rounds(seconds: float, most: int) -> Iterator[int]:
    deadline = time.perf_counter() + seconds
    for index in range(most):
        if index >= MIN_ROUNDS and time.perf_counter() > deadline:
            return
        yield index


def _warm_run_ms(session: ort.InferenceSession, feed: Feed, handled: bool) -> float:
    # The model before this one has emptied the caches, which does not happen in deployment.
    session.run(None, feed)
    start = time.perf_counter()
    outputs = session.run(None, copy.deepcopy(feed) if handled else feed)
    copy.deepcopy(outputs if handled else None)
    return (time.perf_counter() - start) * 1000


def _typed_for(session: ort.InferenceSession, feed: Feed) -> Feed:
    types = {port.name: FLOAT_TYPES.get(port.type) for port in session.get_inputs()}
    return {name: np.asarray(feed[name], types[name], order="C") for name in feed if name in types}
