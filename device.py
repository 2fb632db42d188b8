"""The device, the process group, and getting a model onto them.

A job is N copies of one script. torchrun tells each its rank; `pick_device` gives it a device and
`process_group` connects it to the others. A model too large for one device is built on the meta
device, where tensors have shapes but no storage, and sharded there. `materializer` then gives
each rank storage and values for its own shards only. Nothing is sent for that: every rank draws
the same values, one module at a time, and keeps its part.

    import torch
    from torch.distributed.fsdp import fully_shard
    from device import materializer, pick_device, process_group, rank

    device = pick_device()
    with process_group(device):
        with torch.device("meta"):
            model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8))
        materialize = materializer(model, device, seed=0)
        fully_shard(model)
        materialize(model)
        print(rank(), model[0].weight.to_local().shape)
"""

import copy
import functools
import inspect
import os
import sys
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields, is_dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

__all__ = [
    "Memory",
    "all_reduce",
    "barrier",
    "broadcast",
    "gather",
    "is_main",
    "materializer",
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

# Device and process group


def pick_device(kind: str | None = None) -> torch.device:
    """This rank's device: of the kind given ("cpu", "cuda", "npu"), or else the best there is."""
    # Unchecked, a CUDA build answers "cuda" with no GPU. torch_npu registers "npu" by itself.
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    best = accelerator.type if accelerator and accelerator.type in ("cuda", "npu") else "cpu"
    if (kind or best) == "cpu":
        return torch.device("cpu")
    if kind not in (None, best):
        raise ValueError(f"no {kind} device is available, so use {best}")
    index, count = int(os.environ.get("LOCAL_RANK", 0)), torch.accelerator.device_count()
    if index >= count:
        raise ValueError(f"this machine has {count} {best} devices, so start at most {count} ranks")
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
    """Joins the job that RANK and WORLD_SIZE describe, or with no launcher a job of one rank.

    The backend defaults to the device's own: NCCL, HCCL or gloo. A collective fails after
    `timeout` seconds. A group that exists already is used and left running.
    """
    if dist.is_initialized():
        yield
        return
    backend = backend or dist.get_default_backend_for_device(device)
    if ":" not in backend and not dist.is_backend_available(backend):
        raise ValueError(f"this build of torch has no backend {backend}, so leave the choice to it")
    me, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    limit = timedelta(seconds=timeout)
    store: dist.Store
    if init_method or "RANK" in os.environ:
        store, _, _ = next(dist.rendezvous(init_method or "env://", me, size, timeout=limit))
        store.set_timeout(limit)
        store = _fresh_namespace(store, me, size, timeout)
    else:
        store = dist.HashStore()
    dist.init_process_group(backend, store=store, rank=me, world_size=size, timeout=limit)
    # No `finally`: the other ranks may be waiting in a collective, and a shutdown would wait for
    # them. A rank that fails must just exit, and torchrun then ends the rest.
    yield
    barrier()
    dist.destroy_process_group()
    # gloo's threads may still need the interpreter, to release the last collective's tensors. If
    # it has begun to exit by then, the process aborts.
    time.sleep(0.2)


def _fresh_namespace(store: dist.Store, me: int, size: int, timeout: float) -> dist.Store:
    """A part of the store that no earlier attempt at this job has written to.

    torchrun keeps its store when it restarts the workers, who would read dead workers' addresses
    from it. So each rank takes a new ticket, and rank 0 answers all tickets with a new prefix.
    """
    if me == 0:
        prefix, answered = f"attempt-{store.add('attempts', 1)}", 0
        deadline = time.monotonic() + timeout
        while (joined := store.add(f"{prefix}/joined", 0) + 1) < size:
            if time.monotonic() > deadline:
                raise TimeoutError(f"only {joined} of {size} ranks joined the job")
            while answered < store.add("tickets", 0):
                answered += 1
                store.set(f"ticket/{answered}", prefix)
            time.sleep(0.01)
    else:
        prefix = store.get(f"ticket/{store.add('tickets', 1)}").decode()
        store.add(f"{prefix}/joined", 1)
    return dist.PrefixStore(prefix, store)


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def is_main() -> bool:
    return rank() == 0


def barrier() -> None:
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
        # NCCL and HCCL carry only tensors that are on the accelerator.
        carries_cpu = "cpu" in dist.get_backend_config(group)
        sent = tensor if carries_cpu else tensor.to(torch.accelerator.current_accelerator())
        dist.all_reduce(sent, getattr(dist.ReduceOp, "SUM" if op == "mean" else op.upper()), group)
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


# From the meta device to real tensors


def materializer(
    model: nn.Module,
    device: torch.device,
    *,
    seed: int = 0,
    init: Callable[[nn.Module], None] | None = None,
    weights: Mapping[str, Tensor] | None = None,
    offload: bool = False,
) -> Callable[..., None]:
    """Call this before sharding. Call its result, `materialize(module, recurse=True)`, after.

    That fills each meta tensor in place, so tied weights stay tied. Tensors that have values keep
    them. Buffers go to `device`, and so do parameters unless `offload` keeps them on the CPU.

    Values come from `weights`, a state dict of whole tensors that may be memory-mapped or lazy.
    Without it, and for buffers that state dicts leave out, they come from `init(module)`. The
    default is the model's own initialiser: `reset_parameters`, then `_init_weights` if the model
    has one. They depend on `seed` and the tensor's name, never on the layout.
    """
    prefixes = {module: f"{name}." if name else "" for name, module in model.named_modules()}
    draw = _initialiser(model, seed, init)
    # A tied weight has several names. It is drawn under the first, and a file may have any of them.
    aliases = defaultdict(list)
    for name, tensor in model.state_dict(keep_vars=True).items():
        aliases[id(tensor)].append(name)
    saved_as = {name: names for names in aliases.values() for name in names}
    if weights is not None and (unknown := sorted(set(weights) - set(saved_as))):
        raise ValueError(f"the weights have {unknown[0]}, which the model lacks")

    def whole(name: str, shape: torch.Size) -> Tensor:
        if weights is None or name not in saved_as:
            return draw(saved_as.get(name, [name])[0])
        found = [weights[alias] for alias in saved_as[name] if alias in weights]
        if not found:
            raise ValueError(f"the weights lack {name}")
        if found[0].shape != shape:
            raise ValueError(f"{name} is {list(found[0].shape)} in the weights, not {list(shape)}")
        if not all(torch.equal(found[0], other) for other in found[1:]):
            raise ValueError(f"the model ties {' and '.join(saved_as[name])}; the weights do not")
        return found[0]

    @torch.no_grad()
    def materialize(root: nn.Module, recurse: bool = True) -> None:
        for module in root.modules() if recurse else [root]:
            for name, tensor in _own_tensors(module).items():
                is_parameter = isinstance(tensor, nn.Parameter)
                target = torch.device("cpu") if offload and is_parameter else device
                if tensor.is_meta:
                    new = torch.empty_like(tensor, device=target)
                    _copy_own_part(new, whole(prefixes[module] + name, tensor.shape))
                elif tensor.device.type != target.type:
                    new = tensor.to(target)
                else:
                    continue
                new = nn.Parameter(new, tensor.requires_grad) if is_parameter else new
                torch.utils.swap_tensors(tensor, new)

    return materialize


def _initialiser(
    model: nn.Module, seed: int, init: Callable[[nn.Module], None] | None
) -> Callable[[str], Tensor]:
    """Returns a function from a tensor's name to its whole initial value.

    It runs the initialiser on an unsharded meta copy of the model in which one module at a time
    is real. (On shards, each rank would draw the same numbers for its different rows.)
    """
    twin = copy.deepcopy(model).to("meta")

    def own_init(module: nn.Module) -> None:
        for method in ("reset_parameters", "_reset_parameters"):
            getattr(module, method, lambda: None)()
        getattr(twin, "_init_weights", lambda _: None)(module)  # as in transformers and nanoGPT

    @functools.lru_cache(maxsize=1)
    def draw_module(path: str, filler: int = 0) -> dict[str, Tensor]:
        module = twin.get_submodule(path).to_empty(device="cpu", recurse=False)
        for tensor in _own_tensors(module).values():
            tensor.fill_(torch.nan if tensor.is_floating_point() else filler)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(zlib.crc32(f"{seed} {path}".encode()))
            parts = path.split(".") if path else []
            for depth in range(len(parts), -1, -1):  # a parent may overrule its children
                (init or own_init)(twin.get_submodule(".".join(parts[:depth])))
        if isinstance(module, nn.Embedding) and module.padding_idx is not None:
            module.weight[module.padding_idx] = 0
        values = {name: tensor.detach() for name, tensor in _own_tensors(module).items()}
        module.to_empty(device="meta", recurse=False)
        return values

    def draw(name: str) -> Tensor:
        path, _, leaf = name.rpartition(".")
        value = draw_module(path)[leaf]
        # Where the filler shows through, the initialiser has left the tensor unset.
        is_float = value.is_floating_point()
        if (value.isnan() if is_float else value != draw_module(path, 1)[leaf]).any():
            raise ValueError(f"nothing initialises {name}, so set it in a reset_parameters method")
        return value

    return draw


def _own_tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_buffers(recurse=False)) | dict(module.named_parameters(recurse=False))


def _copy_own_part(target: Tensor, whole: Tensor) -> None:
    if isinstance(target, DTensor):
        cut = distribute_tensor(whole, target.device_mesh, target.placements, src_data_rank=None)
        target, whole = target.to_local(), cut.to_local()
    target.copy_(whole)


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
    """

    def move(item: Any, key: Any = None) -> Any:
        cast = None if key in keep_dtype else dtype
        return to_device(item, device, dtype=cast, keep_dtype=keep_dtype, non_blocking=non_blocking)

    if isinstance(batch, Tensor):
        cast = dtype if batch.is_floating_point() else None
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
    yield lambda: end - start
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
        now = api.memory_allocated(device), api.memory_reserved(device)
        return Memory(*now, api.max_memory_allocated(device), api.max_memory_reserved(device))
    resident = peak = 0  # Windows gives neither through the standard library
    if sys.platform == "linux":
        lines = Path("/proc/self/status").read_text().splitlines()
        status = dict(line.split(":", 1) for line in lines)
        resident, peak = (1024 * int(status[key].split()[0]) for key in ("VmRSS", "VmHWM"))
    elif sys.platform == "darwin":  # gives only the peak
        import resource

        resident = peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return Memory(resident, resident, peak, peak)


# PREMUL_SUM for backends that lack it

# Each collective that can be asked for PREMUL_SUM, and its argument that holds the input.
_REDUCTIONS = {
    "all_reduce": "tensor",
    "reduce_scatter": "input_list",
    "reduce_scatter_single": "input",
    "reduce_scatter_tensor": "input",  # the name before torch 2.13
    "_reduce_scatter_base": "input",  # and the name before that
}
_originals: dict[tuple[Any, str], Callable[..., Any]] = {}


def patch_premul_sum() -> None:
    """Makes torch.distributed carry out `ReduceOp.PREMUL_SUM` as a scaling and then a SUM.

    FSDP2 asks for that op once it is given a gradient divide factor. gloo lacks it, and so does
    HCCL under older torch_npu. Other calls go through as they are. Patching again does nothing.
    """
    for namespace in (dist, dist.distributed_c10d):
        for name, argument in _REDUCTIONS.items():
            if hasattr(namespace, name) and (namespace, name) not in _originals:
                original = _originals[namespace, name] = getattr(namespace, name)
                setattr(namespace, name, _scale_then_sum(original, argument))


def unpatch_premul_sum() -> None:
    while _originals:
        (namespace, name), original = _originals.popitem()
        setattr(namespace, name, original)


def _scale_then_sum(collective: Callable[..., Any], argument: str) -> Callable[..., Any]:
    signature = inspect.signature(collective)

    @functools.wraps(collective)
    def patched(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        op: Any = call.arguments.get("op")
        # The op must be on the left: the reversed comparison is always False.
        is_premul = isinstance(op, dist.ReduceOp) and op == dist.ReduceOp.PREMUL_SUM
        if not is_premul or dist.get_rank(call.arguments.get("group")) < 0:  # < 0: not a member
            return collective(*args, **kwargs)
        _, factor = op.__getstate__()
        factor = factor.reshape(()) if isinstance(factor, Tensor) else factor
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
