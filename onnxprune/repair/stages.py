"""Running a changed model a few layers at a time, so that each is refitted on its real inputs."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import onnx_graphsurgeon as gs

from onnxprune.calibration.calibration import Calibration
from onnxprune.calibration.fused import FusedLayer
from onnxprune.calibration.spill import Row, SpillStore
from onnxprune.graph.model import Model, ancestors, downstream
from onnxprune.graph.runtime import Feed, Session, runnable_outputs


class Stages:
    """`blocks` in levels: none reads anything that its own level or a later one changes.

    Activations are kept from one level to the next, so every node runs once on each sample.
    """

    def __init__(
        self, model: Model, blocks: Sequence[FusedLayer], calibration: Calibration
    ) -> None:
        self._model, self._calibration = model, calibration
        self._store = SpillStore(calibration.memory_bytes / 4)
        self._held: dict[str, tuple[gs.Tensor, Row]] = {}
        # The changed model is made to pick what the dense one did, so that their rows compare.
        before = ancestors(_reads(blocks))
        if picks := [tensor for tensor in picks_of(model) if tensor.inputs[0].name in before]:
            self._held = {tensor.name: (tensor, self._store.row()) for tensor in picks}
            for number, values in enumerate(calibration.picks(self._held)):
                for name, (_, row) in self._held.items():
                    row[number] = values[name]
        self.levels = _levels(model, blocks)

    def advance(self, index: int, collect: Callable[[int, Feed], None]) -> None:
        """Hand each sample's number, and what level `index` reads of it, to `collect`.

        Call it for the levels in turn. `collect` runs on several threads.
        """
        model, samples, held = self._model, self._calibration.views, self._held
        workers = self._calibration.workers
        wanted = _reads(self.levels[index])
        later = _reads([block for level in self.levels[index + 1 :] for block in level])
        running = ancestors(wanted, held)
        computed = {t.name: t for n in model.graph.nodes if n.name in running for t in n.outputs}
        available = computed | {name: tensor for name, (tensor, _) in held.items()}
        remaining = ancestors(later, available)
        read_later = {t.name for n in model.graph.nodes if n.name in remaining for t in n.inputs}
        read_later |= {tensor.name for tensor in later}
        # What follows from the weights alone is cheaper to compute again than to keep.
        varying = _varying(model)
        keep = {name: t for name, t in available.items() if name in read_later and name in varying}
        outputs = [t for t in (*wanted, *keep.values()) if t.name in computed]
        inputs = [*model.graph.inputs, *(tensor for tensor, _ in held.values())]
        session = Session(model, workers.runtime, outputs, inputs) if outputs else None
        rows = {name: self._store.row() for name in keep if name not in held}
        needed = {*(session.inputs if session else ()), *(tensor.name for tensor in wanted)}
        from_samples = any(tensor.name in needed for tensor in model.graph.inputs)

        def work(number: int) -> None:
            values = dict(samples[number]) if from_samples else {}
            values |= {name: row[number] for name, (_, row) in held.items() if name in needed}
            for name in held.keys() - keep.keys():
                held[name][1].release(number)
            values |= session(values) if session else {}
            for name, row in rows.items():
                row[number] = values[name]
            collect(number, values)

        list(workers.map(work, range(len(samples))))
        self._held = {name: held.get(name) or (tensor, rows[name]) for name, tensor in keep.items()}


def pickers_of(model: Model) -> list[gs.Node]:
    """The nodes that choose rows by their scores, so that a small change reorders the rows."""
    runnable, pickers = ancestors(runnable_outputs(model)), ("TopK", "NonMaxSuppression")
    return [node for node in model.graph.nodes if node.op in pickers and node.name in runnable]


def picks_of(model: Model) -> list[gs.Tensor]:
    return [tensor for node in pickers_of(model) for tensor in node.outputs if tensor.name]


def _reads(blocks: Sequence[FusedLayer]) -> list[gs.Tensor]:
    return [t for block in blocks for t in (block.layer.input, block.shortcut) if t is not None]


def _varying(model: Model) -> set[str]:
    return downstream(model, {tensor.name for tensor in model.graph.inputs})


def _levels(model: Model, blocks: Sequence[FusedLayer]) -> list[list[FusedLayer]]:
    """Users of one weight wait for the last of them, unless one feeds another."""
    earliest: dict[str, int] = {}
    for _ in range(2):
        level_of = _schedule(model, blocks, earliest)
        earliest = defaultdict(int)
        for block in blocks:
            weight = block.layer.weight.stored.name
            earliest[weight] = max(earliest[weight], level_of[block.layer.name])
    levels = defaultdict(list)
    fitted_at: dict[str, int] = {}
    for block in sorted(blocks, key=lambda block: level_of[block.layer.name]):
        level = level_of[block.layer.name]
        if fitted_at.setdefault(block.layer.weight.stored.name, level) == level:
            levels[level].append(block)
    return list(levels.values())


def _schedule(
    model: Model, blocks: Sequence[FusedLayer], earliest: dict[str, int]
) -> dict[str, int]:
    import networkx as nx

    order = nx.DiGraph()
    order.add_nodes_from(node.name for node in model.graph.nodes)
    for node in model.graph.nodes:
        order.add_edges_from((source.name, node.name) for t in node.inputs for source in t.inputs)
    for block in blocks:
        for source in block.shortcut.inputs if block.shortcut else ():
            order.add_edge(source.name, block.layer.name)
    weights = {block.layer.name: block.layer.weight.stored.name for block in blocks}
    level: dict[str, int] = {}
    for name in nx.topological_sort(order):
        level[name] = max((level[source] for source in order.predecessors(name)), default=0)
        if name in weights:
            level[name] = max(level[name] + 1, earliest.get(weights[name], 0))
    return level
