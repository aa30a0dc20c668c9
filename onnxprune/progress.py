"""Progress and notes, on standard error."""

import logging
import sys
from collections.abc import Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

log = logging.getLogger("onnxprune")


def track(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Yield `items` under a bar with the time left, or after one plain line off a terminal.

    Silent unless the `onnxprune` logger is at INFO, as the command line sets it.
    """
    if not (log.isEnabledFor(logging.INFO) and sys.stderr.isatty()):
        log.info("%s", description, extra={"is_stage": True})
        yield from items
        return
    from rich import console, progress

    terminal = console.Console(stderr=True)
    yield from progress.track(items, description, total=total, console=terminal, transient=True)
