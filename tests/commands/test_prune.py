import json

import numpy as np
import onnx
import pytest

import onnxprune
from models.demo_pictures import write_pictures
from onnxprune.calibration.calibration import Calibration
from onnxprune.cli.main import main
from onnxprune.graph.layers import layers_of
from onnxprune.graph.load import load
from onnxprune.graph.save import save
from onnxprune.passes.precision import to_fp16
from tests.demo import DETECTOR, QUICK, QUICK_FLAGS, brief_timing, tiny_model  # noqa: F401
from tests.graphs import run

BY_WEIGHT = ["--criterion", "l2"]


@pytest.fixture(scope="module")
def pictures(tmp_path_factory):
    write_pictures(folder := tmp_path_factory.mktemp("pictures"), 160, seed=2)
    return folder


def command(*words):
    return main(["prune", *map(str, words)])


def widths(model):
    return {layer.name: layer.out_channels for layer in layers_of(model)}


def test_the_result_is_a_smaller_drop_in_file_that_still_detects(pictures, tmp_path):
    output = tmp_path / "slim.onnx"
    result = onnxprune.prune(
        DETECTOR, output=output, data=pictures, keep_macs=0.5, samples=48, effort="quick", threads=1
    )
    dense, slim = onnx.load(DETECTOR), onnx.load(output)
    assert 0.48 < result.after.macs / result.before.macs <= 0.5
    assert result.after.file_bytes == output.stat().st_size < 0.6 * DETECTOR.stat().st_size
    assert result.accuracy.gated[0] < 5
    assert result.notes["split_layers"]
    assert (slim.graph.input, slim.graph.output) == (dense.graph.input, dense.graph.output)
    assert (slim.opset_import, slim.ir_version) == (dense.opset_import, dense.ir_version)
    assert all(entry in slim.metadata_props for entry in dense.metadata_props)
    assert all(
        width % 4 == 0
        for name, width in widths(result.model).items()
        if width != widths(load(DETECTOR)).get(name)
    )


def test_calibration_beats_weight_norms(pictures):
    def drop(**method):
        return onnxprune.prune(
            DETECTOR, data=pictures, keep_macs=0.4, max_drop=100, **QUICK, **method
        ).accuracy.drop

    assert drop() + 20 < drop(criterion="l2", budget="uniform", repair="none")


def test_channels_only_keeps_the_nodes(pictures):
    result = onnxprune.prune(DETECTOR, data=pictures, keep_params=0.5, channels_only=True, **QUICK)
    assert [n.name for n in result.model.graph.nodes] == [
        n.name for n in load(DETECTOR).graph.nodes
    ]
    assert 0.47 < result.after.parameters / result.before.parameters <= 0.5


def test_fp16_stays_fp16(pictures, tmp_path):
    save(to_fp16(load(DETECTOR)), half := tmp_path / "half.onnx")
    result = onnxprune.prune(half, data=pictures, keep_macs=0.7, **QUICK)
    assert {layer.weight.stored.values.dtype for layer in layers_of(result.model)} == {
        np.dtype("f2")
    }
    assert result.accuracy.drop < 10


def test_a_run_repeats_byte_for_byte_from_the_cache_the_disk_or_a_plan(
    pictures, tmp_path, monkeypatch
):
    def pruned(name, **options):
        onnxprune.prune(DETECTOR, output=tmp_path / name, data=pictures, **QUICK, **options)
        return (tmp_path / name).read_bytes()

    first = pruned("first.onnx", keep_macs=0.6, save_plan=tmp_path / "plan.json")
    with monkeypatch.context() as patch:
        patch.setattr(Calibration, "moments", property(lambda _: pytest.fail("measured again")))
        patch.setattr(Calibration, "_recorded", lambda *_: pytest.fail("recorded again"))
        assert pruned("cached.onnx", keep_macs=0.6) == first
    monkeypatch.setenv("ONNXPRUNE_CACHE_GB", "0")
    assert pruned("spilled.onnx", keep_macs=0.6, max_memory=0.001) == first
    replayed = onnx.load_from_string(pruned("replayed.onnx", plan=tmp_path / "plan.json"))
    assert replayed.graph == onnx.load_from_string(first).graph


def test_a_plan_on_retrained_weights_keeps_widths_and_ranks_afresh(tmp_path):
    source, plan = tiny_model(tmp_path / "old.onnx"), tmp_path / "plan.json"
    onnxprune.prune(source, criterion="l2", keep_channels=0.25, save_plan=plan)
    retrained = load(source)
    first = layers_of(retrained)[0]
    first.weight.write(first.weight.read()[::-1])
    save(retrained, newer := tmp_path / "new.onnx")
    result = onnxprune.prune(newer, plan=plan, criterion="l2")
    norms = np.linalg.norm(layers_of(result.model)[0].filters(), axis=1)
    assert np.allclose(np.sort(norms), np.sort(np.linalg.norm(first.filters(), axis=1))[-16:])
    with pytest.raises(onnxprune.InputError, match="other weights"):
        onnxprune.prune(newer, plan=plan)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"channels": [3, 5]}, None),
        ({"channels": []}, "at least one"),
        ({"channels": [64]}, "out of range"),
        ({"channels": ["3"]}, "not a readable plan"),
        ({"node": "frist"}, "Did you mean 'first'"),
        ({"edit": "keep-channel"}, "Did you mean 'keep-channels'"),
    ],
)
def test_an_edited_plan(tmp_path, change, cause):
    source, plan = tiny_model(tmp_path / "model.onnx"), tmp_path / "plan.json"
    onnxprune.prune(source, criterion="l2", keep_channels=0.5, save_plan=plan)
    content = json.loads(plan.read_text())
    content["edits"][0] |= change
    plan.write_text(json.dumps(content), encoding="utf-8-sig")
    if cause:
        with pytest.raises(onnxprune.InputError, match=cause):
            onnxprune.prune(source, plan=plan)
        return
    kept = layers_of(onnxprune.prune(source, plan=plan).model)[0].filters()
    assert np.array_equal(kept, layers_of(load(source))[0].filters()[[3, 5]])


def test_max_drop_finds_a_cut_that_holds_on_fresh_pictures(pictures, tmp_path):
    output = tmp_path / "slim.onnx"
    result = onnxprune.prune(
        DETECTOR, output=output, data=pictures, max_drop=3, samples=64, effort="quick", threads=1
    )
    write_pictures(tmp_path / "fresh", 100, seed=3)
    assert result.after.macs < 0.7 * result.before.macs
    halves = [name for name in widths(result.model) if name.endswith("_reduce")]
    assert len(result.notes["split_layers"]) == len(halves) > 0
    assert onnxprune.eval(output, against=DETECTOR, val=tmp_path / "fresh").retention.drop < 4.5


def test_max_drop_needs_enough_data_to_tell(tmp_path, caplog):
    write_pictures(tmp_path / "few", 20, seed=1)
    assert (
        command(DETECTOR, "-o", tmp_path / "o.onnx", "--data", tmp_path / "few", "--max-drop", 3)
        == 3
    )
    assert "--max-drop 3 cannot be shown" in caplog.text


def test_a_ruined_model_is_not_written_but_its_report_is(pictures, tmp_path):
    output, report = tmp_path / "slim.onnx", tmp_path / "report.json"
    ruin = [
        "--keep-channels",
        0.2,
        "--repair",
        "none",
        *BY_WEIGHT,
        "--data",
        pictures,
        *QUICK_FLAGS,
    ]
    assert command(DETECTOR, "-o", output, *ruin, "--report", report) == 3
    assert not output.exists()
    assert json.loads(report.read_text())["verdict"] == "missed"
    assert command(DETECTOR, "-o", output, *ruin, "--max-drop", 100) == 0


def test_an_estimated_jetson_speed_is_never_called_met(pictures):
    request = {"speedup": 1.1, "target": "orin-nano", "cuts": ["channels", "blocks"]}
    result = onnxprune.prune(DETECTOR, data=pictures, max_drop=100, **request, **QUICK)
    assert result.verdict == "unverified"
    assert result.before.target_latency_ms / result.after.target_latency_ms >= 1.099
    assert result.notes["dropped_blocks"]


@pytest.mark.parametrize(
    "goal", [["--keep-macs", 0.001], ["--speedup", 50, "--target", "orin-nano"]]
)
def test_a_goal_out_of_reach_says_what_is_within_it(goal, tmp_path, caplog):
    assert command(DETECTOR, "-o", tmp_path / "o.onnx", *goal, *BY_WEIGHT) == 3
    assert "out of reach" in caplog.text


def test_other_classes_never_fire(pictures):
    result = onnxprune.prune(DETECTOR, data=pictures, keep_macs=0.7, classes="star", **QUICK)
    names = result.model.literal("names")
    others = [5 + index for index, name in names.items() if name != "star"]
    noise = np.random.default_rng(0).random((1, 3, 128, 128), np.float32)
    assert run(result.model, {"images": noise})[0][..., others].max() < 1e-4
    assert result.accuracy.drop < 10


def test_without_data_accuracy_is_said_to_be_unchecked(tmp_path, capsys):
    assert command(DETECTOR, "-o", tmp_path / "o.onnx", "--keep-macs", 0.8, *BY_WEIGHT) == 0
    assert "unchecked" in capsys.readouterr().out


def test_exclude_keeps_a_layers_filters():
    dense = widths(load(DETECTOR))
    first, second = list(dense)[:2]
    cut = widths(onnxprune.prune(DETECTOR, criterion="l2", keep_channels=0.5, exclude=first).model)
    assert (cut[first], cut[second]) == (dense[first], dense[second] // 2)


BAD_INPUT = {
    "missing model": ("{tmp}/absent.onnx --keep-macs 0.5 --criterion l2", "Check the path"),
    "empty model": ("{tmp}/empty.onnx --keep-macs 0.5 --criterion l2", "is empty"),
    "truncated model": ("{tmp}/short.onnx --keep-macs 0.5 --criterion l2", "truncated"),
    "pointer": ("{tmp}/pointer.onnx --keep-macs 0.5 --criterion l2", "git lfs pull"),
    "empty folder": ("{model} --keep-macs 0.5 --data {tmp}/nothing", "nothing"),
    "share of 0": ("{model} --keep-macs 0 --criterion l2", "above 0"),
    "share of 80": ("{model} --keep-macs 80 --criterion l2", "0.8 for 80%"),
    "share of nan": ("{model} --keep-macs nan --criterion l2", "above 0"),
    "stray exclude": ("{model} --keep-macs 0.5 --criterion l2 --exclude absent*", "matches no"),
    "output is input": ("{tmp}/out.onnx --keep-macs 0.5 --criterion l2", "also an input"),
    "plan is output": ("{model} --keep-macs 0.5 --criterion l2 --save-plan {tmp}/out.onnx", "also"),
    "no criterion": ("{model} --keep-macs 0.5", "--criterion l2"),
    "misspelt criterion": ("{model} --keep-macs 0.5 --criterion fpgn", "'fpgm'"),
    "criterion needs data": ("{model} --keep-macs 0.5 --criterion variance", "Give --data"),
    "two goals": ("{model} --keep-macs 0.5 --keep-params 0.5 --criterion l2", "only one"),
    "no target": ("{model} --speedup 2 --criterion l2", "--target"),
    "gate needs data": ("{model} --keep-macs 0.5 --criterion l2 --max-drop 1", "Give --data"),
}


@pytest.mark.parametrize("case", BAD_INPUT)
def test_bad_input_gets_one_line_and_loses_nothing(case, tmp_path, capsys):
    content = DETECTOR.read_bytes()
    files = {"out": content, "empty": b"", "short": content[:5000]}
    for name, written in (
        files | {"pointer": b"version https://git-lfs.github.com/spec/v1"}
    ).items():
        (tmp_path / f"{name}.onnx").write_bytes(written)
    (tmp_path / "nothing").mkdir()
    words, cause = BAD_INPUT[case]
    words = [word.format(tmp=tmp_path, model=DETECTOR) for word in words.split()]
    assert command(*words, "-o", tmp_path / "out.onnx") == 2
    message = capsys.readouterr().err
    assert cause in message
    assert message.count("\n") == 1
    assert (tmp_path / "out.onnx").read_bytes() == content
