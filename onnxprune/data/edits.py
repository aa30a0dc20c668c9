"""Changes that make other views of an image."""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from onnxprune.data.images import Size
from onnxprune.data.placement import PADDING_GREY

SMALLEST_SIDE_SHARE = 0.6
LARGEST_COLOUR_CHANGE = 0.2
ENHANCERS = (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color)


@dataclass(frozen=True)
class Edit:
    """Crop to `kept` of each side at `anchor` (0 to 1), flip, then change the colours.

    Keeping more than 1 pads the image.
    """

    flip: bool
    kept: tuple[float, ...] = (1, 1)
    anchor: tuple[float, ...] = (0, 0)
    colour: tuple[float, ...] = ()

    @classmethod
    def random(cls, random: np.random.Generator, strength: float = 1.0) -> "Edit":
        kept = random.uniform(SMALLEST_SIDE_SHARE / strength, 1) * random.uniform(0.9, 1.1, 2)
        colour = 1 + random.uniform(-1, 1, len(ENHANCERS)) * LARGEST_COLOUR_CHANGE * strength
        parts = (kept.clip(max=1), random.random(2), colour)
        return cls(random.random() < 0.5, *(tuple(part.tolist()) for part in parts))

    def size(self, size: Size) -> Size:
        return max(1, round(size[0] * self.kept[0])), max(1, round(size[1] * self.kept[1]))

    def corner(self, size: Size) -> tuple[int, int]:
        """Where the edited image starts in one of `size`."""
        width, height = self.size(size)
        return round((size[0] - width) * self.anchor[0]), round((size[1] - height) * self.anchor[1])

    def boxes_before(self, boxes: np.ndarray, size: Size) -> np.ndarray:
        """Corners in the edited image, in the image of `size` that it was made from."""
        if self.flip:
            boxes = boxes[:, [2, 1, 0, 3]] * (-1, 1, -1, 1) + (self.size(size)[0], 0) * 2
        return np.asarray(boxes + self.corner(size) * 2)

    def apply(self, source: Image.Image) -> Image.Image:
        image = Image.new(source.mode, self.size(source.size), (PADDING_GREY,) * 4)
        left, top = self.corner(source.size)
        image.paste(source, (-left, -top))
        image = self._tinted(image) if self.colour else image
        return ImageOps.mirror(image) if self.flip else image

    def _tinted(self, image: Image.Image) -> Image.Image:
        """A fourth channel, such as depth, stays as it is."""
        if image.mode != "RGB":
            colours = self._tinted(image.convert("RGB")).split()
            return Image.merge(image.mode, [*colours, image.getchannel(3)])
        for enhancer, factor in zip(ENHANCERS, self.colour, strict=True):
            image = enhancer(image).enhance(factor)
        return image
