"""From a cut model in floats to the file that the target gets."""

from dataclasses import dataclass, field, replace

from onnxprune.commands.baseline import Baseline
from onnxprune.cuts.activations import with_relus
from onnxprune.cuts.branches import MergeBranches, fastest_merges, merged
from onnxprune.graph.model import Model
from onnxprune.graph.workers import Workers
from onnxprune.passes.equalise import equalised
from onnxprune.passes.fit_target import fit_target
from onnxprune.passes.int8_ranges import Int8Guide
from onnxprune.passes.int8_study import Int8Study
from onnxprune.passes.precision import has_integer_layers
from onnxprune.passes.resolution import as_drop_in
from onnxprune.passes.target_precision import in_precision

INT8_SAMPLES = {"quick": 24, "normal": 64, "best": 256}
RELU_SAMPLES = 24


@dataclass(frozen=True)
class Formed:
    model: Model
    with_relus: Model
    """In floats, at its own size, and before any merge."""
    merges: tuple[MergeBranches, ...] = ()
    damages: dict[str, float] = field(default_factory=dict)
    """By layer in INT8, what its rounding does to the task, if that was measured."""


@dataclass(frozen=True)
class Form:
    precision: str | None = None
    """None leaves the model as it is, unless the target needs its FP16 spelled out."""
    is_drop_in: bool = True
    """Whether a resized model gets the dense one's inputs and outputs."""
    float_layers: frozenset[str] = frozenset()
    relu_layers: frozenset[str] = frozenset()
    """Those whose activation is replaced."""
    merges: tuple[MergeBranches, ...] | None = ()
    """None takes those that save time in the model at hand."""
    is_stock: bool = False
    """Whether INT8 only gets its ranges, as from other tools."""

    @property
    def rewrites_layers(self) -> bool:
        return bool(self.relu_layers) or self.merges != ()

    def of(self, baseline: Baseline, model: Model, for_timing: bool = False) -> Model:
        return self.formed(baseline, model, for_timing).model

    def formed(self, baseline: Baseline, model: Model, for_timing: bool = False) -> Formed:
        """`for_timing`, one sample gives the ranges, since speed does not depend on them."""
        model = self.with_relus(baseline, model, for_timing)
        scorer, found = baseline.scorer, Formed(model, model)
        if not has_integer_layers(model):
            merges = self.merges
            if merges is None:
                merges = tuple(fastest_merges(model, baseline.latency.predict))
            model, damages = self._converted(baseline, merged(model, merges), for_timing)
            found = replace(found, merges=merges, damages=damages)
        if self.is_drop_in and scorer and model.input_shapes != baseline.dense.input_shapes:
            model = as_drop_in(model, baseline.dense, scorer.task)
        return replace(
            found, model=model if baseline.target.is_cpu else fit_target(model, baseline.target)
        )

    def with_relus(self, baseline: Baseline, model: Model, for_timing: bool = False) -> Model:
        samples = baseline.samples_for(model).first(0 if for_timing else RELU_SAMPLES)
        return with_relus(model, self.relu_layers, samples, baseline.runtime)

    def _converted(
        self, baseline: Baseline, model: Model, for_timing: bool
    ) -> tuple[Model, dict[str, float]]:
        target, runtime = baseline.target, baseline.runtime
        own = self.precision or ("fp16" if target.precision == "int8" else target.precision)
        count = 1 if for_timing else INT8_SAMPLES[baseline.options.effort]
        samples = baseline.samples_for(model).first(count)

        def converted(source: Model, guide: Int8Guide) -> Model:
            guide.float_layers = self.float_layers
            spelled = self.precision == "fp16"
            return in_precision(source, replace(target, precision=own), guide, runtime, spelled)

        if own != "int8" or for_timing or self.is_stock or not baseline.scorer:
            return converted(model, Int8Guide(samples, runtime)), {}
        model = equalised(model, samples, runtime)
        study = Int8Study(samples, baseline.scorer.damage_of(model), Workers(runtime, 2))
        model = study.refitted(model, converted(model, study))
        return converted(model, study), study.damages


def for_target(baseline: Baseline, model: Model, precision: str | None) -> Model:
    """The model at its own size, in that precision, with only what the target can run."""
    return Form(precision, is_drop_in=False).of(baseline, model)
