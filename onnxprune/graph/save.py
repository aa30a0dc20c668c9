"""Writing a model, and proving that what was written is a drop-in file."""

import dataclasses
import hashlib
from pathlib import Path

import numpy as np
import onnx

from onnxprune.errors import OnnxpruneError, one_line
from onnxprune.files import staged
from onnxprune.graph.export import to_proto
from onnxprune.graph.model import Model
from onnxprune.graph.runtime import (
    Runtime,
    Session,
    blank_feed,
    explained,
    runnable_outputs,
    unrunnable_nodes,
)
from onnxprune.options.base import StrPath

INLINE_LIMIT_BYTES = 2**31 - 2**26
PAGE_BYTES = 4096


def save(model: Model, path: StrPath, runtime: Runtime | None = None) -> None:
    """Write `path` atomically, once the file passes the ONNX checker and runs."""
    with staged(Path(path)) as draft:
        write(model, draft)
        verify(model, draft, runtime or Runtime())


def write(model: Model, path: Path, came_apart: bool = False) -> int:
    """Write the model, with its weights beside it if it is over 2 GB. Returns the bytes written.

    One file takes three copies in memory, so a model that `came_apart` stays so from 1 GB.
    """
    limit = INLINE_LIMIT_BYTES // 2 if came_apart else INLINE_LIMIT_BYTES
    if sum(tensor.values.nbytes for tensor in model.constants()) < limit:
        return path.write_bytes(to_proto(model).SerializeToString())
    # Named by content, so that the weights of an earlier file at `path` outlive a failed save.
    digest = hashlib.sha256()
    for tensor in model.constants():
        digest.update(np.ascontiguousarray(tensor.values).data)
    weights = path.with_name(f"{path.name}.{digest.hexdigest()[:8]}.data")
    with weights.open("wb") as stream:

        def append(name: str, values: np.ndarray) -> dict[str, object]:
            offset = stream.seek(-(-stream.tell() // PAGE_BYTES) * PAGE_BYTES)
            stream.write(np.ascontiguousarray(values).data)
            return {"location": weights.name, "offset": offset, "length": values.nbytes}

        proto = to_proto(model, append)
    return path.write_bytes(proto.SerializeToString()) + weights.stat().st_size


def verify(model: Model, path: Path, runtime: Runtime) -> None:
    # The checker rejects plugins in the default domain, which is where TensorRT wants them.
    if all(node.domain or onnx.defs.has(node.op, model.opset) for node in model.graph.nodes):
        try:
            onnx.checker.check_model(path)
        except onnx.checker.ValidationError as error:
            raise OnnxpruneError(
                f"The result fails the ONNX checker ({one_line(error)}), so nothing was written. "
                "Check that the source model passes it."
            ) from error
    feed = blank_feed(model)
    if unrunnable_nodes(model):
        if runnable_outputs(model):
            Session(model, runtime)(feed)
        return
    with explained():
        dataclasses.replace(runtime, frugal=True).open(path).run(None, feed)
