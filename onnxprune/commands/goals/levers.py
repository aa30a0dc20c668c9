"""What each kind of cut bought and cost in the route that won, and what other options would add."""

import contextlib
from collections.abc import Collection
from dataclasses import replace

from onnxprune.commands.form import Form
from onnxprune.commands.goals.routes import Route, RouteSearch
from onnxprune.commands.goals.speed import could_add_int8
from onnxprune.commands.timing import stopwatch
from onnxprune.cuts.branches import merged
from onnxprune.cuts.resolution import least_as_sharp
from onnxprune.errors import InputError
from onnxprune.graph.model import Model
from onnxprune.notes import Lever, Levers, RouteRow

WORTH_NAMING = 1.03
# Of a stage with one kind of cut: its share of the time saved, and of the damage.
ALL = (1.0, 1.0)


def levers_of(search: RouteSearch, route: Route) -> Levers:
    """On a board, these come from its latency table, since each engine takes minutes to build."""
    baseline, timed = search.baseline, stopwatch(search.baseline, builds=False)

    def row(each: Route) -> RouteRow:
        assert each.kept
        small = next((f.drop for f in each.kept.beside if f.metric == "small_map50_95"), None)
        return RouteRow(str(each), timed(each.result.model)[0], each.drop, small)

    def drop_of(kinds: Collection[str], model: Model) -> float:
        if "resolution" in kinds and not route.form.is_drop_in:
            return search.uncut_drop(route.size)
        return baseline.retention(model, search.options).gated[0]

    won = row(route)
    levers, floats, formed = [], Form(None, route.form.is_drop_in), route.formed
    every = [
        ({"classes": ALL}, baseline.start, baseline.start is not baseline.dense),
        ({"resolution": ALL}, search.variants.at(route.size), route.size),
        (route.shares, route.cut, route.shares),
        ({"activations": ALL}, formed.with_relus, route.form.relu_layers),
        ({"branches": ALL}, merged(formed.with_relus, formed.merges), formed.merges),
        ({"precision": ALL}, route.cut, route.form.precision == "int8"),
    ]
    stages = [(shares, model) for shares, model, is_used in every if is_used]
    speedup, drop = 1.0, 0.0
    for number, (shares, model) in enumerate(stages, 1):
        reached = won.speedup, won.drop
        if number < len(stages):
            model = floats.of(baseline, model)
            reached = timed(model)[0], drop if "branches" in shares else drop_of(shares, model)
        gained, lost = reached[0] / speedup, reached[1] - drop
        levers += [
            Lever(kind, gained**time, lost * damage) for kind, (time, damage) in shares.items()
        ]
        speedup, drop = reached
    plain = row(search.plain) if search.plain else None
    unused = [
        f"{option} would make this {gain:.2f} times as fast, or allow a milder cut."
        for option, gain in option_gains(search, route, won.speedup).items()
    ]
    return Levers(levers, won, plain, unused)


def option_gains(search: RouteSearch, route: Route, speedup: float) -> dict[str, float]:
    """How many times faster each option that was not given would make `route`."""
    baseline, variants = search.baseline, search.variants
    timed, gains = stopwatch(baseline, builds=False), {}
    if baseline.scorer and not search.options.reshape and len(variants.sizes) > 1:
        size = least_as_sharp(variants.allowed, baseline.scorer.data.calibration, route.size)
        forms = route.form, replace(route.form, is_drop_in=False)
        models = map(variants.at, (route.size, size))
        inside, outside = (
            timed(f.of(baseline, m, True))[0] for f, m in zip(forms, models, strict=True)
        )
        gains["--reshape"] = outside / inside
    if could_add_int8(baseline.target):
        with contextlib.suppress(InputError):
            model = replace(route.form, precision="int8").of(baseline, route.cut, for_timing=True)
            gains["--precision int8"] = timed(model)[0] / speedup
    return {option: gain for option, gain in gains.items() if gain >= WORTH_NAMING}
