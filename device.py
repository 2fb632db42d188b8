"""What every job does first: pick a device, connect the ranks, and initialize the model's weights.

This file assumes lessons 1, 2, 8, 11 and 15. A job is N copies of one script, called ranks.
torchrun starts them, and tells each one who it is, in environment variables:

                   machine A           machine B
    RANK           0    1    2    3    4    5    6    7     its number in the whole job
    LOCAL_RANK     0    1    2    3    0    1    2    3     its number on its own machine
    WORLD_SIZE     8 on every rank

`pick_device` gives a rank its GPU, and `process_group` connects it to the other ranks. `deferred`
builds a model without any memory, so that you can shard it before its weights get their values.

    import torch
    from torch.distributed.fsdp import fully_shard
    from device import deferred, pick_device, process_group, rank

    def build():
        return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))

    device = pick_device()
    with process_group(device):
        model, materialize = deferred(build, device, seed=0)
        fully_shard(model)
        materialize(model)
        print(rank(), model[0].weight.to_local().shape)
"""

import copy
import functools
import inspect
import os
import random
import sys
import time
import warnings
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields, is_dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset  # no public name
from torch.utils._python_dispatch import TorchDispatchMode  # no public name
from torch.utils._pytree import tree_leaves, tree_map_only  # no public names

__all__ = [
    "Memory",
    "all_reduce",
    "barrier",
    "broadcast",
    "deferred",
    "gather",
    "is_main",
    "memory_report",
    "patch_premul_sum",
    "pick_device",
    "process_group",
    "rank",
    "timer",
    "to_device",
    "unpatch_premul_sum",
    "world_size",
]

_Model = TypeVar("_Model", bound=nn.Module)

# The device and the process group


def pick_device(kind: str | None = None) -> torch.device:
    """This rank's device. `kind` is "cpu", "cuda" or "npu". By default, we take the best there is.

    "cuda" is a GPU, and "npu" is Huawei's Ascend. torch calls both of them accelerators. Each rank
    needs an accelerator of its own, and so takes number LOCAL_RANK of those on its machine.
    """
    best = _best_kind_of_device()
    _check_is_available(kind, best)
    if kind == "cpu" or best == "cpu":
        return torch.device("cpu")

    index = int(os.environ.get("LOCAL_RANK", 0))
    # Say that 4 ranks run on a laptop with one GPU. Rank 0 finds its GPU, and the others find none.
    # But a collective needs all its ranks on the same kind of device. So the ranks tell each other
    # whether they found one, and if any didn't, all take the CPU. They are not connected yet, so
    # these messages go by way of a small server that torchrun runs, called the store.
    if kind is None and _agree_that_devices_are_too_few(index):
        if index == 0:
            print(f"{_describe_shortage(best, index)}, so they run on the CPU", file=sys.stderr)
        return torch.device("cpu")

    _check_device_exists(best, index)
    # A plain "cuda", with no number, means GPU 0 by default. We make it mean this rank's GPU.
    torch.accelerator.set_device_index(index)
    return torch.device(best, index)


@contextmanager
def process_group(
    device: torch.device,
    *,
    backend: str | None = None,
    init_method: str | None = None,
    timeout: float = 600,
) -> Iterator[None]:
    """Connects this rank to the others, for the length of a `with` block.

    backend        The library that carries the collectives. By default it is the device's own: gloo
                   for the CPU, NCCL for a GPU, and HCCL for Ascend.
    init_method    Where the ranks meet, as a URL. By default, the address that torchrun gives.
    timeout        If a collective has waited this many seconds, the job fails.

    A script that is run without torchrun becomes a job of one rank.
    """
    if dist.is_initialized():  # the caller has connected the ranks, and so will disconnect them
        yield
        return
    backend = backend or dist.get_default_backend_for_device(device)
    _check_can_connect(backend, init_method)
    me, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))

    # At first, no rank knows where the others are. They all know only the address of the store,
    # which keeps keys and values, like a shared dict. In `init_process_group`, each rank writes its
    # own address to the store, reads the other ranks' addresses, and connects to them.
    store = _open_store(init_method, me, size, timeout)
    dist.init_process_group(
        backend,
        store=store,
        rank=me,
        world_size=size,
        timeout=timedelta(seconds=timeout),
        device_id=_device_id_for(device, backend),  # newer versions of NCCL must be told our GPU
    )

    # The caller's block runs here. If it raises an error, Python raises that error again at this
    # `yield`, and none of the lines below runs. We want it that way. The other ranks may be waiting
    # in some collective, so this rank must not wait for them, but simply exit. torchrun sees that,
    # and ends the other ranks.
    yield

    # No rank may disconnect while another still needs it. So we first run a barrier, which is a
    # collective that only waits until all ranks have called it.
    barrier()
    dist.destroy_process_group()
    # gloo has background threads, which may still be freeing the last collective's tensors. If
    # Python exits meanwhile, the process crashes. So we give those threads a moment.
    time.sleep(0.2)


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def is_main() -> bool:
    return rank() == 0


# Deferred initialization
#
# A very large model fits on no rank, so we can't build it first and shard it afterwards.
# torch's meta device solves half of that problem. A meta tensor has a shape but no memory, so a
# model of any size can be built and sharded there. But a meta tensor has no values either, and so
# all that the model's `__init__` did to its weights is lost.
#
# So we record what `__init__` does. We can't do that on meta tensors, because some initializers see
# a meta tensor and skip their work. So we run `__init__` on fake tensors of our own, which have no
# memory either, but claim to be ordinary CPU tensors. Each time that `__init__` calls an operator,
# we add a line to a list, which we call the tape:
#
#     what __init__ does                        the tape
#     self.a = nn.Parameter(torch.randn(8))     line 0:  a = randn(8), with the first seed
#     self.b = nn.Parameter(torch.randn(8))     line 1:  b = randn(8), with the second seed
#     self.a.data *= 0.1                        line 2:  a.mul_(0.1)
#
# After sharding, each rank materializes the weights, which means to give them memory and values. It
# takes one weight at a time. For `a`, it replays lines 0 and 2 on a real, full tensor. It keeps its
# own shard of the result, and frees the rest. So it never holds the whole model.
#
# Each random line has a seed of its own, which we derive from the job's seed. That lets us replay
# any weight's lines alone: line 1 draws the same `b`, whether or not line 0 was replayed before it.
#
# Why does a rank draw the full weight, and not just its shard? If all ranks drew their shards from
# the same seed, all the shards would be equal. If each rank had its own seed, the weights would
# depend on the number of ranks. Drawing the full weight avoids both faults, and sends nothing.


def deferred(
    build: Callable[[], _Model],
    device: torch.device,
    *,
    seed: int = 0,
    weights: Mapping[str, Tensor] | None = None,
    strict: bool = True,
    report: Callable[[str], Any] = warnings.warn,
    offload: bool = False,
) -> tuple[_Model, Callable[..., None]]:
    """Returns the model of `build()` on the meta device, and a function that materializes it.

        model, materialize = deferred(lambda: GPT(config), device)
        fully_shard(model)
        materialize(model)

    Each parameter and buffer is initialized in the way that `build` would have done it, though with
    other random numbers. We record only what happens inside `build`. So if your model needs a call
    of `model.init_weights()`, put that inside `build` too. It is an error for `build` to load a
    file, or to use a GPU.

    seed       The random values depend on this, and never on how the model is sharded.
    weights    A state dict of full tensors, to start from trained values. We then take each value
               from there, and not from the tape. We read one tensor at a time, so pass
               `torch.load(path, mmap=True)`, which leaves them on the disk until they are read.
    strict     If False, `weights` needn't have exactly the model's keys. A key that it lacks is
               replayed from the tape, and a key that the model lacks is ignored.
    report     With `strict=False`, rank 0 calls this to tell you which keys didn't match.
    offload    If True, we materialize the parameters in the CPU's memory, and not on `device`. Use
               this with FSDP's `CPUOffloadPolicy`, under which FSDP keeps its shards on the CPU.
    """
    # 1. Record.
    with _recording(seed) as tape:
        model = build()

    # 2. FSDP can shard meta tensors, but not our fake ones. So put meta tensors into the model. For
    # each tensor, `sources` remembers how to find its values later, on the tape or in `weights`.
    sources = _move_to_meta(model, tape)
    _check_keys(model, weights, strict, report)

    # 3. Replay. The caller does this after sharding the model.
    @torch.no_grad()
    def materialize(root: nn.Module, recurse: bool = True) -> None:
        """Fills the tensors of `root` and, with `recurse`, those of all the modules inside it."""
        modules = root.modules() if recurse else [root]
        for module in modules:
            for name, tensor in _own_parameters_and_buffers(module).items():
                # We fill a tensor in place, and it then stops being meta. So if two modules share a
                # weight, we fill it at the first module, and skip it at the second.
                if not tensor.is_meta:
                    continue
                _check_unchanged_since_build(sources, module, name)
                is_offloaded = offload and isinstance(tensor, nn.Parameter)
                target = torch.device("cpu") if is_offloaded else device
                _fill(tensor, sources[module, name].full_tensor(tape, weights), target)

    return model, materialize


def _fill(tensor: Tensor, full: Tensor, device: torch.device) -> None:
    """Gives a meta tensor memory on `device`, and this rank's part of the values in `full`."""
    new = torch.empty_like(tensor, device=device)
    if isinstance(new, DTensor):  # it is sharded, so it has memory for this rank's shard alone
        # Where does our shard lie in the full tensor? For each dim, we get its size and its start.
        mesh, placements = new.device_mesh, new.placements
        sizes, starts = compute_local_shape_and_global_offset(new.shape, mesh, placements)
        shard = tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))
        new.to_local().copy_(full[shard])
    else:
        new.copy_(full)
    # The model, and FSDP too, already refer to the Python object `tensor`. So we don't replace that
    # object. We swap its contents with those of `new`, and all who refer to it see the new values.
    torch.utils.swap_tensors(tensor, _as_parameter_if_old_is(tensor, new))


# You can stop here. The next three sections each stand alone: small collectives; the PREMUL_SUM
# patch, for gloo and older HCCL; and batches, time and memory. After those come the machinery and
# the guards, and with them how the tape records and replays.


# Small collectives, which also work with no process group


def barrier() -> None:
    """Waits until every rank is here."""
    all_reduce(0).item()


def all_reduce(
    value: Tensor | float, op: str = "sum", group: dist.ProcessGroup | None = None
) -> Tensor:
    """The "sum", "mean", "min" or "max" of `value` over the ranks, as a new tensor."""
    if op not in ("sum", "mean", "min", "max"):
        raise ValueError(f"op must be sum, mean, min or max, not {op!r}")
    tensor, size = torch.as_tensor(value).detach().clone(), 1
    if dist.is_initialized():
        size = dist.get_world_size(group)
        sent = tensor
        if "cpu" not in dist.get_backend_config(group):  # NCCL and HCCL carry no CPU tensors
            sent = tensor.to(torch.accelerator.current_accelerator(), non_blocking=True)
        reduce_op = getattr(dist.ReduceOp, "SUM" if op == "mean" else op.upper())
        dist.all_reduce(sent, reduce_op, group)
        tensor = sent.to(tensor.device)
    return tensor / size if op == "mean" else tensor


def gather(value: Any) -> list[Any]:
    """Every rank's `value` (anything that pickles), in rank order, on every rank."""
    values = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def broadcast(value: Any, source: int = 0) -> Any:
    """The `value` (anything that pickles) of rank `source`, on every rank."""
    box = [value]
    if world_size() > 1:
        dist.broadcast_object_list(box, source)
    return box[0]


# PREMUL_SUM for backends that lack it (lesson 22)
#
# PREMUL_SUM is a reduction that multiplies each rank's tensor by a factor, and then sums. If two
# ranks hold 2 and 6 and the factor is 0.25, both get 0.5 + 1.5 = 2. FSDP2 asks for it after
# `set_gradient_divide_factor`, which the experts of a mixture need: to divide by 4, it multiplies
# by 0.25. NCCL has the op. gloo raises an error, and so does HCCL under older torch_npu.
#
# The patch replaces torch.distributed's all-reduce and reduce-scatter, which are what FSDP2 calls.
# Our wrappers do the multiplying themselves, and then ask the backend for a plain SUM. The patch
# needs nothing else in this file.

# Each function that we replace, and the name of its input argument.
_REDUCTIONS = {
    "all_reduce": "tensor",
    "reduce_scatter": "input_list",
    "reduce_scatter_single": "input",
    "reduce_scatter_tensor": "input",  # the same, in torch before 2.13
    "_reduce_scatter_base": "input",  # a deprecated name for it
}
_originals: dict[tuple[Any, str], Callable[..., Any]] = {}


def patch_premul_sum() -> None:
    """Makes all-reduce and reduce-scatter carry out `ReduceOp.PREMUL_SUM` as a scaling and a SUM.

    Call it once on each rank, before the first backward. Calls with any other op go through as they
    are, and patching again does nothing.
    """
    for namespace in (dist, dist.distributed_c10d):  # callers find them under both
        for name, argument in _REDUCTIONS.items():
            if hasattr(namespace, name) and (namespace, name) not in _originals:
                original = getattr(namespace, name)
                _originals[namespace, name] = original
                setattr(namespace, name, _scale_then_sum(original, argument))


def unpatch_premul_sum() -> None:
    while _originals:
        (namespace, name), original = _originals.popitem()
        setattr(namespace, name, original)


def _scale_then_sum(collective: Callable[..., Any], argument: str) -> Callable[..., Any]:
    signature = inspect.signature(collective)

    @functools.wraps(collective)
    def patched(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)  # names the arguments, however they were passed
        op: Any = call.arguments.get("op")
        # Keep the variable `op` on the left of ==. The reversed comparison is always False.
        is_premul = isinstance(op, dist.ReduceOp) and op == dist.ReduceOp.PREMUL_SUM
        if not is_premul:
            return collective(*args, **kwargs)
        if dist.get_rank(call.arguments.get("group")) < 0:  # a rank outside the group does nothing
            return collective(*args, **kwargs)
        # torch 2.13 gives the factor a name. In 2.11, it shows only in the op's pickled state.
        factor = op.factor if hasattr(op, "factor") else op.__getstate__()[1]
        if isinstance(factor, Tensor):
            factor = factor.reshape(())
        # Scale first, as the real op does. Scaling afterwards would let an fp16 sum overflow, and
        # would have to wait for an asynchronous call.
        value = call.arguments[argument]
        if argument == "tensor":
            value.detach().mul_(factor)  # an all-reduce overwrites its input anyway
        elif argument == "input":
            call.arguments[argument] = value.detach() * factor
        else:
            call.arguments[argument] = [tensor.detach() * factor for tensor in value]
        call.arguments["op"] = dist.ReduceOp.SUM
        return collective(*call.args, **call.kwargs)

    return patched


# Batches, time and memory


def to_device(
    batch: Any,
    device: torch.device,
    *,
    dtype: torch.dtype | None = None,
    keep_dtype: Collection[str] = (),
    non_blocking: bool = False,
) -> Any:
    """Moves the tensors in any nest of mappings, sequences and dataclasses, and keeps the rest.

    Floating-point tensors are cast to `dtype`, except under the keys or fields in `keep_dtype`.

    With `non_blocking`, the host queues the copies and goes on. A device can read by itself only
    from pinned memory, which the operating system never moves, so we first copy the batch there.
    """

    def move(item: Any, key: Any = None) -> Any:
        cast = None if key in keep_dtype else dtype
        return to_device(item, device, dtype=cast, keep_dtype=keep_dtype, non_blocking=non_blocking)

    if isinstance(batch, Tensor):
        cast = dtype if batch.is_floating_point() else None
        if non_blocking and torch.device(device).type in ("cuda", "npu"):
            batch = _pinned(batch)
        return batch.to(device=device, dtype=cast, non_blocking=non_blocking)
    if isinstance(batch, Mapping):
        return {key: move(item, key) for key, item in batch.items()}
    if isinstance(batch, tuple) and hasattr(batch, "_fields"):  # a named tuple
        return type(batch)(*map(move, batch, batch._fields))
    if isinstance(batch, list | tuple):
        return type(batch)(map(move, batch))
    if is_dataclass(batch) and not isinstance(batch, type):
        batch = copy.copy(batch)
        for field in fields(batch):
            object.__setattr__(batch, field.name, move(getattr(batch, field.name), field.name))
    return batch


def _pinned(tensor: Tensor) -> Tensor:
    if not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_pinned():
        return tensor
    # `tensor.pin_memory()` would fail on a tensor that `expand` made.
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor)


@contextmanager
def timer(device: torch.device, *, with_barrier: bool = False) -> Iterator[Callable[[], float]]:
    """Times a block, including the work that it queues on the device.

    It gives a function that returns the seconds, once the block has ended. With a barrier, that is
    the time of the slowest rank.
    """

    def now() -> float:
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        if with_barrier:
            barrier()
        return time.perf_counter()

    start = now()
    yield lambda: end - start  # `end` is set below, when the block ends
    end = now()


@dataclass(frozen=True)
class Memory:
    """Bytes on this rank. On the CPU, allocated and reserved are both the resident memory."""

    allocated: int
    reserved: int
    peak_allocated: int
    peak_reserved: int


def memory_report(device: torch.device) -> Memory:
    if device.type != "cpu":
        api = torch.get_device_module(device)
        return Memory(
            allocated=api.memory_allocated(device),
            reserved=api.memory_reserved(device),
            peak_allocated=api.max_memory_allocated(device),
            peak_reserved=api.max_memory_reserved(device),
        )
    resident = peak = 0  # Windows gives neither through the standard library
    if sys.platform == "linux":
        lines = Path("/proc/self/status").read_text().splitlines()
        status = dict(line.split(":", 1) for line in lines)
        resident, peak = (1024 * int(status[key].split()[0]) for key in ("VmRSS", "VmHWM"))
    elif sys.platform == "darwin":  # gives only the peak
        import resource

        resident = peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return Memory(resident, resident, peak, peak)


# Machinery and guards for the start of a job


def _best_kind_of_device() -> str:
    # Without check_available, a CUDA build of torch answers "cuda" even if there is no GPU. The
    # package torch_npu registers "npu" by itself.
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return accelerator.type if accelerator and accelerator.type in ("cuda", "npu") else "cpu"


def _check_is_available(kind: str | None, best: str) -> None:
    if kind not in (None, "cpu", best):
        raise ValueError(f"no {kind} device is available, so use {best}")


def _check_device_exists(kind: str, index: int) -> None:
    if index >= torch.accelerator.device_count():
        shortage = _describe_shortage(kind, index)
        raise ValueError(f"{shortage}, so start fewer ranks or use --device cpu")


def _describe_shortage(kind: str, index: int) -> str:
    ranks_here, count = _ranks_on_this_machine(index), torch.accelerator.device_count()
    return f"{ranks_here} ranks need a {kind} device each, and this machine has {count}"


def _ranks_on_this_machine(index: int) -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", index + 1))


def _agree_that_devices_are_too_few(index: int) -> bool:
    # With several machines, some might have enough, and the ranks would disagree about the device.
    is_one_machine = os.environ.get("LOCAL_WORLD_SIZE", "?") == os.environ.get("WORLD_SIZE")
    count = torch.accelerator.device_count()
    if not is_one_machine or _ranks_on_this_machine(index) <= count:
        return False
    return not _ask_if_each_rank_sees_a_device(index < count)


def _ask_if_each_rank_sees_a_device(this_one_does: bool) -> bool:
    """A launcher may show each rank only its own device, and give them all LOCAL_RANK=0.

    To rank 0, that looks just like a machine with one device. So it has to ask the others.
    """
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":  # there is no store to ask through
        return any(name.endswith("_VISIBLE_DEVICES") and os.environ[name] for name in os.environ)
    store, me, size = next(dist.rendezvous("env://"))
    store.set(f"sees-a-device/{me}", str(this_one_does))
    return this_one_does and all(store.get(f"sees-a-device/{r}") == b"True" for r in range(size))


class LaunchError(ValueError):
    """The process was started as one of several, and was not told its place among them."""


def _check_launcher() -> None:
    """srun and mpirun set no RANK, so each of their processes would take itself for a whole job."""
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return
    # Each of these says how many processes were started. SLURM_NTASKS is not among them, because a
    # Slurm batch script has that too, and the script is only one process.
    counts = {
        "SLURM_STEP_NUM_TASKS": "srun has started several processes",
        "OMPI_COMM_WORLD_SIZE": "mpirun has started several processes",  # Open MPI's
        "PMI_SIZE": "mpirun has started several processes",  # MPICH's
        "WORLD_SIZE": "the job has several ranks",
    }
    missing = " and ".join(name for name in ("RANK", "WORLD_SIZE") if name not in os.environ)
    for variable, meaning in counts.items():
        if int(os.environ.get(variable) or 1) > 1:
            raise LaunchError(
                f"{meaning} ({variable}={os.environ[variable]}), which can't find one another "
                f"without {missing}, so start them with torchrun, once on each machine"
            )


def _device_id_for(device: torch.device, backend: str) -> torch.device | None:
    """The GPU to name to NCCL, or None if we should name none.

    From torch 2.15, NCCL ignores the GPU that this process has chosen. Unless we name one, it takes
    number LOCAL_RANK. An older torch does use the chosen GPU. To name it there would only change
    how torch makes further groups, so we don't.
    """
    if device.type != "cuda" or "nccl" not in backend or torch.__version__ < "2.15.0.dev0":
        return None
    return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())


def _check_can_connect(backend: str, init_method: str | None) -> None:
    _check_launcher()
    if ":" not in backend and not dist.is_backend_available(backend):
        raise ValueError(f"this build of torch has no backend {backend}, so leave the choice to it")
    file = (init_method or "").removeprefix("file://").partition("?")[0]
    if sys.platform != "win32" and file.startswith("/") and not Path(file).parent.is_dir():
        raise ValueError(f"there is no folder for {init_method}")  # torch would wait for one


def _open_store(init_method: str | None, me: int, size: int, timeout: float) -> dist.Store:
    """A store is a small key-value server. torchrun runs one for the job."""
    if not init_method and "RANK" not in os.environ:
        return dist.HashStore()  # in memory, for one rank
    limit = timedelta(seconds=timeout)
    store, _, _ = next(dist.rendezvous(init_method or "env://", me, size, timeout=limit))
    store.set_timeout(limit)
    return _fresh_namespace(store, me, size, timeout)


def _fresh_namespace(store: dist.Store, me: int, size: int, timeout: float) -> dist.Store:
    """Returns a part of the store that no earlier attempt at this job has written to.

    When torchrun restarts failed ranks, it keeps the store. The new ranks would read the addresses
    of dead ones from it. So they must agree on a new prefix for their keys, and can't use a fixed
    key to do so, since that too may hold an old value:

    1. Each rank but rank 0 takes a ticket number from a counter, so the number is new.
    2. Rank 0 makes a new prefix, and writes it under each ticket number, until all have joined.
    """
    if me == 0:
        prefix = f"attempt-{store.add('attempts', 1)}"  # add returns the counter's new value
        answered, deadline = 0, time.monotonic() + timeout
        while (joined := 1 + store.add(f"{prefix}/joined", 0)) < size:
            if time.monotonic() > deadline:
                raise TimeoutError(f"only {joined} of {size} ranks joined the job")
            while answered < store.add("tickets", 0):
                answered += 1
                store.set(f"ticket/{answered}", prefix)
            time.sleep(0.01)
    else:
        ticket = store.add("tickets", 1)
        prefix = store.get(f"ticket/{ticket}").decode()  # waits until rank 0 has written it
        store.add(f"{prefix}/joined", 1)
    return dist.PrefixStore(prefix, store)


# Machinery for deferred initialization: the tape
#
# One tensor has three forms here:
#
#     fake    what `build` sees          no memory, but it claims to be on the CPU
#     meta    what the tape notes        no memory. Operators on it work out their result's shape.
#     real    what a replay computes     on the CPU
#
# The tape follows storages and not tensors. A storage is the memory behind a tensor, and all views
# of the tensor share it. So a write to `weight[0]` or `weight.data` counts as a write to `weight`.
# Meta tensors have storages too, which have a size but no bytes.


@contextmanager
def _recording(seed: int) -> Iterator["_Tape"]:
    tape = _Tape(seed)
    with _seeded(tape.seeds[0]), _explaining_errors(tape), torch.device("cpu"), tape:
        yield tape


class _NoValues(ValueError):
    """An operator was given a fake tensor, and no tape was there to record it."""


class _Fake(Tensor):
    """A tensor with a shape and no memory, which claims to be on the CPU.

    Why not give `build` meta tensors? Initializers such as `trunc_normal_` return at once when they
    see one, so their operators would never reach the tape.
    """

    kept_as = "a tensor that `build` made"  # `_move_to_meta` puts its name here, if it finds one

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        # While the tape records, torch gives the operators to the tape and not to this method. So
        # a call here means that a fake tensor is being used where nothing records it.
        fake = next(one for one in tree_leaves((args, kwargs)) if isinstance(one, _Fake))
        raise _NoValues(
            f"{fake.kept_as} has no values, as it is neither a parameter nor a buffer, "
            "so keep it with register_buffer(name, tensor, persistent=False)"
        )

    def tolist(self) -> Any:  # torch's own would read the memory
        return [row.tolist() for row in self] if self.ndim > 0 else self.item()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"a fake tensor of shape {list(self.shape)}"


@dataclass
class _Line:
    """One line of the tape: an operator, with meta tensors in place of the fake ones."""

    op: Any
    args: Any
    kwargs: dict[str, Any]
    result: Any
    needs: set[int]  # the lines that last wrote to the storages that this line reads
    default_dtype: torch.dtype  # `build` may change it for a while
    random_state: Tensor | None = None  # the generator's, if the operator draws random numbers


_UNSET = -1  # stands for the line that last wrote to a storage, if no line has


class _Tape(TorchDispatchMode):
    """Inside `with tape:`, torch calls `__torch_dispatch__` in place of each operator."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self.lines: list[_Line] = []
        self.last_write: dict[torch.UntypedStorage, int] = {}  # for each meta storage, a line
        # Each fake tensor has a dummy storage of its own, by which we find its meta tensor. The
        # Python object would not do as a key, since `fake.data = other` changes what it stands for.
        self.metas: dict[torch.UntypedStorage, Tensor] = {}
        # The seeds for the random lines. Hashing keeps those of `seed` and `seed + 1` far apart,
        # and 2**40 keeps them apart from any seed that `build` may set for itself.
        first = 2**40 + zlib.crc32(str(seed).encode())
        self.seeds = range(first, first + 2**32)
        self.refusal: str | None = None

    # Recording

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is torch.ops.aten.lift_fresh.default:
            # `torch.tensor` or `torch.from_numpy` has just made a real tensor from Python's data.
            # The tape keeps those values, and `build` gets a fake clone, to which it may write.
            op, args = torch.ops.aten.clone.default, (args[0].clone(),)
        if _has_nothing_to_record(op, args, kwargs):
            return op(*args, **kwargs)
        if refusal := _why_it_cannot_be_recorded(op, args, kwargs):
            self.refusal = refusal
            raise ValueError(refusal)

        # 1. Run the operator on meta tensors, to learn the shape of its result.
        fakes_written = _written_by(op, args, kwargs)
        args, kwargs = tree_map_only(_Fake, self.meta_of, (args, kwargs))
        result = self.run_for_shapes(op, args, kwargs)

        # 2. Note it, if it gives a storage new values. A view only shares those of another tensor,
        #    `t_` and its like only change a shape, and `empty` and its like set no values.
        metas_written = _written_by(op, args, kwargs)
        writes = _storages(metas_written) | (_storages(result) - _storages((args, kwargs)))
        changes_only_shape = torch.Tag.inplace_view in op.tags
        if writes and not changes_only_shape and "empty" not in op.name():
            self.add_line(op, args, kwargs, result, writes)

        # 3. Answer with fake tensors. An argument that was changed in place may have a new shape.
        for fake, meta in zip(fakes_written, metas_written, strict=True):
            if changes_only_shape or fake.shape != meta.shape:
                self.rebind(fake, meta)
        return tree_map_only(Tensor, self.fake_of, result)

    def run_for_shapes(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            return _run_on_meta(op, args, kwargs)
        except RuntimeError:
            if op._schema.is_mutable:
                raise
        # The answer depends on values, as that of `.item()`, `if tensor:` or `nonzero` does. So we
        # replay the arguments now. A later replay gives the same values, as the seeds are the same.
        args, kwargs = self.values_of((args, kwargs), "a tensor whose values `build` reads")
        return tree_map_only(Tensor, _meta_like, op(*args, **kwargs))

    def add_line(self, op: Any, args: Any, kwargs: Any, result: Any, writes: set[Any]) -> None:
        read = args[1:] if _ignores_the_old_values(op, args) else args
        needs = self.last_writes_to((read, kwargs))
        line = _Line(op, args, kwargs, result, needs, torch.get_default_dtype())
        for storage in writes:
            self.last_write[storage] = len(self.lines)
        self.lines.append(line)
        if torch.Tag.nondeterministic_seeded in op.tags:
            given = [one for one in tree_leaves((args, kwargs)) if isinstance(one, torch.Generator)]
            generator = given[0] if given else torch.default_generator
            line.random_state = generator.get_state()
            self.move_on(generator, line)

    def move_on(self, generator: torch.Generator, line: _Line) -> None:
        """A real draw would change the generator's state, so that the next draw differs."""
        if generator.initial_seed() in self.seeds:  # we seeded it, so any new state will do
            generator.manual_seed(generator.initial_seed() + 1)
            return
        # `build` has seeded it, and may count on the very numbers that follow from that seed. The
        # only way to reach the state that comes after this draw is to draw.
        with torch.random.fork_rng(devices=[]):
            self.replay(line.result)
            state = torch.get_rng_state()
        generator.set_state(state)

    def last_writes_to(self, tensors: Any) -> set[int]:
        return {self.last_write.get(storage, _UNSET) for storage in _storages(tensors)}

    def fake_of(self, meta: Tensor) -> Tensor:
        layout, cpu = (meta.shape, meta.stride(), meta.storage_offset()), torch.device("cpu")
        fake = Tensor._make_wrapper_subclass(_Fake, *layout, dtype=meta.dtype, device=cpu)
        self.metas[fake.untyped_storage()] = meta
        return fake

    def rebind(self, fake: Tensor, meta: Tensor) -> None:
        """Makes an existing fake tensor stand for `meta`."""
        new = self.fake_of(meta)
        with self:  # torch runs an operator to check this assignment, and only we can answer it
            fake.data = new

    def meta_of(self, fake: Tensor) -> Tensor:
        # A new view each time, so that a later `t_` or `resize_` can't change a line on the tape.
        return torch.ops.aten.alias(self.metas[fake.untyped_storage()])

    # Replaying

    def values_of(self, tensors: Any, name: str) -> Any:
        """Takes a meta tensor, or a nest of them, and gives the real ones."""
        with torch.random.fork_rng(devices=[]):  # the caller's random numbers stay as they were
            values = self.replay(tensors)
            # Some of the memory may come from `torch.empty`, and never have been set. To find out
            # whether the values depend on such memory, we replay with other bytes in it.
            if _UNSET in self.lines_for(tensors):
                others = self.replay(tensors, unset_byte=255)
                _check_initialized(values, others, name)
        return values

    def lines_for(self, tensors: Any) -> set[int]:
        """The lines that last wrote to `tensors`, the lines that those need, and so on."""
        found, to_visit = set(), self.last_writes_to(tensors)
        while to_visit:
            number = to_visit.pop()
            found.add(number)
            if number != _UNSET:
                to_visit |= self.lines[number].needs - found
        return found

    @torch.no_grad()
    def replay(self, tensors: Any, unset_byte: int = 0) -> Any:
        memory: dict[torch.UntypedStorage, torch.UntypedStorage] = {}  # from meta to real

        def real(tensor: Tensor) -> Tensor:
            if not tensor.is_meta:  # Python's data, or a tensor from outside `build`
                return tensor
            storage = tensor.untyped_storage()
            if storage not in memory:
                filled = torch.full([storage.nbytes()], unset_byte, dtype=torch.uint8, device="cpu")
                memory[storage] = filled.untyped_storage()
            return _same_view_of(memory[storage], tensor)

        # We free each intermediate result after the last line that uses it.
        lines = [self.lines[number] for number in sorted(self.lines_for(tensors) - {_UNSET})]
        last_use = {}
        for line in lines:
            last_use.update(dict.fromkeys(_storages((line.args, line.kwargs, line.result)), line))
        for line in lines:
            _run_line(line, real)
            for storage in _storages((line.args, line.kwargs, line.result)) - _storages(tensors):
                if last_use[storage] is line:
                    del memory[storage]
        return tree_map_only(Tensor, real, tensors)


def _run_line(line: _Line, real: Callable[[Tensor], Tensor]) -> None:
    """`real` gives the real tensor that stands for a meta tensor in this replay."""
    args, kwargs = tree_map_only(Tensor, real, (line.args, line.kwargs))
    if line.random_state is not None:  # the default generator stands in for any other
        torch.set_rng_state(line.random_state)
        args, kwargs = tree_map_only(torch.Generator, lambda _: None, (args, kwargs))
    default_dtype = torch.get_default_dtype()
    torch.set_default_dtype(line.default_dtype)
    try:
        result = line.op(*args, **kwargs)
    finally:
        torch.set_default_dtype(default_dtype)
    for meta, values in zip(tree_leaves(line.result), tree_leaves(result), strict=True):
        if isinstance(meta, Tensor):
            real(meta).copy_(values)  # after an in-place operator, these two are the same already


def _run_on_meta(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = tree_map_only(Tensor, _meta_like, (args, kwargs))
    args, kwargs = tree_map_only(torch.Generator, lambda _: None, (args, kwargs))
    if "device" in kwargs:
        kwargs["device"] = torch.device("meta")
    return op(*args, **kwargs)


def _meta_like(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_meta else torch.empty_like(tensor, device="meta")


def _same_view_of(storage: torch.UntypedStorage, meta: Tensor) -> Tensor:
    """A tensor that lies in `storage` just as `meta` lies in its own."""
    tensor = torch.empty(0, dtype=meta.dtype, device="cpu")
    tensor.set_(storage, meta.storage_offset(), meta.shape, meta.stride())
    return tensor.conj() if meta.is_conj() else tensor  # a complex conjugate is a view too


def _storages(nest: Any) -> set[torch.UntypedStorage]:
    """Those of the meta tensors in any nest of lists, tuples and dicts."""
    tensors = [leaf for leaf in tree_leaves(nest) if isinstance(leaf, Tensor)]
    return {tensor.untyped_storage() for tensor in tensors if tensor.is_meta}


def _written_by(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The arguments that `op` changes in place."""
    names = [argument.name for argument in op._schema.arguments]
    arguments = dict(zip(names, args, strict=False)) | kwargs
    schema = torch._C._SchemaInfo(op._schema)  # unlike op._schema, it knows of BatchNorm's writes
    written = [value for name, value in arguments.items() if schema.is_mutable(name)]
    return [leaf for leaf in tree_leaves(written) if isinstance(leaf, Tensor)]


def _ignores_the_old_values(op: Any, args: Any) -> bool:
    """Whether a replay of `op` can do without the earlier writes to its first argument.

    This is only for speed. Many models let nn.Linear draw a weight, and then draw it again.
    """
    name = op.overloadpacket.__name__
    if name in ("normal_", "uniform_", "fill_", "zero_", "copy_"):  # do they cover the storage?
        return args[0].is_contiguous() and args[0].nbytes == args[0].untyped_storage().nbytes()
    return name.endswith("_like") or name.startswith("new_")  # these take only a shape or a dtype


def _has_nothing_to_record(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """`build` may use the meta device itself, and take views of real tensors from outside it."""
    if kwargs.get("device") is not None:
        return kwargs["device"].type == "meta"
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    if not tensors or any(isinstance(tensor, _Fake) for tensor in tensors):
        return False
    return op.is_view or tensors[0].is_meta


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seeds torch's, Python's and numpy's generators for a while, since `build` may use any."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            random.seed(seed)
            np.random.seed(seed % 2**32)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


# Machinery for deferred initialization: the model's tensors


@dataclass
class _Source:
    """Where one parameter or buffer can get its first values."""

    name: str
    keys: list[str]  # in a state dict. A tied weight has several, and some buffers have none.
    recorded: Tensor  # the tape's meta tensor, or else a real buffer from outside `build`
    placeholder: Tensor  # a view of the meta tensor that went into the model

    def full_tensor(self, tape: _Tape, weights: Mapping[str, Tensor] | None) -> Tensor:
        for key in self.keys:
            if weights is not None and key in weights:
                return _read_weight(weights, key, self)
        return tape.values_of(self.recorded, self.name)


_Sources = dict[tuple[nn.Module, str], _Source]  # by module and attribute, which sharding keeps


def _move_to_meta(model: nn.Module, tape: _Tape) -> _Sources:
    """Replaces each parameter and buffer by a meta tensor. Tied weights get the same one."""
    keys = _keys_by_tensor(model)
    sources: _Sources = {}
    replacements: dict[Tensor, tuple[Tensor, _Source]] = {}
    for path, module in model.named_modules():
        prefix = f"{path}." if path else ""
        for attribute, tensor in _own_parameters_and_buffers(module).items():
            if tensor not in replacements:
                recorded = tape.meta_of(tensor) if isinstance(tensor, _Fake) else tensor.detach()
                meta = torch.empty_like(recorded, device="meta")
                source = _Source(prefix + attribute, keys[tensor], recorded, meta.detach())
                replacements[tensor] = _as_parameter_if_old_is(tensor, meta), source
            replacement, sources[module, attribute] = replacements[tensor]
            setattr(module, attribute, replacement)
        for attribute, value in vars(module).items():  # any that are still fake will raise if used
            for leaf in tree_leaves(value):
                if isinstance(leaf, _Fake):
                    leaf.kept_as = prefix + attribute
    _check_parameters({tensor: source for tensor, (_, source) in replacements.items()})
    return sources


def _as_parameter_if_old_is(old: Tensor, new: Tensor) -> Tensor:
    """Makes `new` a parameter if `old` is one, with any marks such as `_no_weight_decay`."""
    if isinstance(old, nn.Parameter):
        new = nn.Parameter(new, old.requires_grad)
    vars(new).update(vars(old) | vars(new))
    return new


def _own_parameters_and_buffers(module: nn.Module) -> dict[str, Tensor]:
    buffers = module.named_buffers(recurse=False, remove_duplicate=False)
    parameters = module.named_parameters(recurse=False, remove_duplicate=False)
    return dict([*buffers, *parameters])


def _keys_by_tensor(model: nn.Module) -> dict[Tensor, list[str]]:
    keys = defaultdict(list)
    for key, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor):
            keys[tensor].append(key)
    return keys


def _read_weight(weights: Mapping[str, Tensor], key: str, source: _Source) -> Tensor:
    full, shape = weights[key], source.recorded.shape
    if full.shape != shape:
        raise ValueError(f"{key} is {list(full.shape)} in the weights, not {list(shape)}")
    for other in source.keys:
        if other != key and other in weights and not torch.equal(full, weights[other]):
            raise ValueError(f"the model ties {key} and {other}; the weights do not")
    return full


# Guards for deferred initialization


def _why_it_cannot_be_recorded(op: Any, args: Any, kwargs: dict[str, Any]) -> str | None:
    device = kwargs.get("device")
    if device is not None and device.type != "cpu":
        return f"`build` puts a tensor on {device}, so leave that to `materialize`"
    if any(isinstance(one, torch.UntypedStorage) for one in args):
        return (
            "`build` loads tensors from a file, or deep-copies real ones, "
            "so do that outside it, and pass them as `weights`"
        )
    if not all(isinstance(one, _Fake) for one in _written_by(op, args, kwargs)):
        return "`build` writes to a tensor that it did not make, so clone that tensor first"
    if "c10d" in op.namespace:
        return "`build` runs a collective, so do that after `materialize`"
    return None


@contextmanager
def _explaining_errors(tape: _Tape) -> Iterator[None]:
    try:
        yield
    except _NoValues as error:  # torch hides these three from the tape
        raise ValueError(
            "`build` has a lazy module, a subclass of Tensor or a second thread, so give a lazy "
            "module its input size, and use plain tensors on one thread"
        ) from error
    except Exception as error:
        if not tape.refusal:
            error.add_note(
                "`deferred` ran `build` on fake tensors, which have no memory. If `build` works "
                "outside `deferred`, move this step out of it, and pass the result in `weights`."
            )
            raise
        if str(error) == tape.refusal:
            raise
    if tape.refusal:  # `build` has caught our error, or has raised another in its place
        raise ValueError(tape.refusal)


def _check_parameters(sources: dict[Tensor, _Source]) -> None:
    """A parameter must be fake, and lose nothing when a new tensor takes its place."""
    sharing = defaultdict(list)
    for tensor, source in sources.items():
        if not isinstance(tensor, nn.Parameter):
            continue
        if not source.recorded.is_meta:
            raise ValueError(
                f"{source.name} has memory already, as it would after `from_pretrained`, "
                "so build it without its values, and pass those in `weights`"
            )
        if tensor._backward_hooks or tensor._post_accumulate_grad_hooks:
            raise ValueError(f"{source.name} has a gradient hook, so add that after `materialize`")
        sharing[source.recorded.untyped_storage()].append(source)
    for storage, users in sharing.items():
        if len(users) > 1 and sum(one.recorded.nbytes for one in users) > storage.nbytes():
            raise ValueError(
                f"{users[0].name} and {users[1].name} are two parameters that share memory, "
                "so tie them as in `a.weight = b.weight`, or give one of them a clone"
            )


def _check_keys(
    model: nn.Module,
    weights: Mapping[str, Tensor] | None,
    strict: bool,
    report: Callable[[str], Any],
) -> None:
    if weights is None:
        return
    extra = sorted(set(weights) - set(model.state_dict()))
    missing = []
    for keys in _keys_by_tensor(model).values():
        if not any(key in weights for key in keys):  # a tied weight needs only one of its keys
            missing.append(keys[0])
    if strict and extra:
        raise ValueError(f"the weights have {extra[0]}, which the model lacks")
    if strict and missing:
        raise ValueError(f"the weights lack {missing[0]}")
    if extra and is_main():
        report(f"ignoring what the model lacks: {', '.join(extra)}")
    if missing and is_main():
        report(f"initializing what the weights lack: {', '.join(missing)}")


def _check_unchanged_since_build(sources: _Sources, module: nn.Module, attribute: str) -> None:
    """What happens to the model between `deferred` and `materialize` is not on the tape."""
    source, tensor = sources.get((module, attribute)), getattr(module, attribute)
    name = source.name if source else f"the {attribute} of a {type(module).__name__}"
    if source is None or tensor.shape != source.placeholder.shape:
        raise ValueError(f"{name} was made after `build` had returned, so make it in `build`")
    # A tensor's version counts the writes to it. Sharding makes a new tensor, so we ask both.
    if tensor._version > 0 or source.placeholder._version > 0:
        raise ValueError(f"{name} was written to while it had no memory, so do that in `build`")


def _check_initialized(values: Any, others: Any, name: str) -> None:
    for one, other in zip(tree_leaves(values), tree_leaves(others), strict=True):
        if isinstance(one, Tensor) and not torch.allclose(one, other, 0, 0, equal_nan=True):
            raise ValueError(f"nothing initializes {name}, so give all of it values in `build`")
