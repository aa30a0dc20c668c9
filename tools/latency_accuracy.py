"""How close the CPU latency model comes on plans that it was not fitted to.

    python tools/latency_accuracy.py resnet50.onnx yolov5n.onnx mobilenetv2.onnx

Each held-out plan gives every channel group a random width, and every other one splits its
layers too. It is saved and timed as
`onnxprune bench` does it, in turns with the dense model. Run this on an idle machine.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

from onnxprune.evaluation.timing import time_models
from onnxprune.graph.costs import count_macs
from onnxprune.graph.load import load
from onnxprune.graph.runtime import Runtime, blank_feed
from onnxprune.graph.save import write
from onnxprune.report.text import table
from onnxprune.targets.latency.cpu import measure_cpu
from onnxprune.targets.latency.model import LatencyModel
from onnxprune.targets.latency.variants import variant, variants_of
from onnxprune.targets.target import cpu_block

SHARES = (0.9, 0.8, 0.7, 0.6, 0.5)
HELD_OUT_SEED = 1000


def report(path: Path, runtime: Runtime, seconds: float) -> str:
    dense = load(path)
    started = time.perf_counter()
    table_of_cpu = measure_cpu(dense, runtime, variants_of(dense, cpu_block()))
    latency, took = LatencyModel(table_of_cpu, measured=True), time.perf_counter() - started
    plans = [
        variant(dense, s, cpu_block(), HELD_OUT_SEED + i, i % 2 == 1) for i, s in enumerate(SHARES)
    ]
    models = [dense, *plans]
    with tempfile.TemporaryDirectory() as scratch:
        files = [Path(scratch) / f"{index}.onnx" for index in range(len(models))]
        for model, file in zip(models, files, strict=True):
            write(model, file)
        timings = time_models(files, blank_feed(dense), runtime, seconds)
    predicted = np.array([latency.predict(model) for model in models])
    macs = np.array([count_macs(model) for model in models])
    rows = [
        (
            name,
            f"{timing.median_ms:.2f}",
            f"{ms / timing.median_ms - 1:+.1%}",
            "{:.3f} ({:.3f} to {:.3f})".format(timing.speedup, *timing.speedup_interval),
            f"{predicted[0] / ms / timing.speedup - 1:+.1%}",
            f"{macs[0] / own_macs / timing.speedup - 1:+.1%}",
        )
        for name, timing, ms, own_macs in zip(
            ("dense", *SHARES), timings, predicted, macs, strict=True
        )
    ]
    header = ("share", "ms", "model's error", "speed-up", "model's error", "MACs' error")
    return f"{path.name}: {table_of_cpu.device}, fitted in {took:.1f} s\n{table(header, rows)}\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--seconds", type=float, default=10, help="of timing, for each model")
    given = parser.parse_args()
    for path in given.models:
        print(report(path, Runtime(threads=given.threads), given.seconds), flush=True)


if __name__ == "__main__":
    main()
