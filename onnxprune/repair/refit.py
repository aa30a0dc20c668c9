"""Refit every layer that a change disturbs, in graph order, on the changed model's own inputs."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from onnxprune.calibration.blocks import blocks_of
from onnxprune.calibration.calibration import Calibration
from onnxprune.criteria.base import Evidence
from onnxprune.graph.factor import Split
from onnxprune.graph.layers import layers_of
from onnxprune.graph.model import Model, downstream
from onnxprune.graph.runtime import Feed, Session
from onnxprune.progress import log, track
from onnxprune.repair.base import REPAIRS
from onnxprune.repair.collector import Collector
from onnxprune.repair.solutions import fit_factored, fit_shared, fit_whole
from onnxprune.repair.stages import Stages

# Fits one layer and writes it into the model, given the number of refinements to make.
Solver = Callable[[Collector, int], None]


@REPAIRS.register("refit")
def refit_after_cut(model: Model, keep: np.ndarray, evidence: Evidence) -> None:
    calibration = evidence.measured("--repair refit")
    if not calibration.is_informative:
        return log.warning("The samples are all alike or flat, so the cut is left unrepaired.")
    plain = model.copy()
    refit(model, keep, calibration, {})
    comparable = not (evidence.task and evidence.task.rows_move)
    if comparable and not np.less_equal(*_errors([model, plain], calibration)):
        log.warning("On so little data the repair does not help, so the plain cut is kept.")
        model.graph = plain.graph


def refit_and_split(
    model: Model, keep: np.ndarray, calibration: Calibration, ranks: Sequence[tuple[Split, int]]
) -> None:
    """`ranks` are splits of the model's layers, with the number of channels between the halves."""
    solvers: dict[str, Solver] = {
        split.name: functools.partial(
            fit_factored, split=split, rank=rank, curvature=calibration.curvatures[split.name]
        )
        for split, rank in ranks
    }
    refit(model, keep, calibration, solvers)


def _errors(models: Sequence[Model], calibration: Calibration) -> np.ndarray:
    """For each model, the squared change of each output value, weighted by how much it matters."""
    sessions = [Session(m, calibration.runtime) for m in (calibration.channels.model, *models)]
    random, totals = np.random.default_rng(calibration.seed), np.zeros(len(models))
    for feed in calibration.checks:
        dense, *changed = (session(feed) for session in sessions)
        dense = {
            name: values
            for name, values in dense.items()
            if values.dtype.kind == "f" and all(values.shape == c[name].shape for c in changed)
        }
        for name, direction in calibration.directions(dense, random).items():
            errors = (direction * (each[name] - dense[name]) for each in changed)
            totals += [np.square(error, dtype=float).sum() for error in errors]
    return totals


def refit(
    model: Model, keep: np.ndarray, calibration: Calibration, solvers: Mapping[str, Solver]
) -> None:
    """`solvers` name the layers that are to change form, and do that as their turn comes."""
    kept = {layer.name: keep[units] for layer, units in calibration.channels.writers}
    changed = _first_changes(model, keep, calibration, solvers)
    disturbed = downstream(model, changed)
    blocks = [
        block
        for name, block in blocks_of(model).items()
        if block.linear_output.name in disturbed
        and name in calibration.references
        and (name not in calibration.protected or block.layer.output.name in changed)
    ]
    stages = Stages(model, blocks, calibration)
    for index, level in enumerate(track(stages.levels, "Repairing layers")):
        users = defaultdict(list)
        for block in level:
            collector = Collector(model, block, kept[block.layer.name], calibration)
            users[block.layer.weight.stored.name].append(collector)
        del collector
        stages.advance(index, functools.partial(_collect, users))
        while users:
            _solve(users.popitem()[1], solvers, calibration.effort.refinements)


def _collect(users: Mapping[str, list[Collector]], number: int, values: Feed) -> None:
    for collectors in users.values():
        for collector in collectors:
            collector.add(number, values)


def _solve(users: list[Collector], solvers: Mapping[str, Solver], refinements: int) -> None:
    name = users[0].block.layer.name
    if name in solvers or len(users) == 1:
        solvers.get(name, fit_whole)(users[0], refinements)
    else:
        fit_shared(users, refinements)


def _first_changes(
    model: Model, keep: np.ndarray, calibration: Calibration, solvers: Mapping[str, Solver]
) -> set[str]:
    """The tensors that differ from the dense model's even when all before them is right."""
    channels = calibration.channels
    changed = {layer.output.name for layer, units in channels.readers if not keep[units].all()}
    changed |= {calibration.blocks[name].layer.output.name for name in solvers}
    kernels = {layer.name: layer.kernel for layer, _ in channels.writers}
    changed |= {
        x.output.name for x in layers_of(model) if x.kernel != kernels.get(x.name, x.kernel)
    }
    joins = {node.name for node in channels.model.graph.nodes if node.op == "Add"}
    changed |= {n.outputs[0].name for n in model.graph.nodes if n.name in joins and n.op != "Add"}
    return changed
