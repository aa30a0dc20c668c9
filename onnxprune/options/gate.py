"""Options that say what is scored, and how much of the score may be lost."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from onnxprune.errors import InputError, unknown_name
from onnxprune.options.base import FRACTION, PERCENT, Options, comma_list, option

# Takes the answers and the truth, one entry an item in each. Higher is better.
MetricFunction = Callable[[Sequence[Any], Sequence[Any]], float]

DEFAULT_CONF = 0.25
# Any run with data has a gate, so that a damaged model never passes for a result.
DEFAULT_MAX_DROP, NO_GATE = 10, 100
# The top of a drop's interval may lie past the limit by half of it, within these many points.
MARGINS = (1.5, 5.0)
# The chance that the true drop lies above the interval.
RISK = 0.05
FEWEST_SAMPLES = 30


@dataclass(kw_only=True)
class GateOptions(Options):
    max_drop: float | None = option(
        "most that may be lost, in percent of the dense score (default with data: 10; 100 lifts "
        "the gate)",
        "PERCENT",
        parse=float,
        check=PERCENT,
    )
    metric: str | MetricFunction | None = option(
        "score to judge by (default: top1, map50_95, miou, symbol_accuracy, "
        "psnr or cosine, by task)",
        "NAME",
    )
    max_class_drop: float | None = option(
        "most that any one class may lose, in percent", "PERCENT", parse=float, check=PERCENT
    )
    conf: float = option(
        "confidence at which a detection counts",
        "F",
        default=DEFAULT_CONF,
        parse=float,
        check=FRACTION,
    )
    classes: Sequence[str | int] | None = option(
        "only these classes, by name or index",
        "A,B",
        parse=comma_list,
        check=(lambda given: len(given) > 0, "at least one class, such as person,car"),
    )

    @property
    def drop_limit(self) -> float:
        return DEFAULT_MAX_DROP if self.max_drop is None else self.max_drop

    @property
    def drop_bound(self) -> float:
        """What the top of the drop's interval must not pass, for the limit to count as shown."""
        return self.drop_limit + min(max(self.drop_limit / 2, MARGINS[0]), MARGINS[1])

    @property
    def samples_needed(self) -> int:
        """To show the limit for a model that loses nothing on them."""
        return max(FEWEST_SAMPLES, math.ceil(-math.log(RISK) * 100 / self.drop_bound))

    def class_indices(self, names: Sequence[str]) -> list[int] | None:
        """`classes` as sorted positions in `names`, which has an entry for each class."""
        if self.classes is None:
            return None
        if not names:
            raise InputError("--classes needs a model with classes. Drop it, or give --task.")
        return sorted({_class_index(str(given), names) for given in self.classes})


def _class_index(given: str, names: Sequence[str]) -> int:
    if given in names:
        return names.index(given)
    if given.isdecimal() and int(given) < len(names):
        return int(given)
    if given.isdecimal() or all(name.isdecimal() for name in names):
        raise InputError(
            f"The model has no class {given!r}. Give --classes indices from 0 to {len(names) - 1}"
            f"{', or data that names the classes' * (not given.isdecimal())}."
        )
    raise unknown_name("class", given, names)
