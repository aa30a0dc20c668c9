"""Prune an exported ONNX model into a smaller, faster drop-in file, with no training."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from onnxprune.errors import GoalMissedError, InputError, OnnxpruneError
from onnxprune.version import __version__

if TYPE_CHECKING:
    from onnxprune.commands.bench import bench
    from onnxprune.commands.check import check
    from onnxprune.commands.eval import eval
    from onnxprune.commands.inspect import inspect
    from onnxprune.commands.probe import probe
    from onnxprune.commands.prune import prune
    from onnxprune.commands.recover import recover
    from onnxprune.commands.run import run
    from onnxprune.commands.sparsify import sparsify
    from onnxprune.commands.sweep import sweep

# Read when numpy loads. By default idle BLAS threads spin long enough to starve ONNX Runtime.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")

COMMANDS = (
    *("inspect", "prune", "sparsify", "recover", "sweep"),
    *("eval", "bench", "check", "probe", "run"),
)

__all__ = [
    "GoalMissedError",
    "InputError",
    "OnnxpruneError",
    "__version__",
    "bench",
    "check",
    "eval",
    "inspect",
    "probe",
    "prune",
    "recover",
    "run",
    "sparsify",
    "sweep",
]


def __getattr__(name: str) -> Any:
    """Import a command on first use, since onnx alone takes longer than `--help` should."""
    if name not in COMMANDS:
        raise AttributeError(f"module 'onnxprune' has no attribute {name!r}")
    return getattr(importlib.import_module(f"onnxprune.commands.{name}"), name)
