"""Write docs/reference.md from the options dataclasses."""

import dataclasses
import inspect
from pathlib import Path
from typing import Any

import onnxprune
from onnxprune.cli.parser import COMMAND_LINE_ONLY, options_type
from onnxprune.options.base import flag
from onnxprune.options.board import BoardOptions
from onnxprune.options.data import DataOptions
from onnxprune.options.gate import GateOptions
from onnxprune.options.prune import JobOptions, LayerOptions, MethodOptions
from onnxprune.options.shared import GeneralOptions, ShapeOptions
from onnxprune.options.target import DeviceOptions, TargetOptions

REFERENCE = Path(__file__).parents[1] / "docs" / "reference.md"
GROUPS = {
    "Shape": ShapeOptions,
    "Data": DataOptions,
    "Gate": GateOptions,
    "Device": DeviceOptions,
    "Board": BoardOptions,
    "Latency": TargetOptions,
    "Layer": LayerOptions,
    "Method": MethodOptions,
    "Output": JobOptions,
    "General": GeneralOptions,
}
HEADER = ["| option | default | meaning |", "| --- | --- | --- |"]
INTRODUCTION = """\
# Command and API reference

`python tools/write_reference.py` writes this page from the code.

Each command is also a function of the same name in `onnxprune`. Arguments in capitals are
positional, and `--an-option` is the keyword `an_option`. A repeatable option takes a list.

```python
import onnxprune

outcome = onnxprune.prune("dense.onnx", output="pruned.onnx", data="images", keep_macs=0.8)
print(outcome.summary(), outcome.after.macs, outcome.facts())
```

| exit status | in Python | meaning |
| --- | --- | --- |
| 0 | the result | done |
| 2 | `InputError` or its base `OnnxpruneError` | bad input or usage, or a failed write |
| 3 | `GoalMissedError`, with its `.result` | a goal or gate was missed; no model is written |
| 130, 143 | `KeyboardInterrupt` for Ctrl-C | stopped by Ctrl-C or SIGTERM |

Progress goes to standard error, or in Python to the `onnxprune` logger. Results go to standard
output."""


def reference() -> str:
    parts = [INTRODUCTION]
    for name in onnxprune.COMMANDS:
        parts += _command(name)
    parts.append("## Shared options")
    for title, group in GROUPS.items():
        fields = [f for f in dataclasses.fields(group) if f.name in inspect.get_annotations(group)]
        parts += [f"### {title} options", "\n".join([*HEADER, *map(_row, fields)])]
    rows = [
        f"| `{' '.join(filter(None, (name, spec.get('metavar'))))}` | | {spec['help']} |"
        for name, spec in COMMAND_LINE_ONLY.items()
    ]
    return "\n\n".join([*parts, "### On the command line only", "\n".join(HEADER + rows)]) + "\n"


def _command(name: str) -> list[str]:
    options = options_type(name)
    fields = dataclasses.fields(options)
    groups = {title: group for title, group in GROUPS.items() if issubclass(options, group)}
    shared = {field for group in groups.values() for field in dataclasses.fields(group)}
    own = [field for field in fields if field not in shared and "spec" in field.metadata]
    usage = [field.name.upper() for field in fields if "spec" not in field.metadata]
    usage += [_spelling(f) for f in fields if "spec" in f.metadata and f.metadata["spec"].required]
    function = getattr(onnxprune, name)
    result = function.__annotations__["return"]
    returned = ", ".join(f"`{field.name}`" for field in dataclasses.fields(result))
    links = ", ".join(f"[{title.lower()}](#{title.lower()}-options)" for title in groups)
    return [
        f"## {name}",
        f"```text\nonnxprune {name} {' '.join(usage)} [options]\n```",
        inspect.getdoc(options) or "",
        *(["\n".join([*HEADER, *map(_row, own)])] if own else []),
        f"Shared options: {links}.",
        f"`onnxprune.{name}` returns `{result.__name__}`, with {returned}.",
    ]


def _spelling(field: dataclasses.Field[Any]) -> str:
    spec = field.metadata["spec"]
    value = spec.metavar or "|".join(spec.choices or ())
    return f"{spec.short or flag(field.name)} {value}".strip()


def _row(field: dataclasses.Field[Any]) -> str:
    spec = field.metadata["spec"]
    spelling = (f"{flag(field.name)}, " if spec.short else "") + _spelling(field)
    default = "" if field.default in (None, ()) or field.default is False else field.default
    cells = [f"`{spelling}`", str(default), spec.help + " (repeatable)" * spec.repeatable]
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


if __name__ == "__main__":
    REFERENCE.write_text(reference(), encoding="utf-8")
