"""The damage of dropping tokens, which is too far from small for a gradient to tell."""

from collections.abc import Sequence

import numpy as np

from onnxprune.calibration.gradients import Directions
from onnxprune.calibration.workers import Workers
from onnxprune.data.samples import Samples
from onnxprune.graph.model import Model
from onnxprune.graph.runtime import Feed, Session
from onnxprune.graph.tokens import Schedule, with_tokens
from onnxprune.progress import track

PROBED = 3


def measure_tokens(
    model: Model,
    schedules: Sequence[Schedule],
    samples: Samples,
    directions: Directions,
    workers: Workers,
) -> np.ndarray:
    """For each schedule. The last two drop nothing that matters; a few of the others are run."""
    lossy = len(schedules) - 2
    if lossy < 1:
        return np.zeros(len(schedules))
    probed = np.unique(np.linspace(0, lossy - 1, 2 * PROBED + 1)[1::2].round().astype(int))

    def outputs(schedule: Schedule) -> list[Feed]:
        session = Session(with_tokens(model, schedule), workers.runtime)
        return list(workers.map(lambda number: session(samples[number]), range(len(samples))))

    dense, random = outputs(schedules[-2]), np.random.default_rng(0)
    along = [directions(each, random) for each in dense]
    measured = []
    for index in track(probed, "Measuring tokens", len(probed)):
        effects = [
            sum(np.vdot(direction[name], found[name] - true[name]) for name in true)
            for found, true, direction in zip(outputs(schedules[index]), dense, along, strict=True)
        ]
        measured.append(np.square(effects, dtype=float).mean())
    # Damage grows about as a power of the strength, so that carries it past the probes.
    strength, logs = np.log(lossy - np.arange(lossy)), np.log(np.array(measured) + 1e-30)
    line = np.polyfit(strength[probed], logs, min(1, len(probed) - 1))
    return np.append(np.exp(np.polyval(line, strength)), [0, 0])
