"""Time every command, from the shell and from Python, on small and large inputs.

    ONNXPRUNE_DATA=... python tools/benchmark.py HUB [--models ...] [--cases ...] [--commands ...]

A cell is the seconds from the shell, the seconds of the Python call that the same run makes, and
the peak GB. Each run starts with an empty cache, but for "prune-again", which follows "prune".
The default grid takes about an hour on two idle cores.
"""

import argparse
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import av
from common import data_folder, markdown_table
from PIL import Image, ImageOps
from subjects import SUBJECTS, Subject, timed

ROOT = Path(__file__).resolve().parent.parent
MODELS = {"demo_detector": Subject("demo_detector", "shapes", "yolo", "map50_95")}
MODELS |= {name: SUBJECTS[name] for name in ("yolov5n", "resnet50", "vit_b16")}
CASES = ("demo_detector:64", "demo_detector:5120", "yolov5n:512", "resnet50:32", "vit_b16:16")
WITHOUT_DATA = {
    "inspect": "inspect {model}",
    "check": "check {model} --target orin-nano",
    "probe": "probe {model} --target orin-nano -o {out}",
    "bench": "bench {model} --seconds 1",
    "prune-weights": "prune {model} --keep-macs 0.7 --criterion l2 -o {out}.onnx",
    "sparsify-weights": "sparsify {model} --sparsity 0.5 --method hsm -o {out}.onnx",
}
JOB = "--data {images} --max-drop 100 -o {out}.onnx"
WITH_DATA = {
    "eval": "eval {model} --against {model} --val {images}",
    "prune-quick": f"prune {{model}} --keep-macs 0.7 --effort quick {JOB}",
    "prune": f"prune {{model}} --keep-macs 0.7 {JOB}",
    "prune-again": f"prune {{model}} --keep-macs 0.8 {JOB}",
    "prune-video": "prune {model} --speedup 1.1 --target orin-nano --reshape --precision int8 "
    f"--effort quick {JOB.replace('images', 'video')}",
    "run": f"run bmiprune {{model}} --effort quick {JOB}",
    "sparsify": f"sparsify {{model}} --sparsity 0.5 --effort quick {JOB}",
    "sweep": f"sweep {{model}} --keep-macs 0.8,0.6 --effort quick {JOB.removesuffix('.onnx')}",
    "recover": f"recover {{model}} --keep-macs 0.8 --effort quick --steps 20 {JOB}",
}
# The command line, with a clock around the library function that it calls.
CLOCKED = """
import sys, time, onnxprune
from onnxprune.cli.main import main
function, seconds = getattr(onnxprune, sys.argv[1]), []
def clocked(**options):
    started = time.perf_counter()
    result = function(**options)
    seconds.append(time.perf_counter() - started)
    return result
setattr(onnxprune, sys.argv[1], clocked)
status = main()
print(*seconds)
sys.exit(status)
"""


def images_of(subject: Subject, count: int, folder: Path) -> Path:
    """The calibration images, and then crops of them, so that no two files are alike."""
    if subject.images == "shapes":
        timed([ROOT / "models" / "demo_pictures.py", folder, "--count", count])
        return folder
    folder.mkdir()
    sources = sorted(subject.calibration.rglob("*.jpg"))
    for number in range(count):
        margin, index = divmod(number, len(sources))
        if not margin:
            (folder / f"{number:05}.jpg").symlink_to(sources[index].resolve())
            continue
        with Image.open(sources[index]) as image:
            image.crop((margin, margin, *image.size)).save(folder / f"{number:05}.jpg")
    return folder


def video_of(images: Path, path: Path) -> Path:
    """The middle of each image, as a 16:9 frame."""
    files = sorted(file for file in images.rglob("*") if file.suffix in (".jpg", ".png"))
    with Image.open(files[0]) as first:
        size = first.width // 32 * 32, first.width // 32 * 18
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 25, {"preset": "ultrafast", "g": "10"})
        stream.cctx.width, stream.cctx.height = size
        for file in files:
            with Image.open(file) as image:
                frame = av.VideoFrame.from_image(ImageOps.fit(image.convert("RGB"), size))
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def column(case: str, commands: dict[str, str], hub: Path) -> list[str]:
    """`case` is a model's name, with a number of images after a colon if the commands take data."""
    name, _, count = case.partition(":")
    subject, own = MODELS[name], ROOT / "models" / f"{name}.onnx"
    paths, more, cells = {"model": own if own.exists() else subject.path(hub)}, [], []
    with tempfile.TemporaryDirectory() as scratch:
        if count:
            paths["images"] = images_of(subject, int(count), Path(scratch, "images"))
            paths["video"] = video_of(paths["images"], Path(scratch, "video.mp4"))
            more = ["--preprocess", subject.preprocess]
        for title, line in commands.items():
            words = [word.format(out=Path(scratch, title), **paths) for word in line.split()]
            cache = Path(scratch, "cache", title.removesuffix("-again"))
            output, costs = timed(["-c", CLOCKED, *words, *more], cache)
            call = float(output.split()[-1])
            cells.append(f"{costs['seconds']:.1f} / {call:.1f} ({costs['peak_gb']:.1f})")
            print("Measured:", case, title, cells[-1], file=sys.stderr)
    return cells


def print_table(cases: Sequence[str], commands: dict[str, str], given: argparse.Namespace) -> None:
    if chosen := {title: line for title, line in commands.items() if title in given.commands}:
        columns = [column(case, chosen, given.hub) for case in cases]
        print(markdown_table(["command", *cases], zip(chosen, *columns, strict=True)), end="\n\n")


def case_of(text: str) -> str:
    name, _, count = text.partition(":")
    if name not in MODELS or not count.isdecimal():
        raise argparse.ArgumentTypeError(f"give MODEL:IMAGES, with one of {', '.join(MODELS)}")
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("hub", type=Path, help="where models/export_hub.py wrote its models")
    for name, choices in {"models": MODELS, "commands": WITHOUT_DATA | WITH_DATA}.items():
        parser.add_argument(f"--{name}", nargs="+", choices=choices, default=list(choices))
    parser.add_argument(
        "--cases", nargs="+", type=case_of, default=CASES, help="for the commands that take data"
    )
    given = parser.parse_args()
    data_folder()
    print(f"`--help` takes {timed(['-m', 'onnxprune', '--help'])[1]['seconds']:.2f} s.\n")
    print_table(given.models, WITHOUT_DATA, given)
    print_table(given.cases, WITH_DATA, given)


if __name__ == "__main__":
    main()
