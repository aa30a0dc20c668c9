import errno
import json
import os
import signal
import subprocess
import sys

import pytest

from onnxprune.cli.main import main
from onnxprune.cli.terminal import terminal
from onnxprune.commands import deliver
from onnxprune.progress import log, track
from tests.demo import tiny_model

PRUNE = ["prune", "tiny.onnx", "-o", "out.onnx", "--criterion", "l2", "--keep-macs", "0.9"]
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX pipes and limits")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_model(tmp_path / "tiny.onnx", "couche é 层")
    (tmp_path / "out.onnx").write_text("older")


def launched(*arguments, before="", **popen):
    script = f"{before}\nfrom onnxprune.cli.main import main\nraise SystemExit(main())"
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.run([sys.executable, "-B", "-c", script, *arguments], **streams | popen)


def assert_only_a_report_is_new(folder, verdict):
    assert sorted(path.name for path in folder.iterdir()) == ["out.onnx", "r.json", "tiny.onnx"]
    assert (folder / "out.onnx").read_text() == "older"
    facts = json.loads((folder / "r.json").read_text())
    assert (facts["verdict"], facts["output_sha256"]) == (verdict, None)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_while_saving_leaves_no_partial_file(tmp_path, monkeypatch, number, status):
    monkeypatch.setattr(deliver, "verify", lambda *_: signal.raise_signal(number))
    # A shell starts its background jobs with Ctrl-C ignored.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert main([*PRUNE, "--report", "r.json"]) == status
    finally:
        signal.signal(signal.SIGINT, previous)
    assert_only_a_report_is_new(tmp_path, "interrupted")


@posix_only
def test_a_disk_that_fills_up_leaves_no_partial_file(tmp_path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))"
    done = launched(*PRUNE, "--report", "r.json", before=limit)
    assert done.returncode == 2 and b"Traceback" not in done.stderr
    assert b"Cannot write out.onnx" in done.stderr
    assert_only_a_report_is_new(tmp_path, "refused")


@pytest.mark.parametrize(
    ("error", "fix"), [(OSError(errno.ENOSPC, "No space"), "TMPDIR"), (MemoryError(), "memory")]
)
def test_running_out_of_room_midway_names_the_fix(monkeypatch, capsys, error, fix):
    def fail(*_):
        raise error

    monkeypatch.setattr(deliver, "for_target", fail)
    assert main(PRUNE) == 2
    assert fix in capsys.readouterr().err.splitlines()[-1]


@posix_only
@pytest.mark.parametrize("arguments", [["--help"], ["inspect", "tiny.onnx"]])
def test_a_closed_pipe_is_no_error(arguments):
    reader, writer = os.pipe()
    os.close(reader)
    done = launched(*arguments, stdout=writer)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")


def test_an_ascii_terminal_gets_escapes_and_valid_json():
    again = "from onnxprune.cli.main import main; main(['inspect', 'tiny.onnx'])"
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    done = launched("inspect", "tiny.onnx", "--json", before=again, env=ascii_only)
    text, brace, facts = done.stdout.decode("ascii").partition("{")
    assert r"couche \xe9 \u5c42" in text
    assert json.loads(brace + facts)["layers"][0]["name"] == "couche é 层"


def test_a_name_cannot_steer_the_log(capsys):
    assert main(["inspect", "a\x1b[2J\n::error::.onnx"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.isprintable()


def test_help_imports_nothing_heavy():
    loaded = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr))"
    done = launched("prune", "--help", before=loaded)
    assert b"--keep-macs" in done.stdout
    assert not {b"numpy", b"onnx", b"rich", b"PIL"} & set(done.stderr.split())


def test_off_a_terminal_each_stage_is_named_once(capsys):
    with terminal():
        for _ in range(2):
            assert list(track([1], "Running")) == [1]
            log.info("A trial")
    assert capsys.readouterr().err.splitlines() == ["Running", "A trial", "A trial"]
