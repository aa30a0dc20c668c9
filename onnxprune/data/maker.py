"""Making items for one model out of files, images and arrays."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from onnxprune.data.arrays import array_items
from onnxprune.data.folders import is_array
from onnxprune.data.inputs import ImageInputs, image_inputs
from onnxprune.data.items import ImageItem, Item, LazyArray, LazyLabel, PairItem, no_label
from onnxprune.data.pairs import no_pairs
from onnxprune.data.storage import Spool, Stored, stored_arrays
from onnxprune.data.video import Frame
from onnxprune.errors import InputError
from onnxprune.graph.load import set_input_shapes
from onnxprune.graph.model import Model
from onnxprune.options.data import DataOptions


class ItemMaker:
    def __init__(self, model: Model, options: DataOptions) -> None:
        if model.assumed_inputs and options.input_shape:
            set_input_shapes(model, options.input_shapes())
        self.model, self.options, self.spool = model, options, Spool()
        # Arrays need no preprocessing, so it is chosen only when the first image turns up.
        self._each_input = functools.cache(lambda: image_inputs(model, options))

    def image_names(self) -> list[str]:
        return [each.image.name for each in self._each_input()]

    def inputs(self) -> ImageInputs:
        """For an image that comes alone."""
        only, *others = self._each_input()
        if others:
            raise no_pairs(self.image_names())
        return only

    def from_pair(self, name: str, files: Sequence[Path], find_label: LazyLabel) -> Item:
        pairs = zip(self._each_input(), files, strict=True)
        parts = [ImageItem(name=name, inputs=inputs, source=file) for inputs, file in pairs]
        folder = str(files[0].parent)
        return PairItem(name=name, path=files[0], folder=folder, find_label=find_label, parts=parts)

    def from_file(self, name: str, file: Path, find_label: LazyLabel) -> list[Item]:
        if not is_array(file):
            return [self.from_image(name, file, find_label)]
        return [
            replace(
                item,
                folder=str(file.parent),
                find_label=find_label if item.find_label is no_label else item.find_label,
            )
            for item in self.from_arrays(name, stored_arrays(file, self.spool))
        ]

    def from_image(self, name: str, source: Path | LazyArray, find_label: LazyLabel) -> Item:
        path = source if isinstance(source, Path) else None
        return ImageItem(
            name=name,
            path=path,
            folder=str(path.parent) if path else "",
            find_label=find_label,
            inputs=self.inputs(),
            source=source,
        )

    def from_frame(self, frame: Frame) -> Item:
        return ImageItem(
            name=f"{frame.video.name} at {frame.place}",
            folder=str(frame.video),
            inputs=self.inputs(),
            source=frame.image,
            owner=frame.folder,
        )

    def check_takes_frames(self) -> None:
        if self.inputs().channels > 3:
            raise InputError(
                "The model takes 4 channels, and a video has 3. Give PNG files that hold the "
                "fourth as their alpha channel, or .npy arrays."
            )

    def from_arrays(self, name: str, arrays: Mapping[str, Stored]) -> list[Item]:
        return array_items(name, arrays, self.model, self.options, self.inputs)
