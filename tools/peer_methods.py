"""One peer on one model, with the best settings that we found for it. tools/peers.py calls this.

    python tools/peer_methods.py PEER MODEL ARRAYS SHARE OUTPUT

ARRAYS is a folder with images.npy and, for a classifier, labels.npy. Each peer
imports only its own libraries, since importing is part of its time.
"""

import contextlib
import copy
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx

BISECTIONS = 8
# Torch-Pruning gets the source of a model where there is one, since that still has its BN.
TIMM_SOURCES = {"resnet50": "resnet50.a1_in1k", "resnet18": "resnet18.a1_in1k"}
TAYLOR_IMAGES, BATCH = 128, 16
ONNXSIM_IMAGES = 32
OBJECT_SCORE = 0.25

Data = dict[str, np.ndarray]


def least_ratio(share_at: Callable[[float], float], share: float) -> tuple[float, float]:
    """The least pruning ratio that meets `share` of the MACs, and the seconds it took to find."""
    started, low, high = time.perf_counter(), 0.0, 0.8
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        low, high = (low, middle) if share_at(middle) <= share else (middle, high)
    return high, time.perf_counter() - started


def with_onnxsim(source: Path, data: Data, share: float, output: Path) -> float:
    """Wanda's criterion, and the refit that goes with it."""
    import onnxsim

    dense = onnx.load(source)
    feeds = [
        {dense.graph.input[0].name: np.array(x[None])} for x in data["images"][:ONNXSIM_IMAGES]
    ]

    def share_at(ratio: float) -> float:
        from onnxprune.graph.costs import count_macs
        from onnxprune.graph.load import load

        cut = onnxsim.apply_structured_pruning(dense, sparsity=ratio)
        return count_macs(load(cut)) / count_macs(load(dense))

    ratio, seconds = least_ratio(share_at, share)
    cut = onnxsim.apply_structured_wanda_pruning(dense, feeds, sparsity=ratio)
    onnx.save(onnxsim.apply_pruning_finetune(dense, cut, feeds), output)
    return seconds


def with_torch_pruning(source: Path, data: Data, share: float, output: Path) -> float:
    """Taylor importance, ranked among isomorphic groups, then fresh BN statistics."""
    import torch
    import torch_pruning

    model = _torch_model(source)
    batches = torch.tensor(data["images"]).split(BATCH)
    example = batches[0][:1]
    if "labels" in data:
        labels = torch.tensor(data["labels"][:TAYLOR_IMAGES]).split(BATCH)
        for batch, classes in zip(batches, labels, strict=False):
            torch.nn.functional.cross_entropy(model(batch), classes).backward()
    else:
        for image in torch.cat(batches[: TAYLOR_IMAGES // BATCH]).split(1):
            _own_detections_loss(model(image)).backward()

    def cut(ratio: float) -> Any:
        twin = copy.deepcopy(model)
        for mine, theirs in zip(twin.parameters(), model.parameters(), strict=True):
            mine.grad = None if theirs.grad is None else theirs.grad.clone()
        layers = [m for m in twin.modules() if isinstance(m, torch.nn.Conv2d | torch.nn.Linear)]
        torch_pruning.pruner.BasePruner(
            twin,
            example,
            torch_pruning.importance.GroupTaylorImportance(),
            global_pruning=True,
            isomorphic=True,
            pruning_ratio=ratio,
            round_to=4,
            ignored_layers=[m for m in layers if len(m.weight) == len(layers[-1].weight)],
        ).step()
        return twin

    def macs(module: Any) -> float:
        return torch_pruning.utils.count_ops_and_params(module, example)[0]

    dense_macs = macs(model)
    ratio, seconds = least_ratio(lambda ratio: macs(cut(ratio)) / dense_macs, share)
    pruned = cut(ratio)
    if any(isinstance(module, torch.nn.BatchNorm2d) for module in pruned.modules()):
        torch.optim.swa_utils.update_bn(batches, pruned)
    torch.onnx.export(pruned.eval(), (example,), output, input_names=["images"], dynamo=False)
    written = onnx.load(output)
    written.metadata_props.extend(onnx.load(source).metadata_props)
    onnx.save(written, output)
    return seconds


def _torch_model(source: Path) -> Any:
    if source.stem in TIMM_SOURCES:
        import timm

        return timm.create_model(f"hf_hub:timm/{TIMM_SOURCES[source.stem]}", pretrained=True).eval()
    import onnx2torch

    return onnx2torch.convert(onnx.load(source)).eval()


def _own_detections_loss(outputs: Any) -> Any:
    """Against the model's own answers, since a detector's calibration images have no labels."""
    from torch.nn import functional

    presence, classes = outputs[..., 4], outputs[..., 5:]
    found = presence > OBJECT_SCORE
    best = functional.one_hot(classes[found].argmax(-1), classes.shape[-1]).float()
    pairs = (presence, found.float()), (classes[found], best)
    return sum(functional.binary_cross_entropy(*pair, reduction="sum") for pair in pairs)


METHODS = {"onnxsim": with_onnxsim, "Torch-Pruning": with_torch_pruning}

if __name__ == "__main__":
    peer, model_path, arrays, kept, output_path = sys.argv[1:]
    with contextlib.redirect_stdout(sys.stderr):
        loaded = {file.stem: np.load(file, mmap_mode="r") for file in Path(arrays).iterdir()}
        searched = METHODS[peer](Path(model_path), loaded, float(kept), Path(output_path))
    print(json.dumps({"search_seconds": searched}))
