"""Options that say where the data is and how images become model inputs."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from onnxprune.options.base import POSITIVE, Check, StrPath, option
from onnxprune.options.shared import ShapeOptions

DataSource = StrPath | Iterable[Any]

PRESET_NAMES = ("imagenet", "keras", "yolo", "yolo-cls", "yolox", "yolov4", "rtdetr", "detr", "raw")
RESIZE_MODES = ("stretch", "crop", "fill", "letterbox", "letterbox-top-left")


def _number(text: str) -> float:
    try:
        return float(Fraction(text) if "/" in text else text)
    except ZeroDivisionError as error:
        raise ValueError(text) from error


def _numbers(text: str) -> list[float]:
    return [_number(part) for part in text.strip("[]() ").replace(",", " ").split()]


def _per_channel(above: float, wanted: str) -> Check:
    def holds(given: Any) -> bool:
        values = list(given) if isinstance(given, Iterable) else [given]
        return len(values) in (1, 3, 4) and all(above < value < math.inf for value in values)

    return holds, wanted


@dataclass(kw_only=True)
class DataOptions(ShapeOptions):
    data: DataSource | None = option(
        "a video, a folder of images, videos or .npy/.npz arrays, one such file, or a data.yaml",
        "PATH",
    )
    val: DataSource | None = option("data to score on, with its labels if it has any", "PATH")
    preprocess: str | None = option("how images become model inputs", choices=PRESET_NAMES)
    mean: float | Sequence[float] | None = option(
        "subtracted after --scale, in the model's channel order",
        "A,B,C",
        parse=_numbers,
        check=_per_channel(
            -math.inf, "one number, or one for each channel, such as 0.485,0.456,0.406"
        ),
    )
    std: float | Sequence[float] | None = option(
        "divides after --mean",
        "A,B,C",
        parse=_numbers,
        check=_per_channel(
            0, "one number above 0, or one for each channel, such as 0.229,0.224,0.225"
        ),
    )
    scale: float | None = option(
        "multiplies the 0-255 pixels, such as 1/255", "F", parse=_number, check=POSITIVE
    )
    channel_order: str | None = option(
        "order of the colours", parse=str.lower, choices=("rgb", "bgr")
    )
    resize: str | None = option("how an image is fitted to the input", choices=RESIZE_MODES)
    task: str | None = option("what the outputs mean, where shapes do not tell", "NAME")
    samples: int | None = option(
        "use at most this many images or arrays",
        "N",
        parse=int,
        check=(lambda n: isinstance(n, int) and n > 0, "a whole number above 0"),
    )
