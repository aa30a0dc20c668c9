"""The sparse weights that change a layer's output least, in the task's terms."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy

from onnxprune import tuning
from onnxprune.graph.layers import Layer
from onnxprune.graph.model import Model
from onnxprune.repair.collector import Collector
from onnxprune.repair.fit import Fit
from onnxprune.repair.solutions import output_metric

# From the sizes of weights, [groups, outputs, inputs], to which of them stay.
Support = Callable[[np.ndarray], np.ndarray]

WIDEST_GRAM = 8192
SEARCH_STEPS = 60
POLISH_STEPS = 15
POLISH_ROUNDS = 2
# Polishing ends once the gradient's square has fallen to this share.
POLISHED = 1e-3


def largest(count: int) -> Support:
    def support(sizes: np.ndarray) -> np.ndarray:
        mask = np.zeros(sizes.size, bool)
        mask[np.argpartition(sizes, -count, axis=None)[-count:]] = True
        return mask.reshape(sizes.shape)

    return support


def two_of_four(kernel_positions: int) -> Support:
    """Of every four neighbouring input channels, at each kernel position."""

    def support(sizes: np.ndarray) -> np.ndarray:
        fours = sizes.reshape(-1, 4, kernel_positions)
        beaten = sum(
            (fours[:, [other]] > fours) | ((fours[:, [other]] == fours) & (other < _PLACES))
            for other in range(4)
        )
        return np.reshape(beaten < 2, sizes.shape)

    return support


_PLACES = np.arange(4)[:, None]


def eigen(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """numpy would work in FP64, which takes twice as long."""
    if len(matrices) > 1:
        return np.linalg.eigh(matrices)
    values, vectors = scipy.linalg.eigh(matrices[0], driver="evd", check_finite=False)
    return values[None], vectors[None]


class Loss:
    """`tr(G · E · H · Eᵀ)` for an error `E` in the weights, both scaled to unit diagonals.

    `gram` is `H`, [groups, inputs, inputs], and `metric` is `G`, the curvature of the output.
    """

    def __init__(self, gram: np.ndarray, metric: np.ndarray | None) -> None:
        columns = np.sqrt(gram.diagonal(axis1=1, axis2=2))[:, None]
        self._gram = gram / (columns * columns.mT)
        self._input_values, self._input_vectors = eigen(self._gram)
        self.scale, self._metric, self._output_values = columns, None, np.ones((1, 1), np.float32)
        if metric is not None:
            power = metric.diagonal() + metric.diagonal().mean() * tuning.LEAST_IMPORTANCE + 1e-30
            self._metric = metric / np.sqrt(np.outer(power, power)) * tuning.TRUSTED_CORRELATION
            np.fill_diagonal(self._metric, 1)
            (values,), (self._output_vectors,) = eigen(self._metric[None])
            self._output_values, self.scale = values[:, None], columns * np.sqrt(power)[:, None]

    def __call__(self, error: np.ndarray) -> float:
        scaled = error * self.scale
        return float((scaled * self._curved(scaled)).sum())

    def search(
        self, ideal: np.ndarray, support: Support, steps: int = SEARCH_STEPS
    ) -> tuple[np.ndarray, np.ndarray]:
        """Sparse weights near `ideal`, and their mask, by ADMM."""
        sparse = ideal * self.scale
        stiffness = self._output_values * self._input_values[:, None].clip(0)
        anchor, dual = stiffness * self._to_eigen(sparse), np.zeros_like(sparse)
        for penalty in np.geomspace(tuning.FIRST_PENALTY, tuning.LAST_PENALTY, steps).tolist():
            pulled = anchor + self._to_eigen(penalty * sparse - dual)
            wished = self._from_eigen(pulled / (stiffness + penalty)) + dual / penalty
            mask = support(np.abs(wished))
            sparse = wished * mask
            dual = (wished - sparse) * penalty
        return sparse / self.scale, mask

    def polish(
        self, start: np.ndarray, ideal: np.ndarray, mask: np.ndarray, steps: int = POLISH_STEPS
    ) -> np.ndarray:
        """The best weights under `mask`, by conjugate gradients."""
        weights = start * self.scale
        direction = residual = self._curved(ideal * self.scale - weights) * mask
        size = first = float((residual**2).sum())
        for _ in range(steps):
            if size < POLISHED * first:
                break
            curved = self._curved(direction) * mask
            step = size / (float((direction * curved).sum()) + 1e-30)
            weights, residual = weights + step * direction, residual - step * curved
            size, before = float((residual**2).sum()), size
            direction = residual + size / (before + 1e-30) * direction
        return weights / self.scale

    def _curved(self, error: np.ndarray) -> np.ndarray:
        return (error if self._metric is None else self._metric @ error) @ self._gram

    def _to_eigen(self, weights: np.ndarray) -> np.ndarray:
        rows = weights if self._metric is None else self._output_vectors.T @ weights
        return rows @ self._input_vectors

    def _from_eigen(self, weights: np.ndarray) -> np.ndarray:
        rows = weights if self._metric is None else self._output_vectors @ weights
        return rows @ self._input_vectors.mT


@dataclass(frozen=True)
class Sparse:
    """The solver of a layer whose weights are to be thinned."""

    support: Support
    curvature: np.ndarray | None = None
    care: float = 1.0
    """The share of the usual steps that it takes."""

    def fit(self, collector: Collector, refinements: int) -> None:
        support, curvature = self.support, self.curvature
        fit = Fit(collector.problem(), tuning.SPARSE_RIDGE)
        fit.solve_linearly()
        fit.refine(refinements if fit.problem.activation else 0)
        if fit.weights.shape[2] > WIDEST_GRAM:
            fit.weights *= support(np.abs(fit.weights) * np.sqrt(fit.regression.power)[:, None])
        else:
            metric = None if curvature is None else output_metric(collector, curvature)
            loss = Loss(fit.regression.gram() / fit.regression.count, metric)
            searches, steps, rounds = (
                math.ceil(self.care * n) for n in (SEARCH_STEPS, POLISH_STEPS, POLISH_ROUNDS)
            )
            sparse, mask = loss.search(fit.weights, support, searches)
            fit.weights = loss.polish(sparse, fit.weights, mask, steps)
            for _ in range(rounds if fit.problem.activation else 0):
                sparse = fit.weights.copy()
                fit.refine(1)
                fit.weights = loss.polish(sparse, fit.weights, mask, steps)
        collector.write_weights(fit.weights)
        collector.write_bias(fit.bias)

    def from_weights(self, model: Model, layer: Layer) -> None:
        matrix = layer.matrix()
        layer.set_matrix(matrix * self.support(np.abs(matrix)))
