"""The model's inputs: their batch, their open sizes, and how an image fills them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from onnxprune.data.images import FOUR_CHANNELS, Size
from onnxprune.data.placement import PADDING_GREY, Placement, place
from onnxprune.data.preprocess import Preprocessing, choose_preprocessing
from onnxprune.errors import InputError
from onnxprune.graph.load import set_input_shapes
from onnxprune.graph.model import Model, Port
from onnxprune.graph.runtime import Feed
from onnxprune.options.data import DataOptions

Shape = tuple[int, ...]
CHANNEL_COUNTS = (1, 3, 4)


def batch_size(model: Model) -> int:
    """How many items one run takes: 1 unless all inputs begin with the same batch axis."""
    shapes = list(model.input_shapes.values())
    if len({shape[:1] for shape in shapes}) != 1 or max(map(len, shapes)) < 2:
        return 1
    is_bare_image = len(shapes[0]) == 3 and 3 in shapes[0][::2] and sorted(shapes[0])[1] > 8
    return 1 if is_bare_image else shapes[0][0]


def item_ports(model: Model) -> list[Port]:
    """The inputs with the shape and type that one item has in a feed."""
    batched = batch_size(model) > 1
    return [
        Port(
            port.name,
            np.dtype(np.float32) if port.dtype.kind == "f" else port.dtype,
            port.declared,
            (1, *port.shape[1:]) if batched else port.shape,
        )
        for port in model.inputs
    ]


def settle_shapes(model: Model, told: Mapping[str, Shape]) -> None:
    """Give the inputs whose size was only assumed the size that the data tells."""
    for port in model.inputs:
        if port.name in model.assumed_inputs and port.name not in told:
            raise InputError(
                f"Input {port.name!r} is {list(port.declared)} and the data does not tell its "
                f"size. Give it, as in --input-shape {port.name}={','.join(map(str, port.shape))}."
            )
    if model.assumed_inputs:
        set_input_shapes(model, model.input_shapes | {n: told[n] for n in model.assumed_inputs})


@dataclass(frozen=True)
class ImageInputs:
    """Turns an image into the feed of one item, or into its part of a pair's."""

    preprocessing: Preprocessing
    image: Port
    extras: tuple[Port, ...]

    @property
    def frame(self) -> Size:
        _, rows, columns = _axes(self.image.shape)
        return self.image.shape[columns], self.image.shape[rows]

    @property
    def channels(self) -> int:
        return self.image.shape[_axes(self.image.shape)[0]]

    @property
    def mode(self) -> str:
        """In which images are read for it."""
        return FOUR_CHANNELS if self.channels == 4 else "RGB"

    def placement(self, original: Size) -> Placement:
        return place(original, self.frame, self.preprocessing.resize)

    def feed(self, image: Image.Image) -> Feed:
        placement = self.placement(image.size)
        fitted = placement.apply(image, self.preprocessing.resample, (PADDING_GREY,) * 4)
        extras = {port.name: _extra(port, placement).astype(port.dtype) for port in self.extras}
        return {self.image.name: self._tensor(fitted), **extras}

    def _tensor(self, image: Image.Image) -> np.ndarray:
        steps, axis = self.preprocessing, _axes(self.image.shape)[0]
        grey = self.channels == 1
        planes = np.atleast_3d(np.asarray(image.convert("L") if grey else image)).transpose(2, 0, 1)
        if steps.channel_order == "bgr" and not grey:
            planes = planes[[2, 1, 0, 3][: self.channels]]
        if self.image.dtype != np.uint8:
            mean, std = (self._by_channel(values) for values in (steps.mean, steps.std))
            planes = planes.astype(np.float32, order="C")
            planes /= np.float32(1 / steps.scale)
            planes -= mean
            planes /= std
        return np.ascontiguousarray(np.moveaxis(planes, 0, axis)).reshape(self.image.shape)

    def _by_channel(self, values: tuple[float, ...]) -> np.ndarray:
        """Grey, and a channel that the values leave out, get their mean."""
        own = () if self.channels == 1 else values
        filled = (*own, *[np.mean(values)] * self.channels)[: self.channels]
        return np.array(filled, np.float32).reshape(-1, 1, 1)


def image_inputs(model: Model, options: DataOptions) -> list[ImageInputs]:
    """One for each input that takes an image. Chooses the preprocessing, and settles open sizes."""
    images = _image_ports(model)
    extras = [port for port in model.inputs if port not in images]
    for port in extras:
        if not (_is_pixel_mask(port) or _is_size(port)):
            raise InputError(
                f"Images cannot fill the model's input {port.name!r}. "
                "Give .npz files with one array for each input, under its name."
            )
    preprocessing = choose_preprocessing(model, options, takes_bytes=images[0].dtype == np.uint8)
    _check_counts(preprocessing, images)
    told = {port.name: port.shape for port in extras if _is_size(port)}
    for image in images:
        if image.name not in model.assumed_inputs:
            told[image.name] = image.shape
        elif preprocessing.usual_side:
            shape = list(image.shape)
            for axis in _axes(image.shape)[1:]:
                if not isinstance(image.declared[axis], int):
                    shape[axis] = preprocessing.usual_side
            told[image.name] = tuple(shape)
    first = told.get(images[0].name, images[0].shape)
    for port in filter(_is_pixel_mask, extras):
        told[port.name] = (*port.shape[:-2], *(first[axis] for axis in _axes(first)[1:]))
    settle_shapes(model, told)
    ports = {port.name: port for port in item_ports(model)}
    own, *others = (ports.pop(image.name) for image in images)
    partners = [ImageInputs(preprocessing, port, ()) for port in others]
    return [ImageInputs(preprocessing, own, tuple(ports.values())), *partners]


def _check_counts(steps: Preprocessing, images: Sequence[Port]) -> None:
    most = max(3, *(port.shape[_axes(port.shape)[0]] for port in images))
    if images[0].dtype != np.uint8 and {len(steps.mean), len(steps.std)} - {1, most}:
        raise InputError(
            f"The preprocessing ({steps}) does not fit images of {most} channels. "
            f"Give --mean and --std one value or {most}."
        )


def _axes(shape: Shape) -> tuple[int, int, int]:
    """The channel, row and column axes, counted from the end."""
    return (-3, -2, -1) if shape[-3] in CHANNEL_COUNTS else (-1, -3, -2)


def _image_ports(model: Model) -> list[Port]:
    found = [
        port
        for port in model.inputs
        if len(port.shape) in (3, 4)
        and port.shape[_axes(port.shape)[0]] in CHANNEL_COUNTS
        and (port.dtype.kind == "f" or port.dtype == np.uint8)
    ]
    if not found:
        named = ", ".join(f"{port.name} {port.dtype}{list(port.shape)}" for port in model.inputs)
        raise InputError(
            f"No input of the model takes an image of 1, 3 or 4 channels ({named}). "
            "Give .npy or .npz arrays instead."
        )
    first = min(found, key=_is_pixel_mask)
    partners = (port for port in found if port is not first and not _is_pixel_mask(port))
    return [first, *(port for port in partners if len(port.shape) == len(first.shape))]


def _is_pixel_mask(port: Port) -> bool:
    return "mask" in port.name.lower() and len(port.shape) == 3


def _is_size(port: Port) -> bool:
    named = any(word in port.name.lower() for word in ("size", "shape", "scale_factor"))
    return named and port.shape[-1:] == (2,) and len(port.shape) <= 2


def _extra(port: Port, placement: Placement) -> np.ndarray:
    """Sizes are those of the input, so that every model's boxes come out in the input's pixels."""
    name = port.name.lower()
    if _is_pixel_mask(port):
        covered = Image.fromarray(placement.mask_to_input(np.ones((1, 1)), fill=0))
        return np.asarray(covered.resize(port.shape[:0:-1], Image.Resampling.NEAREST))[None]
    if "scale_factor" in name:
        return np.ones(port.shape)
    width_first = "target_size" in name
    return np.broadcast_to(placement.frame[:: 1 if width_first else -1], port.shape)
