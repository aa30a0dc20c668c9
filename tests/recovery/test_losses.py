import math

import pytest

pytest.importorskip("torch")

import torch

from onnxprune.evaluation.layout import Field, Task
from onnxprune.recovery.features import Tap
from onnxprune.recovery.losses import NO_LABEL, TaskLoss

DETECTOR = Task(
    "yolov5",
    (
        Field("y", 2, 0, 4, "box", "centre-size"),
        Field("y", 2, 4, 5, "objectness", "probability"),
        Field("y", 2, 5, 7, "classes", "probability"),
    ),
    ("a", "b"),
)
OBJECT, BACKGROUND = [50, 50, 20, 20, 0.9, 0.9, 0.1], [10, 10, 20, 20, 1e-4, 0.5, 0.5]


def classifier(encoding):
    return Task("classification", (Field("y", 1, 0, 3, "classes", encoding),), ("a", "b", "c"))


def detection_loss(row, column, value, **settings):
    theirs = torch.tensor([[OBJECT, BACKGROUND]])
    mine = theirs.clone()
    mine[0, row, column] = value
    return float(TaskLoss(DETECTOR, ["y"], **settings)({"y": mine}, {"y": theirs}))


def test_boxes_and_classes_count_only_where_there_is_an_object():
    assert detection_loss(0, 0, 50) == 0
    assert detection_loss(0, 0, 55) > 1000 * detection_loss(1, 0, 15) > 0
    assert detection_loss(0, 6, 0.9) > 1000 * detection_loss(1, 6, 0.9) > 0


def test_a_false_alarm_counts():
    assert detection_loss(1, 4, 0.5) == pytest.approx(math.log(2) / math.sqrt(1.81), rel=0.01)


@pytest.mark.parametrize(("column", "value"), [(0, 55), (4, 0.2), (5, 0.6)])
def test_an_object_of_a_rare_class_counts_for_more(column, value):
    rare, common = (detection_loss(0, column, value, class_weights=w) for w in ([4, 1], [1, 4]))
    assert rare > 2 * common


def test_unwanted_classes_do_not_count():
    assert detection_loss(0, 6, 0.9, classes=[0]) == 0


def test_probabilities_give_the_same_loss_as_their_logits():
    mine, theirs = torch.tensor([[1.0, 0, -2]]), torch.tensor([[0.0, 3, 1]])
    from_logits = TaskLoss(classifier("softmax-logit"), ["y"])({"y": mine}, {"y": theirs})
    chances = ({"y": x.softmax(1)} for x in (mine, theirs))
    assert from_logits > 0.5
    torch.testing.assert_close(TaskLoss(classifier("softmax"), ["y"])(*chances), from_logits)


def test_labels_alone_give_the_cross_entropy_of_the_labelled_rows():
    outputs = {"y": torch.tensor([[0.0, 0, 0], [9, 0, 0]])}
    loss = TaskLoss(classifier("softmax-logit"), ["y"], label_weight=1)
    assert float(loss(outputs, outputs, torch.tensor([2, NO_LABEL]))) == pytest.approx(math.log(3))


def test_a_narrowed_tensor_is_compared_with_the_channels_that_it_kept():
    theirs = torch.randn(4, 6, 5, 5, generator=torch.Generator().manual_seed(0))
    tap = Tap.matched("t", 1, theirs[:, [0, 3, 4]] + 0.1, theirs)
    assert tap.channels.tolist() == [0, 3, 4]
    assert Tap.matched("t", 1, theirs.flip(0), theirs) is None
