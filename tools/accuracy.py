"""Measure the accuracy figures of docs/results.md, through the command line.

Each case calibrates on `calib` and is scored, from the saved file, on the labels of `val`.
A case that already has a result in FOLDER is not run again.
"""

import argparse
from pathlib import Path

from common import markdown_table
from subjects import SUBJECTS, stem_of

CASES = [
    "yolov5n prune --keep-macs 0.9",
    "yolov5n prune --keep-macs 0.75",
    "resnet50 prune --keep-macs 0.7",
    "resnet50 prune --keep-macs 0.5",
    "yolox_nano prune --keep-macs 0.85",
    "mobilenetv2 prune --keep-macs 0.85",
    "vit_b16 prune --keep-macs 0.7",
    "yolov5n sparsify --sparsity 0.5",
    "yolov5n sparsify --pattern 2:4",
    "yolov5n prune --max-drop 3",
    "resnet50 prune --max-drop 3",
    "yolov5n prune --speedup 1.2 --target cpu",
    "resnet50 prune --speedup 1.5 --target cpu",
    "mobilenetv2 prune --speedup 1.2 --target cpu",
    "yolov5n prune --keep-macs 0.6 --classes person",
    "yolox_nano prune --keep-macs 0.85 --samples 32",
    "yolox_nano prune --keep-macs 0.85 --samples 128",
    "mobilenetv2 prune --keep-macs 0.6",
    "mobilenetv2 prune --keep-macs 0.6 --effort best",
]
HEADER = ["case", "MACs", "retained", "of class 0", "estimate", "speed-up", "seconds", "GB"]


def measure(case: str, hub: Path, folder: Path) -> list[str]:
    name, *words = case.split()
    subject, output = SUBJECTS[name], folder / f"{stem_of(case)}.onnx"
    result, retained = subject.run(hub, output, *words), subject.retained(hub, output)
    shares = [result["after"]["macs"] / result["before"]["macs"], *retained.values()]
    shares.append(1 - result["accuracy"]["expected_drop"] / 100)
    costs = f"{result['cpu_speedup']:.2f}", f"{result['seconds']:.0f}", f"{result['peak_gb']:.1f}"
    return [case, *(f"{share:.3f}" for share in shares), *costs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("hub", type=Path, help="where models/export_hub.py wrote its models")
    parser.add_argument("folder", type=Path, help="where to keep the results")
    parser.add_argument("cases", nargs="*", default=CASES, help=f'such as "{CASES[0]}"')
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    print(markdown_table(HEADER, [measure(case, given.hub, given.folder) for case in given.cases]))


if __name__ == "__main__":
    main()
