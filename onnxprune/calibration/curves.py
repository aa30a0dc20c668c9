"""The damage that each depth of a cut does to the task, for all cuts from one backward pass.

A cut leaves an error `e` at one or more tensors, and a sample's loss is about `(Σ g · e)²`. Split
into uncorrelated terms in the order of removal, `e` gives every depth at once as a running sum.
The sum runs over positions and tensors before it is squared, so errors that add up across an
image count in full. Squaring position by position, as K-FAC does, misjudges layers up to sixfold.
"""

from dataclasses import dataclass

import numpy as np
import scipy

from onnxprune.calibration.gradients import Probe
from onnxprune.calibration.positions import columns
from onnxprune.calibration.sites import Moments, Site
from onnxprune.graph.runtime import Feed


@dataclass(frozen=True)
class Terms:
    """A site's centred values as a sum: term `j` is `decoder[:, j] · encoder[j] · values`.

    The decoder has only `rows`. With no matrices, each of those channels is a term.
    """

    site: Site
    rows: np.ndarray
    mean: np.ndarray
    decoder: np.ndarray | None
    encoder: np.ndarray | None
    terms_per_unit: int

    @classmethod
    def of(cls, site: Site, moments: Moments, order: np.ndarray, repaired: bool) -> "Terms":
        """What each unit adds to those that outlast it: a Cholesky factor in that order."""
        rows = site.channels_of(order).ravel()
        mean, width = moments.mean.astype(np.float32) * repaired, len(rows) // len(order)
        if not repaired or moments.relations.ndim == 1:
            return cls(site, rows, mean, None, None, width)
        precision, spread = moments.relations[rows], moments.spread.astype(np.float32)
        backwards = precision[::-1].take(rows[::-1], 1).astype(float)
        inverse = np.linalg.cholesky((backwards + backwards.T) / 2).T[::-1, ::-1]
        factor = scipy.linalg.lapack.dtrtri(inverse, lower=True)[0].astype(np.float32)
        others = np.setdiff1d(np.arange(len(spread)), rows)
        encoder = np.empty_like(precision)
        encoder[:, rows], encoder[:, others] = inverse, factor.T @ precision[:, others]
        return cls(site, rows, mean, factor * spread[rows, None], encoder / spread, width)

    @property
    def needs(self) -> tuple[list[str], dict[str, Probe]]:
        return [self.site.tensor.name], {self.site.key: self.site.probe}

    def effects(self, values: Feed, gradients: Feed) -> np.ndarray:
        """`g · e` for each unit."""
        site = self.site
        activations = columns(values[site.tensor.name], site.axis)
        gradient = columns(gradients[site.key], site.axis)[self.rows]
        if self.decoder is None or self.encoder is None:
            effects = np.vecdot(gradient, activations[self.rows] - self.mean[self.rows, None])
        elif activations.shape[1] > len(gradient):
            cross = gradient @ activations.T - np.outer(gradient.sum(1), self.mean)
            effects = np.vecdot(self.decoder.T @ cross, self.encoder)
        else:
            encoded = self.encoder @ activations - (self.encoder @ self.mean)[:, None]
            effects = np.vecdot(self.decoder.T @ gradient, encoded)
        return effects.reshape(-1, self.terms_per_unit).sum(1)


def squared_tails(effects: np.ndarray) -> np.ndarray:
    """One sample's damage when 0, 1, … all of the terms are kept."""
    removed = np.cumsum(np.nan_to_num(effects, posinf=0, neginf=0)[::-1], dtype=float)[::-1]
    return np.append(removed**2, 0)
