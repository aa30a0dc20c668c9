"""Options of `recover`."""

from dataclasses import KW_ONLY, dataclass, fields
from itertools import combinations, product
from typing import Any

from onnxprune.errors import InputError
from onnxprune.options.base import FRACTION, POSITIVE, SHARE, Check, flag, option
from onnxprune.options.prune import (
    SPEED_GOALS,
    JobOptions,
    MethodOptions,
    PruneOptions,
    SpeedOptions,
)

DEFAULT_MINUTES = 10
COUNT: Check = (lambda n: isinstance(n, int) and n > 0, "a whole number above 0")
GOALS = ("keep_macs", "keep_params", *SPEED_GOALS)
EXCLUSIVE = [("minutes", "steps"), ("soft", "criterion"), ("soft", "budget")]
EXCLUSIVE += [*combinations(GOALS, 2), *product(("rounds", "soft"), ("reshape", *SPEED_GOALS))]


@dataclass
class RecoverOptions(JobOptions, MethodOptions, SpeedOptions):
    """Win back accuracy by training a pruned model to answer as the dense one does.

    It needs the extra `recover`, and no labels. With a goal it also prunes, as `prune` does. A
    --keep-* share can be reached in --rounds of cut, repair and training.
    """

    pruned: Any
    _: KW_ONLY
    teacher: Any = option("the dense model (default with a goal: the model given)", "DENSE")
    larger_teacher: Any = option(
        "a more accurate classifier or detector to learn from, with the dense model's classes and "
        "preprocessing",
        "MODEL",
    )
    minutes: float | None = option(
        f"time to train for, in all (default: {DEFAULT_MINUTES})", "N", parse=float, check=POSITIVE
    )
    steps: int | None = option(
        "steps to train for, in all; unlike --minutes it repeats exactly",
        "N",
        parse=int,
        check=COUNT,
    )
    label_weight: float | None = option(
        "the labels' weight against the teacher, for a classifier or detector: 0 ignores them, 1 "
        "is plain fine-tuning (default: up to 0.5, by how many there are)",
        "F",
        parse=float,
        check=FRACTION,
    )
    batch: int | None = option(
        "samples in a step (default: by the input's size)", "N", parse=int, check=COUNT
    )
    device: str = option("where to train", default="auto", choices=("auto", "cpu", "cuda"))
    keep_macs: float | None = option(
        "prune to this share of the teacher's MACs", "F", parse=float, check=SHARE
    )
    keep_params: float | None = option(
        "prune to this share of the teacher's parameters", "F", parse=float, check=SHARE
    )
    rounds: int | None = option(
        "cuts to reach --keep-* in, with training after each (default: 1)",
        "N",
        parse=int,
        check=(lambda n: isinstance(n, int) and 0 < n <= 100, "a whole number from 1 to 100"),
    )
    scale_penalty: float | None = option(
        "first do sparsity training, with this L1 weight on the channels' scales, such as 2e-4",
        "F",
        parse=float,
        check=POSITIVE,
    )
    soft: bool = option("choose channels by soft filter pruning", default=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        for pair in EXCLUSIVE:
            if all(getattr(self, name) for name in pair):
                raise InputError(f"{' and '.join(map(flag, pair))} conflict. Give only one.")
        if self.data is None:
            raise InputError("There is nothing to train on. Give --data, a folder of images.")
        of_a_cut = {"rounds", "soft", *(field.name for field in fields(MethodOptions))}
        of_a_cut -= {"include", "exclude"} if self.scale_penalty else set()
        if not self.goal and (given := sorted(n for n in of_a_cut if getattr(self, n))):
            raise InputError(f"{flag(given[0])} is for pruning. Give --keep-macs too, or drop it.")
        if self.teacher is None and not (self.goal or self.scale_penalty):
            raise InputError("There is no teacher. Give --teacher, the model before it was pruned.")
        if self.steps and self.steps < self.trainings:
            raise InputError(f"--steps is shared by {self.trainings} trainings. Give many more.")
        if self.is_routed:
            self.of_the_cut()

    @property
    def goal(self) -> str | None:
        return next((name for name in GOALS if getattr(self, name)), None)

    @property
    def is_routed(self) -> bool:
        """Whether the cut is chosen among sizes and precisions too."""
        return self.goal in SPEED_GOALS or self.reshape

    def of_the_cut(self) -> PruneOptions:
        shared = {field.name for field in fields(PruneOptions)} & vars(self).keys()
        return PruneOptions(self.pruned, **{name: getattr(self, name) for name in shared})

    @property
    def total_minutes(self) -> float | None:
        return None if self.steps else self.minutes or DEFAULT_MINUTES

    @property
    def trainings(self) -> int:
        """How many share the minutes or steps."""
        cuts = (self.rounds or 1) * (2 if self.soft else 1) if self.goal else 0
        return max(1, cuts + bool(self.scale_penalty))
