"""Measures any training code: whether its gradients are right, what it sends and what it holds.

`compare_gradients` checks a port, by holding a model in any layout against a plain copy.
The rest are counters. Nothing here changes a result.

A dispatch mode is a context manager through which torch passes every operator that runs inside it.
Collectives are operators too, even those that DDP starts from C++, so `Collectives` sees them all,
in order, with their sizes. With the best algorithm, a ring, each of n ranks must send:

    all-gather, reduce-scatter    (n-1)/n of the full tensor
    all-reduce                    twice that, since it is one of each
    all-to-all                    the rows that are for other ranks

A collective is recorded as what it does. Code that builds an all-gather or a reduce-scatter from an
all-to-all, as zero.py does, says so with a profiler label: "reduce-scatter as all-to-all".

    import time
    import torch
    from measure import Collectives, model_state

    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))
    with Collectives() as log:
        model(torch.randn(2, 64)).sum().backward()
    print(log.counts(), log.sent(), model_state(model, torch.optim.SGD(model.parameters())))
    torch.distributed.destroy_process_group()
    time.sleep(0.2)  # gloo's threads can abort a process that exits while they are tidying up
"""

import math
import re
import weakref
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor, Replicate
from torch.utils._python_dispatch import TorchDispatchMode  # documented, though under this name
from torch.utils._pytree import tree_leaves  # no public name

__all__ = [
    "Allocations",
    "Collective",
    "Collectives",
    "bytes_written",
    "compare_gradients",
    "model_state",
]

KINDS = ("all-gather", "reduce-scatter", "all-reduce", "all-to-all", "broadcast")
BOOKKEEPING = 256  # bytes; a collective this small carries counts or a norm, not the model


# Whether the gradients are right


@torch.no_grad()
def compare_gradients(
    model: nn.Module, reference: nn.Module, *, group: dist.ProcessGroup | None = None
) -> dict[str, float]:
    """Each parameter's relative error, |gradient - reference's| / |reference's|, in L2 norm.

    Call it on every rank, after backward and before clipping. `model` may be in any layout, over
    the ranks of `group`. `reference` is a plain copy with the same weights, on which each rank has
    run the whole global batch. All ranks get the same answer, under the reference's names.

    In fp32, without dropout or TF32, an error up to 1e-5 is rounding. Each rank compares the copy
    that it has, and the worst one counts, so replicas that differ show. A missing gradient gives 1,
    and a NaN gives inf.

    A parameter that trains also gives inf if both gradients are exactly zero or absent, as that
    proves nothing. It happens behind a weight that starts at zero, as in LoRA: add noise to it.

    Some true gradients are zero, such as that of the bias of attention's keys, and both sides are
    then rounding noise. So we never divide by less than 1e-3: a difference of 1e-8 always passes.
    """
    expected = _bare_parameters(reference)
    errors = {}
    for name, gradient in _full_gradients(model, group).items():
        if name not in expected:
            raise ValueError(f"the reference lacks {name}, so it is not a copy of the model")
        errors[name] = _relative_error(gradient, expected[name])

    by_rank = _from_all_ranks(errors, group)  # with a list of experts, a rank has only some names
    worst = {}
    for name in _bare_parameters(reference, remove_duplicate=True):  # a tied weight counts once
        worst[name] = max((one[name] for one in by_rank if name in one), default=math.inf)
    return worst


def _relative_error(gradient: Tensor | None, weight: Tensor) -> float:
    a, b = (torch.zeros(()) if t is None else t.to_dense().cpu() for t in (gradient, weight.grad))
    if weight.requires_grad and not a.any() and not b.any():
        return math.inf
    if gradient is None and b.any():
        return 1.0
    error = (a - b).norm().item() / max(b.norm().item(), 1e-3)
    return error if math.isfinite(error) else math.inf


def _full_gradients(model: nn.Module, group: dist.ProcessGroup | None) -> dict[str, Tensor | None]:
    """Each full gradient. Shards are all-gathered, but of replicated copies we take our own."""
    if FullyShardedDataParallel.fsdp_modules(model):
        return _full_gradients_of_fsdp1(model)
    gradients = {name: p.grad for name, p in _bare_parameters(model).items()}
    # If a rank has no gradient, it can't join that all-gather, so no rank may start it.
    mine = [name for name, gradient in gradients.items() if gradient is None]
    missing = {name for of_one_rank in _from_all_ranks(mine, group) for name in of_one_rank}
    for name, gradient in gradients.items():
        if isinstance(gradient, DTensor):
            gradients[name] = None if name in missing else _full_tensor(gradient)
    return gradients


def _full_gradients_of_fsdp1(model: nn.Module) -> dict[str, Tensor | None]:
    """FSDP1 can't always unshard gradients, so we briefly put them in place of the weights."""
    weights = {parameter: parameter.clone() for parameter in model.parameters()}
    try:
        for parameter in weights:
            if parameter.grad is None:
                parameter.data.zero_()
            else:
                parameter.data.copy_(parameter.grad)
        with FullyShardedDataParallel.summon_full_params(model, writeback=False):
            return {name: full.clone() for name, full in _bare_parameters(model).items()}
    finally:
        for parameter, weight in weights.items():
            parameter.data.copy_(weight)


# What is sent


@dataclass(frozen=True)
class Collective:
    kind: str  # one of KINDS
    axis: str  # the name of its group of ranks
    ranks: int
    size: int  # bytes in the full tensor; for an all-to-all, in this rank's input
    sent: float  # bytes that this rank has to send, at the least
    carried_as: str | None = None  # the kind that really runs, if that is another


class Collectives(TorchDispatchMode):
    """While entered, appends each collective to `events`. `axes` gives names to process groups."""

    def __init__(self, axes: Mapping[dist.ProcessGroup, str] | None = None) -> None:
        super().__init__()
        self.axes = axes or {}
        self.events: list[Collective] = []
        self._label: str | None = None  # the kind that a label says its all-to-all carries

    def counts(self) -> Counter[str]:
        """How many collectives there were of each kind, bookkeeping apart."""
        return Counter(event.kind for event in self.events if event.size > BOOKKEEPING)

    def sent(self) -> float:
        return sum(event.sent for event in self.events)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # it comes back here as local operators and collectives
        result = op(*args, **(kwargs or {}))
        if op.namespace == "profiler":  # a label begins or ends
            labels = {f"{kind} as all-to-all": kind for kind in KINDS}
            self._label = labels.get(args[0]) if isinstance(args[0], str) else None
        if op.namespace in ("c10d", "_c10d_functional"):
            name = op.__name__.replace("_", "")  # torch has both allgather_ and all_gather
            for kind in KINDS:
                if kind.replace("-", "") in name:
                    self._record(kind, op, args, result)
        return result

    def _record(self, kind: str, op: Any, args: Any, result: Any) -> None:
        named = dict(zip((one.name for one in op._schema.arguments), args, strict=False))
        group = _process_group(named.get("process_group", named.get("group_name")))
        ranks = group.size()
        if ranks == 1:
            return
        size = max(_nbytes(value) for value in (*args, result))  # the full tensor is the largest
        share, carried_as = (ranks - 1) / ranks, None
        if kind == "all-reduce":
            share *= 2
        elif kind == "reduce-scatter" and _is_on_gloo(group, _tensors(args)[0]):
            carried_as = "all-reduce"  # gloo all-reduces, and then keeps one piece
        elif kind == "all-to-all":
            size = _nbytes(named.get("input", named.get("input_tensors")))
            splits = named.get("input_split_sizes", [])
            if self._label:  # its input has a piece for each other rank
                kind, carried_as = self._label, "all-to-all"
                size = size // (ranks - 1) * ranks
            elif sum(splits) > 0:
                share = 1 - splits[group.rank()] / sum(splits)
        axis = self.axes.get(group, "world" if group is dist.group.WORLD else "other")
        self.events.append(Collective(kind, axis, ranks, size, size * share, carried_as))


def bytes_written() -> int | None:
    """All that this process has written so far, gloo's sockets included. Linux only."""
    io = Path("/proc/self/io")
    return int(io.read_text().split("wchar:")[1].split()[0]) if io.exists() else None


# What is held


def model_state(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, int]:
    """Bytes that this rank holds now. It counts storage, so a view counts as all that it views."""
    return {
        "parameters": _storage_bytes(list(model.parameters())),
        "gradients": _storage_bytes([p.grad for p in model.parameters()]),
        "optimizer": _storage_bytes(list(optimizer.state.values())),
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


# Machinery


def _bare_parameters(model: nn.Module, remove_duplicate: bool = False) -> dict[str, Tensor]:
    """The parameters by name, without what torch's wrappers add to the names."""
    model = getattr(model, "_orig_mod", model)  # torch.compile
    if isinstance(model, nn.parallel.DistributedDataParallel):
        model = model.module
    wrappers = r"(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
    named = model.named_parameters(remove_duplicate=remove_duplicate)
    return {re.sub(wrappers, "", name): parameter for name, parameter in named}


def _full_tensor(shard: Any) -> Tensor:
    """All-gathers a DTensor, one mesh axis at a time, since torch warns about doing all at once."""
    shard = shard.to(shard.device_mesh.device_type)  # an offloaded shard can't be sent from the CPU
    placements = list(shard.placements)
    for axis in range(len(placements) - 1):
        placements[axis] = Replicate()
        shard = shard.redistribute(placements=tuple(placements))
    return shard.full_tensor()


def _from_all_ranks(value: Any, group: dist.ProcessGroup | None) -> list[Any]:
    if not dist.is_initialized():
        return [value]
    values = [value] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def _tensors(value: Any) -> list[Tensor]:
    """The tensors in a nest of lists, tuples and dicts. Of a DTensor, this rank's shard."""
    tensors = [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]
    return [one.to_local() if isinstance(one, DTensor) else one for one in tensors]


def _nbytes(value: Any) -> int:
    return sum(tensor.nbytes for tensor in _tensors(value))


def _storage_bytes(value: Any) -> int:
    storages = {tensor.untyped_storage() for tensor in _tensors(value)}
    return sum(storage.nbytes() for storage in storages)


def _process_group(argument: Any) -> dist.ProcessGroup:
    """Operators take their group in three forms: itself, by name, or wrapped for C++."""
    if isinstance(argument, dist.ProcessGroup):
        return argument
    if isinstance(argument, str):
        return dist.distributed_c10d._resolve_process_group(argument)  # type: ignore[arg-type]
    return dist.ProcessGroup.unbox(argument)


def _is_on_gloo(group: dist.ProcessGroup, tensor: Tensor) -> bool:
    return f"{tensor.device.type}:gloo" in dist.get_backend_config(group)
