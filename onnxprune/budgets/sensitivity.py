"""Cut where the measured damage to the task is least for what is saved."""

import functools

import numpy as np

from onnxprune.budgets.allocate import least_damage
from onnxprune.budgets.base import BUDGETS, Allocator, Ranking

# The damage of dropping tokens is measured in full. That of the other cuts comes from a gradient,
# which misses what saturated attention and normalisation hide.
UNDERRATED_IN_TRANSFORMERS = 4


@BUDGETS.register("sensitivity")
def sensitivity(ranking: Ranking) -> Allocator:
    evidence = ranking.evidence
    calibration = evidence.measured("--budget sensitivity")
    found = calibration.damages(ranking.orders, ranking.repaired)
    names = [group.name for group in evidence.channels.groups]
    names += [f"{name} (rank)" for name in found.ranks]
    names += [f"{name} (kernel)" for name in found.sides]
    curves = [*found.groups, *found.ranks.values(), *found.sides.values()]
    if calibration.schedules:
        names.append("tokens")
        curves.append(np.append(np.inf, calibration.token_damages / UNDERRATED_IN_TRANSFORMERS))
    damages = [curve[choices] for curve, choices in zip(curves, ranking.choices, strict=True)]
    evidence.notes["sensitivity"] = {
        name: {"kept": choices.tolist(), "damage": damage.tolist()}
        for name, choices, damage in zip(names, ranking.choices, damages, strict=True)
    }
    return functools.partial(least_damage, ranking.choices, damages)
