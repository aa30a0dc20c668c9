"""Measure the accuracy figures of docs/results.md, through the command line.

Each case calibrates on `calib` and is scored, from the saved file, on the labels of `val`.
A case that already has a result in FOLDER is not run again.
"""

import argparse
from pathlib import Path

from common import markdown_table
from subjects import SUBJECTS, stem_of

ON_ORIN = "--target orin-nano --precision int8"
DEPTHS = {
    "yolov5n": (0.9, 0.75, 0.6),
    "yolov8n": (0.72,),
    "yolox_nano": (0.92, 0.85, 0.75),
    "resnet50": (0.7, 0.5),
    "mobilenetv2": (0.85, 0.75, 0.6),
}
CASES = [
    f"yolov8n prune --speedup 1.6 {ON_ORIN} --reshape",
    f"yolov8n prune --speedup 2 {ON_ORIN} --reshape",
    f"yolov8n prune --speedup 1.5 {ON_ORIN}",
    f"yolov8n prune --speedup 2 {ON_ORIN} --reshape --classes person",
    f"resnet50 prune --speedup 2 {ON_ORIN} --reshape",
    f"yolov8n recover --speedup 2 {ON_ORIN} --reshape --minutes 30",
    f"yolov8n recover --speedup 2.5 {ON_ORIN} --reshape --classes person --minutes 30",
    f"resnet50 recover --speedup 2 {ON_ORIN} --reshape --minutes 30",
    "yolov8n prune --speedup 2 --target cpu --precision int8 --reshape",
    "resnet50 prune --speedup 4.5 --target cpu --precision int8 --reshape",
    *(f"{name} prune --keep-macs {share}" for name, shares in DEPTHS.items() for share in shares),
    "yolox_nano prune --keep-macs 0.85 --samples 32",
]
HEADER = ["case", "MACs", "retained", "of class 0", "estimate", "plain route's estimate"]
HEADER += ["speed-up", "seconds", "GB"]


def measure(case: str, hub: Path, folder: Path) -> list[str]:
    name, *words = case.split()
    subject, output = SUBJECTS[name], folder / f"{stem_of(case)}.onnx"
    result, retained = subject.run(hub, output, *words), subject.retained(hub, output)
    shares = [result["after"]["macs"] / result["before"]["macs"], *retained.values()]
    shares.append(1 - result["accuracy"]["expected_drop"] / 100)
    plain = result["notes"].get("plain_route")
    cells = [
        *(f"{share:.3f}" for share in shares),
        f"{1 - plain['drop'] / 100:.3f}" if plain else "",
    ]
    before, after = (result[side]["target_latency_ms"] for side in ("before", "after"))
    speedup = before / after if before else result["cpu_speedup"]
    return [case, *cells, f"{speedup:.2f}", f"{result['seconds']:.0f}", f"{result['peak_gb']:.1f}"]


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
