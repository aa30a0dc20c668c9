"""One model at each size that a request allows, with the analysis of the size in hand."""

import functools
from dataclasses import replace

from onnxprune import tuning
from onnxprune.channels.trace import left_out
from onnxprune.commands.baseline import Baseline
from onnxprune.commands.form import Form, Formed
from onnxprune.commands.goals.planner import Planner, method_of
from onnxprune.commands.steps.base import StepResult
from onnxprune.cuts.activations import UseRelu, slow_activations
from onnxprune.cuts.base import CUTS, PlanEdit
from onnxprune.cuts.branches import fastest_merges
from onnxprune.cuts.precision import KeepFloat, worst_layers
from onnxprune.cuts.resolution import SetSize, ladder, same_aspect
from onnxprune.errors import InputError
from onnxprune.evaluation.other_sizes import incomparable
from onnxprune.graph.layers import layers_of
from onnxprune.graph.model import Model
from onnxprune.graph.resize import ResizeError, Sizes, allowed_sizes, image_inputs, resized
from onnxprune.graph.resize.interface import Size
from onnxprune.notes import AlreadyMet, EditList
from onnxprune.options.gate import GateOptions
from onnxprune.options.prune import MethodOptions
from onnxprune.passes.resolution import as_drop_in
from onnxprune.progress import log
from onnxprune.targets.latency.kernels import kernels


class Variants:
    """A size of None is the model's own. Only one analysis is held, as each takes much memory."""

    def __init__(
        self,
        baseline: Baseline,
        model: Model,
        options: MethodOptions,
        goal: str,
        is_last: bool = True,
    ) -> None:
        """Unless this `is_last`, a later step needs the model in floats and at its own size."""
        self.baseline, self.model, self.options = baseline, model, options
        self.goal, self.is_last = goal, is_last
        self.method = method_of(baseline, options, goal)
        self._models: dict[Size | None, Model] = {None: model}
        self._planner: tuple[Size | None, Planner] | None = None
        self._do_relus_pay: bool | None = None

    def allows(self, kind: str) -> bool:
        """For the kinds that act on the whole model. Only a goal in time resizes it unasked."""
        if self.method.cuts is not None:
            return self.is_last and kind in self.method.cuts
        if kind == "precision":
            return self.is_last
        is_wanted = self.method.by_latency or self.options.reshape
        is_narrowed = self.options.criterion or self.options.include or self.options.exclude
        return bool(self.is_last and is_wanted and (self.options.reshape or not is_narrowed))

    @functools.cached_property
    def sizes(self) -> list[Size | None]:
        """From the model's own down."""
        is_asked = self.options.reshape or "resolution" in (self.method.cuts or ())
        if not (self.allows("resolution") or is_asked):
            return [None]
        try:
            return [None, *self._smaller()]
        except ResizeError as error:
            if is_asked:
                raise
            log.info("The input size stays as it is. %s", error)
            return [None]

    @functools.cached_property
    def allowed(self) -> Sizes:
        return allowed_sizes(self.model, self.baseline.runtime)

    def at(self, size: Size | None) -> Model:
        if size is not None and size not in self._models:
            self._models[size] = resized(self.model, *size, self.baseline.runtime)
        return self._models[size]

    def planner(self, size: Size | None) -> Planner:
        if self._planner is None or self._planner[0] != size:
            self.forget_analysis()
            self._planner = size, Planner(self.baseline, self.at(size), self.options, self.goal)
        return self._planner[1]

    def forget_analysis(self) -> None:
        self._planner = None

    def found(self, model: Model) -> StepResult:
        """`model`, with what the analysis in hand has found so far."""
        return StepResult(model, self._planner[1].unchanged().notes if self._planner else ())

    def finished(self, cut: StepResult, size: Size | None, form: Form) -> tuple[StepResult, Formed]:
        """The file for a cut of the model at `size`, with all its edits."""
        if not self.is_last:
            return cut, Formed(cut.model, cut.model)
        formed, edits = form.formed(self.baseline, cut.model), dict[str, list[PlanEdit]]()
        if relus := form.relu_layers and form.relu_layers & slow_activations(cut.model):
            edits["activations"] = [UseRelu(name) for name in sorted(relus)]
        if formed.merges:
            edits["branches"] = list(formed.merges)
        if floats := form.float_layers & {node.name for node in cut.model.graph.nodes}:
            edits["precision"] = [KeepFloat(name) for name in sorted(floats)]
        if size:
            place = "inside" if form.is_drop_in else "input"
            edits["resolution"] = [SetSize(image_inputs(self.model)[0].name, *size, place)]
        lists = [EditList.of(CUTS[kind].listing, own) for kind, own in edits.items()]
        is_changed = size or relus or formed.merges or form.precision == "int8"
        notes = [n for n in cut.notes if not (is_changed and isinstance(n, AlreadyMet))]
        every = [edit for own in edits.values() for edit in own]
        result = replace(
            cut,
            model=formed.model,
            notes=(*notes, *lists),
            plan=cut.plan and replace(cut.plan, edits=[*every, *cut.plan.edits]),
            is_converted=True,
        )
        return result, formed

    def _may_rewrite(self, kind: str) -> bool:
        """For the kinds that save a GPU's passes and launches, and none of a CPU's work."""
        method = self.method
        is_allowed = kind in method.cuts if method.cuts else not method.criterion
        is_for_gpu = method.by_latency and not self.baseline.target.includes_cpu
        return is_allowed and is_for_gpu and self.is_last

    @functools.cached_property
    def can_merge(self) -> bool:
        """A merge renames tensors, so not where some layers have to stay as they are."""
        if not self._may_rewrite("branches") or self.options.include or self.options.exclude:
            return False
        return bool(fastest_merges(self.model, self.baseline.latency.predict))

    def merging(self, form: Form) -> Form:
        return replace(form, merges=None) if self.can_merge else form

    @functools.cached_property
    def relu_layers(self) -> frozenset[str]:
        """Those in which the request allows a Relu, and where that saves a pass on the target."""
        options, is_fitted = self.options, self.baseline.scorer and self.method.repair == "refit"
        if not (is_fitted and self._may_rewrite("activations")):
            return frozenset()
        protected = left_out(layers_of(self.model), options.include, options.exclude)
        return slow_activations(self.model, protected)

    def tried_relus(self, form: Form, gates: GateOptions) -> Form:
        """`form` with those Relus, if they cost far less than a smaller input would."""
        if self.relu_layers and self._do_relus_pay is None:
            baseline = self.baseline
            changed = Form(relu_layers=self.relu_layers).with_relus(baseline, self.model)
            before, after = (baseline.retention(x, gates).gated[0] for x in (self.model, changed))
            saved = 100 * (
                1 - baseline.latency.predict(changed) / baseline.latency.predict(self.model)
            )
            log.info("A Relu in the first layer saves %.0f%% of the time.", saved)
            self._do_relus_pay = after - before < tuning.RELU_DROP_PER_PERCENT * saved
        return replace(form, relu_layers=self.relu_layers) if self._do_relus_pay else form

    def sparing(
        self, form: Form, size: Size | None, damages: dict[str, float], lost: float
    ) -> Form:
        """`form` with its worst layers in floats, if INT8 has `lost` enough for that to matter."""
        if not (damages and lost >= tuning.FLOAT_LAYERS_FROM_DROP and self.allows("precision")):
            return form
        times = {k.name: float(self.baseline.prices.kernel_ms(k)) for k in kernels(self.at(size))}
        return replace(form, float_layers=worst_layers(damages, times))

    def tried_form(self, form: Form, gates: GateOptions) -> Form:
        """`sparing`, by what INT8 alone does to the model."""
        if form.precision != "int8" or not self.allows("precision"):
            return form
        formed = form.formed(self.baseline, self.model)
        lost = self.baseline.retention(formed.model, gates).gated[0]
        return self.sparing(form, None, formed.damages, lost)

    def _smaller(self) -> list[Size]:
        scorer = self.baseline.scorer
        if not self.is_last:
            raise InputError(
                "A step that changes the size has to be the last that changes the model."
            )
        if scorer is None or not scorer.data.calibration.are_images:
            raise ResizeError("A smaller size is chosen on images. Give them as --data.")
        if self.allowed.refusal:
            raise ResizeError(self.allowed.refusal)
        trial = self.at(same_aspect(self.allowed)[:2][-1])
        if not self.options.reshape:
            as_drop_in(trial, self.baseline.dense, scorer.task)
        elif reason := incomparable(trial, self.model, scorer.task):
            raise ResizeError(f"The model cannot be reshaped, since {reason}. Leave out --reshape.")
        return self.workable(
            ladder(self.allowed, scorer.data.calibration, self.options.reshape)[1:]
        )

    def workable(self, sizes: list[Size]) -> list[Size]:
        """Less those at the small end that the graph cannot take, as a TopK short of rows."""
        while sizes:
            try:
                self.at(sizes[-1])
                break
            except ResizeError:
                sizes = sizes[:-1]
        return sizes
