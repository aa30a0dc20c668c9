"""From a path or an iterable to its items, none of them read yet."""

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from onnxprune.data.annotations import Label
from onnxprune.data.dataset import is_dataset, listed_images, read_dataset
from onnxprune.data.duplicates import distinct
from onnxprune.data.folders import data_files, in_order, is_array, is_image, is_video, without_dots
from onnxprune.data.items import Item, no_label
from onnxprune.data.iterables import iterable_items
from onnxprune.data.labels.base import Context, Labels
from onnxprune.data.labels.find import LABEL_FILES, find_labels
from onnxprune.data.maker import ItemMaker
from onnxprune.data.pairs import paired
from onnxprune.data.split import evenly_spaced
from onnxprune.data.video import frames_of
from onnxprune.errors import InputError
from onnxprune.graph.model import Model
from onnxprune.options.data import DataOptions, DataSource
from onnxprune.progress import log

FILES_PER_SAMPLE = 8
FEWEST_FILES = 10_000
TASKS_WITHOUT_LABELS = ("features", "image")

Partners = dict[Path, list[Path]]


@dataclass(frozen=True)
class Source:
    """`labels` are searched for on first use, since calibration can do without them."""

    name: str
    items: list[Item]
    labels: Callable[[], Labels | None] = no_label
    files: dict[Item, Path] = field(default_factory=dict)


class Reader:
    def __init__(self, model: Model, options: DataOptions) -> None:
        self._model, self._options, self._maker = model, options, ItemMaker(model, options)

    def read(self, source: DataSource, split: str, enough: int | None) -> Source:
        """At least `enough` items, if there are that many. Faulty labels stop only "val"."""
        if isinstance(source, str | os.PathLike):
            path = without_dots(Path(source).expanduser())
            if not path.exists():
                raise InputError(f"{path} does not exist. Check the path of the data.")
            if path.is_file() and path.suffix.lower() in LABEL_FILES:
                return self._named_in(path)
            name, context = str(path), self._context(path, split)
        elif files := _as_paths(source):
            name, context = "The list", Context(_common_folder(files), files, self._model)
        else:
            return Source("The iterable", iterable_items(source, self._maker, enough))
        if context.files and all(map(is_video, context.files)):
            return self._filmed(name, context, enough)
        context, partners = self._paired(context)
        if split != "val" and enough:
            most = max(FEWEST_FILES, FILES_PER_SAMPLE * enough)
            context = replace(context, files=evenly_spaced(context.files, most))
        labels = functools.cache(lambda: self._labels(context, split))
        return self._source(name, context, labels, partners)

    def _paired(self, context: Context) -> tuple[Context, Partners]:
        """For a model with several image inputs, the first one's files stand for their pairs."""
        has_images = any(map(is_image, context.files))
        if not has_images or len(inputs := self._maker.image_names()) == 1:
            return context, {}
        partners = paired(context.files, context.root, inputs)
        return replace(context, files=list(partners)), partners

    def _filmed(self, name: str, context: Context, enough: int | None) -> Source:
        """Of frames that are all but the same, as when nothing happens, only the first counts."""
        self._maker.check_takes_frames()
        frames = frames_of(context.files, enough)
        items = [self._maker.from_frame(frame) for frame in frames]
        files = {items[index]: frames[index].video for index in distinct(items)}
        log.info("Of %d frames taken from %s, %d are distinct.", len(frames), name, len(files))
        return Source(name, list(files), files=files)

    def _context(self, path: Path, split: str) -> Context:
        if not is_dataset(path):
            return Context(path if path.is_dir() else path.parent, _files(path), self._model)
        dataset = read_dataset(path)
        places = dataset.places(split)
        files = list(dict.fromkeys(file for place in places for file in _files(place)))
        return Context(_common_folder(places), files, self._model, dataset.names, dataset.settings)

    def _labels(self, context: Context, split: str) -> Labels | None:
        try:
            return None if self._options.task in TASKS_WITHOUT_LABELS else find_labels(context)
        except InputError as error:
            if split == "val":
                raise
            log.warning("Going on without the labels of the calibration data. %s", error)
            return None

    def _named_in(self, path: Path) -> Source:
        """The images that a CSV or COCO file names: in its folder, or else beside that folder."""
        root = path.absolute().parent
        if not (files := data_files(root)) and root.name.lower() in ("annotations", "labels"):
            root, files = root.parent, data_files(root.parent)
        context, partners = self._paired(Context(root, files, self._model))
        labels = LABEL_FILES[path.suffix.lower()](path, context)
        context = replace(context, files=list(filter(labels.covers, context.files)))
        return self._source(str(path), context, lambda: labels, partners)

    def _source(
        self, name: str, context: Context, labels: Callable[[], Labels | None], partners: Partners
    ) -> Source:
        def label_of(file: Path) -> Label | None:
            found = labels()
            return found.read(file) if found and found.covers(file) else None

        files: dict[Item, Path] = {}
        for file in context.files:
            inside = file.is_relative_to(context.root)
            title = file.relative_to(context.root).as_posix() if inside else file.name
            find_label = functools.partial(label_of, file)
            if partners:
                items = [self._maker.from_pair(title, [file, *partners[file]], find_label)]
            else:
                items = self._maker.from_file(title, file, find_label)
            files |= dict.fromkeys(items, file)
        if not files:
            raise InputError(
                f"{name} holds no images, videos or .npy or .npz samples. Give a folder that does."
            )
        return Source(name, list(files), labels, files)


def _as_paths(source: DataSource) -> list[Path]:
    if isinstance(source, Sequence) and all(isinstance(e, str | os.PathLike) for e in source):
        return [without_dots(Path(element)).absolute() for element in source]
    return []


def _common_folder(paths: Sequence[Path]) -> Path:
    common = Path(os.path.commonpath(paths))
    return common if common.is_dir() else common.parent


def _files(path: Path) -> list[Path]:
    if path.is_dir():
        return data_files(path, warns=True)
    if is_image(path) or is_video(path) or is_array(path):
        return [path]
    if path.suffix.lower() == ".txt":
        return in_order(set(listed_images(path)))
    raise InputError(
        f"{path} is not data that can be read. Give a folder of images, a video, "
        "a .npy or .npz file, or a data.yaml."
    )
