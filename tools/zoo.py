"""Halve every model in ONNXPRUNE_DATA/models and in the folders given, and check each result.

Prints a row for each model, which docs/validation.md sums up. It exits with 1 if one fails.
"""

import argparse
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx
from common import data_folder, markdown_table
from oracles import masked, relative_error, without_normalised

import onnxprune
from onnxprune.channels.cut import cut
from onnxprune.channels.graph import ChannelGraph
from onnxprune.cuts.channels import units_kept
from onnxprune.cuts.plan import Plan
from onnxprune.graph.costs import count_macs, node_macs
from onnxprune.graph.layers import layers_of
from onnxprune.graph.load import load
from onnxprune.graph.model import Model
from onnxprune.graph.runtime import Feed, Runtime, Session, blank_feed
from onnxprune.graph.shapes import at_another_size, has_dynamic_input

HEADER = ("model", "opset", "groups", "MACs left", "Conv weights left", "oracle", "error")
MOST_CONV_WEIGHTS = 0.45
LARGEST_ERROR = 1e-3


@dataclass
class Finding:
    row: tuple[object, ...] = ()
    faults: list[str] = field(default_factory=list)


def interface(path: Path) -> list[object]:
    proto = onnx.load(path, load_external_data=False)
    weights = {tensor.name for tensor in proto.graph.initializer}
    inputs = [info for info in proto.graph.input if info.name not in weights]
    metadata = [entry for entry in proto.metadata_props if not entry.key.startswith("onnxprune")]
    return [inputs, proto.graph.output[:], metadata, proto.opset_import[:], proto.ir_version]


def conv_weights(model: Model) -> int:
    weights = (layer.weight.stored for layer in layers_of(model) if layer.is_convolution)
    return sum({tensor.name: tensor.values.size for tensor in weights}.values())


def is_cnn(model: Model) -> bool:
    """Mostly convolutions or, like ConvNeXt, some and no attention."""
    layers, macs = layers_of(model), count_macs(model)
    convolved = sum(node_macs(layer.node) for layer in layers if layer.is_convolution)
    attends = sum(node_macs(layer.node) for layer in layers) < macs
    return convolved > (macs / 2 if attends else 0)


def outputs(model: Model, feed: Feed, runtime: Runtime) -> list[np.ndarray]:
    resized = model.copy()
    for tensor in resized.graph.inputs:
        tensor.shape = feed[tensor.name].shape
    return list(Session(resized, runtime)(feed).values())


def oracle_errors(result: Model, expected: Model, runtime: Runtime) -> list[float]:
    """At the size analysed and, if the dense model runs there, at twice each dynamic axis."""
    errors = []
    for sized in (expected, at_another_size(expected))[: 1 + has_dynamic_input(expected)]:
        feed = blank_feed(sized)
        try:
            wanted = outputs(expected, feed, runtime)
        except onnxprune.InputError:
            if sized is expected:
                raise
        else:
            errors.append(relative_error(outputs(result, feed, runtime), wanted))
    return errors


def check(path: Path, scratch: Path, runtime: Runtime) -> Finding:
    output, plan = scratch / "slim.onnx", scratch / "plan.json"
    settings = {"criterion": "l2", "keep_channels": 0.5, "align": 1, "threads": runtime.threads}
    slim = onnxprune.prune(path, output=output, save_plan=plan, **settings).model
    dense = load(path)
    channels = ChannelGraph(dense)
    keep = units_kept(channels, Plan.load(plan).edits)
    exact = without_normalised(channels, keep)
    whole = np.array_equal(exact, keep)
    compared = slim if whole else cut(channels, exact)
    errors = oracle_errors(compared, masked(dense, channels, exact), runtime)
    left = conv_weights(slim) / max(conv_weights(dense), 1)
    oracle = "all" if whole else f"{sum(not group.normalised for group in channels.groups)} groups"
    row = (
        *(path.stem, dense.opset, len(channels.groups)),
        f"{count_macs(slim) / count_macs(dense):.0%}",
        f"{left:.0%}" if is_cnn(dense) else "",
        oracle + (", 2 sizes" if len(errors) > 1 else ""),
        f"{np.max(errors):.0e}" if np.max(errors) else "0",
    )
    faults = {
        "its interface changed": interface(output) != interface(path),
        "it differs from the masked model": not np.max(errors) < LARGEST_ERROR,
        "too many Conv weights remain": is_cnn(dense) and left > MOST_CONV_WEIGHTS,
    }
    return Finding(row, [fault for fault, found in faults.items() if found])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="*", type=Path, help="more folders of .onnx files")
    parser.add_argument("--only", default="*", metavar="GLOB", help="check only these names")
    parser.add_argument("--threads", type=int, metavar="N")
    arguments = parser.parse_args()
    folders = [data_folder() / "models", *arguments.folders]
    if missing := [folder for folder in folders if not folder.is_dir()]:
        parser.error(f"{missing[0]} is not a folder")
    paths = [path for folder in folders for path in sorted(folder.glob(f"{arguments.only}.onnx"))]
    findings = []
    for path in paths:
        start = time.process_time()
        with tempfile.TemporaryDirectory() as scratch:
            try:
                findings.append(check(path, Path(scratch), Runtime(threads=arguments.threads)))
            except onnxprune.OnnxpruneError as error:
                findings.append(Finding(faults=[str(error)]))
        verdict = "; ".join(findings[-1].faults) or "passes"
        print(f"{path.name}: {verdict} ({time.process_time() - start:.1f} s)", file=sys.stderr)
    print(markdown_table(HEADER, [finding.row for finding in findings if finding.row]))
    return int(not findings or any(finding.faults for finding in findings))


if __name__ == "__main__":
    sys.exit(main())
