"""Replacing nodes by short runs of others."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from onnxprune.graph.model import Model


class Builder:
    """Makes the nodes that stand in for `node` or follow it, named after it and their `role`."""

    def __init__(self, model: Model, node: gs.Node, role: str = "") -> None:
        self.model, self.node, self._stem = model, node, f"{node.name}/{role}".rstrip("/")
        self.nodes: list[gs.Node] = []

    def __call__(self, op: str, *inputs: Any, **attrs: Any) -> gs.Variable:
        """A Python number among `inputs` takes the type of the replaced node's first input."""
        name = self.model.fresh_name(f"{self._stem}/{op}")
        output = gs.Variable(self.model.fresh_name(f"{name}_output"))
        self.nodes.append(gs.Node(op, name, attrs, list(map(self._tensor, inputs)), [output]))
        return output

    def _tensor(self, value: Any) -> gs.Tensor:
        if isinstance(value, gs.Tensor):
            return value
        dtype = None if isinstance(value, np.ndarray) else self.node.inputs[0].dtype
        return self.model.constant(f"{self._stem}/constant", np.asarray(value, dtype))


def replace_nodes(model: Model, rewrite: Callable[[Builder, gs.Node], object]) -> None:
    """Where `rewrite` builds nodes, the last of them takes over the old node's first output.

    The new tensors have no shapes until they are inferred again.
    """
    nodes = []
    for node in model.graph.nodes:
        build = Builder(model, node)
        rewrite(build, node)
        nodes += build.nodes or [node]
        if build.nodes:
            output = node.outputs[0]
            node.inputs.clear()
            node.outputs.clear()
            build.nodes[-1].outputs = [output]
    model.graph.nodes = nodes
