"""Reading an ONNX file, and refusing one that is damaged."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from onnxprune.errors import InputError, one_line

MAX_TENSOR_ELEMENTS = 2**33


def read_proto(path: Path) -> onnx.ModelProto:
    """The file's own content; external weights stay on disk."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give the path of an .onnx file.")
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    if not content:
        raise InputError(f"{path} is empty. Export or copy the model again.")
    if content.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not a model. Run `git lfs pull`.")
    try:
        proto = onnx.load_model_from_string(content)
    except DecodeError:
        proto = onnx.ModelProto()
    if not (proto.graph.output and proto.opset_import):
        raise InputError(f"{path} is truncated or is not an ONNX model. Export or copy it again.")
    return proto


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        yield from [attribute.g] if attribute.HasField("g") else attribute.graphs


def captured_names(node: onnx.NodeProto) -> list[str]:
    """The outer tensors that the bodies of an If, Loop or Scan read."""
    names: dict[str, None] = {}
    for body in subgraphs(node):
        local = {value.name for value in body.input} | {value.name for value in body.initializer}
        local |= {name for inner in body.node for name in inner.output}
        read = [name for inner in body.node for name in (*inner.input, *captured_names(inner))]
        read += [value.name for value in body.output]
        names |= dict.fromkeys(name for name in read if name and name not in local)
    return list(names)


def sorted_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """The nodes in topological order, which is the file's own order wherever that is valid."""
    nodes = list(graph.node)
    writer = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    given = {value.name for value in graph.input} | {value.name for value in graph.initializer}
    edges = []
    for index, node in enumerate(nodes):
        for name in filter(None, (*node.input, *captured_names(node))):
            if name in writer:
                edges.append((writer[name], index))
            elif name not in given:
                raise InputError(
                    f"Node {node.name or node.op_type!r} reads {name!r}, which nothing "
                    "produces. Export the model again."
                )
    for value in graph.output:
        if value.name not in writer and value.name not in given:
            raise InputError(
                f"Output {value.name!r} is one that nothing produces. Export it again."
            )
    if all(source < target for source, target in edges):
        return nodes
    import networkx as nx

    order = nx.DiGraph(edges)
    order.add_nodes_from(range(len(nodes)))
    if not nx.is_directed_acyclic_graph(order):
        culprit = nodes[nx.find_cycle(order)[0][0]]
        raise InputError(
            f"The graph has a cycle through node {culprit.name or culprit.op_type!r}, "
            "which ONNX forbids. Export the model again."
        )
    return [nodes[index] for index in nx.lexicographical_topological_sort(order)]


def check_size(name: str, shape: tuple[int, ...]) -> None:
    if min(shape, default=0) < 0 or math.prod(shape) > MAX_TENSOR_ELEMENTS:
        raise InputError(
            f"Tensor {name!r} has the size {list(shape)}, outside the limit of "
            f"{MAX_TENSOR_ELEMENTS:,} elements. Check --input-shape, or export the model again."
        )


def read_tensor(tensor: onnx.TensorProto, folder: Path) -> np.ndarray:
    check_size(tensor.name, tuple(tensor.dims))
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        _check_location(tensor, folder)
        tensor = onnx.TensorProto.FromString(tensor.SerializeToString())
    try:
        values = numpy_helper.to_array(tensor, str(folder))
    except (ValueError, TypeError, KeyError, onnx.checker.ValidationError) as error:
        raise InputError(
            f"Tensor {tensor.name!r} declares the size {list(tensor.dims)}, but its data does "
            f"not match ({one_line(error)}). Export or copy the model again."
        ) from error
    if values.dtype.kind == "f" and values.size and np.isnan(values.min()):
        raise InputError(
            f"Tensor {tensor.name!r} holds NaN. Export the model from a healthy checkpoint."
        )
    return values


def external_files(graph: onnx.GraphProto, folder: Path) -> set[Path]:
    return {folder / _location(tensor) for tensor in _stored_tensors(graph) if tensor.external_data}


def self_contained(body: onnx.GraphProto, folder: Path) -> onnx.GraphProto:
    """A checked copy of the body of an If, Loop or Scan, with its external weights inside it."""
    body = onnx.GraphProto.FromString(body.SerializeToString())
    for tensor in _stored_tensors(body):
        tensor.CopyFrom(numpy_helper.from_array(read_tensor(tensor, folder), tensor.name))
    return body


def _stored_tensors(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    yield from graph.initializer
    for node in graph.node:
        yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))
        for body in subgraphs(node):
            yield from _stored_tensors(body)


def _location(tensor: onnx.TensorProto) -> str:
    return next((entry.value for entry in tensor.external_data if entry.key == "location"), "")


def _check_location(tensor: onnx.TensorProto, folder: Path) -> None:
    location = _location(tensor)
    if not (folder / location).resolve().is_relative_to(folder.resolve()):
        raise InputError(
            f"The weights of {tensor.name!r} lie outside the model's folder, at {location!r}. "
            "Save the model with its external data beside it."
        )
    if not (folder / location).is_file():
        raise InputError(f"The external weights file {location!r} is missing. Put it in {folder}.")
