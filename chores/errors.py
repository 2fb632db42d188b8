"""Ends a run with one sentence, which has the cause and the fix. Only a bug gets a traceback."""

import json
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

import torch
from torch._dynamo.exc import TorchDynamoException as CompileError  # has no public name

import checkpoint
import data
from chores import flags


class Refusal(Exception):
    """Ends the run with one sentence."""


@contextmanager
def checking_input() -> Iterator[None]:
    """Goes around the set-up, where a ValueError means bad input. In the loop, it means a bug."""
    try:
        yield
    except ValueError as error:
        raise Refusal(error) from None


@contextmanager
def error_exits() -> Iterator[None]:
    try:
        yield
    except (Refusal, OSError, data.DataError, checkpoint.CheckpointError) as error:
        refuse(error)
    except CompileError as error:
        refuse(f"torch.compile failed ({first_line(error)}), so drop --compile")
    except (MemoryError, RuntimeError) as error:
        # torch has a class for a GPU's lack of memory. The rest we can know only by their words,
        # which for a CPU's memory differ between Linux on x86, Windows and Arm.
        text = str(error).lower()
        says_memory = re.search("out of memory|can't allocate memory|not enough memory", text)
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or says_memory:
            refuse(f"a rank ran out of memory, {flags.LESS_MEMORY}")
        if re.search("timed out|wait timeout", text):
            refuse("a collective timed out, so look for a rank that is stuck, or raise --timeout")
        if re.search("connection (closed|reset) by peer", text):
            refuse("another rank has ended, so look for its error, or for a lack of memory")
        raise
    except KeyboardInterrupt:
        sys.exit(130)


def refuse(message: object) -> NoReturn:
    # torchrun follows our message with a traceback of its own, and ends with what is in this file.
    if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        details = {"py_callstack": str(message), "timestamp": int(time.time())}
        with suppress(OSError):
            Path(path).write_text(json.dumps({"message": {"message": "", "extraInfo": details}}))
    # Usually all ranks have the same error, and it should be printed once. So the others wait, and
    # torchrun ends them as soon as rank 0 has exited.
    if int(os.environ.get("LOCAL_RANK", 0)) != 0:
        time.sleep(5)
    sys.exit(f"error: {message}")


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
