"""`--classes`: the same outputs, in which only some classes ever fire.

The filters that serve only other classes go, and a Gather fills their places from one silent
filter. It comes last where the channels can be followed that far, so that the decoding has less to
move too. On a GPU that copy may cost more than it saves, and the filters are then only silenced.
Scores that no filter owns, as after a softmax, are masked instead. Where classes compete
with a background, it takes over the others' share: else every dog would become the wanted cat.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import onnx_graphsurgeon as gs

from onnxprune.calibration.fused import FusedLayer, fused_layers
from onnxprune.calibration.gradients import Gradients, total
from onnxprune.calibration.positions import columns
from onnxprune.calibration.responses import before_activation
from onnxprune.channels.cut import cut
from onnxprune.channels.graph import ChannelGraph
from onnxprune.errors import InputError
from onnxprune.evaluation.layout import Field, Task
from onnxprune.graph.model import Model, is_static, tensors_of
from onnxprune.graph.rewriting import Builder
from onnxprune.graph.runtime import Feed, Runtime, Session
from onnxprune.graph.shapes import infer_shapes
from onnxprune.passes.class_scores import after_last_layers, class_scores
from onnxprune.repair.rescale import rescale

# No lower than needed, because a head's INT8 range has to hold it.
SILENT_LOGIT = -20.0
# Among competing logits only differences count, so this one must lose to any.
LOSING_LOGIT = -1000.0
SILENT_PROBABILITY = 1e-6


def keep_classes(
    model: Model,
    task: Task,
    classes: Sequence[int],
    feed: Feed,
    runtime: Runtime,
    gpu_ms: Callable[[Model], float] | None = None,
) -> Model:
    """A copy of `model` in which `classes` score as before. `feed` is any one sample."""
    parts = class_scores(model, task, feed, runtime)
    count = max((part.stop - part.start for part in parts), default=0)
    if count == 0:
        raise InputError(
            "--classes cannot find this model's class scores. Give --task, or export the model "
            "without its post-processing."
        )
    if count > 1 and not 0 <= min(classes) <= max(classes) < count:
        raise InputError(f"The model has {count} classes. Give --classes from 0 to {count - 1}.")
    model, wanted = model.copy(), np.isin(np.arange(count), classes)
    if count == 1 or wanted.all():
        return model
    background = background_of(task, classes)
    if background is not None and parts[0].encoding.startswith("softmax"):
        for part in parts:
            _merge_others(model, part, wanted, background, task.kind == "segmentation")
        return model
    spares = _spare_filters(model, parts, wanted, feed, runtime)
    level = min(SILENT_LOGIT, _silence(parts[0]))
    silenced = model.copy()
    blocks = fused_layers(silenced)
    for block, spare in spares:
        rescale(silenced, blocks[block.layer.name], 1.0 - spare, level * spare)
    narrowed = _filled_at_the_end(silenced, parts, wanted) if spares else None
    if gpu_ms:
        model = min(filter(None, [silenced, narrowed]), key=gpu_ms)
    else:
        model = narrowed or _shrink_heads(model, spares, level)
    tensors = tensors_of(model.graph.nodes)
    values = Session(model, runtime, [tensors[part.output] for part in parts])(feed)
    for part in parts:
        others = part.read(values[part.output])[..., ~wanted]
        if not others.size or others.max() > _silence(part) * 0.9 + SILENT_PROBABILITY:
            with _rewritten(model, tensors[part.output]) as (build, source):
                _masked(build, source, part, wanted, _silence(part) * ~wanted)
    return model


def background_of(task: Task, classes: Sequence[int]) -> int | None:
    """The class that answers for the unwanted ones, if any. In a mask it is class 0."""
    return 0 if task.kind == "segmentation" and 0 not in classes else task.background


def _silence(part: Field) -> float:
    return {"logit": SILENT_LOGIT, "softmax-logit": LOSING_LOGIT}.get(part.encoding, 0.0)


def _filled_at_the_end(silenced: Model, parts: list[Field], wanted: np.ndarray) -> Model | None:
    """None unless each unwanted score is a channel of its own that can be cut."""
    model, places = silenced.copy(), {}
    for part in parts:
        scores = tensors_of(model.graph.nodes)[part.output]
        if not is_static(scores) or part.axis >= len(scores.shape):
            return None
        sources = np.arange(scores.shape[part.axis], dtype=np.int64)
        others = part.start + np.flatnonzero(~wanted)
        sources[others] = others[0]
        with _rewritten(model, scores) as (build, source):
            build("Gather", source, sources, axis=part.axis)
        places[source.name] = part.axis, others[1:]
    channels = ChannelGraph(model)
    keep = np.ones(channels.unit_count, bool)
    for name, (axis, others) in places.items():
        found = channels.channels(name)
        if not (found and found.axis == axis and others.size):
            return None
        keep[found.ids[others]] = False
    return cut(channels, keep) if (channels.group_of[~keep] >= 0).all() else None


def _shrink_heads(model: Model, spares: list[tuple[FusedLayer, np.ndarray]], level: float) -> Model:
    gone = {}
    for block, spare in spares:
        width, silent = len(spare), int(spare.argmax())
        is_silent = np.arange(width) == silent
        rescale(model, block, 1.0 - is_silent, level * is_silent)
        sources = np.where(spare, silent, np.arange(width, dtype=np.int64))
        with _rewritten(model, before_activation(block)) as (build, source):
            build("Gather", source, sources, axis=block.layer.channel_axis)
        gone[block.layer.name] = spare & ~is_silent
    if not gone:
        return model
    channels = ChannelGraph(model)
    keep = np.ones(channels.unit_count, bool)
    for layer, units in channels.writers:
        if layer.name in gone:
            keep[units[gone[layer.name]]] = False
    return cut(channels, keep | (channels.group_of < 0))


def _spare_filters(
    model: Model, parts: list[Field], wanted: np.ndarray, feed: Feed, runtime: Runtime
) -> list[tuple[FusedLayer, np.ndarray]]:
    """The last layers with filters that reach unwanted scores and nothing else, and those."""
    probe = model.copy()
    tensors = tensors_of(probe.graph.nodes)
    scores = {part.output: tensors[part.output] for part in parts}
    if not scores.keys() <= {tensor.name for tensor in probe.graph.outputs}:
        probe.graph.outputs = list(scores.values())
        probe.remove_dead_nodes()
    read = {t.name for node in after_last_layers(probe, list(scores.values())) for t in node.inputs}
    heads = [
        block
        for block in fused_layers(model).values()
        if block.layer.output.name in {*read, *scores}
        and block.layer.groups == 1
        and is_static(block.layer.output)
    ]

    def directions(outputs: Feed, random: np.random.Generator) -> Feed:
        chosen = {name: np.full(values.shape, not of_others) for name, values in outputs.items()}
        for part in parts:
            if part.output in chosen:
                part.read(chosen[part.output])[..., ~wanted] = of_others
        return {name: each * random.random(each.shape, np.float32) for name, each in chosen.items()}

    run = Gradients(
        probe, runtime, directions, [], {b.layer.output.name: total(b.layer.output) for b in heads}
    )
    spare = [np.ones(block.layer.out_channels, bool) for block in heads]
    for of_others in (True, False):
        gradients = run(feed, np.random.default_rng(0))[1]
        for flags, block in zip(spare, heads, strict=True):
            gradient = columns(gradients[block.layer.output.name], block.layer.channel_axis)
            flags &= gradient.any(1) == of_others
    return [(block, flags) for block, flags in zip(heads, spare, strict=True) if flags.any()]


def _merge_others(
    model: Model, part: Field, wanted: np.ndarray, background: int, by_best: bool
) -> None:
    """The background gets the others' summed chance or, `by_best`, their highest logit."""
    is_background = np.arange(len(wanted)) == background
    kept = wanted & ~is_background
    logits = "ReduceMax" if by_best else "ReduceLogSumExp"
    op = "ReduceSum" if part.encoding == "softmax" else logits
    with _rewritten(model, tensors_of(model.graph.nodes)[part.output]) as (build, source):
        others = build("Gather", source, np.flatnonzero(~kept).astype(np.int64), axis=part.axis)
        if model.opset >= (13 if op == "ReduceSum" else 18):
            merged = build(op, others, np.array([part.axis], np.int64))
        else:
            merged = build(op, others, axes=[part.axis])
        rest = _masked(build, source, part, kept, _silence(part) * ~(kept | is_background))
        build("Add", rest, build("Mul", merged, _along(source, part, is_background, 0)))


def _masked(
    build: Builder, source: gs.Tensor, part: Field, kept: np.ndarray, floor: np.ndarray
) -> gs.Tensor:
    zeroed = build("Mul", source, _along(source, part, kept, 1))
    return build("Add", zeroed, _along(source, part, floor, 0)) if floor.any() else zeroed


def _along(tensor: gs.Tensor, part: Field, by_class: np.ndarray, elsewhere: float) -> np.ndarray:
    """A constant that lines `by_class` up with the field's positions in `tensor`."""
    values = np.full(tensor.shape[part.axis] or part.stop, elsewhere, tensor.dtype)
    values[part.start : part.stop] = by_class
    return values.reshape(-1, *[1] * (len(tensor.shape) - 1 - part.axis))


@contextlib.contextmanager
def _rewritten(model: Model, tensor: gs.Tensor) -> Iterator[tuple[Builder, gs.Tensor]]:
    """Yield a builder and the tensor's old value. The last node built gives its new one."""
    node = tensor.inputs[0]
    source = gs.Variable(model.fresh_name(f"{tensor.name}_all"), tensor.dtype, tensor.shape)
    node.outputs = [source if each is tensor else each for each in node.outputs]
    build = Builder(model, node)
    yield build, source
    build.nodes[-1].outputs = [tensor]
    after = 1 + [each.name for each in model.graph.nodes].index(node.name)
    model.graph.nodes[after:after] = build.nodes
    infer_shapes(model)
