"""Models that take two images at once, or an image of four channels."""

import numpy as np
import pytest
from PIL import Image

import onnxprune
from onnxprune.data.edits import Edit
from onnxprune.errors import InputError
from tests.data.files import model_of, noise, pictures, samples_of, save
from tests.graphs import parse

TWO = "float[1,3,8,8] x, float[1,1,4,4] x_next"
FOUR = "float[1,4,8,8] x"


def flat(*levels):
    return Image.new("RGBA"[: len(levels)], (16, 8), levels)


@pytest.mark.parametrize(
    "names", [("x/{}.png", "x_next/{}.bmp"), ("a/{}_X.png", "a/{}_x-next.png")]
)
def test_each_input_gets_the_image_that_is_named_after_it(tmp_path, names, caplog):
    for level in (10, 20):
        for name, own in zip(names, (level, level + 1), strict=True):
            save(tmp_path / name.format(level), flat(own, own, own))
    save(tmp_path / names[0].format("alone"), noise())
    feeds = list(samples_of(tmp_path, model_of(TWO), preprocess="raw"))
    assert [(feed["x"].mean(), feed["x_next"].mean()) for feed in feeds] == [(10, 11), (20, 21)]
    assert feeds[0]["x_next"].shape == (1, 1, 4, 4) and "no partner" in caplog.text


def test_images_that_do_not_say_which_input_they_fill_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"x/001\.png and x_next/001\.png"):
        samples_of(pictures(tmp_path, "a/1.png", "b/1.png"), model_of(TWO))


def test_a_stereo_model_is_pruned_on_folders(tmp_path):
    model = parse(
        """g (float[1,3,8,8] left, float[1,3,8,8] right) => (float[1,4,6,6] y) {
            both = Concat<axis = 1>(left, right)
            a = Conv(both, w1)
            b = Relu(a)
            y = Conv(b, w2)
        }""",
        w1=(64, 6, 3, 3),
        w2=(4, 64, 1, 1),
    )
    pictures(tmp_path, *(f"{side}/{i}.png" for side in ("left", "right") for i in range(12)))
    request = {"keep_macs": 0.8, "scale": 1 / 255, "effort": "quick", "max_drop": 100}
    result = onnxprune.prune(model, data=tmp_path, **request)
    assert result.after.macs <= 0.8 * result.before.macs and result.accuracy.drop < 50


@pytest.mark.parametrize("in_memory", [False, True])
def test_the_fourth_channel_is_no_opacity_and_keeps_its_place(tmp_path, in_memory):
    image = flat(200, 100, 50, 0)
    source = [image] if in_memory else save(tmp_path / "a.png", image)
    steps = {"mean": [0, 0, 0, -7], "scale": 1, "channel_order": "bgr", "preprocess": None}
    samples = samples_of(source, model_of(FOUR), **steps)
    assert samples[0]["x"][0].mean((1, 2)).tolist() == [50, 100, 200, 7]
    darker = samples.edited(lambda: Edit(True, colour=(0.5, 1, 1)))
    assert darker[0]["x"][0].mean((1, 2)).tolist() == [25, 50, 100, 7]


def test_four_channels_may_come_last():
    found = samples_of([flat(1, 2, 3, 4)], model_of("uint8[1,8,8,4] x"), preprocess="raw")[0]
    np.testing.assert_array_equal(found["x"][0, 0, 0], [1, 2, 3, 4])


@pytest.mark.parametrize(
    ("inputs", "levels", "options", "message"),
    [
        (FOUR, (1, 2, 3), {"preprocess": "raw"}, "alpha channel"),
        (FOUR, (1, 2, 3, 4), {"preprocess": "imagenet"}, "one value or 4"),
        ("float[1,3,8,8] x", (1, 2, 3), {"mean": [0, 0, 0, 0]}, "one value or 3"),
    ],
)
def test_no_channel_is_made_up(tmp_path, inputs, levels, options, message):
    with pytest.raises(InputError, match=message):
        samples_of(save(tmp_path / "a.png", flat(*levels)), model_of(inputs), **options)
