"""IDESF's whole pipeline, with sparsity training and fine-tuning, beside its baselines.

    ONNXPRUNE_DATA=... python tools/reproduce_idesf_training.py CIFAR10 [--steps N] [--rows NAME...]

CIFAR10 holds {train,test}/<class>/. Every method prunes ResNet-56 to the same MACs, trains for the
same steps in all, and is scored by the labels of `test`, which the run itself never sees.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

from common import data_folder, markdown_table

import onnxprune
from onnxprune.passes.train import SCALE_PENALTY

IMAGES = {"preprocess": "imagenet", "resize": "stretch"}
# The paper has no closed-form repair and aligns no widths, and its baselines do the same here.
IDESF = {"criterion": "idesf", "budget": "weight-flops", "repair": "bn-stats", "align": 1}
METHODS: dict[str, dict[str, Any]] = {
    "idesf": IDESF | {"scale_penalty": SCALE_PENALTY},
    "idesf-without-sparsity": IDESF,
    "idesf-uniform": IDESF | {"budget": "uniform"},
    "fpgm": IDESF | {"criterion": "fpgm", "budget": "uniform"},
    "sfp": {"soft": True, "repair": "bn-stats", "align": 1},
    "default": {},
    "default-without-labels": {"label_weight": 0},
    "unpruned": {"keep_macs": None},
}


def top1(model: Path, cifar10: Path) -> str:
    return f"{100 * onnxprune.eval(model, val=cifar10 / 'test', **IMAGES).metrics['top1']:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cifar10", type=Path)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--keep-macs", type=float, default=0.5)
    parser.add_argument("--rows", nargs="+", choices=METHODS, default=list(METHODS))
    for name in ("samples", "batch", "threads"):
        parser.add_argument(f"--{name}", type=int)
    options = vars(parser.parse_args())
    folder, names = options.pop("cifar10"), options.pop("rows")
    dense = data_folder() / "models" / "cifar10_resnet56.onnx"
    options |= IMAGES | {"teacher": dense, "data": folder / "train", "max_drop": 100}
    rows = [["dense, as given", "1.000", "1.000", top1(dense, folder)]]
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            output = Path(scratch) / "trained.onnx"
            outcome = onnxprune.recover(dense, output=output, **options | METHODS[name])
            before, after = outcome.before, outcome.after
            shares = after.macs / before.macs, after.parameters / before.parameters
            rows.append([name, *(f"{share:.3f}" for share in shares), top1(output, folder)])
        print("Measured:", *rows[-1], file=sys.stderr)
    print(markdown_table(["method", "MACs", "parameters", "top-1"], rows))


if __name__ == "__main__":
    main()
