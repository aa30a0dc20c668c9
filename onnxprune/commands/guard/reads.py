"""The files that a command reads: those that it is given, and all that they lead to."""

# ruff: noqa: PTH110, PTH111, PTH112, PTH113
# Unlike Path's methods, os.path's functions take any text, however long.

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from os.path import exists, expanduser, isdir, isfile
from pathlib import Path
from typing import Any

import onnx

from onnxprune.commands.pipeline.read import Pipeline, read_pipeline
from onnxprune.data.footprint import footprint
from onnxprune.data.text import word
from onnxprune.errors import InputError
from onnxprune.graph.read import external_files, read_proto
from onnxprune.options.base import flag

Given = Mapping[str, Any]

WRITTEN = ("output", "engine", "save_plan", "graph", "report")
POSITIONAL = ("model", "models", "pruned", "pipeline")
MODELS = ("model", "models", "pruned", "teacher", "larger_teacher", "against")
DATA = ("data", "val")
PROBES = ("probe", "latency_table")
PATH_OPTIONS = frozenset({*WRITTEN, *POSITIONAL, *MODELS, *DATA, *PROBES, "plan"})
# The arguments of a command line that did not parse. Any of them may be any of the above.
WORDS = "words"
PROBE_SUFFIXES = (".json", ".npz", ".bin", ".sh")
MOST_MODEL_BYTES = 2**31
CHANGE = re.compile(r"\.([^.=]+)=(.+)")


@dataclass(frozen=True)
class Read:
    path: Path
    role: str
    is_certain: bool = True
    """False for a file that only lies where the command looks."""
    is_data: bool = False


def reads_of(given: Given, follow: bool = True) -> Iterator[Read]:
    """With `follow`, also the weights, samples and labels that the named files lead to.

    Raises InputError at the end if a data.yaml or a pipeline could not be followed.
    """
    inputs = [(key, value) for key, value in given.items() if key not in WRITTEN]
    failure = None
    for key, value in inputs:
        role = "an argument" if key == WORDS else f"the {key}" if key in POSITIONAL else flag(key)
        paths = _named(key, value)
        yield from (Read(path, role) for path in paths if key in PATH_OPTIONS or isfile(path))
        try:
            for pipeline in map(read_pipeline, _pipelines(key, paths)):
                yield Read(pipeline.path, "the pipeline")
                inputs += _settings(pipeline, texts_in(given.get("set") or given.get(WORDS)))
        except InputError as error:
            failure = error
        try:
            yield from _behind(key, value, role) if follow else ()
        except InputError as error:
            failure = error
    if failure:
        raise failure


def texts_in(value: Any) -> list[str]:
    values = value if isinstance(value, list | tuple | set) else [value]
    # A sample may come paired with its label.
    values = [part for each in values for part in (each if isinstance(each, tuple) else [each])]
    # Memory-mapped arrays and Pillow's images know their file.
    values = [getattr(each, "filename", None) or each for each in values]
    return [os.fsdecode(each) for each in values if isinstance(each, str | os.PathLike)]


def paths_in(value: Any) -> list[Path]:
    return [Path(expanduser(text)) for text in texts_in(value)]


def _behind(key: str, value: Any, role: str) -> Iterator[Read]:
    paths = _named(key, value)
    if key in (*MODELS, WORDS):
        for source in [value] if isinstance(value, onnx.ModelProto) else paths:
            yield from (Read(path, f"weights of {role}") for path in _weights(source))
    if key in (*PROBES, WORDS):
        for folder in paths:
            with contextlib.suppress(OSError, ValueError):
                files = [path for path in folder.iterdir() if path.suffix in PROBE_SUFFIXES]
                yield from (Read(path, role, is_certain=False) for path in files)
    if key in (*DATA, WORDS):
        present = (path for path in paths if isfile(path) or isdir(path))
        for path in footprint(present):
            yield Read(path, f"data of {role}", is_certain=False, is_data=True)


def _named(key: str, value: Any) -> list[Path]:
    """A path may also be the tail of a value, as in yolov4:tiny.cfg, --val=coco or -oout.onnx."""
    if key in PATH_OPTIONS:
        return paths_in(value)
    starts = re.compile(r"^-[a-z]|[=:]")
    texts = texts_in(value)
    tails = [text[found.end() :] for text in texts for found in starts.finditer(text)]
    return paths_in(list(filter(None, texts + tails)))


def _pipelines(key: str, paths: list[Path]) -> list[Path]:
    if key == WORDS:
        return [path for path in paths if path.suffix == ".toml" and isfile(path)]
    # A pipe can be read only once, and that is left to the command.
    return [path for path in paths if key == "pipeline" and (isfile(path) or not exists(path))]


def _settings(pipeline: Pipeline, changes: list[str]) -> Iterator[tuple[str, Any]]:
    """Those of the file and of `--set`. Relative paths start at the file's folder."""
    tables = [pipeline.options, *(settings for _, settings in pipeline.steps)]
    for change in filter(None, map(CHANGE.search, changes)):
        tables.append({word(change[1]).replace(" ", "_"): change[2]})
    for key, value in (item for table in tables for item in table.items()):
        if key not in (*WRITTEN, *POSITIONAL, WORDS):
            beside = [pipeline.path.parent / path for path in paths_in(value)]
            yield key, beside if key in PATH_OPTIONS else value


def _weights(source: Path | onnx.ModelProto) -> set[Path]:
    if isinstance(source, onnx.ModelProto):
        return external_files(source.graph, Path())
    if isfile(source) and source.stat().st_size < MOST_MODEL_BYTES:
        with contextlib.suppress(InputError):
            return external_files(read_proto(source).graph, source.parent)
    return set()
