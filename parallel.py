"""Data parallelism with torch's own wrappers: DDP, FSDP and HSDP. Also activation checkpointing.

This file assumes lessons 1 to 13. They built the main techniques by hand. Here torch does that
work, and each `apply_` function only sets one technique up on a model that you give it.

Every rank runs the whole model on its own part of the batch. The wrapper adds hooks, which average
the gradients during backward. The wrappers differ in how much a rank holds of the model's state,
which is the weights, their gradients and the optimizer's state:

            holds           sends
    DDP     all of it       an all-reduce of the gradients
    FSDP    1/N of it       an all-gather of the weights in forward, and another in backward; a
                            reduce-scatter of the gradients
    HSDP    1/S of it       what FSDP sends, but only among the S ranks of its own replica; an
                            all-reduce of its gradient shards, between the replicas

No function here changes a key in the model's state dict, except that DDP puts "module." in front of
each. Apply recompute first, then the wrapper, and then prefetch. You can run this example with
torchrun:

    import time
    import torch
    import parallel

    torch.distributed.init_process_group("gloo")
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, num_layers=2)
    meshes = parallel.build_meshes("cpu")
    parallel.apply_recompute(model, "full")
    parallel.apply_fsdp2(model, meshes.data)
    parallel.apply_prefetch(model, forward=1, backward=1)
    model(torch.randn(2, 5, 16)).sum().backward()
    torch.distributed.destroy_process_group()
    time.sleep(0.2)  # gloo's threads can abort a process that exits while they are tidying up
"""

import functools
import inspect
import itertools
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from fnmatch import fnmatchcase
from types import MethodType
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import fsdp
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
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

# Several functions must know which modules are the model's blocks: its transformer layers, say. By
# default, we take the members of the model's nn.ModuleList. Or you can name the blocks: by their
# class, by a pattern such as "layers.*", or by a list of those. `find_blocks` does the finding.
Choice = type[nn.Module] | str | Sequence[type[nn.Module] | str] | None

# DDP


def apply_ddp(
    model: nn.Module,
    group: dist.ProcessGroup | None = None,
    *,
    find_unused: bool = False,
    sync_buffers: bool = False,
) -> DistributedDataParallel:
    """Returns a wrapper around a model that is already on its device. Train with that wrapper.

    DDP first copies rank 0's weights to all ranks. It then groups the gradients into buckets. In
    backward, a hook starts a bucket's all-reduce as soon as all the gradients in it are ready.

    If a forward leaves some parameter out, its gradient never comes, and its bucket is never ready.
    The job then hangs, or fails in the next step. With `find_unused`, DDP searches each forward's
    graph for such parameters, and doesn't wait for them. That takes time, so it is off by default.

    `sync_buffers` copies rank 0's buffers, such as BatchNorm's statistics, before each forward.
    """
    wrapped = DistributedDataParallel(
        model,
        process_group=group,
        find_unused_parameters=find_unused,
        gradient_as_bucket_view=True,  # each .grad is a view of its bucket, and not a second copy
    )
    _set_sync_of_buffers(wrapped, sync_buffers)
    # DDP makes its buckets when it wraps the model, and leaves any frozen parameter out of them. If
    # you unfroze that parameter later, nothing would average its gradient.
    _refuse_later_unfreezing(wrapped)
    return wrapped


# FSDP2 and HSDP


def apply_fsdp2(
    model: nn.Module,
    mesh: DeviceMesh,
    *,
    blocks: Choice = None,
    reshard_after_forward: bool = True,
    dtype: torch.dtype | None = None,
    reduce_dtype: torch.dtype = torch.float32,
    offload: bool = False,
    find_unused: bool = True,
) -> None:
    """Shards each weight by rows, in place. Build the optimizer afterwards, so it gets the shards.

    As in lesson 13, a unit is the weights that are all-gathered together. Each block becomes a
    unit. All the other weights form one more unit, called the root. In a transformer, the root has
    the embedding, which runs before the blocks, and the output layer, which runs after them.

    mesh                     The ranks, as `build_meshes(...).data`. With replicas, we get HSDP.
    reshard_after_forward    Frees a block's full weights after its forward. If you turn this off,
                             they stay until backward, which then needs no all-gather.
    dtype                    The weights are cast to this as they are all-gathered, so the model
                             computes in it. The shards keep their own dtype.
    reduce_dtype             The gradients are averaged in this dtype.
    offload                  Keeps the shards in the CPU's memory, and updates them there.
    find_unused              Allows a forward to skip a weight on some ranks. A rank that skips it
                             has no gradient for it, but all ranks must put equally many numbers
                             into a reduce-scatter. So we give that rank a gradient of zeros. If
                             your model never skips a weight, turn this off to save a little time.

    All ranks must call the same blocks in the same order, since each call starts an all-gather.
    """
    units = find_blocks(model, blocks)
    _check_no_weight_is_in_two_units(model, units)
    # DDP begins by copying rank 0's weights to all ranks. FSDP doesn't, so we do. Otherwise, HSDP's
    # replicas could start from different values. They share only their gradients, and never their
    # weights, so nothing would correct that.
    _copy_from_the_first_rank(model, mesh)

    # `fully_shard` makes a unit of those weights in a module that are in no unit yet. It replaces
    # each by a DTensor of this rank's shard. And it adds lesson 8's hooks to the module: they
    # all-gather before its forward and its backward, and reduce-scatter after its backward.
    options = _fsdp2_options(mesh, dtype, reduce_dtype, offload)
    for block in units:
        fully_shard(block, reshard_after_forward=reshard_after_forward, **options)
    # The model comes last, so that the root gets only what the blocks have left. FSDP2 doesn't
    # reshard the root after forward, since the first thing that backward needs is the output layer.
    fully_shard(model, **options)

    # FSDP2 reshards the root only in backward. A validation has no backward, and would leave the
    # root's full weights in the model. So after such a forward, we reshard the root ourselves.
    _keep_sharded_between_steps(model)
    _allow_unused_weights(model, units, mesh, find_unused)


def _fsdp2_options(
    mesh: DeviceMesh, dtype: torch.dtype | None, reduce_dtype: torch.dtype, offload: bool
) -> dict[str, Any]:
    options: dict[str, Any] = {"mesh": mesh}
    options["mp_policy"] = fsdp.MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=reduce_dtype)
    if offload:
        # A GPU copies fastest from "pinned" CPU memory, but torch can't pin any without a GPU.
        options["offload_policy"] = fsdp.CPUOffloadPolicy(pin_memory=mesh.device_type != "cpu")
    return options


@dataclass(frozen=True)
class Meshes:
    """The grids of ranks that a job needs. For FSDP and HSDP, that is only `data`.

    For FSDP, `data` has one axis, named "shard", with all the ranks on it. For HSDP, it also has
    the axis "replicas". Here are 6 ranks as 2 replicas:

                           axis "shard"  ->
        axis "replicas"    rank 0    rank 1    rank 2     Each row all-gathers and reduce-scatters.
               |           rank 3    rank 4    rank 5     Each column all-reduces.
               v

    torchrun numbers the ranks of one machine one after another. So a row, which sends the most, can
    lie within one machine, where the links are fast. Only the columns then cross between machines.
    """

    data: DeviceMesh
    # A mesh has process groups only for its rows and its columns. To count a batch's tokens, as in
    # lesson 5, we need an all-reduce over all the ranks of `data`. This is the group for that.
    batch_group: dist.ProcessGroup
    # For tensor and expert parallelism, in later lessons. Without those, they are None.
    tp: DeviceMesh | None
    expert_data: DeviceMesh | None
    ep: DeviceMesh | None


def build_meshes(
    device_type: str, *, replicas: int = 1, tp: int = 1, ep: int = 1, experts: bool = True
) -> Meshes:
    """Arranges all the ranks in `replicas` rows. The other options are for lessons 16 to 18."""
    world = dist.get_world_size()
    _check_degrees(world, replicas, tp, ep)
    if tp > 1 or ep > 1:
        return _build_meshes_with_tp_or_ep(device_type, replicas, tp, ep, experts)
    data = _build_grid(device_type, replicas, shard=world // replicas)
    all_ranks: Any = dist.group.WORLD
    return Meshes(data, batch_group=all_ranks, tp=None, expert_data=None, ep=None)


def _build_grid(device_type: str, replicas: int, **axes: int) -> DeviceMesh:
    """Takes each axis's name and size. With one replica we leave that axis out, and so get FSDP."""
    if replicas > 1:
        axes = {"replicas": replicas, **axes}
    # This makes a process group for each row, and one for each column.
    mesh = init_device_mesh(device_type, tuple(axes.values()), mesh_dim_names=tuple(axes))
    _set_timeout_of_the_job(mesh.get_all_groups())  # new groups don't inherit the job's timeout
    return mesh


def apply_prefetch(
    model: nn.Module, *, forward: int = 1, backward: int = 1, blocks: Choice = None
) -> None:
    """Makes FSDP2 prefetch: it starts the next block's all-gather while this block computes.

    `forward` and `backward` say how many blocks ahead to go. With three blocks, and 1 for both:

                    while this computes            we all-gather
        forward     the root's embedding           block 1
                    block 1                        block 2
                    block 2                        block 3
        backward    the root's output layer        block 3
                    block 3                        block 2
                    block 2                        block 1

    Each block that is prefetched takes the memory of its full weights. `forward=0` turns off the
    prefetch in forward. In backward, FSDP2 always prefetches at least one block, even with
    `backward=0`.
    """
    _check_is_fsdp2(model)
    root: Any = model
    in_order: list[Any] = find_blocks(model, blocks)
    if forward:
        units = [root, *in_order]
        for i, unit in enumerate(units):
            ahead = units[i + 1 : i + 1 + forward]
            unit.set_modules_to_forward_prefetch(_units_in(ahead))
    if backward:
        units = [root, *reversed(in_order)]
        for i, unit in enumerate(units):
            ahead = units[i + 1 : i + 1 + backward]
            unit.set_modules_to_backward_prefetch(_units_in(ahead))


def _units_in(blocks: Sequence[nn.Module]) -> list[FSDPModule]:
    """Returns the FSDP2 units in these blocks. Usually each block is exactly one unit.

    But you may have called `fully_shard` on a part of a block too. That part is then a unit of its
    own, which torch calls an FSDPModule, and it must be prefetched along with its block.
    """
    return [one for block in blocks for one in block.modules() if isinstance(one, FSDPModule)]


# Activation checkpointing, which we call recompute


def apply_recompute(model: nn.Module, mode: str, *, blocks: Choice = None) -> None:
    """Makes each block save fewer activations in forward, and compute them again in backward.

    "full"         Saves only the block's inputs, as in lesson 12. Its forward runs twice.
    "selective"    Also saves the results of its matmuls and its attention, which are most of the
                   work. So this frees less memory, but only the cheap operators run twice.
    "reentrant"    Is "full" in torch's older form, which runs a second backward inside the first,
                   just as lesson 12 did. It is here for code that already uses it.
    "none"         Changes nothing.
    """
    _check_recompute_mode(mode)
    if mode == "none":
        return
    wrap = {"full": _full, "selective": _selective, "reentrant": _reentrant}[mode]
    for block in find_blocks(model, blocks):
        # Every forward updates BatchNorm's running statistics, but a batch must count only once.
        _prevent_double_counting_by_batch_norm(block)
        # We replace the block's `forward` by a new function, which hands the original `forward` to
        # torch's `checkpoint`. The block stays the same module, so its weights keep their names.
        #
        # Once you have applied FSDP too, `block(x)` runs three things. Only the second is repeated:
        #
        #     1. FSDP's hook, which all-gathers the weights
        #     2. `checkpoint`, with the original `forward`
        #     3. FSDP's hook, which frees them
        #
        # So recompute adds no all-gather. The second forward runs in the block's backward, for
        # which FSDP has to all-gather the weights anyway.
        _wrap_forward(block, wrap)
    # A Hugging Face model appends each forward's keys and values to a cache, which is meant for
    # generating text. The second forward would append them again, so we turn that cache off.
    _turn_off_key_value_cache(model)


def _full(forward: Callable) -> Callable:
    def run(*args: Any, **kwargs: Any) -> Any:
        # torch's `checkpoint` calls `forward` now, and calls it again when backward gets here.
        return checkpoint(forward, *args, use_reentrant=False, **kwargs)

    return run


def _selective(forward: Callable) -> Callable:
    # In the first forward, torch saves the result of each operator on this list. In the second, it
    # returns that saved result in place of running the operator.
    to_save = _matmul_and_attention_operators()
    contexts = functools.partial(create_selective_checkpoint_contexts, to_save)

    def run(*args: Any, **kwargs: Any) -> Any:
        return checkpoint(forward, *args, use_reentrant=False, context_fn=contexts, **kwargs)

    return run


# You can stop here. The next four sections each stand alone: FSDP1, compiling, the order of all the
# steps, and tensor and expert parallelism. After those come the machinery and the guards.


# FSDP1, for code that already uses it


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

    `sharding` names one of torch's `ShardingStrategy`. The default is FULL_SHARD, or HYBRID_SHARD
    if the mesh has replicas. Joining needs real values, so a model on the meta device needs
    `materialize(module, recurse)`. That is called on each unit's modules just before it is sharded.
    """
    on_cpu = mesh.device_type == "cpu"
    if offload and on_cpu:
        raise ValueError("FSDP1 can offload only from an accelerator, so drop offload or use FSDP2")
    strategy = _fsdp1_strategy(sharding, mesh)
    prefetch = {
        "pre": fsdp.BackwardPrefetch.BACKWARD_PRE,
        "post": fsdp.BackwardPrefetch.BACKWARD_POST,
        "none": None,
    }
    units = find_blocks(model, blocks)
    _check_no_weight_is_in_two_units(model, units)
    _copy_from_the_first_rank(model, mesh)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The `NO_SHARD` sharding strategy is deprecated")
        wrapped = FullyShardedDataParallel(
            model,
            device_mesh=mesh,
            device_id=torch.device("cpu") if on_cpu else torch.accelerator.current_device_index(),
            sharding_strategy=strategy,
            auto_wrap_policy=fsdp.wrap.CustomPolicy(lambda module: module in units),
            mixed_precision=fsdp.MixedPrecision(param_dtype=dtype, reduce_dtype=reduce_dtype),
            backward_prefetch=prefetch[backward_prefetch],
            limit_all_gathers=limit_all_gathers,
            use_orig_params=use_orig_params,
            cpu_offload=fsdp.CPUOffload(offload_params=offload),
            param_init_fn=functools.partial(materialize, recurse=False) if materialize else None,
        )
    if strategy == fsdp.ShardingStrategy.NO_SHARD and use_orig_params:
        # Under no_sync, FSDP1 leaves 16-bit gradients on fp32 weights. It gets round torch's check
        # that the dtypes match, except for a tied weight, which raises. So we turn the check off.
        for parameter in wrapped.parameters():
            parameter.grad_dtype = None
    return wrapped


def _fsdp1_strategy(sharding: str | None, mesh: DeviceMesh) -> fsdp.ShardingStrategy:
    has_replicas = mesh.ndim == 2
    name = (sharding or ("HYBRID_SHARD" if has_replicas else "FULL_SHARD")).upper()
    names = list(fsdp.ShardingStrategy.__members__)
    if name not in names:
        raise ValueError(f"FSDP1 has no sharding {sharding!r}, so take one of {', '.join(names)}")
    within_a_replica = {"HYBRID_SHARD": "FULL_SHARD", "_HYBRID_SHARD_ZERO2": "SHARD_GRAD_OP"}
    if not has_replicas:
        name = within_a_replica.get(name, name) if mesh.size() > 1 else "NO_SHARD"
    elif name not in within_a_replica:
        raise ValueError(f"{name} has no replicas, so take HYBRID_SHARD or _HYBRID_SHARD_ZERO2")
    elif mesh.size(1) == 1 and mesh.size() > 1:
        raise ValueError(
            f"with shard size 1, FSDP1 never averages its {mesh.size()} replicas, "
            "so use fewer replicas, DDP or FSDP2"
        )
    return fsdp.ShardingStrategy[name]


# Compiling


def apply_compile(
    model: nn.Module, *, blocks: Choice = None, mode: str | None = None, backend: str = "inductor"
) -> None:
    """Compiles each block; equal blocks share one graph. A failure shows at the first forward.

    Under FSDP1, give a step's micro-batches one shape: torch can't compile for a second shape while
    a parameter holds a sharded gradient. On CUDA, the modes "reduce-overhead" and "max-autotune"
    use CUDA graphs, which can't accumulate gradients over micro-batches, nor be recomputed in full.
    """
    for block in find_blocks(model, blocks):
        _wrap_forward(block, functools.partial(torch.compile, mode=mode, backend=backend))


# The order of the steps
#
# Apply those that you need in this order:
#
#     1. tensor and expert parallelism, which are in model_parallel.py
#     2. apply_recompute "selective"
#     3. apply_compile
#     4. apply_recompute "full" or "reentrant"
#     5. apply_expert_fsdp
#     6. apply_ddp, apply_fsdp2 or apply_fsdp1
#     7. apply_prefetch
#
# 2 comes before 3, because "selective" must see each matmul, and compiled code would hide them.
# 4 comes after 3, because otherwise a block whose experts are a unit of their own is never
# compiled, and nothing says so. 5 comes before 6, because a block's unit takes all the weights that
# are in no unit yet, and so would take the experts too.
#
# "selective" also needs both forwards to call the same operators, and an FSDP unit calls other ones
# the second time. So it can't go around a block that has a unit inside it. If the experts are such
# a unit, pass the attention and the experts as two separate `blocks`.
#
# Megatron uses the word "selective" for another thing: there, attention alone is recomputed.


# Meshes and FSDP2 under tensor and expert parallelism (lessons 16 and 18)


def _build_meshes_with_tp_or_ep(
    device_type: str, replicas: int, tp: int, ep: int, experts: bool
) -> Meshes:
    """Tensor parallelism (tp) adds an axis to the grid. Here are 8 ranks, with 2 replicas and tp 2:

                     shard 0    shard 1
        replica 0     [0 1]      [2 3]      `tp` is a pair in brackets. It shares its sequences.
        replica 1     [4 5]      [6 7]      `data` is ranks 0, 2, 4 and 6, or else 1, 3, 5 and 7.

    The experts of a mixture are not split by tp, but by expert parallelism (ep). So they need a
    second grid over the same ranks. Take a model with the experts a, b, c and d:

        with ep 2    expert_shard 0     expert_shard 1
        replica 0    [0: ab   1: cd]    [2: ab   3: cd]    `ep` is a pair in brackets.
        replica 1    [4: ab   5: cd]    [6: ab   7: cd]    `expert_data` is every other rank.

        with ep 1    expert_shard 0     1          2          3
        replica 0    0: abcd            1: abcd    2: abcd    3: abcd    `ep` is None.
        replica 1    4: abcd            5: abcd    6: abcd    7: abcd    `expert_data` is all 8.

    Either way, `expert_data` is the ranks that have the same experts. FSDP2 shards those experts
    along each row of it, and all-reduces their gradients along each column.

    Each axis is a process group, and a group takes memory on a GPU. So for a model that has no
    experts, pass `experts=False` to `build_meshes`, and the second grid is not made.
    """
    per_replica = dist.get_world_size() // replicas
    outer_axes = ["replicas"] if replicas > 1 else []

    batch_group: Any
    if tp > 1:
        dense = _build_grid(device_type, replicas, shard=per_replica // tp, tp=tp)
        data, tp_mesh = dense[*outer_axes, "shard"], dense["tp"]  # the parts that this rank is in
        batch_group = _as_one_group(data, tp)
    else:
        data, tp_mesh = _build_grid(device_type, replicas, shard=per_replica), None
        batch_group = dist.group.WORLD

    expert_data = ep_mesh = None
    if ep > 1:
        both = _build_grid(device_type, replicas, expert_shard=per_replica // ep, ep=ep)
        expert_data, ep_mesh = both[*outer_axes, "expert_shard"], both["ep"]
    elif experts:
        expert_data = _build_grid(device_type, replicas, expert_shard=per_replica)
    return Meshes(data, batch_group, tp_mesh, expert_data, ep_mesh)


def _as_one_group(data: DeviceMesh, tp: int) -> dist.ProcessGroup:
    """The ranks of the replicas and shard axes together, which are every `tp`th rank."""
    for axis in data.get_all_groups():
        if axis.size() == data.size():  # the other axis is absent, or has one rank
            return axis
    every_group = [list(range(first, dist.get_world_size(), tp)) for first in range(tp)]
    mine, _ = dist.new_subgroups_by_enumeration(every_group)
    _set_timeout_of_the_job([mine])
    return mine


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
    """Shards this rank's experts over `mesh`, which is the ranks that have the same experts.

    Experts need their own divisor. Take 4 ranks with ep 2, so that 0 and 2 have the same experts:

        rank 0's gradient    the sum for the tokens of ranks 0 and 1, which both sent it theirs
        rank 2's gradient    the sum for the tokens of ranks 2 and 3

    FSDP would add these two and divide by 2, but the mean over all 4 ranks needs a 4. So
    `divide_factor` defaults to the number of all ranks.

    Under tp, only ranks / tp of them have different data. But every tp rank runs the experts on its
    own copy of the tokens, so the sum counts each token tp times, and that default is right again.
    Sequence parallelism splits the tokens among the tp ranks instead. Each token then counts once,
    so after `apply_tp(..., sequence_parallel=True)` the default is ranks / tp.

    A divide factor makes FSDP2 reduce with the op PREMUL_SUM, which some backends lack. There, use
    `patch_premul_sum` from device.py, or pass `force_sum` to have FSDP2 sum and then divide.
    `_safe_reduction` has the cases in which we overrule `force_sum` and `reduce_dtype`.

    Experts whose weights are stacked make one unit. In a ModuleList, each expert is a unit.
    """
    shards = mesh.size(-1)
    force_sum, reduce_dtype = _safe_reduction(shards, force_sum, reduce_dtype)
    options = _fsdp2_options(mesh, dtype, reduce_dtype, offload)

    def shard(unit: nn.Module) -> FSDPModule:
        _check_expert_widths(unit, shards)
        _copy_from_the_first_rank(unit, mesh)
        sharded = fully_shard(
            unit,
            # Dim 0 of a stack counts the experts, and there may be fewer of those than shards.
            shard_placement_fn=lambda weight: Shard(1 if weight.ndim > 1 else 0),
            reshard_after_forward=reshard_after_forward,
            **options,
        )
        sharded.set_force_sum_reduction_for_comms(force_sum)
        sequence_parts = vars(unit).get("sequence_parts", 1)  # tp, under sequence parallelism
        sharded.set_gradient_divide_factor(divide_factor or dist.get_world_size() // sequence_parts)
        return sharded

    for found in find_blocks(model, experts):
        if not isinstance(found, nn.ModuleList):
            shard(found)
            continue
        for expert in found:
            if list(expert.parameters()):  # another rank's expert leaves an empty placeholder
                unit = shard(expert)
                # Backward would prefetch the unit that ran before this one. That differs between
                # ep ranks, whose collectives would then come in different orders and hang. Naming
                # the unit itself, which is unsharded by then, turns the prefetch off.
                unit.set_modules_to_backward_prefetch([unit])


# Finding the blocks


def find_blocks(model: nn.Module, choice: Choice = None) -> list[nn.Module]:
    """The outermost submodules that `choice` matches. In a pattern, `*` never crosses a dot.

    With no choice: the members of the model's ModuleLists or, failing that, of its Sequentials.
    """
    modules = dict(model.named_modules(remove_duplicate=False))
    del modules[""]  # the model itself
    if choice is None:
        names = _members_of(nn.ModuleList, model) or _members_of(nn.Sequential, model)
        if not names:
            raise ValueError("the model has no list of blocks, so name them by class or pattern")
    else:
        names = set()
        choices = [choice] if isinstance(choice, type | str) else choice
        for one in choices:
            matches = {name for name, module in modules.items() if _matches(one, name, module)}
            if not matches:
                raise ValueError(f"{one!r} matches no module, so check it against named_modules()")
            names |= matches

    outermost: list[str] = []
    for name in modules:  # a module comes just before those that are inside it
        is_inside_the_last = outermost and name.startswith(f"{outermost[-1]}.")
        if name in names and not is_inside_the_last:
            outermost.append(name)
    return list(dict.fromkeys(modules[name] for name in outermost))  # a shared block counts once


def _members_of(container: type, model: nn.Module) -> set[str]:
    """The names of the modules in such containers that have weights, and a forward to run."""
    names = set()
    for name, module in model.named_modules(remove_duplicate=False):
        parent = model.get_submodule(name.rpartition(".")[0])
        has_forward = not isinstance(module, nn.ModuleList | nn.ModuleDict)
        if name and isinstance(parent, container) and has_forward and list(module.parameters()):
            names.add(name)
    return names


def _matches(choice: type | str, name: str, module: nn.Module) -> bool:
    if isinstance(choice, type):
        return isinstance(module, choice)
    if not isinstance(choice, str):
        raise ValueError(
            f"name blocks by class or pattern, not by a {type(choice).__name__} object"
        )
    path, pattern = name.split("."), choice.split(".")
    return len(path) == len(pattern) and all(map(fnmatchcase, path, pattern))


# Machinery for recompute


def _wrap_forward(block: nn.Module, wrap: Callable[[Callable], Callable]) -> None:
    """Replaces `forward` by `wrap(forward)`. That takes the block as its first argument."""
    forward: Any = block.forward
    is_method = getattr(forward, "__self__", None) is block
    function = forward.__func__ if is_method else lambda _, *args, **named: forward(*args, **named)
    # It stays a method, so that a deepcopy of the model runs on the copy's own weights.
    block.forward = MethodType(wrap(function), block)


def _matmul_and_attention_operators() -> list[Any]:
    matmuls = ["mm", "addmm", "bmm", "_grouped_mm"]
    matmuls.append("matmul")  # one operator on Ascend; elsewhere it turns into those above
    attention = [
        "_scaled_dot_product_flash_attention",
        "_scaled_dot_product_flash_attention_for_cpu",
        "_scaled_dot_product_efficient_attention",
        "_scaled_dot_product_cudnn_attention",
        "_scaled_dot_product_fused_attention_overrideable",
    ]
    operators = [getattr(torch.ops.aten, name).default for name in matmuls + attention]
    for name in ("npu_fusion_attention", "npu_fusion_attention_v3"):  # Ascend's, from torch_npu
        if hasattr(torch.ops.npu, name):
            operators.append(getattr(torch.ops.npu, name).default)
    return operators


def _reentrant(forward: Callable) -> Callable:
    def run(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # A frozen block at the start of a model has no backward, so there is nothing to recompute.
        inputs = [*args, *kwargs.values(), *block.parameters()]
        if not any(isinstance(one, Tensor) and one.requires_grad for one in inputs):
            return forward(block, *args, **kwargs)
        # The second run would append to the cache again, and silently give a wrong gradient.
        if torch.is_grad_enabled() and any(hasattr(one, "get_seq_length") for one in inputs):
            raise ValueError("recompute would fill the key-value cache twice, so drop use_cache")

        # The reentrant form takes no keyword arguments, so we pass them by position.
        def by_position(_dummy: Tensor, *values: Any) -> Any:
            keywords = dict(zip(kwargs, values[len(args) :], strict=True))
            return forward(block, *values[: len(args)], **keywords)

        # It also gives the block's weights no gradient unless some input requires one. After a
        # frozen embedding none does, so we always add a dummy input that does.
        dummy = torch.empty(0, requires_grad=True)
        return checkpoint(by_position, dummy, *args, *kwargs.values(), use_reentrant=True)

    return run


def _prevent_double_counting_by_batch_norm(block: nn.Module) -> None:
    if _running_statistics(block):
        _wrap_forward(block, _updating_statistics_once)


def _running_statistics(block: nn.Module) -> list[Tensor]:
    norms = [one for one in block.modules() if getattr(one, "track_running_stats", False)]
    return [buffer for norm in norms for buffer in norm.buffers()]


def _updating_statistics_once(forward: Callable) -> Callable:
    """A recomputed BatchNorm would count each batch twice, so we undo its second update."""

    def run(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # the compiler's own recompute updates nothing
            return forward(block, *args, **kwargs)
        is_recompute = _is_in_backward()
        before = {buffer: buffer.clone() for buffer in _running_statistics(block)}
        try:
            return forward(block, *args, **kwargs)
        finally:
            for buffer, old in before.items():  # "selective" needs the same operators in both runs
                buffer.data.copy_(old if is_recompute else buffer)

    return run


def _turn_off_key_value_cache(model: nn.Module) -> None:
    for module in model.modules():  # a part, such as T5's decoder, may have a config of its own
        config: Any = getattr(module, "config", None)
        if hasattr(config, "use_cache"):
            config.use_cache = False


# Starting all ranks alike


@torch.no_grad()
def _copy_from_the_first_rank(model: nn.Module, mesh: DeviceMesh) -> None:
    """Broadcasts parameters and buffers. A meta tensor has no values yet, and needs no copy."""
    if mesh.size() == 1:
        return
    # A unit that is sharded already, such as the experts, has a mesh of its own, so we skip it.
    tensors: list[Tensor] = []
    for module in _outside_inner_units(model):
        tensors += [*module.parameters(recurse=False), *module.buffers(recurse=False)]
    for tensor in dict.fromkeys(tensors):  # a tied weight counts once
        mine = tensor.to_local() if isinstance(tensor, DTensor) else tensor  # tp or ep has split it
        if mine.is_meta or mine.is_sparse:
            continue
        values = mine.to(mesh.device_type, copy=True).contiguous()
        # One broadcast along each axis of the mesh takes the first rank's values to every rank.
        # We send them as bytes, since a backend lacks some dtypes.
        for axis in mesh.get_all_groups():
            dist.broadcast(values.view(-1).view(torch.uint8), group=axis, group_src=0)
        # We write only if we must, because a buffer that `expand` made refuses any write.
        if not torch.equal(mine, values.to(mine.device)):
            mine.copy_(values)


def _outside_inner_units(module: nn.Module) -> list[nn.Module]:
    """`module` and all that is inside it, except for what is in an FSDP2 unit further down."""
    found = [module]
    for child in module.children():
        if not isinstance(child, FSDPModule):
            found += _outside_inner_units(child)
    return list(dict.fromkeys(found))


# Our own hooks for FSDP2: validating, generating and loading


def _keep_sharded_between_steps(model: nn.Module) -> None:
    _BetweenSteps(model)  # it registers its own methods as the model's hooks


def _allow_unused_weights(
    model: nn.Module, units: list[nn.Module], mesh: DeviceMesh, find_unused: bool
) -> None:
    if find_unused and mesh.size() > 1:
        _UnusedWeights([model, *units], mesh)


class _BetweenSteps:
    """Sees to it that between training steps, the model holds its shards and not full copies.

    FSDP2 leaves the root unsharded after a forward, and counts on backward to reshard it. But a
    validation has no backward. `model.head.weight` would stay a full copy, so a write to it would
    be lost. And if the shards changed, the next forward would still use the old copy. So we reshard
    after any forward that no backward can follow.

    Two things use the root's weights outside forward: `generate`, and a part of the model that the
    loop calls by itself, as in `model.head(hidden)`. We unshard the root for those.

    The same hooks let `load_state_dict` take full tensors, and refuse `p.data = new`.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self.awaits_backward = False  # whether a forward has yet to have its backward
        self.in_method = False  # whether `as_forward` is running
        self.data_watches: dict[str, _DataWatch] = defaultdict(_DataWatch)
        self.check_data()
        model.register_forward_pre_hook(self.before_forward, prepend=True)
        model.register_forward_hook(self.after_forward)
        model.register_state_dict_pre_hook(self.check_data)
        for module in model.modules():
            module.register_load_state_dict_pre_hook(_shard_before_loading)

        # FSDP2 unshards the root around any method of the model that we register with it. So we
        # register one method, which just calls the function that it is given.
        def call(_model: nn.Module, method: Any, /, *args: Any, **kwargs: Any) -> Any:
            return method(*args, **kwargs)

        model._call_under_fsdp = MethodType(call, model)
        fsdp.register_fsdp_forward_method(model, "_call_under_fsdp")
        if inspect.ismethod(getattr(model, "generate", None)):
            model.generate = self.as_forward(model.generate)

        # The parts to wrap are the modules that have weights, and are in no unit but the root.
        _, *parts = model.modules()
        units: list[Any] = [one for one in parts if isinstance(one, FSDPModule)]
        in_units = {inner for unit in units for inner in unit.modules()}
        for part in parts:
            if part not in in_units and list(part.parameters(recurse=False)):
                part.forward = self.with_the_root_unsharded(part)

    @torch.compiler.disable  # torch.compile must not trace into the hooks
    def before_forward(self, *_: Any) -> None:
        if self.in_method or _is_in_backward():  # in backward, this is a recompute
            return
        if self.awaits_backward:  # it may never come, and the shards may have changed meanwhile
            self.reshard()
        self.check_data()

    @torch.compiler.disable
    def after_forward(self, _model: Any, _inputs: Any, output: Any) -> None:
        tensors = _tensors_in(output)
        is_unknown = torch.is_grad_enabled() and not tensors  # an object that we can't look into
        if not is_unknown and not _is_in_backward():
            self.reshard_unless_a_backward_comes(tensors)

    def reshard_unless_a_backward_comes(self, outputs: list[Tensor]) -> None:
        def on_backward(_: Any) -> None:
            self.awaits_backward = False

        for tensor in outputs:
            if tensor.grad_fn is not None:
                self.awaits_backward = True
                tensor.grad_fn.register_prehook(on_backward)
        if not self.awaits_backward and not self.in_method:  # an earlier forward may await one
            self.reshard()

    def reshard(self) -> None:
        for module in self.model.modules():  # without `reshard_after_forward`, blocks need it too
            if isinstance(module, FSDPModule):
                module.reshard()

    def as_forward(self, method: Callable[..., Any]) -> Callable[..., Any]:
        """Makes `method` run between the root's forward hooks: FSDP2's, and then our own."""

        @functools.wraps(method)
        def run(*args: Any, **kwargs: Any) -> Any:
            self.before_forward()
            was_in_method, self.in_method = self.in_method, True
            try:
                output = self.model._call_under_fsdp(method, *args, **kwargs)
            finally:
                self.in_method = was_in_method
            self.reshard_unless_a_backward_comes(_tensors_in(output))
            return output

        return run

    def with_the_root_unsharded(self, part: nn.Module) -> Callable[..., Any]:
        def mesh_of_its_weights() -> DeviceMesh | None:  # once unsharded, they have none, or tp's
            return getattr(next(part.parameters()), "device_mesh", None)

        forward, mesh_when_sharded = part.forward, mesh_of_its_weights()

        @functools.wraps(forward)
        def run(*args: Any, **kwargs: Any) -> Any:
            if mesh_of_its_weights() != mesh_when_sharded:  # the root is unsharded already
                return forward(*args, **kwargs)
            tensors = [*part.parameters(), *_tensors_in([args, kwargs])]
            if torch.is_grad_enabled() and any(one.requires_grad for one in tensors):
                return self.as_forward(forward)(*args, **kwargs)
            # No gradient is needed, so we unshard by hand. `as_forward` might prefetch the first
            # block, and with no backward to discard that copy, a later forward would use it.
            self.model.unshard()
            try:
                return forward(*args, **kwargs)
            finally:
                self.reshard()

        return run

    def check_data(self, *_: Any) -> None:
        for name, parameter in self.model.named_parameters():
            if isinstance(parameter, DTensor):
                self.data_watches[name].check_and_watch(name, parameter)


def _shard_before_loading(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """torch's `load_state_dict` can copy only a DTensor into a DTensor, so we make it one."""
    for name, shard in module.named_parameters(recurse=False, remove_duplicate=False):
        value = state.get(prefix + name)
        if not isinstance(shard, DTensor):
            continue
        if isinstance(value, DTensor):
            _check_own_shard(prefix + name, value, shard)
        elif isinstance(value, Tensor) and value.shape == shard.shape:  # or torch names the fault
            mesh, placements = shard.device_mesh, shard.placements
            # With no source rank, each rank cuts its shard from its own copy: nothing is sent.
            state[prefix + name] = distribute_tensor(
                value.detach(), mesh, placements, src_data_rank=None
            )


def _tensors_in(value: Any) -> list[Tensor]:
    """The tensors in any nest of mappings, dataclasses, lists and tuples."""
    if isinstance(value, Mapping):
        value = list(value.values())
    elif is_dataclass(value):
        value = [getattr(value, field.name, None) for field in fields(value)]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def _is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1  # no public name


# Our own hooks for FSDP2: weights that only some ranks use


class _UnusedWeights:
    """Does for FSDP2 what `find_unused_parameters` does for DDP.

    FSDP2 lays a unit's gradients end to end in one buffer, and reduce-scatters that buffer. A
    weight that has no gradient is left out. Say that a unit has the weights A, B and C, and that
    rank 0 uses A and C, while rank 1 uses B and C:

                           plain FSDP2     with this class
        rank 0's buffer    [ A | C ]       [ A | 0 | C ]
        rank 1's buffer    [ B | C ]       [ 0 | B | C ]

    If A and B have the same size, plain FSDP2 adds A's gradient to B's, and raises no error. So we
    fill in zeros, as on the right.

    But zeros are wrong for a weight that no rank has used, in any of the step's micro-batches. An
    optimizer skips a weight whose gradient is None. If the gradient is zero, momentum and weight
    decay still move the weight. So when backward ends, the ranks all-reduce one flag for each
    weight, which says whether it was unused. If it was unused on all ranks, we set its `.grad` to
    None.

    torch's `set_reduce_scatter_unused_params` only fills in the zeros, and 2.11 lacks it. So we
    wrap two private methods of FSDP2's parameter groups. Each unit with weights has one group.
    """

    def __init__(self, units: list[Any], mesh: DeviceMesh) -> None:
        self.mesh = mesh
        self.groups = _parameter_groups(units)
        self.reached: set[Any] = set()  # the groups that backward has gone through
        self.is_unused: dict[Any, bool] = {}  # whether a weight's gradient is nothing but our zeros
        for group in self.groups:
            group.post_backward = functools.partial(self.fill_in, group, group.post_backward)
            if group is self.groups[-1]:
                group.finalize_backward = functools.partial(self.agree, group.finalize_backward)

    def fill_in(self, group: Any, reduce_scatter: Callable[[], None]) -> None:
        # While gradients wait for a later micro-batch, torch crashes on a block that has never run.
        # Such a block has no gradient to keep, so we skip it.
        has_ever_run = hasattr(group.fsdp_params[0], "_unsharded_param")
        if not has_ever_run and not group.reduce_grads:
            return
        if group._training_state.name == "PRE_BACKWARD":
            self.reached.add(group)
        weights = group.fsdp_params if group in self.reached else []
        # Earlier micro-batches' gradients may be waiting. torch 2.13 keeps those apart from .grad,
        # in the reduce dtype, and then needs all the others in that dtype too.
        is_waiting = any(one.unsharded_accumulated_grad is not None for one in weights)
        for weight in weights:
            full = weight.unsharded_param
            is_missing = full.grad is None and weight.unsharded_accumulated_grad is None
            was_unused = self.is_unused.get(weight, weight.sharded_param.grad is None)
            self.is_unused[weight] = was_unused and is_missing and full.requires_grad
            if is_missing and full.requires_grad and group.reduce_grads:
                full.grad = torch.zeros_like(full, dtype=full.grad_dtype)
            if is_waiting and weight.unsharded_accumulated_grad is None and full.grad is not None:
                weight.to_accumulated_grad_if_needed()
        reduce_scatter()

    def agree(self, finalize: Callable[[], None]) -> None:
        finalize()
        if not self.groups[-1].all_reduce_grads:  # more micro-batches are to come
            return
        weights = [weight for group in self.groups for weight in group.fsdp_params]
        skipped = [group not in self.reached for group in self.groups]
        unused = [  # a loss on the shards themselves may have added to our zeros
            self.is_unused.get(one, False) and not one.sharded_param.grad.to_local().any()
            for one in weights
        ]
        self.reached, self.is_unused = set(), {}
        counts = torch.tensor(skipped + unused).int().to(self.mesh.device_type, non_blocking=True)
        for axis in self.mesh.get_all_groups():
            dist.all_reduce(counts, group=axis)
        if any(skipped + unused):  # or else there is no need to make the host wait for the counts
            ranks, totals = self.mesh.size(), counts.tolist()
            if any(0 < total < ranks for total in totals[: len(skipped)]):
                raise RuntimeError("the ranks ran different blocks, so leave those out of `blocks`")
            for weight, total in zip(weights, totals[len(skipped) :], strict=True):
                if total == ranks:
                    weight.sharded_param.grad = None


# Guards, and ways round torch's faults


def _parameter_groups(units: list[Any]) -> list[Any]:
    """FSDP2's parameter groups, for `_UnusedWeights`. They are private, and may change."""
    needed = ["post_backward", "finalize_backward", "fsdp_params", "_training_state"]
    needed += ["reduce_grads", "all_reduce_grads"]
    try:
        groups = [one for unit in units if (one := unit._get_fsdp_state()._fsdp_param_group)]
        for group, name in itertools.product(groups, needed):
            getattr(group, name)
    except AttributeError as error:
        # torch's public setting is no substitute: the optimizer would update a weight that no rank
        # has used, since that weight would get a gradient of zero in place of None.
        raise ValueError(
            f"FSDP2 in torch {torch.__version__} has no {error.name}, which we need to allow for "
            "unused weights, so pass find_unused=False if all ranks always use the same weights"
        ) from None
    return groups


def _set_sync_of_buffers(wrapped: DistributedDataParallel, sync_buffers: bool) -> None:
    # The setting has two names in torch. We don't pass it as an argument, because in torch 2.11,
    # False would also stop DDP from copying rank 0's buffers at the start.
    wrapped.broadcast_buffers = wrapped.forward_sync_buffers = sync_buffers


def _check_is_fsdp2(model: nn.Module) -> None:
    if not isinstance(model, FSDPModule):
        raise ValueError("explicit prefetch needs FSDP2, so call apply_fsdp2 first")


def _check_recompute_mode(mode: str) -> None:
    if mode not in ("none", "full", "selective", "reentrant"):
        raise ValueError(f"recompute must be none, full, selective or reentrant, not {mode!r}")


def _refuse_later_unfreezing(wrapped: DistributedDataParallel) -> None:
    frozen = [name for name, one in wrapped.module.named_parameters() if not one.requires_grad]
    if frozen:
        wrapped.register_forward_pre_hook(functools.partial(_check_still_frozen, set(frozen)))


@torch.compiler.disable
def _check_still_frozen(frozen: set[str], wrapped: Any, _inputs: Any) -> None:
    for name, parameter in wrapped.module.named_parameters():
        if name in frozen and parameter.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} was frozen when DDP wrapped the model, so DDP would never average its "
                "gradient. After unfreezing, wrap again with `model = apply_ddp(model.module)`."
            )


class _DataWatch:
    """A DTensor ignores `p.data = new`: it keeps its old values, and raises nothing.

    The assignment does replace its storage object, and so we can find out later that there was one.
    """

    values: weakref.ref | None = None
    storage: torch.UntypedStorage | None = None

    def check_and_watch(self, name: str, parameter: DTensor) -> None:
        # `model.to(...)` replaces the storage too, but it also replaces the values. That is fine.
        has_the_same_values = self.values is not None and self.values() is parameter._local_tensor
        if has_the_same_values and parameter.untyped_storage() is not self.storage:
            raise ValueError(
                f"something assigned to {name}.data, which a sharded parameter ignores, "
                "so write p.data.copy_(new) in place of p.data = new"
            )
        self.values = weakref.ref(parameter._local_tensor)
        self.storage = parameter.untyped_storage()


def _check_own_shard(name: str, saved: DTensor, shard: DTensor) -> None:
    """A pickled DTensor holds one rank's shard, and its mesh still says which rank that was."""
    theirs, ours = (one.device_mesh.get_coordinate() or () for one in (saved, shard))
    for placement, their_index, our_index in zip(saved.placements, theirs, ours, strict=False):
        if their_index != our_index and not placement.is_replicate():
            raise ValueError(
                f"the state's {name} is another rank's shard, "
                "so let each rank save its own, or save full tensors"
            )


def _check_no_shared_memory(params: Iterable[Tensor]) -> None:
    """After `a.data = b.data`, two parameters act as one. Sharding would part them again."""
    real = [one for one in params if type(one.data) is Tensor and one.numel() and not one.is_meta]
    # In the order of their addresses, each tensor must end before the next one begins.
    for first, second in itertools.pairwise(sorted(real, key=Tensor.data_ptr)):
        # A tensor that is not contiguous may have gaps, in which the next one can lie. So of such a
        # tensor we count only the first byte.
        end = first.data_ptr() + (first.nbytes if first.is_contiguous() else 1)
        if second.data_ptr() < end and (first.requires_grad or second.requires_grad):
            raise ValueError(
                f"two parameters share memory, one of the shape {list(first.shape)}, "
                "so tie them as in `a.weight = b.weight`, or give one of them a clone"
            )


def _check_degrees(world: int, replicas: int, tp: int, ep: int) -> None:
    def refuse(asked: str, axis: str, ranks: int) -> NoReturn:
        divisors = [n for n in range(1, ranks + 1) if ranks % n == 0]
        raise ValueError(f"{asked} does not divide {world} ranks, so take {axis} in {divisors}")

    if replicas < 1 or world % replicas != 0:
        refuse(f"replicas {replicas}", "replicas", world)
    for axis, degree in (("tp", tp), ("ep", ep)):
        if degree < 1 or world % (replicas * degree) != 0:
            refuse(f"replicas {replicas} x {axis} {degree}", axis, world // replicas)


def _set_timeout_of_the_job(groups: Iterable[dist.ProcessGroup]) -> None:
    """A new group has the backend's default timeout, which is up to 30 minutes."""
    world: Any = dist.group.WORLD
    options = getattr(world._get_backend(world._device_types[0]), "options", None)  # all private
    for group in groups:
        if options is not None and group is not world:
            try:
                group.set_timeout(options._timeout)
            except RuntimeError as error:
                warnings.warn(f"the mesh keeps the default timeout: {error}", stacklevel=2)


def _safe_reduction(shards: int, force_sum: bool, dtype: torch.dtype) -> tuple[bool, torch.dtype]:
    """Returns a `force_sum` and a reduce dtype with which FSDP2 applies a divide factor rightly."""
    if shards > 1:
        # In bf16, NCCL's PREMUL_SUM can multiply by 0 (pytorch#190745). So only fp32 may use it.
        return force_sum or dtype != torch.float32, dtype
    # One shard has no reduce-scatter, and so no PREMUL_SUM: FSDP2 just divides. But it divides
    # twice if it is forced to sum, or reduces in fp16. So we ask for neither.
    return False, dtype if dtype == torch.bfloat16 else torch.float32


def _check_expert_widths(unit: nn.Module, shards: int) -> None:
    for weight in unit.parameters():
        if weight.ndim > 1 and weight.size(1) % shards != 0:
            raise ValueError(
                f"an expert width of {weight.size(1)} does not divide over {shards} ranks, "
                f"so make it a multiple of {shards} or raise ep"
            )


def _check_no_weight_is_in_two_units(model: nn.Module, units: list[nn.Module]) -> None:
    """Each unit would shard such a weight for itself, and so it would become two weights."""
    _check_no_shared_memory(model.parameters())
    units_of = defaultdict(list)  # a module that is in no block is the root's
    for unit in units:
        for module in unit.modules():
            units_of[module].append(unit)
    first_use: dict[Tensor, tuple[str, list[nn.Module]]] = {}
    for path, module in model.named_modules():
        for name, parameter in module.named_parameters(path, recurse=False):
            # A DTensor may belong to a unit of its own already, and blocks can share that.
            if len(units_of[module]) > 1 and not isinstance(parameter, DTensor):
                raise ValueError(f"two blocks share {name}, so choose blocks that hold both uses")
            first_name, first_units = first_use.setdefault(parameter, (name, units_of[module]))
            if first_units != units_of[module]:
                raise ValueError(
                    f"{first_name} and {name} are tied, so choose blocks that hold both"
                )
