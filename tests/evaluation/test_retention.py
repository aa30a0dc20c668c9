import numpy as np
import pytest
import scipy

from onnxprune.data.samples import Samples
from onnxprune.errors import InputError
from onnxprune.evaluation.answers import answer
from onnxprune.evaluation.class_metrics import certainly
from onnxprune.evaluation.comparison import Comparer
from onnxprune.evaluation.gate import rule
from onnxprune.evaluation.layout import Field, Task
from onnxprune.evaluation.sanity import check_dense
from onnxprune.evaluation.scoring import Predictions
from onnxprune.options.gate import GateOptions

NAMES = ("a", "b", "c", "d")
CLASSES = Field("y", 1, 0, 4, "classes", "softmax-logit")
BOX_FIELDS = Field("y", 2, 0, 4, "box", "centre-size"), Field("y", 2, 4, 8, "classes", "logit")
TASKS = {
    "classification": Task("classification", (CLASSES,), NAMES),
    "segmentation": Task("segmentation", (CLASSES,), NAMES),
    "detection": Task("yolov8", BOX_FIELDS, NAMES),
    "image": Task("image"),
    "features": Task("features"),
}


def outputs(kind, seed, count=60):
    random = np.random.default_rng(seed)
    if kind == "detection":
        boxes = random.uniform(0.1, 0.4, (count, 5, 4)) * [2, 2, 0.5, 0.5]
        return np.dstack([boxes, random.normal(-1, 2, (count, 5, 4))])
    shape = (4,) if kind == "classification" else (4, 6, 6)
    return 100 + random.normal(0, 2, (count, *shape))


def predictions(kind, values):
    return Predictions([answer({"y": row[None]}, TASKS[kind]) for row in values])


def kept(kind, pruned, dense, **settings):
    pair = predictions(kind, pruned), predictions(kind, dense)
    return Comparer(*pair, TASKS[kind], **settings).retention()


@pytest.mark.parametrize("kind", TASKS)
def test_identical_models_lose_nothing(kind):
    result = kept(kind, outputs(kind, 0), outputs(kind, 0))
    assert (result.drop, result.drop_low, result.expected_drop) == (0, 0, 0)
    assert result.dense == pytest.approx(50 if kind == "image" else 1)


@pytest.mark.parametrize(("count", "wrong"), [(2, 0), (10, 0), (30, 1), (100, 0), (100, 5)])
def test_the_top_of_the_interval_is_clopper_and_pearsons(count, wrong):
    dense = np.eye(4)[np.arange(count) % 4]
    pruned = np.vstack([np.roll(dense[:wrong], 1, axis=1), dense[wrong:]])
    exact = 100 * scipy.stats.beta.ppf(0.95, wrong + 1, count - wrong)
    assert kept("classification", pruned, dense).drop_high == pytest.approx(exact, rel=0.1)


@pytest.mark.parametrize(
    ("count", "wrong", "gates", "verdict"),
    [
        (200, 0, {"max_drop": 1}, "met"),
        (200, 10, {}, "met"),
        (200, 24, {}, "missed"),
        (200, 190, {"max_drop": 100}, "met"),
        (40, 0, {"max_drop": 1}, "unverified"),
        (40, 3, {}, "unverified"),
        (10, 0, {"max_drop": 1}, "missed"),
        (10, 0, {}, "unverified"),
        (10, 0, {"max_drop": 100}, "unverified"),
    ],
)
def test_a_gate_is_met_only_on_evidence(count, wrong, gates, verdict):
    dense = np.eye(4)[np.arange(count) % 4]
    pruned = np.vstack([np.roll(dense[:wrong], 1, axis=1), dense[wrong:]])
    assert rule(kept("classification", pruned, dense), GateOptions(**gates)).verdict == verdict


def test_frames_with_no_object_are_no_evidence():
    dense = outputs("detection", 0, 200)
    dense[5:, :, 4:] = -20
    result = kept("detection", dense, dense)
    assert (result.samples, result.telling_samples) == (200, 5)
    assert rule(result, GateOptions()).verdict == "unverified"


def test_classes_that_no_sample_shows_are_named():
    dense = np.eye(4)[np.arange(200) % 2]
    result = kept("classification", dense, dense)
    assert result.unchecked_classes == ["c", "d"]
    assert "unchecked: 'c', 'd'." in result.summary()
    assert rule(result, GateOptions(max_class_drop=5)).verdict == "unverified"


@pytest.mark.parametrize("kind", TASKS)
@pytest.mark.parametrize("ruin", ["unrelated", "constant", "nan"])
def test_a_ruined_model_loses_most(kind, ruin):
    other = outputs(kind, 1)
    ruined = {"unrelated": other, "constant": other[[0] * 60], "nan": other * np.nan}[ruin]
    assert kept(kind, ruined, outputs(kind, 0)).drop_low > 55


def test_the_interval_is_the_binomial_one():
    dense = np.eye(4)[np.arange(400) % 4]
    pruned = np.vstack([np.roll(dense[:80], 1, axis=1), dense[80:]])
    result = kept("classification", pruned, dense)
    assert result.drop == pytest.approx(20)
    assert (result.drop_low, result.drop_high) == pytest.approx((16.7, 23.3), abs=0.8)


def test_a_flip_to_what_the_dense_model_says_on_another_view_costs_nothing():
    dense = np.log([[0.5, 0.48, 0.01, 0.01], [0.02, 0.04, 0.9, 0.04]])
    views = [[certainly(np.array(n)) for n in classes] for classes in ([0, 2], [1, 2])]
    result = kept("classification", dense[:, [1, 0, 2, 3]], dense, witnesses=views)
    assert (result.drop, result.expected_drop, result.gated[0]) == (50, 0, 0)
    result = kept("classification", dense[:, [1, 0, 2, 3]], dense)
    assert result.gated[0] == 50
    assert [(row.name, row.count, row.drop) for row in result.worst_classes] == [("a", 1, 100)]
    assert kept("classification", dense[:, [1, 0, 2, 3]], dense, classes=[2]).drop == 0


def test_lower_confidences_show_in_recall_but_not_in_map():
    dense = outputs("detection", 0)
    result = kept("detection", dense - [0, 0, 0, 0, 2, 2, 2, 2], dense)
    assert result.drop == 0
    assert result.at_threshold.precision == result.at_threshold.dense_recall == 1
    assert result.at_threshold.recall < 0.8


def test_a_function_replaces_the_metric():
    def peak(found, truth):
        return np.mean([values["y"].max() for values in found])

    dense = outputs("features", 0)
    result = kept("features", dense * 0.75, dense, metric=peak)
    assert (result.metric, result.drop) == ("peak", pytest.approx(25, abs=1e-4))


def test_a_dense_model_that_detects_nothing_stops_the_run():
    blind = outputs("detection", 0) - [0, 0, 0, 0, 20, 20, 20, 20]
    with pytest.raises(InputError, match="--preprocess"):
        check_dense(predictions("detection", blind), Samples([]), TASKS["detection"])
    with pytest.raises(InputError, match="no drop can be measured"):
        kept("detection", blind, blind)
