"""Ridge regression on one layer's inputs, factored once for any number of targets."""

import numpy as np
import scipy

from onnxprune import tuning


class Regression:
    """`inputs` are [groups, inputs of a group, samples], centred if there is a bias.

    Samples count by their `importance`, whose mean is 1. The array of inputs is taken over.
    """

    def __init__(
        self, inputs: np.ndarray, centre: np.ndarray, importance: np.ndarray, ridge: float
    ) -> None:
        self._root = np.sqrt(importance)
        self._inputs = np.multiply(inputs, self._root, out=inputs)
        groups, width, self.count = inputs.shape
        self.power = power = np.vecdot(inputs, inputs)
        floor = tuning.QUIET_SHARE * (
            power.mean() + tuning.QUIET_SHARE * self.count * (centre**2).mean()
        )
        ridge = tuning.LEAST_RIDGE + ridge * width * float((importance**2).mean()) / self.count
        self._damping = (ridge * (power + floor + 1e-12)).astype(np.float32)
        self._in_samples = groups == 1 and width > self.count
        if self._in_samples:
            # Fewer samples than inputs: the same solution from the smaller system.
            scaled = inputs[0] / np.sqrt(self._damping[0, :, None])
            self._factor = _cholesky(scaled.T @ scaled + np.eye(self.count, dtype="f"))
            return
        self._gram = inputs @ inputs.mT if groups > 1 else (inputs[0] @ inputs[0].T)[None]
        self._gram[:, np.arange(width), np.arange(width)] += self._damping
        if groups > 1:
            self._inverse = np.linalg.inv(self._gram.astype(float)).astype(np.float32)
        else:
            self._factor = _cholesky(self._gram[0])

    def apply(self, weights: np.ndarray) -> np.ndarray:
        outputs = weights @ self._inputs
        return np.divide(outputs, self._root, out=outputs)

    def apply_at_taps(self, filters: np.ndarray) -> np.ndarray:
        """Filters that span one column of the kernel, at each: [1, filters × columns, samples]."""
        outputs = filters @ self._inputs.reshape(filters.shape[1], -1)
        outputs = outputs.reshape(1, -1, self.count)
        return np.divide(outputs, self._root, out=outputs)

    def linear_step(self, weights: np.ndarray, target: np.ndarray) -> np.ndarray:
        """`step(target - apply(weights))`, with one pass over the samples in place of two."""
        if self._in_samples or len(self._inputs) > 1:
            return self.step(target - self.apply(weights))
        pulled = (target[0] * self._root) @ self._inputs[0].T
        return self._solve((pulled + weights[0] * self._damping).T).T[None] - weights

    def step(self, residual: np.ndarray) -> np.ndarray:
        """The change of weights that best explains `residual`, [groups, outputs, samples]."""
        residual = residual * self._root
        if len(self._inputs) > 1:
            return residual @ self._inputs.mT @ self._inverse
        if self._in_samples:
            return (self._inputs[0] @ self._solve(residual[0].T)).T[None] / self._damping
        return self._solve((residual[0] @ self._inputs[0].T).T).T[None]

    def gram(self, rows: slice = slice(None)) -> np.ndarray:
        """The damped second moments of those inputs, [groups, inputs, inputs]."""
        if not self._in_samples:
            return self._gram[:, rows, rows]
        inputs = self._inputs[0, rows]
        return (inputs @ inputs.T + np.diag(self._damping[0, rows]))[None]

    def covariance(self, filters: np.ndarray) -> np.ndarray:
        """Of what `filters` give, with the damping as noise on the inputs."""
        if not self._in_samples:
            return filters @ self._gram[0] @ filters.T / self.count
        outputs = filters @ self._inputs[0]
        return (outputs @ outputs.T + filters * self._damping[0] @ filters.T) / self.count

    def _solve(self, right: np.ndarray) -> np.ndarray:
        return scipy.linalg.cho_solve(self._factor, right, check_finite=False).astype(
            np.float32, copy=False
        )


def _cholesky(gram: np.ndarray) -> tuple[np.ndarray, bool]:
    try:
        return scipy.linalg.cho_factor(gram.T, check_finite=False)
    except scipy.linalg.LinAlgError:
        # Rounding in FP32 can outweigh the damping of inputs that are all but equal.
        return scipy.linalg.cho_factor(gram + np.diag(gram.diagonal() * 0.01), check_finite=False)
