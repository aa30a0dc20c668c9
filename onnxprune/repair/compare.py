"""Whether a repair brought a model closer to the dense one, on a few samples."""

import numpy as np
import onnx_graphsurgeon as gs

from onnxprune.calibration.calibration import Calibration
from onnxprune.data.samples import Samples
from onnxprune.graph.model import Model
from onnxprune.graph.runtime import Feed, Session, runnable_outputs
from onnxprune.repair.stages import pickers_of, picks_of


def error_ratio(model: Model, other: Model, calibration: Calibration, samples: Samples) -> float:
    """Each model is given the dense one's picks of TopK and NMS, so that their rows pair up."""
    dense = calibration.channels.model
    wanted = [*runnable_outputs(dense), *_scores(dense), *picks_of(dense)]
    session = Session(dense, calibration.runtime, wanted)
    truths = [feed | session(feed) for feed in samples]
    del session
    own, others = (_errors(each, truths, calibration) + 1e-30 for each in (model, other))
    # Products, since the two errors have no common unit. One false alarm can outweigh a sum, and
    # easy samples a mean of ratios, so a repair is worse only if both say so.
    typical = np.exp(np.log(own / others).sum(1).mean())
    return float(min(np.prod(own.sum(0) / others.sum(0)), typical))


def _errors(model: Model, truths: list[Feed], calibration: Calibration) -> np.ndarray:
    """By sample: of the outputs, weighted by what each value matters, and of scores picked by."""
    outputs, scores = runnable_outputs(model), _scores(model)
    given = {tensor.name: tensor for tensor in (*model.graph.inputs, *picks_of(model))}
    wanted = [tensor for tensor in (*outputs, *scores) if tensor.name not in given]
    session = Session(model, calibration.runtime, wanted, list(given.values()))
    random, found = np.random.default_rng(calibration.seed), np.zeros((len(truths), 2))
    for dense, totals in zip(truths, found, strict=True):
        # Equal values have no error, even where a mask has made them infinite.
        errors = {
            name: np.subtract(
                values, dense[name], where=values != dense[name], out=np.zeros_like(values)
            )
            for name, values in (dense | session(dense)).items()
            if values.dtype.kind == "f" and values.shape == dense[name].shape
        }
        true = {tensor.name: dense[tensor.name] for tensor in outputs if tensor.name in errors}
        for name, direction in calibration.directions(true, random).items():
            totals[0] += np.square(direction * errors[name], dtype=float).sum()
        totals[1] += sum(np.square(errors.get(t.name, 0), dtype=float).sum() for t in scores)
    return found


def _scores(model: Model) -> list[gs.Tensor]:
    return [node.inputs[node.op != "TopK"] for node in pickers_of(model)]
