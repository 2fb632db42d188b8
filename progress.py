"""The progress bar, the metrics file, signals that ask a run to stop, and a stdout that may close.

Only one rank should print and write, or N bars would fight over the terminal. This file sends
nothing between ranks. The caller says which rank prints, and has the ranks agree before stopping.

    from progress import progress_log, stop_signals

    with stop_signals() as signals, progress_log(3, file="metrics.jsonl") as record:
        for step in (1, 2, 3):
            record({"step": step, "loss": 1 / step}, f"loss {1 / step:.2f}")
            if signals:
                break
"""

import itertools
import json
import math
import os
import signal
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, redirect_stdout
from pathlib import Path
from typing import Any, BinaryIO

from tqdm import tqdm

__all__ = ["progress_log", "stop_signals"]

PLAIN_EVERY = 25  # steps between lines, where the output is no terminal


@contextmanager
def progress_log(
    steps: int, *, done: int = 0, file: str | Path | None = None, is_main: bool = True
) -> Iterator[Callable[[Mapping[str, float], str], None]]:
    """Gives `record(metrics, summary)`, to be called as each step ends. `metrics` has a "step".

    The summary goes on a bar or into plain lines, and the metrics become a line of JSON in `file`.
    A resumed run starts after step `done`. Later lines first move to a file of their own, so that
    no step appears twice and none is lost.
    """
    keep_until = done if done < steps else math.inf  # a run with no step to take repeats none
    has_bar = is_main and sys.stdout.isatty()
    with (
        _open_after(file, keep_until) if file and is_main else nullcontext() as log,
        tqdm(initial=done, total=steps, disable=not has_bar, file=sys.stdout, unit="step") as bar,
    ):

        def record(metrics: Mapping[str, float], summary: str) -> None:
            if log:
                log.write(_as_line(metrics))
                log.flush()
            bar.set_postfix_str(summary, refresh=False)
            bar.update()
            step = metrics["step"]
            is_worth_a_line = step in (done + 1, steps) or step % PLAIN_EVERY == 0
            if is_main and not has_bar and is_worth_a_line:
                print(f"step {step:<6} {summary}", flush=True)

        yield record


def add_to_row(file: str | Path, step: int, key: str, value: float) -> None:
    """Adds a late value, such as a validation loss, to the file's last line, if that is `step`."""
    with open(file, "r+b") as log:
        log.seek(max(0, log.seek(0, os.SEEK_END) - 2**16))  # no line is that long
        lines = log.readlines()
        row = json.loads(lines[-1]) if lines else {}
        if row.get("step") == step and key not in row:
            log.seek(-len(lines[-1]), os.SEEK_END)
            log.write(_as_line(row | {key: value}))  # over the old line, so a kill can't lose it
            log.truncate()


def _as_line(row: Mapping[str, float | None]) -> bytes:
    """JSON has no NaN or infinity, so those become null."""
    finite = {key: v if v is not None and math.isfinite(v) else None for key, v in row.items()}
    return json.dumps(finite).encode() + b"\n"


@contextmanager
def _open_after(file: str | Path, step: float) -> Iterator[BinaryIO]:
    """Opens the file for appending, after setting aside whatever follows the line of `step`."""
    with open(file, "a+b") as log:
        log.seek(0)
        end = 0
        for line in log:
            try:
                if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                    break
            except (ValueError, KeyError, TypeError):  # the run was killed while writing this line
                break
            end += len(line)
        log.seek(end)
        if rest := log.read():
            _set_aside(Path(file), rest)
            log.truncate(end)
        yield log


def _set_aside(file: Path, lines: bytes) -> None:
    names = (file.with_name(f"{file.name}.cut-{number}") for number in itertools.count(1))
    aside = next(name for name in names if not name.exists())
    aside.write_bytes(lines)
    count = len(lines.splitlines())
    print(f"set aside   {count} later lines of {file.name}, in {aside}", flush=True)


# Stopping well


@contextmanager
def stop_signals() -> Iterator[list[int]]:
    """Collects requests to stop in a list, so that the loop can choose its moment.

    They are SIGTERM, Ctrl-C, SIGUSR1 (Slurm's usual warning) and SIGHUP (the terminal has closed).
    """
    received: list[int] = []
    kinds = [signal.SIGTERM, signal.SIGINT]
    if sys.platform != "win32":
        kinds.append(signal.SIGUSR1)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup asks the run to go on
            kinds.append(signal.SIGHUP)
    before = [signal.signal(kind, lambda number, _: received.append(number)) for kind in kinds]
    try:
        yield received
    finally:
        for kind, handler in zip(kinds, before, strict=True):
            signal.signal(kind, handler)


@contextmanager
def surviving_stdout() -> Iterator[None]:
    """In here, printing to a closed pipe or terminal does nothing, and so can't end a run."""
    with open(os.devnull, "w") as nowhere, redirect_stdout(_Surviving(sys.stdout or nowhere)):
        yield


class _Surviving:
    def __init__(self, stream: Any) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        try:
            self.stream.write(text)
            self.stream.flush()
        except OSError:  # point it at nothing, or Python's own last flush would fail too
            with open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), self.stream.fileno())
        return len(text)

    def flush(self) -> None:
        self.write("")
