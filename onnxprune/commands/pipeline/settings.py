"""From the values in a pipeline to checked options and arguments."""

import dataclasses
import inspect
import typing
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from onnxprune.commands.pipeline.read import Settings
from onnxprune.errors import InputError, unknown_name
from onnxprune.options.base import comma_list

PATHS = ("larger_teacher", "data", "val", "latency_table", "plan")
SWITCH = {"true": True, "false": False}


def check_keys(settings: Settings, allowed: Collection[str]) -> None:
    for key in settings:
        if not allowed:
            raise InputError(f"This pass has no settings. Remove {key!r}.")
        if key not in allowed:
            raise unknown_name("setting", key, allowed)


def option_values(
    options_type: type, allowed: Collection[str], settings: Settings, folder: Path
) -> Settings:
    """As the text of a command line, so that the options' own parsing and checks apply.

    Relative paths start at `folder`.
    """
    check_keys(settings, allowed)
    fields = {field.name: field for field in dataclasses.fields(options_type)}
    values: Settings = {}
    for key, value in settings.items():
        spec, texts = fields[key].metadata["spec"], _texts(key, value)
        if fields[key].default is False:
            values[key] = _parsed(key, value, bool)
        elif spec.repeatable or (spec.parse is comma_list and isinstance(value, list)):
            values[key] = texts
        elif key in PATHS:
            values[key] = folder / Path(",".join(texts)).expanduser()
        else:
            values[key] = ",".join(texts).lower() if spec.choices else ",".join(texts)
    return values


def pass_arguments(parameters: Mapping[str, inspect.Parameter], settings: Settings) -> Settings:
    check_keys(settings, parameters)
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and name not in settings:
            raise InputError(f"The setting {name!r} is missing. Add it to the step.")
    return {key: _parsed(key, value, parameters[key].annotation) for key, value in settings.items()}


def _parsed(key: str, value: Any, hint: Any) -> Any:
    kinds = typing.get_args(hint) if type(None) in typing.get_args(hint) else (hint,)
    kind, text = kinds[0], ",".join(_texts(key, value))
    container = typing.get_origin(kind)
    if isinstance(container, type) and issubclass(container, Iterable):
        items = value if isinstance(value, list) else comma_list(text)
        return [_parsed(key, item, typing.get_args(kind)[0]) for item in items]
    try:
        if kind is bool:
            return SWITCH[text.lower()]
        return kind(text) if kind in (int, float, str) else value
    except (KeyError, ValueError):
        wanted = {bool: "true or false", int: "a whole number"}.get(kind, "a number")
        raise InputError(f"The setting {key!r} cannot be {text!r}. Give {wanted}.") from None


def _texts(key: str, value: Any) -> list[str]:
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str | int | float) for item in items):
        raise InputError(f"The setting {key!r} is nested. Give text, a number or a list of those.")
    return [str(item) for item in items]
