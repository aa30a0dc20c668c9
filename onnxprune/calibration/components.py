"""The directions between the halves of a split layer, ordered by how much they matter."""

import numpy as np
import scipy

from onnxprune import tuning
from onnxprune.graph.factor import Split


def works_from_inputs(split: Split) -> bool:
    """Whether its components come from the covariance of its inputs, not that of its outputs."""
    outputs, inputs = split.shape
    return split.by_axis or (inputs < outputs and split.layer.node.op != "ConvTranspose")


def measured_widths(split: Split) -> tuple[int, int]:
    """Of the covariance and of the curvature that its components come from."""
    outputs, inputs = split.shape
    return inputs // split.taps if works_from_inputs(split) else outputs, outputs


def halves(
    split: Split, filters: np.ndarray, covariance: np.ndarray, curvature: np.ndarray, rank: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The filters of the best two halves, under the metric `curvature` on the layer's outputs.

    The channels between them are uncorrelated, with unit variance, and the best come first. The
    third matrix gives them from the values that `covariance` is of.
    """
    if not works_from_inputs(split):
        decoder, encoder = principal_components(covariance, curvature, rank)
        return encoder @ filters, decoder, encoder
    matrix = split.matrix(filters)
    bent = (curvature @ matrix.reshape(len(filters), -1)).reshape(len(filters), split.taps, -1)
    if split.by_axis:
        bent = _tap_correlation(covariance, split) @ bent
    metric = matrix.T @ bent.reshape(matrix.shape)
    decoder, encoder = principal_components(covariance, metric, rank)
    return encoder, split.second_filters(matrix @ decoder), encoder


def principal_components(
    covariance: np.ndarray, curvature: np.ndarray, rank: int
) -> tuple[np.ndarray, np.ndarray]:
    """A decoder and an encoder, whose first `r` columns and rows are the best map of rank `r`."""
    spread = np.sqrt(covariance.diagonal().clip(0), dtype=float)
    spread += spread.mean() * 1e-6 + 1e-20
    correlation = covariance / np.outer(spread, spread)
    np.fill_diagonal(correlation, 1 + tuning.COMPONENT_JITTER * np.sqrt(len(spread)) / 8)
    root = np.linalg.cholesky(correlation).astype(np.float32) * spread.astype(np.float32)[:, None]
    bent = root.T @ curvature @ root
    vectors = scipy.linalg.eigh(bent / (bent.diagonal().max() or 1), driver="evd")[1][:, ::-1][
        :, :rank
    ]
    return root @ vectors, scipy.linalg.solve_triangular(root, vectors, lower=True, trans="T").T


def _tap_correlation(covariance: np.ndarray, split: Split) -> np.ndarray:
    """How alike neighbouring columns are, taken to be as alike as neighbouring rows."""
    rows = split.layer.kernel[0]
    blocks = covariance.reshape(-1, rows, len(covariance) // rows, rows)
    own = blocks[:, rows // 2, :, rows // 2].astype(float)
    damping = 0.01 * (own.diagonal() + 0.01 * own.diagonal().mean()) + 1e-20
    precision = np.linalg.inv(own + np.diag(damping))
    by_rows = np.einsum("ij,iajb->ab", precision, blocks)
    by_distance = [by_rows.diagonal(gap).mean() if gap < rows else 0 for gap in range(split.taps)]
    values, vectors = np.linalg.eigh(scipy.linalg.toeplitz(by_distance) / (by_distance[0] + 1e-20))
    return (vectors * values.clip(0.01) @ vectors.T).astype(np.float32)
