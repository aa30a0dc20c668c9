"""Options of `prune`, and those that it shares with the other commands that write a model."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from onnxprune.errors import InputError
from onnxprune.options.base import POSITIVE, SHARE, Options, StrPath, comma_list, flag, option
from onnxprune.options.board import BoardOptions
from onnxprune.options.data import DataOptions
from onnxprune.options.gate import GateOptions
from onnxprune.options.shared import GeneralOptions
from onnxprune.options.target import TargetOptions

KEEP_GOALS = ("keep_macs", "keep_params", "keep_channels")
SPEED_GOALS = ("speedup", "latency_ms", "fps")
GOALS = (*KEEP_GOALS, *SPEED_GOALS, "plan")


@dataclass(kw_only=True)
class JobOptions(GeneralOptions, BoardOptions, TargetOptions, GateOptions, DataOptions):
    """Shared by the commands that change a model and check the result."""

    output: StrPath | None = option("where to write the result", "OUT", short="-o", required=True)
    effort: str = option(
        "trades run time for accuracy", default="normal", choices=("quick", "normal", "best")
    )
    max_memory: float = option(
        "memory to aim for; activations beyond it go to temporary files",
        "GB",
        default=3.0,
        parse=float,
        check=POSITIVE,
    )


@dataclass(kw_only=True)
class LayerOptions(Options):
    include: Sequence[str] = option("change only the layers that match", "GLOB", repeatable=True)
    exclude: Sequence[str] = option("keep all filters of these layers", "GLOB", repeatable=True)


@dataclass(kw_only=True)
class MethodOptions(LayerOptions):
    criterion: str | None = option(
        "which channels matter: residual (the default), magnitude, variance, bmi, idesf, "
        "bn-scale, or with no data l1, l2 or fpgm",
        "NAME",
    )
    budget: str | None = option(
        "how many each group keeps: sensitivity (the default with data), uniform, redundancy, "
        "weight-flops or eagleeye",
        "NAME",
    )
    repair: str | None = option(
        "what follows the cut: refit (the default with data), bn-stats or none", "NAME"
    )
    channels_only: bool = option(
        "short for --cuts channels: no node is added or removed",
        default=False,
    )
    cuts: Sequence[str] | None = option(
        "the kinds of cut allowed, of channels, splits, crops, blocks, tokens, resolution, "
        "activations, branches and precision (default: all that suit the goal)",
        "A,B",
        parse=lambda text: comma_list(text.lower()),
        check=(lambda given: len(given) > 0, "at least one kind, such as channels,splits"),
    )
    reshape: bool = option(
        "let the file's input size change, with the output sizes that follow from it", default=False
    )
    align: int | None = option(
        "keep widths at multiples of this (default: the target's, or 4 to 16 by width)",
        "N",
        parse=int,
        check=POSITIVE,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.channels_only and set(self.cuts or ()) - {"channels"}:
            raise InputError("--channels-only and --cuts conflict. Give only one.")
        if self.reshape and (
            self.channels_only or "resolution" not in (self.cuts or ["resolution"])
        ):
            raise InputError(
                "--reshape changes the resolution. Add resolution to --cuts, or drop it."
            )


@dataclass(kw_only=True)
class SpeedOptions(Options):
    fps: float | None = option(
        "frames a second to reach on --target: the model alone, without decoding, preprocessing "
        "or NMS",
        "N",
        parse=float,
        check=POSITIVE,
    )
    speedup: float | None = option(
        "how many times faster to run on --target",
        "X",
        parse=float,
        check=(lambda x: 1 < x < 1000, "a factor above 1, such as 1.5"),
    )
    latency_ms: float | None = option(
        "time of one run to reach on --target", "T", parse=float, check=POSITIVE
    )


@dataclass
class PruneOptions(JobOptions, MethodOptions, SpeedOptions):
    """Make a model faster or smaller, repair it, and check the result.

    Give one goal: --fps, a --keep-* share, --speedup, --latency-ms, --plan, or --max-drop alone.
    """

    model: Any = field(metadata={"help": "the ONNX file to prune"})
    _: KW_ONLY
    keep_macs: float | None = option("share of the MACs to keep", "F", parse=float, check=SHARE)
    keep_params: float | None = option(
        "share of the parameters to keep", "F", parse=float, check=SHARE
    )
    keep_channels: float | None = option(
        "share of each group's channels to keep", "F", parse=float, check=SHARE
    )
    plan: StrPath | None = option("replay a saved plan", "FILE")
    save_plan: StrPath | None = option("also write the plan, as JSON", "FILE")

    def __post_init__(self) -> None:
        super().__post_init__()
        goals = [flag(name) for name in GOALS if getattr(self, name) is not None]
        if len(goals) > 1:
            raise InputError(f"{' and '.join(goals)} are each a goal. Give only one.")
        if not goals and self.max_drop is None:
            raise InputError("There is no goal. Give one, such as --keep-macs 0.8 or --max-drop 3.")
        if self.goal in SPEED_GOALS and not (self.target or self.board):
            raise InputError(f"{goals[0]} needs a device. Give --target cpu, a Jetson, or --board.")
        if self.reshape and self.goal in ("keep_params", "keep_channels"):
            raise InputError(
                f"No size changes what {goals[0]} counts. Drop --reshape, or give --speedup."
            )
        if self.data is None and not (self.criterion or self.plan):
            raise InputError(
                "With no --data, channels can be chosen only by their weights, which usually "
                "ruins a model that is not retrained. Give --data, or ask for --criterion l2."
            )

    @property
    def goal(self) -> str:
        return next((name for name in GOALS if getattr(self, name) is not None), "max_drop")
