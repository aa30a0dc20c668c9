"""The manual's commands, run as they are printed."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

from models.demo_pictures import write_pictures, write_video
from onnxprune.cli.main import main
from onnxprune.cli.parser import COMMAND_LINE_ONLY, build_parser, options_type
from tests.demo import DETECTOR, ROOT, brief_timing  # noqa: F401
from tests.graphs import parse

DOCS = ROOT / "docs"
MANUAL = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
NEED_A_JETSON = {"--board", "--latency-table", "--probe"}
TAKE_AN_EFFORT = {"prune", "sparsify", "sweep", "run"}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.S)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True) for line in lines]


def links(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text("utf-8"), flags=re.S)
    found = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose)
    return [(page.parent / target if target else page, anchor) for target, anchor in found]


def follow(page, effort=()):
    for program, *words in commands(page):
        if program == "python":
            subprocess.run([sys.executable, *words], check=True)
        elif program == "onnxprune" and not NEED_A_JETSON & set(words):
            more = effort if words[0] in TAKE_AN_EFFORT else ()
            assert (words, main([*words, *more, "--threads", "1"])) == (words, 0)


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """Small files under the names that the how-to pages use."""
    folder = tmp_path_factory.mktemp("manual")
    shutil.copy(DETECTOR, folder / "yolov8n.onnx")
    shutil.copy(DETECTOR, folder / "fast.onnx")
    write_video(folder / "gate.mp4", 12, seed=1)
    write_pictures(folder / "labelled", 32, seed=2)
    shutil.copytree(folder / "labelled" / "images", folder / "images")
    text = """g (float[1,3,16,16] x) => (float[1,5] logits) {
        a = Conv(x, w1)  r = Relu(a)  p = GlobalAveragePool(r)  f = Flatten(p)
        logits = Gemm<transB = 1>(f, w2) }"""
    onnx.save(parse(text, w1=(64, 3, 3, 3), w2=(5, 64)), folder / "classifier.onnx")
    return folder


def test_the_tutorial(tmp_path, monkeypatch):
    (tmp_path / "models").symlink_to(ROOT / "models")
    monkeypatch.chdir(tmp_path)
    follow(page := DOCS / "tutorial.md")
    report = Path("out/report.html").read_text("utf-8")
    trtexec, deepstream = blocks(page, "text")
    assert trtexec.strip() in report and deepstream.strip() in report


@pytest.mark.parametrize(
    "name",
    [
        "../README",
        "speed",
        "data",
        "accuracy",
        "jetson",
        "deploy",
        "size",
        "automation",
        "operators",
    ],
)
def test_a_page_can_be_followed(name, stand_ins, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(stand_ins, tmp_path / "work"))
    page = DOCS / f"{name}.md"
    Path("release.toml").write_text("".join(blocks(page, "toml")), "utf-8")
    follow(page, ["--effort", "quick", "--samples", "16"])
    for program in blocks(page, "python"):
        if program.startswith("import"):
            exec(program, {})
    assert "No model was written" not in capsys.readouterr().out


@pytest.mark.parametrize("page", MANUAL, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_command_is_valid(page):
    parser = build_parser()
    for program, *words in commands(page):
        if program == "onnxprune":
            given = vars(parser.parse_args(words))
            own = {
                key: value for key, value in given.items() if f"--{key}" not in COMMAND_LINE_ONLY
            }
            options_type(own.pop("command"))(**own)


@pytest.mark.parametrize(
    "page",
    [*MANUAL, ROOT / "CHANGELOG.md", ROOT / "models" / "README.md"],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_links_lead_somewhere(page):
    for linked, anchor in links(page):
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_index_lists_every_page():
    index = DOCS / "README.md"
    assert {linked for linked, _ in links(index)} == set(DOCS.rglob("*.md")) - {index}
