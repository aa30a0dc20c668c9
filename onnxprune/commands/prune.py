"""`onnxprune prune`."""

from pathlib import Path

from onnxprune.commands.base import command
from onnxprune.commands.baseline import Baseline
from onnxprune.commands.deliver import deliver, outcome_of, perform
from onnxprune.commands.goals.advice import advice_after
from onnxprune.commands.goals.variants import Variants
from onnxprune.commands.steps.prune import PruneStep
from onnxprune.errors import GoalMissedError
from onnxprune.options.prune import PruneOptions
from onnxprune.report.outcome import Outcome


@command(PruneOptions)
def prune(options: PruneOptions) -> Outcome:
    """Prune `model`, a path or a proto. With no `output`, the result is only `Outcome.model`."""
    step = PruneStep(options)
    with Baseline.opened(options.model, options) as baseline:
        step.variants = variants = Variants(baseline, baseline.start, options, options.goal)
        outcome = outcome_of(baseline, options, variants.method.names)
        try:
            result = perform(baseline, step, outcome)
            deliver(baseline, result, outcome, options.output)
        except GoalMissedError:
            if advice := advice_after(variants, options, outcome):
                outcome.reason += f" {advice}"
            raise GoalMissedError(outcome.reason, outcome) from None
        if options.save_plan and result.plan:
            result.plan.save(Path(options.save_plan))
        return outcome
