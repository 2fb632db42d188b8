"""Ends a lesson with a sentence when its ranks get out of step, where torch would hang or crash.

No technique is in here, and you need not read it. Ranks get out of step in two ways:

- One waits in a collective that another never calls. We give up after PATIENCE seconds.
- They call different collectives. Before each one, the first rank to arrive writes down what it is
  about to call, in the small key-value store that the ranks share, and the others compare.

On the way, it notes two clues for diagnosis.py: a tensor that is used while it is in flight, and a
sum of equal copies. And it lets one rank stop at a `breakpoint()` while the others wait.
"""

import ast
import inspect
import json
import os
import pdb
import re
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch._dynamo  # torch would load this in the middle of a lesson, while other ranks wait
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

PATIENCE = 15  # seconds, unless the lesson has a breakpoint()
_USUALLY = (
    "That usually means that one rank skipped a collective, or called them in another order. "
    "Look for an `if` on the rank or on its data, and check each `group`. "
    "A send or a receive waits in the same way, until the other rank calls its match."
)
# Each kind of call, by a part of the name of torch's operator. The first that fits counts.
_KINDS = ["reduce-scatter", "all-reduce", "all-gather", "all-to-all", "broadcast", "barrier"]
_KINDS += ["reduce", "gather", "scatter", "send", "recv"]

clues: dict[str, str] = {}  # the first "race" and the first "copies" that this rank has seen
_in_flight: dict[dist.Work, tuple[str, list[torch.Tensor], list[torch.Tensor]]] = {}


def start() -> None:
    """Call this once the ranks are connected."""
    patience = timedelta(seconds=PATIENCE)
    if _has_a_breakpoint():
        patience, sys.breakpointhook = timedelta(days=1), _debug_one_rank
    dist.barrier()
    world: Any = dist.group.WORLD
    world.set_timeout(patience)
    dist.distributed_c10d.default_pg_timeout = patience  # for groups that the lesson makes
    wait = dist.Work.wait

    def wait_or_explain(work: dist.Work, timeout: timedelta = patience) -> bool:
        _in_flight.pop(work, None)
        with _explaining():
            return wait(work, timeout)  # a send or a receive heeds no other timeout

    dist.Work.wait = wait_or_explain  # type: ignore[assignment, method-assign]
    _Comparing().__enter__()


def describe(op: Any, args: Any) -> tuple[str, dist.ProcessGroup, dict[str, Any]] | None:
    """If an operator is a collective, a send or a receive: its kind, group and named arguments."""
    if op.namespace != "c10d":
        return None
    name = op.__name__.replace("_", "")
    kind = next((kind for kind in _KINDS if kind.replace("-", "") in name), name)
    named = dict(zip((one.name for one in op._schema.arguments), args, strict=False))
    return kind, dist.ProcessGroup.unbox(named["process_group"]), named


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def work_in(result: Any) -> dist.Work:
    """The handle, from what a collective's operator has returned."""
    return dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)


class _Comparing(TorchDispatchMode):
    """torch passes every operator through `__torch_dispatch__`, and collectives are operators."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: Counter[dist.ProcessGroup] = Counter()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(hasattr(one, "to_local") for one in types):
            return NotImplemented  # a DTensor's operator comes back here as plain ones
        if _in_flight:
            _look_for_a_race(op, args)
        call = describe(op, args)
        if not call:
            return op(*args, **(kwargs or {}))
        with _explaining():
            self.compare(*call)
            result = op(*args, **(kwargs or {}))
        # The first argument is where the result goes, except on a rank that only gives.
        filled = [] if call[0] in ("send", "broadcast", "reduce") else tensors_in(args[0])
        _in_flight[work_in(result)] = f"the {call[0]} of {_place()}", filled, tensors_in(args)
        return result

    def compare(self, kind: str, group: dist.ProcessGroup, named: dict[str, Any]) -> None:
        if kind in ("send", "recv"):  # only two ranks take part
            return
        tensors, checksum = tensors_in(list(named.values())), 0.0
        if kind == "all-reduce" and named["reduce_op"].op() == 0 and tensors[0].numel() > 1:  # SUM
            checksum = tensors[0].double().square().sum().item()
        if kind not in ("all-to-all", "barrier", "gather", "scatter"):  # where sizes may differ
            kind += f" of {max(tensor.nbytes for tensor in tensors):,} bytes"
        self.calls[group] += 1
        key = (
            f"call {self.calls[group]} of {group.group_name} {dist.get_process_group_ranks(group)}"
        )
        mine = f"{kind};{checksum};rank {dist.get_rank()} at {_place()}"
        theirs = _store().compare_set(key, "", mine).decode()
        first, their_checksum, who = theirs.split(";", 2)
        if theirs != mine and float(their_checksum) == checksum != 0:
            clues.setdefault("copies", _place())
        if first != kind:
            _stop(
                f"The ranks are out of step: {who} called {first}, "
                f"but rank {dist.get_rank()} at {_place()} called {kind}. {_USUALLY}"
            )


def _look_for_a_race(op: Any, args: Any) -> None:
    """A race gives a wrong result only now and then, but its cause can be seen every time."""
    if op.is_view or re.search("_like|new_|_view", op.__name__):  # these touch no values
        return
    pairs = zip(op._schema.arguments, args, strict=False)
    written = tensors_in([arg for one, arg in pairs if one.alias_info and one.alias_info.is_write])
    for what, filled, given in _in_flight.values():
        for verb, ours, theirs in (("writes to", written, given), ("reads", args, filled)):
            if any(_overlap(a, b) for a in tensors_in(ours) for b in theirs):
                clue = f"{_place()} {verb} a tensor that {what} still has in flight"
                clues.setdefault("race", clue)


def _overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether they share bytes. Of a tensor with gaps, we look only at its first number."""
    ends = [one.data_ptr() + (one.nbytes if one.is_contiguous() else 1) for one in (a, b)]
    return a.numel() * b.numel() > 0 and max(a.data_ptr(), b.data_ptr()) < min(ends)


def _has_a_breakpoint() -> bool:
    if os.environ.get("PYTHONBREAKPOINT") == "0":
        return False
    nodes = ast.walk(ast.parse(Path(sys.argv[0]).read_bytes()))
    return any(isinstance(node, ast.Name) and node.id == "breakpoint" for node in nodes)


def _debug_one_rank() -> None:
    """There is only one keyboard, so it goes to the first rank that reaches a breakpoint()."""
    me = f"(rank {dist.get_rank()}) "
    if _store().compare_set("the rank in the debugger", "", me).decode() == me:
        print("This rank came first. To choose one, write `if rank == 0: breakpoint()`.")
        debugger = pdb.Pdb()
        debugger.prompt = me
        debugger.set_trace(sys._getframe(1))


@contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        who = f"Rank {dist.get_rank()} at {_place()}"
        if re.search("timed out|timeout", str(error), re.IGNORECASE):
            _stop(f"{who} has waited {PATIENCE} seconds for the others. {_USUALLY}")
        if re.search("by peer|connection was likely closed|broken pipe", str(error), re.IGNORECASE):
            time.sleep(2)  # that rank may have timed out, and then has more to say
            _stop(f"{who} was waiting for a rank that has ended, so look for that one's error.")
        raise


def _place() -> str:
    """The innermost line of the lesson itself that is running."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__") != "__main__":
        frame = frame.f_back
    return f"line {frame.f_lineno} of {Path(frame.f_code.co_filename).name}" if frame else "?"


def _store() -> Any:
    return dist.distributed_c10d._get_default_store()


def _stop(message: str) -> NoReturn:
    """The first rank to get here speaks for all. A clean exit would wait for the other ranks."""
    with suppress(RuntimeError):  # the store may have ended with another rank
        if _store().add("ranks that have stopped", 1) == 1:
            print(message, flush=True)
        leave_for_torchrun(_store().compare_set("why they stopped", "", message).decode())
    sys.stdout.flush()
    os._exit(1)


def leave_for_torchrun(message: str) -> None:
    """torchrun prints a long traceback of its own, and ends it with what is in this file."""
    if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        Path(path).write_text(json.dumps({"message": message}))
