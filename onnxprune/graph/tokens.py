"""Dropping the tokens to which a transformer's class token pays least attention.

This suits a model that answers from its first token alone and takes the others in any order, as
an image classifier does. Each image keeps its own tokens, and all keep equally many.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_graphsurgeon as gs

from onnxprune.errors import InputError
from onnxprune.graph.arguments import reduced_axes
from onnxprune.graph.model import (
    Model,
    ancestors,
    downstream,
    is_static,
    operator,
    producer,
    redirect_readers,
)
from onnxprune.graph.rewriting import Builder
from onnxprune.graph.runtime import Runtime, Session, blank_feed, unrunnable_nodes
from onnxprune.graph.shapes import infer_shapes

FEWEST_TOKENS = 32
# GatherND has `batch_dims` from here on.
LOWEST_OPSET = 12
# Shares of the depth. Before the first, attention says little about which tokens matter.
STAGES = (1 / 3, 7 / 12, 5 / 6)
TOKEN_STEP = 4
SHARES = np.arange(16, 41) / 40
PICKER = "keep_tokens"

# By the name of an Add, the tokens that are left after it.
Schedule = Mapping[str, int]


@dataclass(frozen=True)
class Place:
    join: gs.Node
    """The Add of an attention branch to the stream, which is [batch, tokens, channels]."""
    softmax: gs.Node

    @property
    def tokens(self) -> int:
        return int(self.join.outputs[0].shape[1])


def places_of(model: Model) -> dict[str, Place]:
    """By the name of the Add, in graph order."""
    places = {}
    for node in model.graph.nodes:
        shape = node.outputs[0].shape
        if operator(node) != "Softmax" or not is_static(node.outputs[0]) or len(shape) < 3:
            continue
        if shape[-1] == shape[-2] and reduced_axes(model, node) == [len(shape) - 1]:
            join = _join_after(model, node)
            if join is not None and join.outputs[0].shape[1] == shape[-1]:
                places[join.name] = Place(join, node)
    return places


def schedules_of(model: Model) -> list[Schedule]:
    """From the boldest to none, if a trial shows that the model's tokens can be dropped."""
    places = list(places_of(model).values())
    fixed_size = all(isinstance(n, int) for port in model.inputs for n in port.declared[1:])
    if not places or not fixed_size or model.opset < LOWEST_OPSET or unrunnable_nodes(model):
        return []
    tokens, feed, runtime = places[0].tokens, blank_feed(model), Runtime()
    if tokens < FEWEST_TOKENS or any(place.tokens != tokens for place in places):
        return []
    schedules = list({tuple((s := _schedule(places, x)).items()): s for x in SHARES}.values())
    reordering = {place.join.name: tokens for place in places} | {places[-1].join.name: 1}
    try:
        dense, same, fewer = (
            Session(with_tokens(model, each), runtime)(feed)
            for each in ({}, reordering, schedules[0])
        )
    except InputError:
        return []
    agrees = all(
        values.shape == same[name].shape == fewer[name].shape
        and np.abs(values - same[name]).max() <= 1e-3 * np.abs(values).max()
        for name, values in dense.items()
    )
    return [*schedules, {}] if agrees else []


def is_picker(node: gs.Node) -> bool:
    return f"/{PICKER}/" in node.name


def picks_of(model: Model) -> list[gs.Tensor]:
    """The tensors that say which tokens stay, in a model that drops some."""
    return [n.inputs[1] for n in model.graph.nodes if n.op == "GatherND" and is_picker(n)]


def _schedule(places: list[Place], share: float) -> Schedule:
    """Each stage keeps `share` of what is left. After the last attention only the first counts."""
    counts: dict[str, int] = {}
    left = float(places[0].tokens)
    for index in sorted({round(stage * len(places)) - 1 for stage in STAGES}):
        count = math.ceil((left := left * share) / TOKEN_STEP) * TOKEN_STEP
        if 0 <= index < len(places) - 1 and count < min([places[0].tokens, *counts.values()]):
            counts[places[index].join.name] = count
    return counts | {places[-1].join.name: 1}


def with_tokens(model: Model, counts: Schedule) -> Model:
    """An Add whose attention branch has been removed is passed over."""
    if not counts:
        return model
    model = model.copy()
    every = places_of(model)
    places = [place for name, place in every.items() if name in counts]
    _remove_empty_masks(model, every.values())
    before = [places[0].tokens, *(counts[place.join.name] for place in places)] if places else []
    for place, tokens in zip(places, before, strict=False):
        count, stream = counts[place.join.name], place.join.outputs[0]
        _resize_shapes(model, stream, tokens, count)
        build = Builder(model, place.join, PICKER)
        readers = list(stream.outputs)
        redirect_readers(stream, _picked(build, place, tokens, count), readers)
        after = model.graph.nodes.index(place.join) + 1
        model.graph.nodes[after:after] = build.nodes
    infer_shapes(model)
    return model


def _picked(build: Builder, place: Place, tokens: int, count: int) -> gs.Tensor:
    stream, attention = place.join.outputs[0], place.softmax.outputs[0]
    if count == 1:
        return build("Gather", stream, np.array([0]), axis=1)
    heads = math.prod(attention.shape[:-2]) // stream.shape[0]
    paid = build("Gather", attention, np.array(0), axis=len(attention.shape) - 2)
    paid = build("Reshape", paid, np.array([-1, heads, tokens]))
    axes = ([np.array([1])], {}) if build.model.opset >= 18 else ([], {"axes": [1]})
    scores = build("ReduceMean", paid, *axes[0], keepdims=0, **axes[1])
    # No share of attention exceeds 1, so the class token stays first.
    scores = build("Add", scores, 2 * np.eye(1, tokens, dtype=attention.dtype))
    chosen = build("TopK", scores, np.array([count]), axis=1)
    build.nodes[-1].outputs.insert(0, gs.Variable(build.model.fresh_name(f"{chosen.name}_scores")))
    return build("GatherND", stream, build("Reshape", chosen, np.array([0, 0, 1])), batch_dims=1)


def _resize_shapes(model: Model, stream: gs.Tensor, tokens: int, count: int) -> None:
    """Those that are written out as constants after `stream`."""
    later = downstream(model, [stream.name])
    for node in model.graph.nodes:
        if operator(node) == "Reshape" and node.inputs[0].name in later:
            shape = node.inputs[1]
            if isinstance(shape, gs.Constant):
                model.set_input(node, 1, np.where(shape.values == tokens, count, shape.values))


def _remove_empty_masks(model: Model, places: Iterable[Place]) -> None:
    """A mask that adds one value to all of a softmax's inputs becomes that value."""
    varying = downstream(model, [tensor.name for tensor in model.graph.inputs])
    sources = (producer(place.softmax.inputs[0]) for place in places)
    masks = [
        (node, slot)
        for node in sources
        if node is not None and operator(node) == "Add"
        for slot, tensor in enumerate(node.inputs)
        if tensor.name not in varying
    ]
    tensors = [node.inputs[slot] for node, slot in masks]
    computed = [tensor for tensor in tensors if tensor.inputs]
    found = Session(model, Runtime(threads=1), computed)({}) if computed else {}
    for (node, slot), tensor in zip(masks, tensors, strict=True):
        values = found[tensor.name] if tensor.inputs else tensor.values
        if values.min() == values.max():
            model.set_input(node, slot, values.min().astype(tensor.dtype))
    model.remove_dead_nodes()


def _join_after(model: Model, softmax: gs.Node) -> gs.Node | None:
    """The first Add of something that follows from `softmax` to something that leads to it."""
    earlier, later = ancestors(softmax.inputs), downstream(model, [softmax.outputs[0].name])
    for node in model.graph.nodes:
        if operator(node) == "Add" and node.outputs[0].name in later:
            stream, sources = node.outputs[0], (n for t in node.inputs for n in t.inputs)
            if any(source.name in earlier for source in sources):
                return node if is_static(stream) and len(stream.shape) == 3 else None
    return None
