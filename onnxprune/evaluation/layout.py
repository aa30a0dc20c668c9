"""What a model is for, and where in its outputs each part of the answer lies."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import scipy

Role = Literal["objectness", "classes", "box", "other"]
Encoding = Literal[
    "probability", "logit", "softmax", "softmax-logit", "centre-size", "corners", "grid", "plain"
]

DETECTORS = ("yolov4", "yolov5", "yolov8", "yolov10", "yolox", "rtdetr", "detr")
TASKS = ("classification", "segmentation", "image", "features", *DETECTORS)


@dataclass(frozen=True)
class Field:
    """Positions `start` to `stop` along `axis` of an output, the batch being axis 0.

    `probability` and `logit` are independent scores after and before a sigmoid, and `softmax` and
    `softmax-logit` competing ones. `grid` is an offset from a cell and a log size. Classes that
    are `plain` are indices, and their output may lack the axis.
    """

    output: str
    axis: int
    start: int
    stop: int
    role: Role
    encoding: Encoding

    def read(self, values: np.ndarray) -> np.ndarray:
        """A view of this field in its batched output, with its positions on the last axis."""
        if self.axis == values.ndim:
            return values[..., None]
        return np.moveaxis(values, self.axis, -1)[..., self.start : self.stop]

    def probabilities(self, values: np.ndarray) -> np.ndarray:
        """What `read` returned, or some of its rows, as probabilities."""
        if self.encoding == "logit":
            return scipy.special.expit(values)
        return (
            scipy.special.softmax(values, axis=-1) if self.encoding == "softmax-logit" else values
        )


@dataclass(frozen=True)
class Anchor:
    """One anchor of a raw head: its size in input pixels, and darknet's `scale_x_y`."""

    width: float
    height: float
    reach: float


@dataclass(frozen=True)
class Task:
    name: str
    parts: tuple[Field, ...] = ()
    class_names: tuple[str, ...] = ()
    """One for each column of the class scores; the index as text where the model has no names."""
    size: tuple[int, int] = (1, 1)
    """Height and width of the input image."""
    boxes_in_pixels: bool = False
    """Otherwise boxes are in shares of the input's sides."""
    background: int | None = None
    """The column of a detector's class scores that means no object."""
    anchors: tuple[Anchor, ...] = ()
    """One for each box field of raw heads."""

    @property
    def kind(self) -> str:
        return "detection" if self.name in DETECTORS else self.name

    @property
    def takes_names_from_data(self) -> bool:
        """DETR does not, since it numbers its classes by COCO's ids, gaps included."""
        return self.name != "detr" and all(name.isdecimal() for name in self.class_names)

    @property
    def rows_move(self) -> bool:
        """Whether a TopK orders the rows, so that two models' outputs differ row by row."""
        return self.name in ("yolov10", "rtdetr")

    def fields(self, role: Role | None = None) -> list[Field]:
        """An output with no field is plain. The nth fields of each role belong together."""
        return [part for part in self.parts if role in (None, part.role)]


def are_probabilities(values: np.ndarray) -> bool:
    return bool(values.size and values.min() >= 0 and values.max() <= 1.001)


def sum_to_one(values: np.ndarray, axis: int = -1) -> bool:
    return are_probabilities(values) and bool(np.allclose(values.sum(axis), 1, atol=0.02))
