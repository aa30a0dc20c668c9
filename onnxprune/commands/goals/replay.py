"""`--plan`."""

from dataclasses import replace

from onnxprune.commands.form import Form
from onnxprune.commands.goals.planner import Planner
from onnxprune.commands.goals.variants import Variants
from onnxprune.commands.steps.base import StepResult
from onnxprune.cuts.activations import UseRelu
from onnxprune.cuts.branches import MergeBranches
from onnxprune.cuts.plan import Plan
from onnxprune.cuts.precision import KeepFloat
from onnxprune.cuts.resolution import SetSize
from onnxprune.errors import InputError
from onnxprune.options.prune import PruneOptions


def replayed(variants: Variants, options: PruneOptions, plan: Plan) -> StepResult:
    floats = frozenset(edit.node for edit in plan.edits if isinstance(edit, KeepFloat))
    baseline, model = variants.baseline, variants.model
    relus = frozenset(edit.node for edit in plan.edits if isinstance(edit, UseRelu))
    merges = tuple(edit for edit in plan.edits if isinstance(edit, MergeBranches))
    form = Form(options.precision, float_layers=floats, relu_layers=relus, merges=merges)
    for edit in (edit for edit in plan.edits if isinstance(edit, SetSize)):
        has_images = baseline.scorer and baseline.scorer.data.calibration.are_images
        if not (has_images and variants.is_last):
            raise InputError(
                "The plan changes the size. Give images as --data, and make it the last change."
            )
        form = replace(form, is_drop_in=edit.place != "input")
        model = variants.at((edit.height, edit.width))
    result = Planner(baseline, model, options, options.goal, plan).replay()
    if not variants.is_last:
        return replace(result, model=form.with_relus(baseline, result.model))
    return replace(result, model=form.of(baseline, result.model), is_converted=True)
