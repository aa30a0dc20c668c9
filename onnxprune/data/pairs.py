"""Matching the image files of a model with several image inputs, such as a stereo pair's."""

import re
from collections.abc import Sequence
from pathlib import Path

from onnxprune.data.text import folded
from onnxprune.errors import InputError
from onnxprune.progress import log

Words = tuple[str, ...]


def paired(files: Sequence[Path], root: Path, inputs: Sequence[str]) -> dict[Path, list[Path]]:
    """By each file of the first input, those of the others, whose paths differ only in its name."""
    found: dict[str, dict[Words, Path]] = {name: {} for name in inputs}
    # So that the files of `image_next` do not go to `image`.
    names = sorted(((_words(name), name) for name in inputs), key=lambda each: -len(each[0]))
    for file in files:
        inside = file.relative_to(root) if file.is_relative_to(root) else file
        words = _words(str(inside.with_suffix("")))
        for own, name in names:
            if (rest := _without(words, own)) is not None:
                found[name][rest] = file
                break
    first, *others = found.values()
    pairs = {
        file: [each[key] for each in others]
        for key, file in first.items()
        if all(key in each for each in others)
    }
    if not pairs:
        raise no_pairs(inputs)
    if left := len(files) - len(inputs) * len(pairs):
        log.warning("%d images of %s are left out, as they have no partner.", left, root)
    return pairs


def no_pairs(inputs: Sequence[str]) -> InputError:
    example = " and ".join(f"{'_'.join(_words(name))}/001.png" for name in inputs)
    return InputError(
        f"The model takes {len(inputs)} images at once. Give a folder with a subfolder named after "
        f"each input, holding files such as {example}, or .npz files with an array for each input."
    )


def _words(text: str) -> Words:
    return tuple(re.findall(r"[^\W_]+", folded(text)))


def _without(words: Words, name: Words) -> Words | None:
    for start in range(len(words)):
        if words[start : start + len(name)] == name:
            return words[:start] + words[start + len(name) :]
    return None
