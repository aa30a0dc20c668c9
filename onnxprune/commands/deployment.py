"""Working out the input, threshold, build command and DeepStream lines of a saved file."""

from pathlib import Path

import numpy as np

from onnxprune.commands.baseline import Baseline
from onnxprune.data.items import ImageItem
from onnxprune.evaluation.boxes import Detections
from onnxprune.evaluation.scoring import Predictions
from onnxprune.graph.model import Model
from onnxprune.graph.resize import image_axes
from onnxprune.report.deployment import Deployment
from onnxprune.report.text import printable
from onnxprune.targets.tensorrt.trtexec import build_command, is_quantized

NETWORK_MODES = {"fp32": 0, "int8": 1, "fp16": 2}
FEWEST_OBJECTS = 20


def deployment_of(
    baseline: Baseline, saved: Model, answers: Predictions | None, output: Path | None
) -> Deployment:
    size = steps = confidences = None
    scorer, target, lines = baseline.scorer, baseline.target, list[str]()
    item = baseline.samples_for(saved).items[0] if scorer else None
    if isinstance(item, ImageItem):
        size, steps = item.placement.frame[::-1], str(item.inputs.preprocessing)
    if scorer and answers and scorer.task.kind == "detection":
        confidences = _matched(scorer.dense_answers, answers, scorer.options.conf)
    if output is None:
        return Deployment(size, steps, confidences, {}, [])
    commands = {b.name: build_command(saved, output, b, target.precision) for b in target.boards}
    if commands and isinstance(item, ImageItem):
        mode = NETWORK_MODES["int8" if is_quantized(saved) else target.precision]
        lines = ["[property]", f"onnx-file={printable(output.name)}"]
        lines += [f"model-engine-file={printable(output.stem)}.engine", f"network-mode={mode}"]
        if saved.input_shapes != baseline.dense.input_shapes:
            shape = item.inputs.image.shape
            (rows, columns) = image_axes(shape)
            colours = shape[1 if rows == 2 else 3]
            lines.append(f"infer-dims={colours};{shape[rows]};{shape[columns]}")
        if confidences:
            lines += ["[class-attrs-all]", f"pre-cluster-threshold={confidences[1]:g}"]
    return Deployment(size, steps, confidences, commands, lines)


def _matched(dense: Predictions, pruned: Predictions, conf: float) -> tuple[float, float] | None:
    before, after = (
        np.concatenate([each.scores for each in side.answers if isinstance(each, Detections)])
        for side in (dense, pruned)
    )
    count = int((before >= conf).sum())
    if not FEWEST_OBJECTS <= count < len(after):
        return None
    # Any threshold between these two scores finds as many, so the dense one is kept if it can be.
    low, high = np.sort(after)[[-count - 1, -count]]
    return conf, conf if low < conf <= high else float(f"{(low + high) / 2:.2g}")
