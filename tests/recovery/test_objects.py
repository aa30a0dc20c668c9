"""A detector's teacher, corrected by what is known to be in the picture."""

import numpy as np
import pytest
from PIL import Image

from onnxprune.data.open import open_samples
from onnxprune.evaluation.boxes import Detections
from onnxprune.evaluation.decoding import detect
from onnxprune.evaluation.layout import Field, Task
from onnxprune.graph.load import load
from onnxprune.options.data import DataOptions
from onnxprune.recovery import correction, objects
from onnxprune.recovery.correction import correct
from onnxprune.recovery.objects import KnownObjects, fused
from tests.demo import DETECTOR


def boxes(*rows):
    """Each is four corners, a score and a class."""
    table = np.array(rows, np.float32).reshape(-1, 6)
    return Detections(table[:, :4], table[:, 4], table[:, 5].astype(int))


def test_fusion_averages_boxes_and_counts_a_miss_as_zero():
    first = boxes((0, 0, 10, 10, 0.6, 0), (50, 50, 60, 60, 0.8, 0))
    second = boxes((2, 0, 10, 10, 0.2, 0), (0, 0, 10, 10, 0.4, 1))
    found = fused([first, second, boxes()], [1, 1, 2])
    rows = sorted(zip(found.classes.tolist(), found.boxes[:, 0], found.scores, strict=True))
    np.testing.assert_allclose(rows, [(0, 0.5, 0.2), (0, 50, 0.2), (1, 0, 0.1)], rtol=1e-5)
    assert not len(fused([boxes(), boxes()], [1, 1]))


def test_labels_have_no_say_on_classes_that_nobody_marked():
    found = boxes((0, 0, 10, 10, 0.8, 0), (20, 20, 30, 30, 0.8, 1))
    labels = boxes((40, 40, 50, 50, 1, 0), (60, 60, 90, 90, 0, 0))
    voted = objects._with_labels(found, labels, np.array([0]), 0.5)
    scores = dict(zip(voted.boxes[:, 0].tolist(), voted.scores.tolist(), strict=True))
    assert scores == pytest.approx({0: 0.4, 20: 0.8, 40: 0.5, 60: 0})


def head(name):
    """A task, and outputs in which rows 0 and 1 see one object and row 2 another."""
    corners = np.float32([(8, 8, 28, 28), (9, 8, 29, 28), (40, 40, 60, 60)])
    values = np.hstack([(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]])
    if name == "yolox":
        values = np.hstack(
            [values[:, :2] / 8 - [(0, 0), (1, 0), (2, 0)], np.log(values[:, 2:] / 8)]
        )
    scores = np.float32([(0.4, 0.01), (0.2, 0.01), (0.01, 0.6)])
    parts = [Field("y", 2, 0, 4, "box", "grid" if name == "yolox" else "centre-size")]
    if name != "yolov8":
        scores = np.hstack([np.full((3, 1), 0.8), scores / 0.8])
        parts.append(Field("y", 2, 4, 5, "objectness", "probability"))
    table = np.hstack([values, scores]).astype(np.float32)
    parts.append(Field("y", 2, table.shape[1] - 2, table.shape[1], "classes", "probability"))
    return Task(name, tuple(parts), ("a", "b"), (64, 64), True), {"y": table[None]}


@pytest.mark.parametrize("name", ["yolov8", "yolov5", "yolox"])
def test_rows_move_toward_the_known_objects(name):
    task, outputs = head(name)
    known = boxes((8, 7, 28, 28, 0.9, 0))
    correct(outputs, task, known)
    found = detect(outputs, task)
    assert found.classes.tolist() == [0, 1]
    trust = correction.TRUST
    expected = [0.4 + trust * (0.9 - 0.4), 0.6 + trust * (correction.FAINTEST_OBJECT - 0.6)]
    np.testing.assert_allclose(found.scores, expected, atol=0.01)
    assert 7 < found.boxes[0, 1] < 7.6
    np.testing.assert_allclose(found.boxes[1], (40, 40, 60, 60), atol=1e-3)


@pytest.mark.parametrize("name", ["yolov8", "yolov5", "yolox"])
def test_the_teachers_own_objects_and_unknown_regions_change_nothing(name):
    task, outputs = head(name)
    before = detect(outputs, task)
    correct(outputs, task, boxes((8, 8, 28, 28, 0.4, 0), (35, 35, 64, 64, 0, 0)))
    after = detect(outputs, task)
    np.testing.assert_allclose(after.scores, before.scores, atol=1e-4)
    np.testing.assert_allclose(after.boxes, before.boxes, atol=1e-3)


@pytest.mark.parametrize("mosaics", [False, True])
def test_objects_follow_the_picture_through_every_view(tmp_path, mosaics):
    pytest.importorskip("torch")
    from onnxprune.recovery.views import Views

    pixels = np.zeros((120, 200, 3), np.uint8)
    pixels[30:70, 50:110, 0] = 255
    Image.fromarray(pixels).save(path := tmp_path / "red.png")
    items = open_samples([path], load(DETECTOR), DataOptions(), None).items
    known = KnownObjects({items[0].source: boxes((50, 30, 110, 70, 0.9, 0))}, True)
    views, whole = Views(items, 40, 0, False, mosaics, False, known), 0
    for view in [*views.batch(0), views.plain(items[0])]:
        (image,) = next(iter(view.feed.values()))
        is_red, covered = image[0] - image[1] > 0.3, np.zeros(image.shape[1:], bool)
        for left, top, right, bottom in view.objects.boxes.round().astype(int):
            covered[top:bottom, left:right] = True
        assert (is_red ^ covered).sum() <= 0.1 * is_red.sum() + 60
        whole += len(view.objects.above(0.5))
    assert whole > 10


def test_a_class_with_no_mirror_image_is_told_by_its_agreement():
    left, right = [boxes((0, 0, 9, 9, 0.8, 0))] * 5, [boxes((0, 0, 9, 9, 0.8, 1))] * 5
    assert objects.survive_mirroring(left, left, left, 2)
    assert not objects.survive_mirroring(left, left, right, 2)


def test_a_classifiers_views_grow_wilder_as_its_images_repeat(tmp_path):
    pytest.importorskip("torch")
    from onnxprune.recovery.views import Views

    Image.new("RGB", (64, 64), "red").save(path := tmp_path / "red.png")
    items = list(open_samples([path], load(DETECTOR), DataOptions(), None).items) * 40
    views, again = (Views(items, 40, 0, False, False, True) for _ in range(2))

    def colours(views, step):
        images = (next(iter(view.feed.values()))[0] for view in views.batch(step))
        return [int(image.mean((1, 2)).argmax()) for image in images]

    assert set(colours(views, 0)) == {0} and set(colours(views, 20)) == {0, 1, 2}
    assert colours(again, 20) == colours(views, 20)
