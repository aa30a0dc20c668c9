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
        studied = {split.name for split in calibration.studied}
        more = [calibration.blocks[name].layer for name in selection.ranks if name not in studied]
        calibration.studied = [*calibration.studied, *map(Split, more)]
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
