"""One image, one pair of images or one set of arrays, read only when asked for."""

import abc
import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image

from onnxprune.data.annotations import Label
from onnxprune.data.edits import Edit
from onnxprune.data.images import Size, check_channels, image_size, opened, read_image, upright
from onnxprune.data.inputs import ImageInputs
from onnxprune.data.placement import Placement
from onnxprune.errors import InputError
from onnxprune.graph.model import Port
from onnxprune.graph.runtime import Feed

LazyArray = Callable[[], np.ndarray]
LazyLabel = Callable[[], Label | None]

# Fine enough that a distant person fills a cell, but a cell has to average noise over some pixels.
MOST_CELLS, FEWEST_CELLS, CELL_PIXELS = 48, 16, 8


def no_label() -> None:
    return None


@dataclass(frozen=True, eq=False, kw_only=True)
class Item(abc.ABC):
    name: str
    path: Path | None = None
    """The file of an image; None for arrays and for images given in memory."""
    folder: str = ""
    """Items of one folder may be frames of one video, or examples of one class."""
    find_label: LazyLabel = no_label

    @functools.cached_property
    def label(self) -> Label | None:
        return self.find_label()

    @property
    def placement(self) -> Placement | None:
        """Where the image lies in the input; None for arrays."""
        return None

    @functools.cached_property
    def digest(self) -> bytes:
        """A hash of the content and of all that is done to it."""
        return hashlib.sha256(b"".join(self._content())).digest()

    @functools.cached_property
    def thumbnail(self) -> np.ndarray:
        """The mean brightness in a grid of an image's cells. For other data, a hash as a vector."""
        return self._thumbnail()

    @abc.abstractmethod
    def _thumbnail(self) -> np.ndarray: ...

    @abc.abstractmethod
    def feed(self) -> Feed: ...

    @abc.abstractmethod
    def check(self) -> None:
        """Raise now what can cheaply be known to fail later."""

    @abc.abstractmethod
    def _content(self) -> list[bytes]: ...


@dataclass(frozen=True, eq=False, kw_only=True)
class ImageItem(Item):
    inputs: ImageInputs
    source: Path | LazyArray
    edits: tuple[Edit, ...] = ()
    owner: object = None
    """What keeps a temporary `source` from being deleted."""

    def image(self) -> Image.Image:
        """Upright, at its own size, and in the `mode` of its inputs."""
        source, mode = self.source, self.inputs.mode
        if isinstance(source, Path):
            image = read_image(source, mode=mode)
        else:
            image = upright(Image.fromarray(source()), mode)
        for edit in self.edits:
            image = edit.apply(image)
        return image

    @functools.cached_property
    def placement(self) -> Placement:
        source = self.source
        size = image_size(source) if isinstance(source, Path) else source().shape[1::-1]
        for edit in self.edits:
            size = edit.size(size)
        return self.inputs.placement(size)

    def edited(self, edit: Edit) -> "ImageItem":
        return replace(self, edits=(*self.edits, edit), find_label=no_label)

    def feed(self) -> Feed:
        return self.inputs.feed(self.image())

    def check(self) -> None:
        if isinstance(self.source, Path):
            with opened(self.source) as image:
                check_channels(image, self.inputs.mode)

    def _thumbnail(self) -> np.ndarray:
        source = self.source
        image = (
            read_image(source, (MOST_CELLS * 4,) * 2) if isinstance(source, Path) else self.image()
        )
        return _cells(image.convert("L"), self.placement.original)

    def _content(self) -> list[bytes]:
        steps = repr((self.inputs, self.edits)).encode()
        if isinstance(self.source, Path):
            self.check()
            return [steps, self.source.read_bytes()]
        pixels = self.source()
        return [steps, repr(pixels.shape).encode(), pixels.tobytes()]


@dataclass(frozen=True, eq=False, kw_only=True)
class PairItem(Item):
    """An image for each of several inputs. A mirror or a crop could spoil what relates them."""

    parts: Sequence[ImageItem]

    @property
    def placement(self) -> Placement:
        return self.parts[0].placement

    def feed(self) -> Feed:
        return {name: values for part in self.parts for name, values in part.feed().items()}

    def check(self) -> None:
        for part in self.parts:
            part.check()

    def _thumbnail(self) -> np.ndarray:
        return np.hstack([part.thumbnail for part in self.parts])

    def _content(self) -> list[bytes]:
        return [part.digest for part in self.parts]


@dataclass(frozen=True, eq=False, kw_only=True)
class ArrayItem(Item):
    ports: Sequence[Port]
    arrays: Mapping[str, LazyArray]

    def feed(self) -> Feed:
        return {port.name: self._read(port) for port in self.ports}

    def check(self) -> None:
        self.feed()

    def _thumbnail(self) -> np.ndarray:
        values, *others = (np.squeeze(array) for array in self.feed().values())
        planes = values[None] if values.ndim != 3 else values.swapaxes(0, np.argmin(values.shape))
        is_large = min(planes.shape[1:], default=0) >= FEWEST_CELLS
        if others or planes.ndim != 3 or len(planes) > 4 or not is_large:
            return np.frombuffer(self.digest, np.uint8)
        grey = Image.fromarray(planes.mean(axis=0, dtype=np.float32))
        return _cells(grey, grey.size)

    def _read(self, port: Port) -> np.ndarray:
        given = self.arrays[port.name]().reshape(port.shape)
        with np.errstate(all="ignore"):
            values = np.array(given, port.dtype, order="C")
        if not np.isfinite(values if port.dtype.kind == "f" else given).all():
            raise InputError(
                f"{self.name} holds NaN or infinity for input {port.name!r}. Mend or remove it."
            )
        if port.dtype.kind != "f" and (values != given).any():
            raise InputError(
                f"{self.name} holds values that do not fit input {port.name!r}, which takes "
                f"{port.dtype}. Save what the model really receives."
            )
        return values

    def _content(self) -> list[bytes]:
        return [repr(self.ports).encode(), *(array.tobytes() for array in self.feed().values())]


def _cells(grey: Image.Image, size: Size) -> np.ndarray:
    cells = [min(max(side // CELL_PIXELS, FEWEST_CELLS), MOST_CELLS) for side in size]
    means = grey.resize((cells[0], cells[1]), Image.Resampling.BOX)
    return np.asarray(means.resize((MOST_CELLS, MOST_CELLS), Image.Resampling.NEAREST))
