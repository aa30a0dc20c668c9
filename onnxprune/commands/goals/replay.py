"""`--plan`."""

import dataclasses

from onnxprune.channels.plan import Plan, Selection
from onnxprune.commands.job import Job
from onnxprune.errors import InputError
from onnxprune.graph.factor import Split
from onnxprune.passes.prune import Pruner
from onnxprune.progress import log


def replayed(job: Job, pruner: Pruner, plan: Plan, can_rank: bool) -> Selection:
    selection = plan.resolve(pruner.channels)
    if selection.ranks:
        if pruner.method.repair != "refit":
            raise InputError(
                "The plan splits layers, and only the refit can make their weights. "
                "Give --data, with --repair refit."
            )
        calibration = pruner.evidence.measured("A plan that splits layers")
        more = selection.ranks.keys() - {split.name for split in pruner.splits}
        layers = (block.layer for name, block in calibration.blocks.items() if name in more)
        pruner.study([*pruner.splits, *map(Split, layers)])
    if plan.source_sha256 == job.source_sha256:
        return selection
    if not can_rank:
        raise InputError(
            "The plan was made on other weights, so its channels have to be chosen again. "
            "Give --data, or ask for --criterion l2."
        )
    log.info("The plan was made on other weights: keeping its widths and ranking afresh.")
    keep = pruner.ranking.keep(pruner.channels.counts(selection.keep))
    return dataclasses.replace(selection, keep=keep)
