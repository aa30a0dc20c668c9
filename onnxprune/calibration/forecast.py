"""What an analysis and a repair will take, from timing a few samples."""

import logging
import time
from collections.abc import Callable

from onnxprune.calibration.calibration import Calibration, Stage
from onnxprune.graph.costs import count_macs, count_parameters
from onnxprune.graph.runtime import Session
from onnxprune.progress import log

# For each sample: inferences, and one core's seconds for each GB of its activations, which numpy
# goes over many times. Fitted to ResNet-18, MobileNetV2, YOLOv5n and YOLOX-nano.
ANALYSED_SAMPLE, REPAIRED_VIEW = (6.0, 0.4), (4.2, 0.3)
# Of the work on a repaired view, the share that goes to the dense model.
RECORDING_SHARE = 0.6
PASSES_IN_A_FIT = 5
# Copies of the weights: the models, their sessions and the backward graph.
WEIGHT_COPIES = 7
BASE_BYTES = 3e8
# Of what a sample computes, the share that the repair keeps from one layer to the next.
HELD_SHARE = 0.03
LONG_SECONDS = 30
TIMED_SECONDS = 0.25


def announce(calibration: Calibration, stage: Stage, at_most_seconds: float) -> None:
    """`at_most_seconds` bounds the time of an inference, so that a short job is never timed."""
    if not log.isEnabledFor(logging.INFO):
        return
    if seconds_of(calibration, stage, at_most_seconds, 0) < LONG_SECONDS:
        return
    session = Session(calibration.channels.model, calibration.workers.runtime)
    session(feed := calibration.samples[0])
    inference = _seconds_each(calibration, lambda _: session(feed))
    reading = _seconds_each(calibration, calibration.views.__getitem__)
    if (seconds := seconds_of(calibration, stage, inference, reading)) >= LONG_SECONDS:
        log.info(
            "%s about %s and up to %.1f GB of memory here.",
            "This analysis and its repair take" if stage == "analysis" else "This repair takes",
            f"{seconds / 60:.0f} min" if seconds > 150 else f"{round(seconds, -1):.0f} s",
            bytes_of(calibration) / 1e9,
        )


def seconds_of(calibration: Calibration, stage: Stage, inference: float, reading: float) -> float:
    """From the seconds that all workers together take for one inference and to read one sample."""
    gigabytes = calibration.sample_bytes / 1e9 / calibration.workers.count
    analysed, repaired = (
        runs * inference + rate * gigabytes for runs, rate in (ANALYSED_SAMPLE, REPAIRED_VIEW)
    )
    views, products = len(calibration.views), 0.0
    for reference in calibration.blank_references().values():
        outputs, inputs = reference.block.layer.filters().shape
        products += reference.per_sample * views * inputs * (inputs / 2 + PASSES_IN_A_FIT * outputs)
    fits = products / max(count_macs(calibration.channels.model), 1) * inference
    samples = sum(map(len, calibration.halves)) * (stage == "analysis")
    # A view is read for the dense model and again for the cut one.
    each_view = (repaired + 2 * reading) * (1 - RECORDING_SHARE * (stage == "fits"))
    return samples * (analysed + reading) + views * each_view + fits


def bytes_of(calibration: Calibration) -> float:
    weights = 4 * WEIGHT_COPIES * count_parameters(calibration.channels.model)
    least = BASE_BYTES + weights + calibration.sample_bytes
    held = len(calibration.views) * calibration.sample_bytes * HELD_SHARE
    return max(least, min(calibration.memory_bytes, least + held))


def _seconds_each(calibration: Calibration, work: Callable[[int], object]) -> float:
    most, count = len(calibration.views), calibration.workers.count
    while True:
        started, count = time.perf_counter(), min(count, most)
        for _ in calibration.workers.map(work, range(count)):
            pass
        if (seconds := time.perf_counter() - started) > TIMED_SECONDS or count == most:
            return seconds / count
        count *= 3
