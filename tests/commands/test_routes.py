"""Resolution, precision and the cuts in one plan."""

import json
import re
import shutil
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from PIL import Image

import onnxprune
from onnxprune.commands.baseline import Baseline
from onnxprune.commands.deployment import _matched
from onnxprune.commands.form import Form
from onnxprune.cuts.precision import worst_layers
from onnxprune.cuts.resolution import ladder, least_as_sharp
from onnxprune.data.open import open_samples
from onnxprune.evaluation.boxes import Detections
from onnxprune.graph.export import to_proto
from onnxprune.graph.layers import layers_of
from onnxprune.graph.load import load
from onnxprune.graph.resize import allowed_sizes, resized
from onnxprune.graph.runtime import Runtime, Session
from onnxprune.options.data import DataOptions
from onnxprune.options.prune import PruneOptions
from onnxprune.passes.resolution import as_drop_in
from onnxprune.targets.tensorrt import builder
from tests.demo import DETECTOR, QUICK, brief_timing, pictures_in  # noqa: F401
from tests.evaluation import heads

ON_ORIN = {"target": "orin-nano", "max_drop": 100, **QUICK}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Frames that fill only half of the detector's square input."""
    folder = pictures_in(tmp_path_factory.mktemp("wide"), 48) / "images"
    shutil.rmtree(folder.with_name("labels"))
    for path in folder.iterdir():
        Image.open(path).crop((0, 32, 128, 96)).save(path)
    return sorted(map(str, folder.iterdir()))


@pytest.fixture(scope="module")
def reshaped(wide, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reshaped")
    files = {"output": folder / "fast.onnx", "save_plan": folder / "plan.json"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ONNXPRUNE_CACHE_GB", "0")
        return onnxprune.prune(
            DETECTOR, data=wide, speedup=1.08, precision="int8", reshape=True, **files, **ON_ORIN
        )


def test_the_ladder_gives_up_padding_first(wide):
    model = load(DETECTOR)
    sizes, samples = allowed_sizes(model), open_samples(wide, model, DataOptions(), None)
    assert ladder(sizes, samples, any_aspect=True)[:2] == [(128, 128), (64, 128)]
    assert all(height == width for height, width in ladder(sizes, samples, any_aspect=False))
    assert least_as_sharp(sizes, samples, None) == (64, 128)


def test_a_reshaped_file_follows_the_frames_and_is_no_worse_than_the_plain_route(reshaped):
    _, _, height, width = reshaped.model.inputs[0].declared
    assert height < width and reshaped.model.literal("imgsz") == [height, width]
    assert reshaped.before.target_latency_ms / reshaped.after.target_latency_ms >= 1.08
    notes = reshaped.facts()["notes"]
    assert notes["route"]["drop"] <= notes["plain_route"]["drop"]
    assert notes["route"]["drop"] == pytest.approx(reshaped.accuracy.gated[0], abs=0.01)
    assert np.prod([each["speedup"] for each in notes["levers"]]) == pytest.approx(
        notes["route"]["speedup"]
    )
    assert "Plain route" in reshaped.summary() and reshaped.verdict == "unverified"


def test_its_plan_gives_the_same_graph_and_eval_scores_it(reshaped, wide):
    plan = reshaped.output.with_name("plan.json")
    assert json.loads(plan.read_text())["edits"][0]["edit"] == "set-size"
    is_int8 = "INT8" in reshaped.notes["route"].made_of
    again = onnxprune.prune(
        DETECTOR, data=wide, plan=plan, precision="int8" if is_int8 else None, **ON_ORIN
    )
    assert (again.after.macs, again.model.input_shapes) == (
        reshaped.after.macs,
        reshaped.model.input_shapes,
    )
    assert onnxprune.eval(reshaped.output, against=DETECTOR, data=wide).metrics["map50"] > 0.85


@pytest.mark.skipif(not builder.is_installed(), reason="NVIDIA's builder is not installed")
def test_nvidias_builder_takes_it(reshaped):
    findings = onnxprune.check(reshaped.output, target="orin-nano").findings
    assert {each.severity for each in findings} <= {"note"}


def test_without_reshape_the_interface_stays_and_the_summary_says_what_it_would_add(wide):
    result = onnxprune.prune(DETECTOR, data=wide, speedup=1.05, cuts=["resolution"], **ON_ORIN)
    dense = onnx.load(DETECTOR).graph
    assert (result.model.header.graph.input, result.model.header.graph.output) == (
        dense.input,
        dense.output,
    )
    assert result.notes["input_size"]["images"][2] == "inside"
    assert "--reshape would make this" in result.summary()


def test_int8_is_left_out_where_floats_meet_the_goal(wide):
    result = onnxprune.prune(DETECTOR, data=wide, latency_ms=50, precision="int8", **ON_ORIN)
    assert result.after.target_latency_ms == result.before.target_latency_ms
    assert not any(node.op == "QuantizeLinear" for node in result.model.graph.nodes)


def test_the_baseline_of_int8_is_the_model_in_fp16(wide):
    same = {"data": wide, "keep_macs": 1, **ON_ORIN}
    floats, int8 = (onnxprune.prune(DETECTOR, precision=p, **same) for p in (None, "int8"))
    assert floats.before.target_latency_ms == pytest.approx(int8.before.target_latency_ms)
    assert int8.after.target_latency_ms < int8.before.target_latency_ms


def test_max_drop_takes_a_smaller_size_within_the_limit(tmp_path):
    settings = {**ON_ORIN, "max_drop": 40, "cuts": ["resolution"], "reshape": True}
    frames = pictures_in(tmp_path, 80)
    result = onnxprune.prune(DETECTOR, data=frames, **settings)
    assert result.verdict == "met" and result.after.macs < 0.8 * result.before.macs


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data": heads.noise(8)}, "chosen on images"),
        ({"channels_only": True}, "Add resolution to --cuts"),
        ({"keep_macs": None, "keep_params": 0.5}, "No size changes"),
    ],
)
def test_a_reshape_that_cannot_be_is_refused(wide, settings, message):
    with pytest.raises(onnxprune.InputError, match=message):
        onnxprune.prune(
            heads.pose(), **{"data": wide, "keep_macs": 0.5, "reshape": True, **ON_ORIN, **settings}
        )


@pytest.mark.parametrize("name", ["yolo11n-pose", "selfie_segmentation"])
def test_keypoints_and_masks_are_scored_where_they_belong(real_data, name):
    dense = load(real_data / "models" / f"{name}.onnx")
    small = resized(dense, *((416, 544) if "pose" in name else (224, 224)))
    data = {"data": real_data / "coco" / "calib", "samples": 8, "scale": 1 / 255}
    found = onnxprune.eval(to_proto(small), against=to_proto(dense), **data)
    assert found.metrics["oks" if "pose" in name else "pixel_accuracy"] > 0.75


def test_only_layers_far_worse_than_the_rest_stay_in_floats():
    times = dict.fromkeys("abcdefghij", 1.0)
    assert worst_layers(times | {"c": 50.0}, times) == {"c"}
    assert worst_layers(times | {"c": 3.0}, times) == set()


def test_the_result_says_how_to_deploy_it(reshaped):
    found, (_, _, height, width) = reshaped.notes["deployment"], reshaped.model.inputs[0].declared
    assert found["input_size"] == (height, width)
    assert found["preprocessing"] == "letterbox, RGB, divided by 255"
    assert found["trtexec"] == onnxprune.check(reshaped.output, target="orin-nano").commands
    assert {f"infer-dims=3;{height};{width}", "onnx-file=fast.onnx"} <= set(found["deepstream"])


def test_the_matched_threshold_finds_as_many_objects():
    def found(scores):
        boxes = Detections(np.zeros((len(scores), 4)), scores, np.zeros(len(scores), int))
        return SimpleNamespace(answers=[boxes])

    scores = np.linspace(0.99, 0.01, 50)
    assert _matched(found(scores), found(scores), 0.3) == (0.3, 0.3)
    assert _matched(found(scores), found(scores / 2), 0.3) == (0.3, 0.15)


@pytest.mark.parametrize("reshape", [False, True])
def test_recover_trains_a_resized_detector_on_the_objects_seen_at_full_size(
    wide, tmp_path, reshape
):
    pytest.importorskip("torch")
    dense, small = load(DETECTOR), resized(load(DETECTOR), 96, 96)
    options = PruneOptions(DETECTOR, data=wide, keep_macs=0.5, **QUICK)
    task = Baseline.open(DETECTOR, options).scorer.task
    student = to_proto(small if reshape else as_drop_in(small, dense, task))
    result = onnxprune.recover(student, teacher=DETECTOR, data=wide, steps=2, max_drop=100, **QUICK)
    (training,) = result.notes["trainings"]
    assert training["known_objects"] > 48 and 0 < result.notes["curve"][0]["loss"] < 3
    assert result.model.inputs[0].shape[2] == (96 if reshape else 128)


@pytest.mark.parametrize("precision", [None, "int8"])
def test_recover_meets_a_speed_goal_and_ends_no_worse_than_its_cut(wide, precision):
    pytest.importorskip("torch")
    request = {"speedup": 1.12, "reshape": True, "precision": precision, **ON_ORIN}
    result = onnxprune.recover(DETECTOR, data=wide, steps=12, batch=2, **request)
    assert result.speedup >= 1.12 and result.model.inputs[0].shape != (1, 3, 128, 128)
    assert result.accuracy.gated[0] <= result.notes["route"].drop + 0.01
    in_int8 = [training["learned_scales"] > 0 for training in result.notes["trainings"]]
    assert in_int8 == ([False, True] if "INT8" in result.notes["route"].made_of else [False])


def test_fewer_classes_cost_no_time_on_a_jetson(wide):
    result = onnxprune.prune(DETECTOR, data=wide, keep_macs=1, classes=["circle"], **ON_ORIN)
    assert result.speedup >= 1 and result.accuracy.drop == pytest.approx(0, abs=0.1)
    feed = open_samples(wide, result.model, DataOptions(), 1)[0]
    scores = Session(result.model, Runtime())(feed)[result.model.outputs[0].name][0, :, 5:].T
    wanted = list(result.model.literal("names").values()).index("circle")
    assert np.delete(scores, wanted, 0).max() < 1e-6 < scores[wanted].max()


@pytest.mark.parametrize("target", ["cpu", "orin-nano"])
def test_any_layers_can_stay_in_floats(wide, target, monkeypatch):
    monkeypatch.setattr("onnxprune.commands.baseline.check_int8_pays", lambda *_: None)
    request = {"keep_macs": 1, "target": target, "precision": "int8", **QUICK}
    baseline = Baseline.open(DETECTOR, PruneOptions(DETECTOR, data=wide, **request))
    spared = frozenset(layer.name for layer in layers_of(baseline.dense)[1::3])
    formed = Form("int8", float_layers=spared).formed(baseline, baseline.dense)
    assert formed.damages and not spared & formed.damages.keys()
    assert baseline.retention(formed.model, baseline.options).gated[0] < 10


def test_a_miss_names_the_best_frame_rate_within_the_gate(wide):
    request = {**ON_ORIN, "data": wide, "max_drop": 30, "cuts": ["resolution"], "reshape": True}
    with pytest.raises(onnxprune.GoalMissedError, match="onnxprune recover") as miss:
        onnxprune.prune(DETECTOR, latency_ms=0.66, **request)
    found = re.search(r"within the gate is ([\d,.]+) fps.*: give --\S+ (\S+)\.", str(miss.value))
    result = onnxprune.prune(DETECTOR, latency_ms=float(found[2]), **request)
    named = float(found[1].replace(",", ""))
    assert 1000 / result.after.target_latency_ms == pytest.approx(named, rel=0.02)
    assert result.speedup > 1.04


def test_a_miss_without_reshape_says_what_it_would_reach(wide):
    with pytest.raises(onnxprune.GoalMissedError, match=r"--reshape would take it to about 1,\d+"):
        onnxprune.prune(DETECTOR, **{**ON_ORIN, "data": wide, "max_drop": 30, "fps": 50_000})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"classes": ["stra"]}, "Did you mean 'star'"),
        ({"exclude": ["absent"]}, "matches no"),
        ({"target": ["cpu", "orin-nano"], "precision": "int8"}, "different forms"),
    ],
)
def test_what_the_model_rules_out_is_refused_before_the_data_is_read(settings, message):
    with pytest.raises(onnxprune.InputError, match=message):
        onnxprune.prune(DETECTOR, data="absent.mp4", keep_macs=0.5, **settings)
