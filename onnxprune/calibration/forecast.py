"""What a calibrated run will take, from the time of one inference."""

from onnxprune.calibration.calibration import Calibration
from onnxprune.graph.costs import count_macs, count_parameters

# In inferences, as measured on ResNet-50, YOLOv5n and ViT-B.
ANALYSED_SAMPLE, PLAIN_VIEW, WEIGHTED_VIEW = 12.0, 2.5, 5.5
PASSES_IN_A_FIT = 5
# Copies of the weights: the models, their sessions and the backward graph.
WEIGHT_COPIES = 7
BASE_BYTES = 3e8
# Of what a sample computes, the share that the repair keeps from one layer to the next.
HELD_SHARE = 0.03


def forecast(calibration: Calibration, inference_seconds: float) -> tuple[float, float]:
    """Seconds and bytes for one analysis and one repair, roughly."""
    model, views = calibration.channels.model, len(calibration.views)
    macs = max(count_macs(model), 1)
    inferences = ANALYSED_SAMPLE * sum(map(len, calibration.halves))
    inferences += views * (WEIGHTED_VIEW if calibration.positions_differ else PLAIN_VIEW)
    for reference in calibration.blank_references().values():
        outputs, inputs = reference.block.layer.filters().shape
        products = reference.per_sample * views * inputs * (inputs / 2 + PASSES_IN_A_FIT * outputs)
        inferences += products / macs
    least = BASE_BYTES + 4 * WEIGHT_COPIES * count_parameters(model) + calibration.sample_bytes
    held = min(calibration.memory_bytes, least + views * calibration.sample_bytes * HELD_SHARE)
    return inferences * inference_seconds, max(least, held)
