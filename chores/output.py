"""Checks, before any training, that a run can write its files and will destroy no one's work."""

import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import checkpoint
import device
from chores import reading
from chores.errors import Refusal
from chores.report import METRICS, say


@contextmanager
def lock_folder(folder: str | Path) -> Iterator[None]:
    """Makes `folder`, checks that all ranks share it, and keeps other runs out until the end."""
    checkpoint.check_writable(folder)
    context = f"cannot write to {folder}"
    name = checkpoint.run_on_rank_0_and_broadcast(
        context, lambda: tempfile.mkdtemp(prefix=".probe-", dir=folder)
    )
    probe = Path(folder, Path(name).name)
    deadline = time.monotonic() + 3  # a network file system may lag
    while not probe.exists() and time.monotonic() < deadline:
        time.sleep(0.1)
    is_seen = device.gather(probe.exists())
    checkpoint.run_on_rank_0_and_broadcast(context, probe.rmdir)
    if not all(is_seen):
        rank = is_seen.index(False)
        raise Refusal(f"rank {rank} has another {folder}, so use a file system that they all share")

    with open(Path(folder, ".lock"), "a") as file:  # a lock ends with its process, even on a crash
        checkpoint.run_on_rank_0_and_broadcast(context, lambda: _lock(file))
        yield


def _lock(file: Any) -> None:
    if sys.platform == "win32":
        return
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise ValueError("another run is using it, so wait for that or choose another") from None
    except OSError as error:
        say(f"warning     cannot lock {file.name} ({error.strerror}) against a second run")


def check_export(path: str, out: str | None, found_nothing_to_resume: bool) -> None:
    """Fails now if the export couldn't be written, or would replace what it should not."""
    file = Path(path)
    if file.is_dir() or os.path.basename(path) in ("", ".", ".."):
        raise ValueError("it is a folder, so name a file in it")
    if out and file.resolve() == Path(out, METRICS).resolve():
        raise ValueError("it is the run's log, so choose another name")
    if file.exists() and not (file.is_file() and _is_empty_or_weights(path)):
        raise ValueError("it exists and holds no earlier weights, so choose another name")
    if found_nothing_to_resume and file.exists() and file.stat().st_size > 0:
        raise ValueError(
            f"it exists, and {out} has no checkpoint to resume, so check --out; "
            "to replace it with a new run's weights, drop --resume"
        )
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".probe-", dir=file.parent) as scratch:
        final = Path(scratch, file.name)
        checkpoint.temporary_path(final).touch()
        checkpoint.temporary_path(final).replace(final)


def _is_empty_or_weights(path: str) -> bool:
    try:
        weights, _ = reading.read_export(path)
        dtypes = [tensor.dtype for tensor in weights.values()]
        return any(dtype.is_floating_point for dtype in dtypes)
    except (ValueError, AttributeError):  # it is anything else
        return os.path.getsize(path) == 0
