"""Batches of augmented samples. Each follows from the seed and its step alone."""

import math
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count, product

import numpy as np
from PIL import Image, ImageOps

from onnxprune.data.edits import Edit
from onnxprune.data.items import ImageItem, Item
from onnxprune.data.placement import PADDING_GREY
from onnxprune.evaluation.boxes import Detections, areas, joined
from onnxprune.graph.runtime import Feed
from onnxprune.prefetch import prefetched
from onnxprune.recovery.losses import NO_LABEL
from onnxprune.recovery.objects import KnownObjects

MOSAIC_SHARE = 0.75
MOSAIC_ZOOM = (0.6, 1.4)
BLEND_SHARE = 0.75
# Once each image has been seen this often, half of a classifier's views are distorted.
EPOCHS_TO_HALF_DISTORTED = 1
DISTORTED_STRENGTH, DISTORTED_MOSAIC_SHARE = 2.0, 0.25
TURNED_SHARE, MOST_DEGREES, RECOLOURED_SHARE = 0.5, 25, 0.25
# What a crop leaves of an object may or may not count as one. Of a faint one, it does not.
LEAST_VISIBLE, FAINT = 0.7, 0.15
DECODED_BYTES = 6e8


@dataclass(frozen=True)
class View:
    feed: Feed
    label: int = NO_LABEL
    objects: Detections | None = None
    """In the pixels of the input."""


Batch = list[View]


@dataclass(frozen=True)
class Views:
    items: Sequence[Item]
    size: int
    seed: int
    labelled: bool
    mosaics: bool
    """Whether a view may be tiled from four images, which leaves no padding to train on."""
    blends: bool
    """Whether a view may be a mix of two or distorted, lest a few images be learned by heart."""
    known: KnownObjects | None = None
    _pixels: dict[Item, np.ndarray] = field(default_factory=dict)

    def batch(self, step: int) -> Batch:
        random = np.random.default_rng([self.seed, 1, step])
        places = [divmod(step * self.size + row, len(self.items)) for row in range(self.size)]
        orders = {
            epoch: np.random.default_rng([self.seed, 0, epoch]).permutation(len(self.items))
            for epoch in {epoch for epoch, _ in places}
        }
        return [
            self._view(self.items[orders[epoch][place]], epoch, random) for epoch, place in places
        ]

    def stream(self, start: int, workers: int) -> Generator[Batch, None, None]:
        return prefetched(self.batch, count(start), workers)

    def label_of(self, item: Item) -> int:
        return item.label if self.labelled and isinstance(item.label, int) else NO_LABEL

    def plain(self, item: Item) -> View:
        objects = self._objects(item)
        if objects is not None and item.placement:
            objects = replace(objects, boxes=item.placement.to_input(objects.boxes))
        return View(item.feed(), self.label_of(item), objects)

    @property
    def _mirrors(self) -> bool:
        return not self.known or self.known.survive_mirroring

    def _objects(self, item: Item) -> Detections | None:
        return self.known.of(item) if self.known else None

    def _decoded(self, item: ImageItem) -> ImageItem:
        """A mosaic reads four images, so as many as there is room for stay in memory."""
        if (pixels := self._pixels.get(item)) is None:
            pixels = np.asarray(item.image())
            if (len(self._pixels) + 1) * pixels.nbytes <= DECODED_BYTES:
                self._pixels[item] = pixels
        return replace(item, source=lambda: pixels, edits=())

    def _view(self, item: Item, epoch: int, random: np.random.Generator) -> View:
        if not isinstance(item, ImageItem):
            return self.plain(item)
        is_distorted = self.blends and random.random() < epoch / (epoch + EPOCHS_TO_HALF_DISTORTED)
        mosaic_share = DISTORTED_MOSAIC_SHARE if is_distorted else MOSAIC_SHARE * self.mosaics
        if mosaic_share and random.random() < mosaic_share:
            return self._mosaic([item, *self._others(item, 3, random)], random)
        if self.blends:
            parts = [item, *self._others(item, int(random.random() < BLEND_SHARE), random)]
            images = [self._edited(part, is_distorted, random) for part in parts]
            if len(images) > 1:
                first, second = (ImageOps.fit(image, item.inputs.frame) for image in images)
                images = [Image.blend(first, second, random.random())]
            return View(item.inputs.feed(images[0]))
        edit = Edit.random(random)
        edit = replace(edit, flip=edit.flip and self._mirrors)
        seen, objects = self._decoded(item).edited(edit), self._objects(item)
        if objects is not None:
            size, corner = edit.size(item.placement.original), edit.corner(item.placement.original)
            place = seen.placement.to_input(np.array([0, 0, *size]))
            objects = _moved(objects, np.add(corner * 2, (0, 0, *size)), place, edit.flip)
        # A mirror image may be of another class: a left arrow, a letter.
        return View(seen.feed(), NO_LABEL if edit.flip else self.label_of(item), objects)

    def _others(self, item: ImageItem, count: int, random: np.random.Generator) -> list[ImageItem]:
        drawn = (self.items[index] for index in random.integers(len(self.items), size=count))
        return [other if isinstance(other, ImageItem) else item for other in drawn]

    def _edited(
        self, item: ImageItem, is_distorted: bool, random: np.random.Generator
    ) -> Image.Image:
        """It need not keep its class, since the teacher answers for whatever it shows."""
        edit = Edit.random(random, DISTORTED_STRENGTH if is_distorted else 1)
        image = self._decoded(item).edited(edit).image()
        if is_distorted and random.random() < TURNED_SHARE:
            degrees, grey = random.uniform(-MOST_DEGREES, MOST_DEGREES), (PADDING_GREY,) * 4
            image = image.rotate(degrees, Image.Resampling.BILINEAR, fillcolor=grey)
        if is_distorted and random.random() < RECOLOURED_SHARE:
            bands = image.split()
            image = Image.merge(
                image.mode, [*(bands[i] for i in random.permutation(3)), *bands[3:]]
            )
        return image

    def _mosaic(self, items: list[ImageItem], random: np.random.Generator) -> View:
        frame = items[0].inputs.frame
        canvas, found = Image.new(items[0].inputs.mode, frame), []
        seams = [max(1, round(side * random.uniform(0.3, 0.7))) for side in frame]
        spans = [((0, seam), (seam, side)) for seam, side in zip(seams, frame, strict=True)]
        for item, ((left, right), (top, bottom)) in zip(items, product(*spans), strict=True):
            image, tile = self._decoded(item).image(), np.array([right - left, bottom - top])
            zoom = math.exp(random.uniform(*np.log(MOSAIC_ZOOM)))
            window = tile / item.placement.scale / zoom
            window = np.minimum(window / max(1, *(window / image.size)), image.size)
            corner = random.random(2) * (image.size - window)
            crop, flip = (*corner, *corner + window), random.random() < 0.5 and self._mirrors
            piece = image.resize(tile.tolist(), Image.Resampling.BILINEAR, crop)
            canvas.paste(Edit(flip).apply(piece), (left, top))
            if (objects := self._objects(item)) is not None:
                place = np.array([left, top, right, bottom])
                found.append(_moved(objects, np.array(crop), place, flip))
        return View(items[0].inputs.feed(canvas), objects=joined(found) if found else None)


def _moved(objects: Detections, crop: np.ndarray, place: np.ndarray, flip: bool) -> Detections:
    """Those that are in `crop`, once that lies at `place`. Both are corners."""
    boxes = objects.boxes.clip(np.tile(crop[:2], 2), np.tile(crop[2:], 2))
    visible = areas(boxes) / np.maximum(areas(objects.boxes), 1e-6)
    shares = (boxes - np.tile(crop[:2], 2)) / np.tile(crop[2:] - crop[:2], 2)
    if flip:
        shares[:, [0, 2]] = 1 - shares[:, [2, 0]]
    boxes = np.tile(place[:2], 2) + shares * np.tile(place[2:] - place[:2], 2)
    is_whole = visible >= LEAST_VISIBLE
    is_doubted = (visible > 0) & ((objects.scores > FAINT) | (objects.scores == 0))
    return Detections(boxes, objects.scores * is_whole, objects.classes)[is_whole | is_doubted]
