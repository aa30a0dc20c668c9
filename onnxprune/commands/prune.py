"""`onnxprune prune`."""

from pathlib import Path

from onnxprune.channels.graph import ChannelGraph
from onnxprune.channels.plan import Plan, Selection
from onnxprune.commands.base import command
from onnxprune.commands.deliver import Judge, deliver, missed, outcome_of
from onnxprune.commands.goals.accuracy import deepest_cut, never_slower
from onnxprune.commands.goals.replay import replayed
from onnxprune.commands.goals.size import counts_for_size
from onnxprune.commands.goals.speed import counts_for_speed, speed_judge
from onnxprune.commands.job import Job
from onnxprune.errors import InputError
from onnxprune.files import check_writable
from onnxprune.graph.model import Model
from onnxprune.options.prune import KEEP_GOALS, MethodOptions, PruneOptions
from onnxprune.passes.prune import Method, Pruner
from onnxprune.report.outcome import Outcome


@command(PruneOptions)
def prune(options: PruneOptions) -> Outcome:
    """Prune `model`, a path or a proto. With no `output`, the result is only `Outcome.model`."""
    if options.save_plan:
        others = [p for p in (options.model, options.output) if isinstance(p, str | Path)]
        check_writable(Path(options.save_plan), *map(Path, others))
    plan = Plan.load(Path(options.plan)) if options.plan else None
    job = Job(options.model, options)
    pruner = pruner_for(job, job.start, options, options.goal)
    outcome = outcome_for(job, pruner)
    selection, model, judge = reach_goal(job, pruner, options, outcome, plan)
    deliver(job, model, outcome, judge)
    if options.save_plan:
        made = Plan.of(pruner.channels, selection, job.source_sha256)
        made.save(Path(options.save_plan))
    return outcome


def pruner_for(
    job: Job, model: Model, options: MethodOptions, goal: str, drops_tokens: bool = True
) -> Pruner:
    """With the defaults for whatever `options` leave open."""
    has_data = job.options.data is not None
    budget = options.budget or (
        "sensitivity" if has_data and goal != "keep_channels" else "uniform"
    )
    by_latency = bool(job.options.target) and goal in ("speedup", "latency_ms", "max_drop")
    channels = ChannelGraph(model, options.include, options.exclude, measured=has_data)
    repair = options.repair or ("refit" if has_data else "none")
    # A criterion speaks of channels, so naming one asks for nothing but channels to be cut.
    free = budget == "sensitivity" and not options.channels_only and goal != "keep_channels"
    method = Method(
        options.criterion or "residual",
        budget,
        repair,
        options.align or (job.target.align if job.options.target else None),
        drops_blocks=free and by_latency,
        splits_layers=free and repair == "refit" and options.criterion is None,
        drops_tokens=free and drops_tokens and not (options.include or options.exclude),
    )
    return Pruner(job.evidence(channels, options), method)


def outcome_for(job: Job, pruner: Pruner) -> Outcome:
    method = pruner.method
    chosen = {"criterion": method.criterion, "budget": method.budget, "repair": method.repair}
    outcome = outcome_of(job, chosen)
    outcome.notes = pruner.evidence.notes
    outcome.notes["frozen"] = {group.name: group.frozen for group in pruner.channels.frozen_groups}
    return outcome


def reach_goal(
    job: Job, pruner: Pruner, options: PruneOptions, outcome: Outcome, plan: Plan | None = None
) -> tuple[Selection, Model, Judge | None]:
    """What stays, the repaired model, and what is still to be checked on the saved file."""
    if not pruner.choices:
        raise missed(
            outcome, "No channel of this model can be pruned. `onnxprune inspect` says why."
        )
    goal, judge = options.goal, None
    if goal == "max_drop":
        if job.data is None:
            raise InputError("--max-drop is measured on data. Give --data.")
        return *deepest_cut(job, pruner, outcome), never_slower(job)
    if plan:
        selection = replayed(job, pruner, plan, options.data is not None or bool(options.criterion))
    elif goal in KEEP_GOALS:
        selection = pruner.select(counts_for_size(pruner, goal, getattr(options, goal), outcome))
    else:
        selection = pruner.select(counts_for_speed(job, pruner, options, outcome))
        judge = speed_judge(job, options)
    outcome.notes["dropped_blocks"] = [branch.join for branch in selection.dropped]
    outcome.notes["split_layers"] = selection.ranks
    outcome.notes["cropped_kernels"] = selection.sides
    outcome.notes["kept_tokens"] = selection.tokens
    return selection, pruner.build(selection), judge
