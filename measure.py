"""Counters for what any training code sends and holds. They observe, and change no result.

Every collective is an operator to torch's dispatcher, even those that DDP starts from C++. So a
dispatch mode sees them all, in order, with their sizes. What a rank must send for each follows
from the best algorithm, a ring, on n ranks:

    all-gather, reduce-scatter    (n-1)/n of the whole tensor
    all-reduce                    twice that, since it is one of each
    all-to-all                    the rows that are for other ranks

    import torch
    from measure import Collectives, model_state

    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
    with Collectives() as log:
        model(torch.randn(2, 64)).sum().backward()
    print(log.counts(), log.sent(), model_state(model, torch.optim.SGD(model.parameters())))
    torch.distributed.destroy_process_group()
"""

import weakref
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode  # documented, though under this name

__all__ = ["Allocations", "Collective", "Collectives", "bytes_written", "model_state"]

KINDS = ("all-gather", "reduce-scatter", "all-reduce", "all-to-all", "broadcast")
BOOKKEEPING = 256  # bytes; a collective this small carries counts or a norm, not the model


@dataclass(frozen=True)
class Collective:
    kind: str
    axis: str
    ranks: int
    size: int  # bytes in the whole tensor
    sent: float  # bytes that this rank has to send


class Collectives(TorchDispatchMode):
    """While entered, appends each collective to `events`. `axes` gives names to process groups."""

    def __init__(self, axes: Mapping[dist.ProcessGroup, str] | None = None) -> None:
        super().__init__()
        self.axes = axes or {}
        self.events: list[Collective] = []

    def counts(self) -> Counter[str]:
        """How many collectives there were of each kind, bookkeeping apart."""
        return Counter(event.kind for event in self.events if event.size > BOOKKEEPING)

    def sent(self) -> float:
        return sum(event.sent for event in self.events)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # it comes back here as local operators and collectives
        result = op(*args, **(kwargs or {}))
        if op.namespace in ("c10d", "_c10d_functional"):
            name = op.__name__.replace("_", "")
            for kind in KINDS:
                if kind.replace("-", "") in name:
                    self._record(kind, op, args, result)
        return result

    def _record(self, kind: str, op: Any, args: Any, result: Any) -> None:
        named = dict(zip((one.name for one in op._schema.arguments), args, strict=False))
        group = named.get("process_group", named.get("group_name"))
        if isinstance(group, str):
            group = dist.distributed_c10d._resolve_process_group(group)  # type: ignore[arg-type]
        elif not isinstance(group, dist.ProcessGroup):
            group = dist.ProcessGroup.unbox(group)  # type: ignore[arg-type]
        ranks = group.size()
        size = max(sum(t.nbytes for t in _tensors(value)) for value in (*args, result))
        share = (ranks - 1) / ranks * (2 if kind == "all-reduce" else 1)
        if kind == "all-to-all":
            size = sum(t.nbytes for t in _tensors(named.get("input", named.get("input_tensors"))))
            if sum(splits := named.get("input_split_sizes", [])):
                share = 1 - splits[group.rank()] / sum(splits)
        if ranks > 1:
            axis = self.axes.get(group, "world" if group is dist.group.WORLD else "other")
            self.events.append(Collective(kind, axis, ranks, size, size * share))


def bytes_written() -> int | None:
    """All that this process has written so far, gloo's sockets included. Linux only."""
    io = Path("/proc/self/io")
    return int(io.read_text().split("wchar:")[1].split()[0]) if io.exists() else None


def model_state(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, int]:
    """Bytes that this rank holds now. It counts storage, so a view counts as all that it views."""
    gradients = [p.grad for p in model.parameters()]
    gradients += getattr(optimizer, "shard_grads", {}).values()
    return {
        "parameters": _storage_bytes(_tensors(list(model.parameters()))),
        "gradients": _storage_bytes(_tensors(gradients)),
        "optimizer": _storage_bytes(
            _tensors([[*one.values()] for one in optimizer.state.values()])
        ),
    }


class Allocations(TorchDispatchMode):
    """Follows the tensors that are made while it is entered. `peak` is the most that `live` was.

    After a forward, the live ones are the activations that were saved for backward.
    """

    def __init__(self) -> None:
        super().__init__()
        self.storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.peak = 0

    def live(self) -> int:
        return sum(storage.nbytes() for storage in self.storages)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented
        result = op(*args, **(kwargs or {}))
        new = {tensor.untyped_storage() for tensor in _tensors(result)}
        new -= {tensor.untyped_storage() for tensor in _tensors(args)}  # views, in-place results
        self.storages.update(storage for storage in new if storage.device.type != "meta")
        self.peak = max(self.peak, self.live())
        return result


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors(item)]
    if isinstance(value, DTensor):
        return [value.to_local()]
    return [value] if isinstance(value, Tensor) else []


def _storage_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(storage.nbytes() for storage in {tensor.untyped_storage() for tensor in tensors})
