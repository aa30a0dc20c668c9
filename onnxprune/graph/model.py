"""A model in memory: a GraphSurgeon graph, plus all that GraphSurgeon would lose."""

import ast
import copy
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs

# If and Loop bodies stay as protos. The outer tensors that they read are appended to the node's
# inputs, and this attribute counts them, so that every walk of the graph sees those reads.
CAPTURES = "onnxprune_captures"


class Node(gs.Node):
    """Equal only to itself. GraphSurgeon compares contents whenever it unlinks a node, once for
    each other reader of the tensor, which takes minutes where thousands share a constant."""

    __eq__ = object.__eq__
    __hash__ = object.__hash__


@dataclass(frozen=True)
class Port:
    """A graph input or output: `declared` as in the file, `shape` at the size being analysed."""

    name: str
    dtype: np.dtype
    declared: tuple[int | str | None, ...]
    shape: tuple[Any, ...]


@dataclass
class Model:
    """`graph.nodes` is always in topological order, and every node has a name of its own.

    Each tensor's `shape` holds its size for `input_shapes`, with None for what depends on data.
    Arrays are shared between copies: replace a constant's values, never write into them.
    """

    graph: gs.Graph
    header: onnx.ModelProto
    """The source file without its nodes and weights."""
    input_shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    assumed_inputs: frozenset[str] = frozenset()
    """Inputs with a dynamic axis besides the batch whose size nobody gave."""
    computed: dict[str, np.ndarray] = field(default_factory=dict)
    """Values of the small tensors that follow from shapes alone."""
    files: tuple[Path, ...] = ()
    """The file that it was loaded from, and that file's external weights. Copies have none."""
    _names: set[str] = field(default_factory=set, repr=False)

    @property
    def opset(self) -> int:
        return self.opsets[""]

    @property
    def opsets(self) -> dict[str, int]:
        return {_domain(entry.domain): entry.version for entry in self.header.opset_import}

    @property
    def metadata(self) -> dict[str, str]:
        return {entry.key: entry.value for entry in self.header.metadata_props}

    def literal(self, key: str) -> Any:
        """A metadata value that is a Python literal, as Ultralytics writes them, else None."""
        try:
            return ast.literal_eval(self.metadata.get(key, "None"))
        except (ValueError, SyntaxError):
            return None

    @property
    def inputs(self) -> list[Port]:
        return list(map(_port, self.header.graph.input, self.graph.inputs))

    @property
    def outputs(self) -> list[Port]:
        return list(map(_port, self.header.graph.output, self.graph.outputs))

    def value(self, tensor: gs.Tensor) -> np.ndarray | None:
        """The tensor's value, if it does not depend on the input data."""
        return tensor.values if isinstance(tensor, gs.Constant) else self.computed.get(tensor.name)

    def argument(self, node: gs.Node, name: str, index: int, default: Any = None) -> Any:
        """What older opsets keep in attribute `name` and newer ones in input `index`, as a list.

        None if the input is there but depends on data.
        """
        if name in node.attrs:
            return np.ravel(node.attrs[name]).tolist()
        if not has_input(node, index):
            return default
        value = self.value(node.inputs[index])
        return None if value is None else value.ravel().tolist()

    def fresh_name(self, stem: str) -> str:
        if not self._names:
            self._names = {*tensors_of(self.graph.nodes), *(n.name for n in self.graph.nodes)}
        numbers = itertools.count(len(self._names))
        candidates = itertools.chain([stem], (f"{stem}_{i}" for i in numbers))
        name = next(name for name in candidates if name not in self._names)
        self._names.add(name)
        return name

    def constant(self, stem: str, values: Any) -> gs.Constant:
        return gs.Constant(self.fresh_name(stem), np.asarray(values))

    def set_input(self, node: gs.Node, index: int, values: Any) -> None:
        """Give `node` a constant of its own as input `index`, leaving other readers as they are."""
        while len(node.inputs) <= index:
            node.inputs.append(gs.Variable.empty())
        current = node.inputs[index]
        if isinstance(current, gs.Constant) and len(current.outputs) == 1:
            current.values = np.asarray(values)
        else:
            node.inputs[index] = self.constant(f"{node.name}_input{index}", values)

    def remove_dead_nodes(self) -> None:
        alive = ancestors(self.graph.outputs)
        for node in self.graph.nodes:
            if node.name not in alive:
                node.inputs.clear()
        self.graph.nodes = [node for node in self.graph.nodes if node.name in alive]

    def copy(self) -> "Model":
        graph = self.graph
        originals = tensors_of(graph.nodes) | {t.name: t for t in (*graph.inputs, *graph.outputs)}
        tensors = {name: tensor.copy() for name, tensor in originals.items()}

        def twins(sources: Iterable[gs.Tensor]) -> list[gs.Tensor]:
            return [tensors[t.name] if t.name else gs.Variable.empty() for t in sources]

        nodes = [
            Node(n.op, n.name, dict(n.attrs), twins(n.inputs), twins(n.outputs), n.domain)
            for n in graph.nodes
        ]
        return Model(
            gs.Graph(nodes, twins(graph.inputs), twins(graph.outputs), opset=self.opset),
            copy.deepcopy(self.header),
            dict(self.input_shapes),
            self.assumed_inputs,
            dict(self.computed),
        )

    def constants(self) -> Iterator[gs.Constant]:
        return (t for t in tensors_of(self.graph.nodes).values() if isinstance(t, gs.Constant))


def operator(node: gs.Node) -> str:
    """`Conv` for a standard operator, `domain::Name` for any other."""
    return f"{node.domain}::{node.op}" if _domain(node.domain) else str(node.op)


def has_input(node: gs.Node, index: int) -> bool:
    return len(node.inputs) > index and bool(node.inputs[index].name)


def producer(tensor: gs.Tensor) -> gs.Node | None:
    return tensor.inputs[0] if tensor.inputs else None


def redirect_readers(
    tensor: gs.Tensor, replacement: gs.Tensor, readers: Iterable[gs.Node] | None = None
) -> None:
    """Of all, or only of `readers`. Bodies read by name, so none of them may be an If or Loop."""
    for reader in list(tensor.outputs if readers is None else readers):
        for slot in [slot for slot, read in enumerate(reader.inputs) if read is tensor]:
            reader.inputs[slot] = replacement


def is_captured(tensor: gs.Tensor) -> bool:
    return any(CAPTURES in reader.attrs for reader in tensor.outputs)


def is_float(tensor: gs.Tensor) -> bool:
    return tensor.dtype is not None and np.dtype(tensor.dtype).kind == "f"


def is_static(tensor: gs.Tensor) -> bool:
    return tensor.shape is not None and None not in tensor.shape


def tensors_of(nodes: Iterable[gs.Node]) -> dict[str, gs.Tensor]:
    return {t.name: t for node in nodes for t in (*node.inputs, *node.outputs) if t.name}


def ancestors(tensors: Iterable[gs.Tensor], known: Iterable[str] = ()) -> set[str]:
    """Names of the nodes that compute `tensors` when the tensors named in `known` are given."""
    given, found, pending = set(known), set(), list(tensors)
    while pending:
        tensor = pending.pop()
        node = None if tensor.name in given else producer(tensor)
        if node is not None and node.name not in found:
            found.add(node.name)
            pending.extend(node.inputs)
    return found


def downstream(model: Model, tensors: Iterable[str]) -> set[str]:
    """`tensors`, and all that are computed from them."""
    found = set(tensors)
    for node in model.graph.nodes:
        if any(tensor.name in found for tensor in node.inputs):
            found.update(tensor.name for tensor in node.outputs if tensor.name)
    return found


def declared_shape(info: onnx.ValueInfoProto) -> tuple[int | str | None, ...]:
    dims = info.type.tensor_type.shape.dim
    return tuple(dim.dim_value if dim.dim_value > 0 else dim.dim_param or None for dim in dims)


def _domain(name: str | None) -> str:
    return "" if name in (None, "ai.onnx") else str(name)


def _port(info: onnx.ValueInfoProto, tensor: gs.Tensor) -> Port:
    return Port(
        tensor.name, np.dtype(tensor.dtype), declared_shape(info), tuple(tensor.shape or ())
    )
