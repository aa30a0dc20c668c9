"""Q/DQ nodes where TensorRT wants them: symmetric, and at one scale wherever values only move."""

from collections.abc import Iterable

import numpy as np
import onnx_graphsurgeon as gs

from onnxprune.graph.model import Model, Node, redirect_readers, tensors_of
from onnxprune.graph.weights import Weight
from onnxprune.passes.int8_ranges import LEVELS, Int8Guide, shared_limit
from onnxprune.targets.int8_region import Int8Placement, data_inputs, moves_values


def add_pairs(model: Model, placed: Int8Placement, guide: Int8Guide, fp16: bool) -> None:
    """In place; the new tensors have no shapes.

    Weights stay in float behind their pair, and biases get none: TensorRT refuses a quantized one.
    """
    tensors = tensors_of(model.graph.nodes)
    used = [name for name, nodes in placed.readers.items() if not all(map(moves_values, nodes))]
    counts = guide.histograms(model, [tensors[name] for name in used])
    scales: dict[str, np.ndarray] = {}
    for group in _sharing_a_scale(placed):
        limit = shared_limit([counts[name] for name in sorted(group) if name in counts])
        scales |= dict.fromkeys(group, np.array(limit / LEVELS, np.float32))
    # ONNX Runtime cannot open a Concat between FP16 pairs. TensorRT moves the one after it up.
    readers = {
        name: [node for node in nodes if not (fp16 and node.op == "Concat")]
        for name, nodes in placed.readers.items()
    }
    layers, nodes = {node.name for node in placed.layers}, []
    for node in model.graph.nodes:
        for tensor in list(node.inputs):
            if tensor.name in scales and node in readers[tensor.name]:
                nodes += _pair(model, tensor, scales.pop(tensor.name))
                redirect_readers(tensor, nodes[-1].outputs[0], readers[tensor.name])
        if node.name in layers:
            nodes += _pair(model, node.inputs[1], *_weight_scales(node))
            node.inputs[1] = nodes[-1].outputs[0]
        nodes.append(node)
    model.graph.nodes = nodes


def _sharing_a_scale(placed: Int8Placement) -> Iterable[set[str]]:
    import networkx as nx  # It takes a fifth of a second to load.

    links = nx.empty_graph(placed.readers)
    for nodes in placed.readers.values():
        for node in filter(moves_values, nodes):
            nx.add_path(links, [tensor.name for tensor in (*data_inputs(node), *node.outputs)])
    return list(nx.connected_components(links))


def _weight_scales(layer: gs.Node) -> tuple[np.ndarray, int | None]:
    """One for each output channel, and their axis. A grouped ConvTranspose has no such axis."""
    weight = Weight.behind(layer.inputs[1])
    assert weight is not None
    magnitudes = np.abs(weight.read())
    axis: int | None = 0 if layer.op == "Conv" or layer.attrs.get("transB") else 1
    if layer.op == "ConvTranspose" and layer.attrs.get("group", 1) > 1:
        axis = None
    largest = magnitudes.max(tuple(other for other in range(magnitudes.ndim) if other != axis))
    scales = largest / LEVELS
    return np.where(scales >= np.finfo(np.float32).tiny, scales, 1).astype(np.float32), axis


def _pair(
    model: Model, tensor: gs.Tensor, scale: np.ndarray, axis: int | None = None
) -> list[gs.Node]:
    stem, attrs = tensor.name, {} if axis is None else {"axis": axis}
    grid = [
        model.constant(f"{stem}_scale", scale),
        model.constant(f"{stem}_zero_point", np.zeros(scale.shape, np.int8)),
    ]
    nodes = []
    for op in ("QuantizeLinear", "DequantizeLinear"):
        name = model.fresh_name(f"{stem}_{op}")
        source, tensor = tensor, gs.Variable(model.fresh_name(f"{name}_output"))
        nodes.append(Node(op, name, dict(attrs), [source, *grid], [tensor]))
    return nodes
