"""`onnxprune sparsify`."""

from dataclasses import asdict, replace

from onnxprune.calibration.blocks import is_fixed_decoder
from onnxprune.channels.graph import ChannelGraph
from onnxprune.channels.trace import left_out
from onnxprune.commands.base import command
from onnxprune.commands.deliver import deliver, outcome_of
from onnxprune.commands.job import Job
from onnxprune.errors import InputError
from onnxprune.graph.layers import Layer, layers_of
from onnxprune.graph.model import Model
from onnxprune.options.sparsify import THRESHOLD_METHODS, SparsifyOptions
from onnxprune.passes import sparsify as passes
from onnxprune.passes.thresholds import threshold_weights, weight_distributions
from onnxprune.progress import log
from onnxprune.report.outcome import Outcome


@command(SparsifyOptions)
def sparsify(options: SparsifyOptions) -> Outcome:
    """Sparsify `model`, a path or a proto. With no `output`, the result is only `Outcome.model`."""
    job = Job(options.model, options)
    outcome = outcome_of(job, {"method": options.chosen_method})
    if options.method in THRESHOLD_METHODS:
        outcome.notes["weight_distributions"] = list(map(asdict, weight_distributions(job.dense)))
    if not options.pattern:
        log.warning("Scattered zeros do not speed up ONNX Runtime or TensorRT. `prune` does.")
    return deliver(job, sparsified(job, job.start, options), outcome)


def sparsified(job: Job, model: Model, options: SparsifyOptions) -> Model:
    method = options.chosen_method
    if method in THRESHOLD_METHODS:
        return threshold_weights(model, method, factor=options.factor, sparsity=options.sparsity)
    if method == "magnitude":
        return passes.with_pattern_by_magnitude(model, _chosen(job, layers_of(model), options))
    calibration = job.evidence(ChannelGraph(model), options).measured("--method second-order")
    calibration = replace(calibration, cuts_channels=False)
    layers = _chosen(
        job, passes.fittable(calibration, layers_of(calibration.channels.model)), options
    )
    if options.sparsity is None:
        return passes.with_pattern(calibration, layers)
    return passes.with_sparsity(calibration, layers, options.sparsity)


def _chosen(job: Job, layers: list[Layer], options: SparsifyOptions) -> list[Layer]:
    protected = left_out(layers, options.include, options.exclude)
    layers = [
        layer for layer in layers if layer.name not in protected and not is_fixed_decoder(layer)
    ]
    if options.pattern and options.target:
        if not job.target.supports_sparsity:
            raise InputError(
                f"{job.target} cannot run 2:4 weights any faster. "
                "Use `prune`, or an Orin or Thor in fp16 or int8."
            )
        layers = [layer for layer in layers if job.target.pays_2_4(layer.node)]
    elif options.pattern:
        layers = list(filter(passes.allows_pattern, layers))
    if not layers:
        raise InputError(
            "No layer is left to sparsify. 2:4 needs input channels in fours and, on a --target, "
            "256 or more to pay. Drop --target, or widen --include."
        )
    return layers
