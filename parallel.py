"""Data parallelism with torch's own wrappers, and the steps that go around them.

Every rank runs the whole model on its own part of the batch, and the gradients are averaged.
The wrappers differ in what a rank holds between steps, and so in what it must send:

    DDP     all the weights         all-reduces the gradients
    FSDP    1/N of everything       all-gathers one unit's weights just before it needs them, in
                                    forward and in backward; reduce-scatters the gradients
    HSDP    1/S of everything       FSDP within each replica of S ranks, then an all-reduce of the
                                    gradient shards between the replicas

A unit is what FSDP gathers at once: here a block, with all that is left over as the root unit.
Apply the steps in the order of this file. None of them changes a key in the state dict, but for
the "module." that DDP puts in front.

    import torch
    import parallel

    torch.distributed.init_process_group("gloo")
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, num_layers=2)
    meshes = parallel.build_meshes("cpu")
    parallel.apply_recompute(model, "full")
    parallel.apply_fsdp2(model, meshes.data, blocks="layers.*")
    parallel.apply_prefetch(model, forward=1, backward=1)
    model(torch.randn(2, 5, 16)).sum().backward()
    torch.distributed.destroy_process_group()
"""

import functools
import inspect
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from types import MethodType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import Shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

__all__ = [
    "Meshes",
    "apply_compile",
    "apply_ddp",
    "apply_expert_fsdp",
    "apply_fsdp1",
    "apply_fsdp2",
    "apply_prefetch",
    "apply_recompute",
    "build_meshes",
    "find_blocks",
]

# A module class, a name pattern such as "layers.*", several of these, or None for a guess.
Choice = type[nn.Module] | str | Sequence[type[nn.Module] | str] | None


@dataclass(frozen=True)
class Meshes:
    """Two grids over the same ranks: (replicas, shard, tp) and (replicas, expert_shard, ep).

    The last axis runs over neighbouring ranks, which share the fastest links. The replicas axis,
    which talks least, runs across nodes. It is left out when there is only one replica.
    """

    data: DeviceMesh  # (replicas, shard), for the data-parallel wrapper
    batch_group: dist.ProcessGroup  # those same ranks in one group: each has different sequences
    tp: DeviceMesh | None
    expert_data: DeviceMesh | None  # (replicas, expert_shard); None unless tp or ep is above 1
    ep: DeviceMesh | None


def build_meshes(device_type: str, *, replicas: int = 1, tp: int = 1, ep: int = 1) -> Meshes:
    world = dist.get_world_size()
    for name, degree in (("tp", tp), ("ep", ep)):
        if min(replicas, degree) < 1 or world % (replicas * degree):
            if replicas > 0 and world % replicas == 0:
                asked, room = f"replicas {replicas} x {name} {degree}", world // replicas
            else:
                asked, name, room = f"replicas {replicas}", "replicas", world
            choices = [n for n in range(1, room + 1) if room % n == 0]
            raise ValueError(f"{asked} does not divide {world} ranks, so take {name} in {choices}")

    def grid(**axes: int) -> DeviceMesh:
        axes = {"replicas": replicas, **axes} if replicas > 1 else axes
        return init_device_mesh(device_type, tuple(axes.values()), mesh_dim_names=tuple(axes))

    outer, per_replica = ("replicas",) * (replicas > 1), world // replicas
    if tp == 1:
        data, tp_mesh, batch_group = grid(shard=per_replica), None, dist.group.WORLD
    else:
        dense = grid(shard=per_replica // tp, tp=tp)
        data, tp_mesh = dense[*outer, "shard"], dense["tp"]
        batch_group = init_device_mesh(device_type, (world // tp, tp)).get_group(0)
    assert batch_group is not None
    if tp == ep == 1:
        return Meshes(data, batch_group, None, None, None)
    sparse = grid(expert_shard=per_replica // ep, ep=ep)
    ep_mesh = sparse["ep"] if ep > 1 else None
    return Meshes(data, batch_group, tp_mesh, sparse[*outer, "expert_shard"], ep_mesh)


def find_blocks(model: nn.Module, choice: Choice = None) -> list[nn.Module]:
    """The outermost submodules that `choice` matches. In a pattern, `*` never crosses a dot.

    With no choice: the members of the model's ModuleLists or, failing that, of its Sequentials.
    """

    def outermost(parent: nn.Module, path: list[str], match: Callable) -> Iterator[nn.Module]:
        for name, child in parent.named_children():
            if match(parent, [*path, name], child):
                yield child
            else:
                yield from outermost(child, [*path, name], match)

    def member_of(container: type, parent: nn.Module, _: list[str], module: nn.Module) -> bool:
        runs = not isinstance(module, nn.ModuleList | nn.ModuleDict)
        return isinstance(parent, container) and runs and any(True for _ in module.parameters())

    def matches(one: type | str, _: nn.Module, path: list[str], module: nn.Module) -> bool:
        if isinstance(one, type):
            return isinstance(module, one)
        parts = one.split(".")
        return len(parts) == len(path) and all(map(fnmatchcase, path, parts))

    if choice is None:
        for container in (nn.ModuleList, nn.Sequential):
            if found := list(outermost(model, [], functools.partial(member_of, container))):
                return found
        raise ValueError("the model has no list of blocks, so name them by class or pattern")
    choices = [choice] if isinstance(choice, type | str) else choice
    for one in choices:
        if next(outermost(model, [], functools.partial(matches, one)), None) is None:
            raise ValueError(f"{one!r} matches no module, so check it against named_modules()")
    return list(outermost(model, [], lambda *at: any(matches(one, *at) for one in choices)))


def _wrap_forward(block: nn.Module, wrap: Callable[[Callable], Callable]) -> None:
    """Wraps `forward` and not the module, so names stay the same and FSDP's hooks stay outside."""
    if isinstance(block.forward, MethodType):  # kept a method, so that a deepcopy runs the copy
        block.forward = MethodType(wrap(block.forward.__func__), block)
    else:
        block.forward = wrap(block.forward)


def apply_compile(
    model: nn.Module, *, blocks: Choice = None, mode: str | None = None, backend: str = "inductor"
) -> None:
    """Compiles each block; equal blocks share one graph. A failure shows at the first forward.

    Under FSDP1, give a step's micro-batches one shape: torch can't compile for a second one while
    a sharded gradient is waiting.
    """
    for block in find_blocks(model, blocks):
        _wrap_forward(block, functools.partial(torch.compile, mode=mode, backend=backend))


def apply_recompute(model: nn.Module, mode: str, *, blocks: Choice = None) -> None:
    """Activation checkpointing: each block keeps less from forward and runs again in backward.

    "full" keeps only a block's inputs. "selective" also keeps the results of matmuls and of
    attention, so that only cheap operations run twice. "reentrant" is "full" in torch's older
    implementation, which starts a separate backward for each block.

    "selective" watches every operator, which has two consequences. Apply it before compiling,
    which would hide the matmuls from it. And choose blocks with no FSDP unit inside them, since a
    unit does different things in the second pass.
    """
    wrappers = {"full": _full, "selective": _selective, "reentrant": _reentrant}
    if mode == "none":
        return
    if mode not in wrappers:
        raise ValueError(f"recompute must be none, full, selective or reentrant, not {mode!r}")
    for block in find_blocks(model, blocks):
        _wrap_forward(block, wrappers[mode])
    config: Any = getattr(model, "config", None)
    if hasattr(config, "use_cache"):  # a second forward would append to a key-value cache again
        config.use_cache = False


def _full(forward: Callable) -> Callable:
    return lambda *args, **kwargs: checkpoint(forward, *args, use_reentrant=False, **kwargs)


def _selective(forward: Callable) -> Callable:
    products = ["mm", "addmm", "bmm", "_grouped_mm"]
    kernels = ["flash_attention", "flash_attention_for_cpu", "efficient_attention"]
    kernels += ["cudnn_attention", "fused_attention_overrideable"]
    names = products + [f"_scaled_dot_product_{kernel}" for kernel in kernels]
    keep = [getattr(torch.ops.aten, name).default for name in names]
    contexts = functools.partial(create_selective_checkpoint_contexts, keep)
    return lambda *args, **kwargs: checkpoint(
        forward, *args, use_reentrant=False, context_fn=contexts, **kwargs
    )


def _reentrant(forward: Callable) -> Callable:
    def run(*args: Any, **kwargs: Any) -> Any:
        def positional(_: Tensor, *values: Any) -> Any:  # this form passes on no keywords
            keywords = dict(zip(kwargs, values[len(args) :], strict=True))
            return forward(*values[: len(args)], **keywords)

        # Unless some input needs a gradient, the block's weights get none. Frozen embeddings
        # would cause just that, so one such input is always added.
        anchor = torch.empty(0, requires_grad=True)
        return checkpoint(positional, anchor, *args, *kwargs.values(), use_reentrant=True)

    return run


def apply_ddp(
    model: nn.Module,
    group: dist.ProcessGroup | None = None,
    *,
    find_unused: bool = False,
    sync_buffers: bool = False,
) -> DistributedDataParallel:
    """Wraps a model that is already on its device.

    `find_unused` lets a forward leave parameters out, for a walk of the graph in each step.
    `sync_buffers` copies rank 0's buffers (BatchNorm's statistics, say) before each forward.
    """
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    buffers: dict[str, Any] = {  # torch 2.11 has only the second name
        "forward_sync_buffers" if renamed else "broadcast_buffers": sync_buffers
    }
    return DistributedDataParallel(
        model,
        process_group=group,
        find_unused_parameters=find_unused,
        gradient_as_bucket_view=True,  # .grad lives in the bucket, which saves a copy of them all
        **buffers,
    )


def apply_fsdp1(
    model: nn.Module,
    mesh: DeviceMesh,
    *,
    blocks: Choice = None,
    sharding: str | None = None,
    dtype: torch.dtype | None = None,
    reduce_dtype: torch.dtype = torch.float32,
    backward_prefetch: str = "pre",
    limit_all_gathers: bool = True,
    use_orig_params: bool = True,
    offload: bool = False,
    materialize: Callable[..., None] | None = None,
) -> FullyShardedDataParallel:
    """The older FSDP, which joins each unit's weights into one flat parameter and shards that.

    `sharding` names a `ShardingStrategy`; the default is FULL_SHARD, or HYBRID_SHARD on a 2-D
    mesh. Flattening needs real values, so a meta model needs `materialize(module, recurse)`.
    It is called on one unit at a time, just before that unit is sharded.
    """
    if offload and mesh.device_type == "cpu":
        raise ValueError("FSDP1 can offload only from an accelerator, so drop offload or use FSDP2")
    strategy = _fsdp1_strategy(sharding, mesh)
    prefetch = {"pre": "BACKWARD_PRE", "post": "BACKWARD_POST", "none": None}[backward_prefetch]
    units = _units(model, blocks)
    on_cpu = mesh.device_type == "cpu"
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The `NO_SHARD` sharding strategy is deprecated")
        return FullyShardedDataParallel(
            model,
            device_mesh=mesh,
            device_id=torch.device("cpu") if on_cpu else torch.accelerator.current_device_index(),
            sharding_strategy=strategy,
            auto_wrap_policy=fsdp.wrap.CustomPolicy(lambda module: module in units),
            mixed_precision=fsdp.MixedPrecision(param_dtype=dtype, reduce_dtype=reduce_dtype),
            backward_prefetch=fsdp.BackwardPrefetch[prefetch] if prefetch else None,
            limit_all_gathers=limit_all_gathers,
            use_orig_params=use_orig_params,
            cpu_offload=fsdp.CPUOffload(offload_params=offload),
            param_init_fn=functools.partial(materialize, recurse=False) if materialize else None,
        )


def _fsdp1_strategy(sharding: str | None, mesh: DeviceMesh) -> fsdp.ShardingStrategy:
    hybrids = {"HYBRID_SHARD": "FULL_SHARD", "_HYBRID_SHARD_ZERO2": "SHARD_GRAD_OP"}
    name = (sharding or ("HYBRID_SHARD" if mesh.ndim == 2 else "FULL_SHARD")).upper()
    if name not in (names := list(fsdp.ShardingStrategy.__members__)):
        raise ValueError(f"FSDP1 has no sharding {sharding!r}, so take one of {', '.join(names)}")
    if mesh.ndim == 1:  # a hybrid with one replica is the plain strategy, and one rank can't shard
        name = hybrids.get(name, name) if mesh.size() > 1 else "NO_SHARD"
    elif name not in hybrids:
        raise ValueError(f"{name} has no replicas, so take HYBRID_SHARD or _HYBRID_SHARD_ZERO2")
    elif mesh.size(1) == 1 and mesh.size() > 1:
        raise ValueError(
            f"with shard size 1, FSDP1 never averages its {mesh.size()} replicas, "
            "so use fewer replicas, DDP or FSDP2"
        )
    return fsdp.ShardingStrategy[name]


def _units(model: nn.Module, blocks: Choice) -> list[nn.Module]:
    """The blocks, checked: a weight that two units share would become two weights."""
    units = find_blocks(model, blocks)
    owner = {module: unit for unit in units for module in unit.modules()}
    first: dict[Tensor, tuple[str, nn.Module | None]] = {}
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(path, recurse=False):
            other, unit = first.setdefault(parameter, (name, owner.get(module)))
            if unit is not owner.get(module):
                raise ValueError(f"{other} and {name} are tied, so choose blocks that hold both")
    return units


def _policies(
    mesh: DeviceMesh, dtype: torch.dtype | None, reduce_dtype: torch.dtype, offload: bool
) -> dict[str, Any]:
    pinned = fsdp.CPUOffloadPolicy(pin_memory=mesh.device_type != "cpu")
    return {
        "mesh": mesh,
        "mp_policy": fsdp.MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=reduce_dtype),
        "offload_policy": pinned if offload else fsdp.OffloadPolicy(),
    }


def apply_expert_fsdp(
    model: nn.Module,
    mesh: DeviceMesh,
    experts: Choice,
    *,
    divide_factor: float | None = None,
    force_sum: bool = False,
    reshard_after_forward: bool = True,
    dtype: torch.dtype | None = None,
    reduce_dtype: torch.dtype = torch.float32,
    offload: bool = False,
) -> None:
    """Shards this rank's experts over `mesh`, the ranks that hold the same ones.

    Call it before `apply_fsdp2`, which then leaves the experts out of the dense units. Stacked
    weights make one unit, and a ModuleList one for each expert. Matrices are cut on dim 1: dim 0
    counts the experts, and a rank may have fewer of those than `mesh` has ranks.

    The divide factor makes FSDP2 send PREMUL_SUM. On a backend without it, patch that op or pass
    `force_sum`, which sums and then divides.
    """
    # We want the mean gradient over the ranks that have different tokens. An expert's gradient on
    # one rank is already the sum over the ep ranks that sent it tokens, and FSDP adds the sum over
    # `mesh`. That makes a sum over the whole world, so the factor is the world size, where FSDP
    # would take only the size of `mesh`. This holds with tp too, as long as the tp ranks send
    # copies of the same tokens. If they split them (sequence parallelism), pass world size / tp.
    factor = divide_factor or dist.get_world_size()
    shards = mesh.size(-1)
    policies = _policies(mesh, dtype, reduce_dtype, offload)
    for found in find_blocks(model, experts):
        for unit in found if isinstance(found, nn.ModuleList) else [found]:
            widths = [weight.size(1) for weight in unit.parameters() if weight.ndim > 1]
            if uneven := [width for width in widths if width % shards]:
                raise ValueError(
                    f"an expert width of {uneven[0]} does not divide over {shards} ranks, "
                    f"so make it a multiple of {shards} or raise ep"
                )
            if next(unit.parameters(), None) is None:  # stands in for another rank's expert
                continue
            sharded = fully_shard(
                unit,
                shard_placement_fn=lambda weight: Shard(1 if weight.ndim > 1 else 0),
                reshard_after_forward=reshard_after_forward,
                **policies,
            )
            if unit is not found:
                # By default it would prefetch the unit that ran before it. That differs between ep
                # ranks, which would then enter their collectives in different orders and hang.
                sharded.set_modules_to_backward_prefetch([sharded])
            sharded.set_force_sum_reduction_for_comms(force_sum)
            if shards > 1:
                sharded.set_gradient_divide_factor(factor)
            else:  # here torch 2.13 may apply a factor twice, so correct its plain mean instead
                sharded.set_all_reduce_hook(functools.partial(_scale, by=mesh.size() / factor))


def _scale(gradient: Tensor, by: float) -> None:
    gradient.mul_(by)


def apply_fsdp2(
    model: nn.Module,
    mesh: DeviceMesh,
    *,
    blocks: Choice = None,
    reshard_after_forward: bool = True,
    dtype: torch.dtype | None = None,
    reduce_dtype: torch.dtype = torch.float32,
    offload: bool = False,
) -> None:
    """Turns each weight into a DTensor, cut by rows, in place. A 2-D mesh makes it HSDP.

    Without `reshard_after_forward`, gathered weights stay until backward: more memory, and one
    all-gather fewer. With `offload`, shards, gradients and the optimizer step are on the CPU.
    Ranks must start with equal weights, and must all use the same weights in a forward.
    """
    policies = _policies(mesh, dtype, reduce_dtype, offload)
    for block in _units(model, blocks):
        fully_shard(block, reshard_after_forward=reshard_after_forward, **policies)
    fully_shard(model, **policies)  # the root stays gathered, because backward starts with it


def apply_prefetch(
    model: nn.Module, *, forward: int = 1, backward: int = 1, blocks: Choice = None
) -> None:
    """Has each FSDP2 block start the all-gathers of the next blocks before it computes.

    The depths count blocks, each with its expert units. A depth of 0 leaves FSDP2's own habit:
    one unit ahead in backward, and in forward as far as the CPU runs ahead of the accelerator.
    """
    if not isinstance(model, FSDPModule):
        raise ValueError("explicit prefetch needs FSDP2, so call apply_fsdp2 first")
    units = [
        [module for module in block.modules() if isinstance(module, FSDPModule)]
        for block in find_blocks(model, blocks)
    ]
    for depth, order, assign in (
        (forward, units, FSDPModule.set_modules_to_forward_prefetch),
        (backward, units[::-1], FSDPModule.set_modules_to_backward_prefetch),
    ):
        for i, (block, *_) in enumerate([[model], *order] if depth else []):
            assign(block, [unit for ahead in order[i : i + depth] for unit in ahead])
