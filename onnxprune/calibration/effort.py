"""How much work each `--effort` does."""

from dataclasses import dataclass, replace

from onnxprune.graph.layers import Layer

FEWEST_SAMPLES = 16
LEAST_MASK_CARE = 0.2
# A model below this size has the least to spare and is cheap to run, so it gets more care.
SMALL_MACS, MOST_CARE = 1.4e9, 2.5


@dataclass(frozen=True)
class Effort:
    samples: int
    """The default for `--samples`."""
    views: int
    """Samples to repair on, made up with mirrored and cropped images where there are fewer."""
    views_per_sample: int
    ranking_samples: int
    sensitivity_samples: int
    response_samples: int
    """For the criteria, budgets and repairs that need no backward pass."""
    positions_per_input: int
    """Positions in a layer's regression, for each weight of one filter."""
    refinements: int
    """Steps of a layer's fit through its activation."""
    widest_matrix: int
    """Wider tensors get no covariance, and their layers are not split."""
    teramacs: float
    """Fewer samples are taken of a model so large that one pass over them would exceed this."""
    mask_gigamacs: float
    """The search for a layer's zeros is cut short if one step of it would take more than this."""

    def mask_care(self, layer: Layer) -> float:
        """The share of that search's usual work."""
        outputs, inputs = layer.filters().shape
        gigamacs = outputs * inputs * (outputs + inputs) / 1e9
        return min(max(self.mask_gigamacs / gigamacs, LEAST_MASK_CARE), 1)

    def affordable(self, macs: int) -> "Effort":
        most = max(int(self.teramacs * 1e12 / max(macs, 1)), FEWEST_SAMPLES)
        least = int(EFFORTS["quick"].samples * _care(macs))
        samples, views = (min(max(count, least), most) for count in (self.samples, self.views))
        return replace(self, samples=samples, views=views)

    def with_care(self, macs: int, is_classifier: bool) -> "Effort":
        care = _care(macs)
        return replace(
            self,
            ranking_samples=int(self.ranking_samples * care),
            sensitivity_samples=int(self.sensitivity_samples * care),
            # Further steps only help a classifier to learn its images by heart.
            refinements=int(self.refinements * min(care, 1 if is_classifier else 2)),
        )


def _care(macs: int) -> float:
    return min(max(SMALL_MACS / max(macs, 1), 1), MOST_CARE)


EFFORTS = {
    "quick": Effort(40, 40, 1, 10, 14, 24, 4, 1, 768, 0.5, 0.1),
    "normal": Effort(400, 400, 4, 48, 96, 128, 16, 2, 6144, 2.1, 3.0),
    "best": Effort(2048, 2048, 8, 512, 1024, 512, 64, 3, 6144, 30.0, 100.0),
}
