"""Items from Python objects: lists, generators, data sets and loaders."""

import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from onnxprune.data.arrays import check_numeric
from onnxprune.data.images import upright
from onnxprune.data.items import Item, no_label
from onnxprune.data.maker import ItemMaker
from onnxprune.data.split import evenly_spaced
from onnxprune.data.storage import Stored
from onnxprune.errors import InputError, one_line
from onnxprune.progress import log

MOST_FROM_A_STREAM = 2048


def iterable_items(source: Any, maker: ItemMaker, enough: int | None) -> list[Item]:
    """All of a list. Of anything else `enough`, set aside on disk to be read many times."""
    if isinstance(source, Mapping | Image.Image) or hasattr(source, "__array__"):
        source = [source]
    in_memory = isinstance(source, Sequence)
    most = None if in_memory else enough
    if enough is None and not isinstance(source, Sized):
        most = MOST_FROM_A_STREAM
    made = (
        _items(f"sample {i}", given, maker, in_memory) for i, given in _numbered(source, enough)
    )
    items = list(itertools.islice(itertools.chain.from_iterable(made), most))
    if not items:
        raise InputError("The iterable gave no samples. If it is a generator, make a new one.")
    if enough is None and len(items) == most:
        log.warning("Using the first %d samples of the iterable. Set samples for more.", most)
    return items


def _numbered(source: Any, enough: int | None) -> Iterator[tuple[int, Any]]:
    if isinstance(source, Iterable):
        return enumerate(source)
    # A map-style data set is often sorted by class, so its first entries would not do.
    if hasattr(source, "__len__") and hasattr(source, "__getitem__"):
        return ((index, source[index]) for index in evenly_spaced(range(len(source)), enough))
    raise InputError(
        f"The data is of type {type(source).__name__}. Give a path or an iterable of samples."
    )


def _items(name: str, given: Any, maker: ItemMaker, in_memory: bool) -> list[Item]:
    label, keep = None, Stored.of if in_memory else maker.spool.keep
    is_pair = isinstance(given, tuple | list) and len(given) == 2
    if is_pair and not isinstance(given[0], int | float | list | tuple):
        given, label = given
    find_label = no_label if label is None else functools.partial(_class_of, label)
    if isinstance(given, str | os.PathLike):
        return maker.from_file(os.fspath(given), Path(given), find_label)
    if isinstance(given, Image.Image):
        mode = maker.inputs().mode
        pixels: Callable[[], np.ndarray] = functools.partial(_array, name, given, mode)
        return [maker.from_image(name, pixels if in_memory else keep(pixels()).read, find_label)]
    named = dict(given) if isinstance(given, Mapping) else {"": given}
    arrays = {key: _array(name, value) for key, value in named.items()}
    for key in arrays.keys() & {"", *maker.model.input_shapes}:
        check_numeric(name, arrays[key].dtype)
    if hasattr(label, "__array__") or isinstance(label, int):
        arrays["labels"] = _array(name, label)
    usable = {key: array for key, array in arrays.items() if array.dtype.kind in "fiub"}
    return maker.from_arrays(name, {key: keep(array) for key, array in usable.items()})


def _class_of(label: Any) -> int | None:
    return int(label) if isinstance(label, int | np.integer) else None


def _array(name: str, value: Any, mode: str = "RGB") -> np.ndarray:
    try:
        return np.asarray(upright(value, mode) if isinstance(value, Image.Image) else value)
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        raise InputError(
            f"Cannot read {name}: {one_line(error)}. Give arrays, dicts of them, images or paths."
        ) from error
