"""Decoding image files, upright and as 8-bit RGB, or with a fourth channel."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from onnxprune.errors import InputError, one_line

Size = tuple[int, int]
"""Width, then height."""

SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)
# Pillow would take the fourth channel of RGBA for opacity, and mix it into the colours on resizing.
FOUR_CHANNELS = "RGBX"


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        cause = one_line(error)
        if isinstance(error, Image.UnidentifiedImageError):
            cause = "it is corrupt or not an image"
        raise InputError(f"Cannot read the image {path}: {cause}. Replace or remove it.") from error


def read_image(path: Path, enough: Size | None = None, mode: str = "RGB") -> Image.Image:
    """With a size that is `enough`, a JPEG is decoded smaller, which is far faster."""
    with opened(path) as image:
        if enough:
            image.draft("RGB", enough)
        return upright(image, mode)


def check_channels(image: Image.Image, mode: str) -> None:
    if mode == FOUR_CHANNELS and image.mode not in ("RGBA", FOUR_CHANNELS):
        name = getattr(image, "filename", None) or "an image"
        raise InputError(
            f"The model takes 4 channels, and {name} is {image.mode}. Give PNG files that hold "
            "the fourth as their alpha channel, or .npy arrays."
        )


def upright(image: Image.Image, mode: str = "RGB") -> Image.Image:
    check_channels(image, mode)
    image = ImageOps.exif_transpose(image)
    if mode == FOUR_CHANNELS:
        return Image.merge(mode, image.split())
    if image.mode == "F":
        raise ValueError("its pixels are floats of unknown range")
    # Pillow clips 16-bit grey to 255 where it should scale it.
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.mode == "P":
        image = image.convert("RGBA")
    return image if image.mode == "RGB" else image.convert("RGB")


def image_size(path: Path) -> Size:
    """The size of `read_image(path)`, mostly from the header alone."""
    with opened(path) as image:
        if image.getexif().get(ExifTags.Base.Orientation) not in SIDEWAYS_ORIENTATIONS:
            return image.size
        # Pillow turns a TIFF by itself, at a moment that depends on its version.
        return upright(image).size if image.format == "TIFF" else (image.height, image.width)


def has_16_bits(path: Path) -> bool:
    with opened(path) as image:
        # Pillow calls 16-bit colour plain RGB, and only its decoder's arguments tell.
        tiles = getattr(image, "tile", ())
        return image.mode.startswith("I") or any(";16" in str(tile[3]) for tile in tiles)


def read_mask(path: Path) -> np.ndarray:
    with opened(path) as image:
        pixels = np.asarray(ImageOps.exif_transpose(image)).astype(np.int32)
        colours = 3 if image.mode in ("RGB", "RGBA") else 1
    if pixels.ndim == 2:
        return pixels
    if (pixels[..., :colours] != pixels[..., :1]).any():
        raise InputError(
            f"The mask {path} holds colours, not class numbers. Save it as a grey or palette PNG."
        )
    return pixels[..., 0]
