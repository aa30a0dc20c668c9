"""The accuracy that real models keep, on images that the run never saw.

Each floor lies a little below what was measured, by more than plans of equal merit differ.
"""

import shutil

import pytest

import onnxprune
from tests.demo import brief_timing  # noqa: F401

YOLOX = {"preprocess": "yolox"}
KERAS = {"preprocess": "keras"}
PP_OCR = KERAS | {"input_shape": "1,3,48,192"}
ON_ORIN = {"speedup": 1.6, "target": "orin-nano", "precision": "int8", "reshape": True}
ON_ORIN |= {"cuts": ["resolution", "branches", "precision"]}


def pruned(real_data, folder, name, given, request):
    dense, images = real_data / "models" / f"{name}.onnx", real_data / "coco" / "calib"
    # The tests score the result themselves, so the run's own check can be brief.
    val = sorted(images.rglob("*.jpg"))[: 20 if "speedup" in request else 8]
    request = {"effort": "quick", "max_drop": 100, "threads": 1, "val": val} | request
    return dense, onnxprune.prune(dense, output=folder / "a.onnx", data=images, **given, **request)


@pytest.mark.parametrize(
    ("name", "given", "asked", "floor"),
    [
        ("yolox_nano", YOLOX, {"keep_macs": 0.85, "samples": 32, "effort": "normal"}, 0.7),
        ("yolov8n", {}, {"keep_macs": 0.72, "val": None}, 0.9),
        ("yolov8n", {}, ON_ORIN, 0.92),
    ],
    ids=["few images", "box precision", "a frame rate"],
)
def test_the_share_of_map_by_labels(real_data, tmp_path, name, given, asked, floor):
    dense, result = pruned(real_data, tmp_path, name, given, asked)
    scored = {"val": real_data / "coco" / "val", "samples": 160, "threads": 1, **given}
    kept = onnxprune.eval(result.output, against=dense, **scored).retention
    assert kept.labelled and kept.metric == "map50_95" and kept.pruned / kept.dense >= floor


@pytest.mark.parametrize(
    ("name", "given", "metric", "most"),
    [
        ("yolo11n-pose", {}, "oks", 3),
        ("deeplab_v3", KERAS, "pixel_accuracy", 8),
        ("ppocr_v2_cls", PP_OCR, "top1", 35),
    ],
)
def test_the_drop_in_agreement(real_data, tmp_path, name, given, metric, most):
    dense, result = pruned(real_data, tmp_path, name, given, {"keep_macs": 0.8})
    images = sorted((real_data / "coco" / "val" / "images").iterdir())[:48]
    copies = [shutil.copy(image, tmp_path) for image in images]
    found = onnxprune.eval(result.output, against=dense, val=copies, threads=1, **given)
    assert 100 * (1 - found.metrics[metric]) <= most
