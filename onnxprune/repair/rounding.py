"""A layer's weights for INT8: refitted to its rounded inputs, and rounded so errors cancel."""

from dataclasses import dataclass

import numpy as np
import scipy

from onnxprune import tuning

BLOCK = 64


@dataclass(frozen=True)
class Rounded:
    weights: np.ndarray
    """On the grid that their own largest magnitudes give, one for each output."""
    shift: np.ndarray
    """What the bias has to gain, for the mean of each output to stay."""
    errors: np.ndarray
    """The variance of what is left of each output's error."""


def rounded_layer(
    weights: np.ndarray, exact: np.ndarray, seen: np.ndarray, importance: np.ndarray, levels: int
) -> Rounded:
    """`weights` are `[groups, outputs, inputs]`. The layer will get `seen` in place of `exact`.

    Both are `[groups, inputs, samples]`, and are taken over.
    """
    shares = (importance / importance.sum()).astype(np.float32)
    centre, true_centre = (x @ shares[:, None] for x in (seen, exact))
    exact -= seen + (true_centre - centre)
    seen -= centre
    lost = weights @ exact * np.sqrt(shares)
    seen *= np.sqrt(shares)
    gram, width = seen @ seen.mT, seen.shape[1]
    power = np.diagonal(gram, 0, 1, 2)
    doubt = tuning.ROUNDING_DAMPING + tuning.ROUNDING_RIDGE * width * float(shares @ shares)
    damping = doubt * (power + tuning.QUIET_SHARE * power.mean(1, keepdims=True)) + 1e-20
    gram[:, np.arange(width), np.arange(width)] += damping
    # The inputs that vary most are rounded first, while the most others can make up for them.
    order = np.argsort(-power.mean(0))
    carry = _inverse_root(gram[:, order][:, :, order])
    refitted = weights[..., order] + (lost @ seen.mT)[..., order] @ carry.mT @ carry
    result = np.empty_like(weights)
    result[..., order] = _rounded(refitted, weights[..., order] != 0, carry, levels)
    left = (result - weights) @ seen - lost
    shift = weights @ true_centre - result @ centre
    return Rounded(result, shift.ravel(), np.vecdot(left, left).ravel())


def _inverse_root(gram: np.ndarray) -> np.ndarray:
    """The upper triangle `U` for which `Uᵀ U` is the inverse."""
    if len(gram) > 1:
        return np.linalg.cholesky(np.linalg.inv(gram.astype(float))).mT.astype(np.float32)
    root = scipy.linalg.cholesky(gram[0, ::-1, ::-1], lower=True, check_finite=False)
    return np.ascontiguousarray(scipy.linalg.lapack.strtri(root, lower=True)[0][None, ::-1, ::-1])


def _rounded(
    weights: np.ndarray, nonzero: np.ndarray, carry: np.ndarray, levels: int
) -> np.ndarray:
    """Each input's rounding error is passed on to the inputs that are still to be rounded."""
    # Zeros stay zero, so that a 2:4 pattern survives.
    weights = weights * nonzero
    step = np.abs(weights).max(-1) / levels + np.float32(1e-30)
    # The largest weight stays as it is, so that a quantizer finds the same step again.
    pinned = np.abs(weights).argmax(-1)
    largest = np.take_along_axis(weights, pinned[..., None], -1)[..., 0]
    columns = np.ascontiguousarray(weights.mT)
    for start in range(0, len(carry[0]), BLOCK):
        block, rest = slice(start, start + BLOCK), slice(start + BLOCK, None)
        errors = np.empty_like(columns[:, block])
        for index in range(start, start + errors.shape[1]):
            on_grid = (columns[:, index] / step).round().clip(-levels, levels) * step
            on_grid = np.where(pinned == index, largest, on_grid * nonzero[..., index])
            errors[:, index - start] = error = (columns[:, index] - on_grid) / carry[
                :, index, index, None
            ]
            after = slice(index + 1, start + BLOCK)
            columns[:, after] -= carry[:, index, after, None] * error[:, None]
            columns[:, index] = on_grid
        columns[:, rest] -= carry[:, block, rest].mT @ errors
    return columns.mT
