"""The process's streams and signals, for the length of a command."""

import contextlib
import io
import logging
import os
import signal
import sys
from collections.abc import Iterator
from typing import TextIO

from onnxprune.errors import InputError
from onnxprune.progress import log
from onnxprune.report.text import printable

STOPPING = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


class Stopped(KeyboardInterrupt):
    """Unwinding, unlike a signal's default death, removes half-written files."""

    def __init__(self, number: int) -> None:
        self.status = 128 + number


class OneLine(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(record.getMessage())


class EachStageOnce(logging.Filter):
    """A search goes through the same stages for each trial, whose own lines show its progress."""

    def __init__(self) -> None:
        self._shown: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        if not hasattr(record, "is_stage"):
            return True
        is_new = record.getMessage() not in self._shown
        self._shown.add(record.getMessage())
        return is_new


@contextlib.contextmanager
def terminal() -> Iterator[None]:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(OneLine())
    handler.addFilter(EachStageOnce())
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    # A signal that is ignored, as under nohup, stays so.
    caught = [number for number in STOPPING if signal.getsignal(number) == signal.SIG_DFL]
    for number in caught:
        signal.signal(number, _stop)
    try:
        yield
    finally:
        for number in caught:
            signal.signal(number, signal.SIG_DFL)
        log.removeHandler(handler)
        log.setLevel(logging.NOTSET)
        for stream in filter(None, (sys.stdout, sys.stderr)):
            _flush_or_discard(stream)


def show(text: str) -> None:
    """A reader that has left, such as `head`, changes nothing about how the command went."""
    try:
        with contextlib.suppress(BrokenPipeError):
            print(text, flush=True)
    except OSError as error:
        raise InputError(f"Cannot print the result: {error.strerror}. Free some space.") from error


def _stop(number: int, _: object) -> None:
    raise Stopped(number)


def _flush_or_discard(stream: TextIO) -> None:
    """Python would try again on exit, complain and change the exit status."""
    try:
        stream.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
