"""ZeRO stages 1, 2 and 3, written on plain collectives. Stage 3 is what FSDP does inside.

DDP keeps 16 bytes per parameter on every rank: the weight, its gradient and Adam's two moments.
But an all-reduce is a reduce-scatter followed by an all-gather. Shard each weight by rows, put the
update between those two halves, and a rank needs state for its own shard only (arXiv:1910.02054).

              shards                  bytes held    reduce-scatters    all-gathers
    stage 1   the optimizer's state   8 + 8/N       in backward        after the update
    stage 2   and the gradients       4 + 12/N      in backward        after the update
    stage 3   and the weights         16/N          in backward        in forward and in backward

In every stage, backward leaves the mean gradient in `.grad`, as a DTensor: this rank's shard,
labelled with the full shape. So an ordinary loop works, with torch's own clipping and GradScaler.
To read a gradient yourself, use `.full_tensor()`: even `.grad.norm().item()` sees just one shard.
All ranks must run equally many backwards and, in stage 3, call the same blocks in the same order.

    import time
    import torch
    from zero import ZeroOptimizer

    torch.distributed.init_process_group("gloo")
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 1))
    optimizer = ZeroOptimizer(model, torch.optim.AdamW, stage=2, lr=1e-3)
    # Or stage 3: apply_zero3(model, blocks=list(model)), and then a plain AdamW.
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(4, 8)).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    torch.distributed.destroy_process_group()
    time.sleep(0.2)  # gloo's threads can abort a process that exits while they are tidying up
"""

import functools
import itertools
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import fields, is_dataclass
from threading import current_thread, main_thread
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._C._autograd import _unsafe_set_version_counter as _set_versions  # no public name
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._pytree import tree_map_only  # no public name

__all__ = ["ZeroOptimizer", "apply_zero3"]

# Stages 1 and 2. A `_Weight` has a `full` tensor and this rank's `shard` of it. A `_Bucket` is some
# weights that share a collective. Starting one gives `finish`, which waits and unpacks the result.


class ZeroOptimizer(Optimizer):
    """An `optimizer_class` with sharded state, for a model that is not wrapped in DDP.

    Both stages reduce-scatter in every backward, unless you use `no_sync`. Stage 1 is meant for
    that, as in lesson 6, since it holds full gradients anyway. Stage 2 would lose its saving.

    `params` is the model, and all ranks then start from rank 0's parameters and buffers. Or it is
    parameters, or groups of them, and then you give the `model` too, for the sake of its buffers.
    `optimizer_class` must treat each element alone, as SGD and Adam do, and Muon and LAMB don't.
    """

    def __init__(
        self,
        params: nn.Module | Iterable[Any],
        optimizer_class: Callable[..., Optimizer],
        stage: int = 1,
        *,
        model: nn.Module | None = None,
        group: dist.ProcessGroup | None = None,
        bucket_bytes: int | None = None,
        **defaults: Any,
    ) -> None:
        if isinstance(params, nn.Module):
            model, params = params, params.parameters()
        self._make_inner = functools.partial(optimizer_class, **defaults)
        super().__init__(params, {})
        self._reducer = _Reducer(group, stage, bucket_bytes)  # it hooks into backward
        self._shard(self.param_groups)
        if model is not None:
            _copy_from_rank_0(model.buffers(), group)
        # The inner optimizer does the updates. Its parameters are our shards, as in lesson 6.
        self._inner = self._make_inner(_groups_of_shards(self))
        self.defaults = self._inner.defaults
        _take_back_from_inner(self)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None

        # 1. Reduce-scatter any gradients that backward has not. It usually has: see `_reduce`.
        self._reducer.reduce_if_needed()

        # 2. Update the shards. Each is a view of this rank's rows of a full weight.
        _hand_to_inner(self)  # their gradients, their state, and settings such as the learning rate
        self._inner.step()
        _take_back_from_inner(self)

        # 3. All-gather the updated shards, so that every rank has the full weights again.
        in_flight = []
        for bucket in self._reducer.buckets:
            in_flight.append(bucket.all_gather([weight.shard for weight in bucket.weights]))
            _wait_for(in_flight, all_but=1)
        _wait_for(in_flight)
        return loss

    def no_sync(self) -> AbstractContextManager[None]:
        """Goes around all but the last micro-batch. Their gradients add up in full, unsent."""
        return _without_sync(self._reducer)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if hasattr(self, "_reducer"):  # or else `__init__` is still collecting its groups
            self._shard(self.param_groups[-1:])

    def _shard(self, groups: list[dict[str, Any]]) -> None:
        # Sharding may copy a parameter, which would hide that it shared memory. So check all first.
        _check_no_shared_memory({one for group in self.param_groups for one in group["params"]})
        for group in groups:
            _check_elementwise(self._make_inner, group)
            self._reducer.add(group["params"])

    def state_dict(self) -> dict[str, Any]:
        """What a plain optimizer would give, but with DTensors for the state that is sharded."""
        return _convert_state(self, super().state_dict(), _Weight.as_dtensor)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes what `state_dict()` gave on this rank, or the full state of a plain optimizer."""
        super().load_state_dict(_convert_state(self, state_dict, _shard_of_state))


def _reduce(bucket: "_Bucket", stage: int, means: dict[Tensor, DTensor]) -> Callable[[], None]:
    """Starts a bucket's reduce-scatter. A hook calls this once its weights all have a gradient.

    `means` has this rank's shard of each mean gradient so far, which goes to `.grad` when backward
    ends. `add_up` folds an earlier micro-batch's in, so that the new mean includes it just once.
    """
    local = {}
    for weight in bucket.weights:
        local[weight] = weight.add_up(means.pop(weight.full, None), weight.full.grad)
        weight.full.grad = None
    # The one difference between the stages: stage 1 keeps the buffer that these are packed into.
    finish = bucket.reduce_scatter(local, keep_full=stage == 1)
    return lambda: means.update({weight.full: mean for weight, mean in finish().items()})


# Stage 3


def apply_zero3(
    model: nn.Module,
    blocks: Iterable[nn.Module],
    *,
    group: dist.ProcessGroup | None = None,
    device_type: str | None = None,
    dtype: torch.dtype | None = None,
    reshard_after_forward: bool = True,
) -> None:
    """Stage 3, in place. Afterwards, give the model's parameters to an ordinary optimizer.

    Each parameter becomes a DTensor, sharded by rows. A unit is the weights that are all-gathered
    together. Each of `blocks` is a unit, and the rest is the root unit. List the blocks in the
    order in which they run, so that we can prefetch: start the next one's all-gather early. Hooks
    on each unit's forward, and on its output for backward, then do this:

        forward    root   unshard root, prefetch 1
                   1      unshard 1, prefetch 2, compute, reshard 1
                   2      unshard 2, prefetch 3, compute, reshard 2
                   3      unshard 3, compute        (no reshard: backward needs 3 and the root next)
        backward   3      prefetch 2, compute, reduce 3, reshard 3
                   2      unshard 2, prefetch 1, compute, reduce 2, reshard 2
                   1      unshard 1, compute, reduce 1, reshard 1
                   root   reduce root, reshard root

    With `reshard_after_forward=False`, all blocks stay unsharded until backward, and a micro-batch
    sends no more than under DDP. A unit's floating-point weights and inputs are cast to `dtype`.
    All ranks start from rank 0's parameters and buffers. A model on the meta device stays there,
    and needs `device_type`. The model gains `no_sync()`, like the optimizer's, and `reshard()`.
    Its `load_state_dict` takes full tensors, or the shards that this same rank saved.
    """
    blocks = list(dict.fromkeys(blocks))
    device_type = device_type or next(model.parameters()).device.type
    _check_can_shard(blocks, device_type)
    _check_no_shared_memory(model.parameters())
    buffers = [one for one in model.buffers() if one.device.type == device_type]
    _copy_from_rank_0([*model.parameters(), *buffers], group)
    mesh = DeviceMesh.from_group(group or dist.distributed_c10d._get_default_group(), device_type)
    units = {module: _Unit(tag, mesh, dtype) for tag, module in enumerate([model, *blocks])}
    _shard_parameters(model, units)
    _Schedule(model, units, reshard_after_forward)  # it registers those hooks


class _Unit:
    """What lesson 8 does for a block: unshard (all-gather), reshard (free) and reduce-scatter."""

    def __init__(self, tag: int, mesh: DeviceMesh, dtype: torch.dtype | None) -> None:
        self.tag, self.mesh, self.dtype = tag, mesh, dtype
        self.slots: list[_Slot] = []  # each has a shard, and the `_Weight` that it unshards into
        self.bucket: Any = None  # made at the first all-gather, when the device is known
        self.finish_all_gather: Callable[[], None] | None = None
        self.is_unsharded = False
        self.is_unreduced = False  # whether `no_sync` has left local gradients in the shards
        self.on_gradient: Callable[[], None] = lambda: None  # the schedule puts its own here

    def start_all_gather(self) -> None:
        if self.slots and not self.is_unsharded and not self.finish_all_gather:
            shards = [slot.find_shard()._local_tensor for slot in self.slots]
            self.bucket = self.bucket or _make_full_tensors(self)
            self.finish_all_gather = self.bucket.all_gather(shards)

    def unshard(self) -> None:
        """Gives the full tensors memory, waits for their values, and puts them into the model."""
        self.start_all_gather()
        if self.finish_all_gather:
            for slot in self.slots:
                slot.allocate()
            self.finish_all_gather()
            self.finish_all_gather, self.is_unsharded = None, True
        for slot in self.slots:
            slot.install_full()

    def reshard(self) -> None:
        """Puts the shards back into the model, and frees the memory of the full tensors."""
        if self.finish_all_gather:  # a prefetch that was not needed
            self.unshard()
        if self.is_unsharded:
            self.is_unsharded = False
            for slot in self.slots:
                slot.install_shard()
                slot.free()

    def reduce(self) -> Callable[[], None]:
        """Reduce-scatters the full tensors' local gradients. The means go to the shards."""
        slots = {slot.weight: slot for slot in self.slots if slot.trains()}
        local = {weight: slot.take_local_gradient() for weight, slot in slots.items()}
        finish = self.bucket.reduce_scatter(local)
        self.is_unreduced = False

        def receive() -> None:
            for weight, mean in finish().items():
                shard = slots[weight].shard  # only a loss on the shards has given it a gradient yet
                shard.grad = mean if shard.grad is None else mean + shard.grad

        return receive


# The two collectives, which all stages share

# torch 2.13 renamed them.
_all_gather: Any = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter: Any = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class _Bucket:
    """Weights that share a collective. Here A has 5 rows and B has 2, and a dot is padding:

                          A        B     used   tag
        rank 0's piece    a0 a1    b0    1  1   7
        rank 1's piece    a2 a3    b1    1  1   7
        rank 2's piece    a4 .     .     1  1   7

    In an all-gather, each rank fills in its own piece, and gets all three. In a reduce-scatter,
    each fills in all three, and gets the sum of its own. It also sends "used", to say whether the
    sender has a gradient for A and B. The tag numbers the bucket, to catch ranks out of step.
    """

    def __init__(self, weights: list["_Weight"], tag: int, in_place: bool = False) -> None:
        self.weights, self.group = weights, weights[0].mesh.get_group()
        self.params = {weight.full for weight in weights}
        self.rank, self.ranks, device = weights[0].rank, weights[0].ranks, weights[0].full.device
        backends = dist.get_backend_config(self.group)
        self.on_gloo = self.ranks > 1 and f"{device.type}:gloo" in backends
        self.others = [rank for rank in range(self.ranks) if rank != self.rank]
        self.own = -1 if self.on_gloo else self.rank  # where our piece is. On gloo, it comes last.
        self.tag = tag % (2**24 // self.ranks)  # so that a sum of tags is exact in fp32

        # The all-gather sends bytes, so dtypes may differ. The widest go first, to stay aligned.
        # A weight's column is unpacked into its `table`: its full tensor, as [ranks, bytes].
        packed = sorted(weights, key=lambda weight: -weight.full.itemsize)
        self.sizes = [weight.table.size(1) for weight in packed]
        self.sizes.append(32 - sum(self.sizes) % 16)  # the tag pads to 16s, on which NCCL is faster
        self.own_tag = torch.tensor([*self.tag.to_bytes(self.sizes[-1])], device=device).byte()
        self.tags = self.own_tag.repeat(self.ranks, 1)
        self.pieces = self.own_tag.new_empty(self.ranks, sum(self.sizes))
        self.own_piece = self.pieces[self.own]
        *parts, self.tag_in_piece = self.own_piece.split(self.sizes)
        part_of = dict(zip(packed, parts, strict=True))
        self.shards_in_piece = [one.as_shard(part_of[one].view(one.full.dtype)) for one in weights]
        tables = [weight.table for weight in packed] + [self.tags]
        self.to_unpack = [(self.pieces, tables)]
        if self.on_gloo:  # one piece at a time. Shards that are `in_place` need no unpacking.
            senders = enumerate(self.others if in_place else [*self.others, self.rank])
            self.to_unpack = [(self.pieces[i], [one[r] for one in tables]) for i, r in senders]
        self.pieces.untyped_storage().resize_(0)  # it has memory only while it is in use

    @torch.no_grad()
    def all_gather(self, shards: list[Tensor]) -> Callable[[], None]:
        """Starts to fill each weight's full tensor from all ranks' shards."""
        pieces = self.pieces
        pieces.untyped_storage().resize_(pieces.nbytes)
        torch._foreach_copy_(self.shards_in_piece, shards)
        self.tag_in_piece.copy_(self.own_tag)
        if self.on_gloo:
            wait = self.exchange("all-gather", self.own_piece.expand_as(pieces[:-1]), pieces[:-1])
        else:
            wait = _all_gather(pieces.view(-1), self.own_piece, self.group, async_op=True).wait

        def finish() -> None:
            wait()
            for arrived, tables in self.to_unpack:
                torch.split_with_sizes_copy(arrived, self.sizes, dim=-1, out=tables)
            pieces.untyped_storage().resize_(0)
            _check_in_step((self.tags == self.own_tag).all())

        return finish

    @torch.no_grad()
    def reduce_scatter(
        self, grads: dict["_Weight", Tensor | None], keep_full: bool = False
    ) -> Callable[[], dict["_Weight", DTensor]]:
        """Averages. Gives this rank's shard of each mean, unless no rank had that gradient."""
        dtypes = {weight.full.grad_dtype for weight in grads}
        dtype = functools.reduce(torch.promote_types, dtypes, torch.float32)  # fp32 or wider
        columns = [weight.to_pack(grad).to(dtype) for weight, grad in grads.items() if weight.width]
        weights, widths = list(grads), [weight.width for weight in grads]  # so `grads` can be freed
        used = [grad is not None for grad in grads.values()]
        padding = [0] * (-(sum(widths) + len(used) + 1) % 4)  # to a multiple of 16 bytes
        tail = torch.tensor([*used, *padding, self.tag], dtype=dtype)
        columns.append(tail.to(self.tags.device, non_blocking=True).repeat(self.ranks))
        pieces = columns[-1].new_empty(self.ranks, sum(widths) + len(tail))
        total = pieces[self.own] if keep_full else torch.empty_like(pieces[0])  # a view keeps all
        if self.on_gloo:  # we pack only what we send, and `finish` adds our own part to the sum
            tables = [_padded(column, self.ranks).view(self.ranks, -1) for column in columns]
            torch.cat([one[r] for r in self.others for one in tables], out=pieces[:-1].view(-1))
            arrived = total[None] if self.ranks == 2 else torch.empty_like(pieces[:-1])
            wait = self.exchange("reduce-scatter", pieces[:-1], arrived)
        else:
            torch._chunk_cat(columns, dim=0, num_chunks=self.ranks, out=pieces)  # as FSDP2 packs
            wait = _reduce_scatter(total, pieces.view(-1), group=self.group, async_op=True).wait

        def finish() -> dict[_Weight, DTensor]:
            wait()
            if self.on_gloo:
                total.copy_(functools.reduce(Tensor.add_, arrived))  # with 2 ranks, a no-op
                parts = [table[self.rank] for table in tables]
                torch._foreach_add_(total.split([len(part) for part in parts]), parts)
            _check_in_step(total[-1] == self.tag * self.ranks)
            *means, flags = total.div_(self.ranks).split([*widths, len(tail)])
            by_any_rank = used if all(used) else flags.tolist()  # which makes the host wait
            return {
                weight: weight.as_gradient(mean)
                for weight, mean, is_used in zip(weights, means, by_any_rank, strict=False)
                if is_used
            }

        return finish

    def exchange(self, kind: str, outgoing: Tensor, incoming: Tensor) -> Any:
        """Sends each other rank its piece. gloo's own reduce-scatter and all-gather waste work."""
        counts = [int(rank != self.rank) for rank in range(self.ranks)]
        send: Any = functools.partial(dist.all_to_all_single, group=self.group, async_op=True)
        with torch.profiler.record_function(f"{kind} as all-to-all"):  # its name in traces
            return send(incoming, outgoing.contiguous(), counts, counts).wait


def _wait_for(in_flight: list[Callable[[], None]], all_but: int = 0) -> None:
    """Calls each collective's `finish`, oldest first. Any that we leave run while we compute."""
    while len(in_flight) > all_but:
        in_flight.pop(0)()


# You can stop here. The rest is what a real training loop needs: uneven rows, micro-batches, unused
# weights, recompute, state dicts and errors. First: which rank owns which rows.


class _Weight:
    """A full tensor, sharded by rows as `torch.chunk` does. 5 rows on 3 ranks are 2 + 2 + 1.

    We pad its memory once, so that it forms a `table` with an equally long line for each rank:

        line 0    a0 a1      `full` is a view of a0 to a4
        line 1    a2 a3      `shard` is a view of this rank's rows
        line 2    a4 .       a scalar has no rows, so each rank keeps a copy in its own line
    """

    def __init__(self, full: Any, mesh: DeviceMesh) -> None:
        self.full, self.mesh = full, mesh
        self.rank, self.ranks = mesh.get_local_rank(), mesh.size()
        self.each = math.ceil(len(full) / self.ranks) if full.ndim else 1  # rows in a line
        self.width = self.each * full.shape[1:].numel()
        self.placements = (Shard(0),) if full.ndim else (Replicate(),)
        self.specs: dict[torch.dtype, Any] = {}
        self.gradient_watch = _DataWatch()
        padded = _padded(full.data if full.ndim else full.data.repeat(self.ranks), self.ranks)
        full.data = padded[: len(full)] if full.ndim else padded[self.rank]
        self.table = padded.view(-1).view(torch.uint8).view(self.ranks, self.width * full.itemsize)
        self.shard, self.address = self.rows(full.data), full.data_ptr()

    def rows(self, full: Tensor) -> Tensor:
        return full[self.rank * self.each : (self.rank + 1) * self.each] if full.ndim else full

    def as_shard(self, line: Tensor) -> Tensor:
        """Gives this rank's line the shape of its shard, which drops the padding."""
        return line.as_strided(self.shard.shape, self.shard.stride())

    def as_dtensor(self, shard: Tensor) -> DTensor:
        """Labels `shard` as this rank's rows of the full tensor. Nothing is sent."""
        if shard.dtype not in self.specs:  # from_local is slow, so we keep the label that it makes
            like: Any = {"shape": self.full.shape, "stride": self.full.stride()}
            made = DTensor.from_local(shard, self.mesh, self.placements, **like)
            self.specs[shard.dtype] = made._spec
        return DTensor(shard, self.specs[shard.dtype], requires_grad=False)

    def as_gradient(self, line: Tensor) -> DTensor:
        """Makes this rank's line of a mean gradient into what belongs in `.grad`."""
        grad = self.as_dtensor(self.as_shard(line).to(self.full.grad_dtype))
        self.gradient_watch.watch(grad)
        return grad

    def shard_of(self, grad: Any) -> Tensor:
        self.gradient_watch.check(grad)
        if grad.placements != self.placements:  # the caller's own arithmetic can bring that about
            grad = grad.redistribute(placements=self.placements)
        return grad._local_tensor.contiguous()

    def to_pack(self, grad: Tensor | None) -> Tensor:
        grad = torch.zeros_like(self.full) if grad is None else grad
        return grad if grad.ndim else grad.repeat(self.ranks)

    @torch.no_grad()
    def add_up(self, old: Any, new: Tensor | None) -> Tensor | None:
        """Adds earlier micro-batches' `old` gradient to this rank's `new` local one.

        `old` is a shard of a mean, so we put N x `old` into our own rows. No other rank adds to
        those, so the next reduce-scatter gives (sum of new + N x old) / N = mean of new + old.
        """
        if new is not None and new.is_sparse:
            raise ValueError("ZeRO can't shard a sparse gradient, so use sparse=False, or DDP")
        if old is None:
            return new
        if old.placements == (Partial("avg"),):  # or else a local gradient, from stage 3's no_sync
            return old.to_local() if new is None else new.add_(old.to_local())
        shard = self.shard_of(old)
        new = shard.new_zeros(self.full.shape) if new is None else new
        self.rows(new).add_(shard, alpha=self.ranks if new.ndim else 1)
        return new


def _padded(full: Tensor, ranks: int) -> Tensor:
    """Adds rows of zeros, if it must, so that each rank can have equally many."""
    if missing := -len(full) % ranks:
        full = nn.functional.pad(full, [0, 0] * (full.ndim - 1) + [0, missing])  # dim 0 comes last
    return full.contiguous()


# Stages 1 and 2: when each bucket is reduced, and the inner optimizer


class _Reducer:
    """Calls `_reduce` for each bucket during backward.

    Outside backward, a plain tensor in `.grad` is a local gradient, and a DTensor is a shard of the
    mean. Autograd can't add a full gradient to a shard, so during backward those wait in `means`.
    """

    def __init__(self, group: Any, stage: int, bucket_bytes: int | None) -> None:
        if stage not in (1, 2):
            raise ValueError(f"stage must be 1 or 2, not {stage}; for stage 3, use apply_zero3")
        self.group, self.stage = group or dist.distributed_c10d._get_default_group(), stage
        self.mesh_on = functools.cache(functools.partial(DeviceMesh.from_group, self.group))
        # A GPU wants few collectives. On a CPU, small buffers stay in the cache.
        self.bucket_bytes = bucket_bytes or (6 if dist.get_backend(group) == "gloo" else 25) * 2**20
        self.weights: dict[Tensor, _Weight] = {}
        self.order: list[Tensor] = []  # the parameters, as rank 0's first backward reached them
        self.buckets: list[_Bucket] = []
        self.sync = True
        self.backward = _BackwardWatch()

    def add(self, params: list[Tensor]) -> None:
        _copy_from_rank_0(params, self.group)
        for param in params:
            if not self.weights:  # an arbitrary number, so that two optimizers have different tags
                self.first_tag = torch.tensor(id(self) // 16, device=param.device)
                _copy_from_rank_0([self.first_tag], self.group)
            self.weights[param] = _Weight(param, self.mesh_on(param.device.type))
            _hook_while_alive(self, param)

    def before_gradient(self) -> None:
        if not self.backward.is_running():  # so this is its first hook
            self.backward.call_at_end(self.after_backward)
            self.start()

    def start(self) -> None:
        self.make_buckets()
        self.unsent = list(self.buckets)
        self.ready: dict[Tensor, None] = {}  # the parameters that have a gradient, in their order
        self.in_flight: list[Callable[[], None]] = []
        self.means = {one: one.grad for one in self.weights if isinstance(one.grad, DTensor)}
        for param in self.means:
            param.grad = None

    def after_gradient(self, param: Tensor) -> None:
        self.ready[param] = None
        # Buckets go in a fixed order. A rank that didn't use some parameter sends that bucket late,
        # at the end of backward, but it never sends another bucket than the other ranks do.
        while self.sync and self.unsent and self.unsent[0].params <= self.ready.keys():
            self.in_flight.append(_reduce(self.unsent.pop(0), self.stage, self.means))
            _wait_for(self.in_flight, all_but=1)

    def after_backward(self) -> None:
        is_reducing = self.sync and bool(self.ready)  # torch.autograd.grad adds no gradient
        self.finish(send=is_reducing)
        if is_reducing and not self.order:
            place = {param: index for index, param in enumerate(self.ready | self.weights)}
            params = list(self.weights)
            places = torch.tensor([place[param] for param in params], device=params[0].device)
            _copy_from_rank_0([places], self.group)
            self.order = [params[index] for index in places.argsort().tolist()]

    def reduce_if_needed(self) -> None:
        """Reduces local gradients that were made under `no_sync`, or were assigned by hand."""
        if self.backward.is_running():
            raise RuntimeError("gradients are reduced only when backward ends, so step after it")
        self.make_buckets()
        if any(type(param.grad) is Tensor for param in self.weights):
            self.start()
            self.finish(send=True)

    def finish(self, send: bool) -> None:
        for bucket in self.buckets:
            # Reentrant recompute can give a shared weight a gradient after its bucket has gone.
            has_local = any(param.grad is not None for param in bucket.params)
            if send and (has_local or bucket in self.unsent):
                _wait_for(self.in_flight)
                self.in_flight.append(_reduce(bucket, self.stage, self.means))
        _wait_for(self.in_flight)
        while self.means:
            param, mean = self.means.popitem()
            is_alone = param.grad is None  # or else `no_sync` has left a local gradient
            param.grad = mean if is_alone else self.weights[param].add_up(mean, param.grad)

    def make_buckets(self) -> None:
        """Groups the parameters that train, in the order in which their gradients are ready."""
        for param, weight in self.weights.items():
            if param.data_ptr() != weight.address or not param.is_contiguous():  # after `model.to`
                self.weights[param] = _Weight(param, self.mesh_on(param.device.type))
        # Until a backward has shown that order, we guess: the last layer first, and vectors last.
        guess = sorted(reversed(self.weights), key=lambda param: param.ndim < 2)
        params = dict.fromkeys(self.order + guess)
        weights = [self.weights[one] for one in params if one.requires_grad or one.grad is not None]
        if weights == [weight for bucket in self.buckets for weight in bucket.weights]:
            return
        self.buckets, members, size = [], [], 0
        for weight in weights:
            members.append(weight)
            size += weight.full.nbytes
            if size >= self.bucket_bytes or weight is weights[-1]:
                tag = int(self.first_tag) + len(self.buckets)
                self.buckets.append(_Bucket(members, tag, in_place=True))
                members, size = [], 0


def _groups_of_shards(outer: ZeroOptimizer) -> list[dict[str, Any]]:
    shards = {param: weight.shard for param, weight in outer._reducer.weights.items()}
    return [one | {"params": [shards[p] for p in one["params"]]} for one in outer.param_groups]


def _hand_to_inner(outer: ZeroOptimizer) -> None:
    """Between steps the settings and state are the outer optimizer's, where a caller looks."""
    outer._inner.param_groups = _groups_of_shards(outer)
    for param, weight in outer._reducer.weights.items():
        weight.shard.grad = None if param.grad is None else weight.shard_of(param.grad)
        if param in outer.state:
            outer._inner.state[weight.shard] = outer.state[param]


def _take_back_from_inner(outer: ZeroOptimizer) -> None:
    for group, inner in zip(outer.param_groups, outer._inner.param_groups, strict=True):
        group.update(inner, params=group["params"])
    for param, weight in outer._reducer.weights.items():
        weight.shard.grad = None
        if weight.shard.untyped_storage() is not param.untyped_storage():  # after `p.data = ...`
            weight.shard.data = weight.rows(param.data).copy_(weight.shard)
        if weight.shard in outer._inner.state:
            outer.state[param] = outer._inner.state.pop(weight.shard)


def _convert_state(outer: ZeroOptimizer, state_dict: dict[str, Any], convert: Callable) -> dict:
    """Applies `convert(weight, tensor)` to state such as Adam's moments, but not to counters."""
    keys = [key for group in state_dict["param_groups"] for key in group["params"]]
    weights = dict(zip(keys, outer._reducer.weights.values(), strict=True))
    state = {key: dict(entries) for key, entries in state_dict["state"].items()}
    for key, entries in state.items():
        for name, value in entries.items():
            if isinstance(value, Tensor) and value.ndim > 0:
                entries[name] = convert(weights[key], value)
    return {**state_dict, "state": state}


def _shard_of_state(weight: _Weight, state: Tensor) -> Tensor:
    if isinstance(state, DTensor):
        _check_own_shard(state, weight.rank)
        shard = state.to_local()
    else:
        shard = weight.rows(state)
    if shard.shape != weight.shard.shape:
        raise ValueError("the state is for another model or another number of ranks")
    return shard.clone(memory_format=torch.contiguous_format)


# Stage 3: when each unit is unsharded, reduced and resharded


class _Schedule:
    """The hooks that carry out the table in `apply_zero3`.

    Forward is easy, as each module has hooks. In backward we have only hooks on the blocks'
    outputs, and if a rank's loss doesn't use an output, that hook never fires there. So forward
    lists the blocks that it ran, backward goes through that list in reverse, and a hook only says
    how far to go. Autograd runs the newest operation first, so it has finished with later blocks.

    After a forward, the root stays unsharded only if a backward is to come. Otherwise, as after a
    validation, we reshard it, so that a later write to `model.head.weight` reaches the shard.
    """

    def __init__(self, model: nn.Module, units: dict[nn.Module, _Unit], reshards: bool) -> None:
        self.units = list(units.values())
        self.root, *self.blocks = self.units
        self.kept = set(self.blocks[-1:] if reshards else self.blocks)
        self.next = dict(zip(self.units, self.blocks, strict=False))
        self.prefetched = self.root
        self.ran: list[_Unit] = []  # the blocks of the latest forward
        self.in_root = False  # or else a block is being called by itself
        self.in_method = False  # whether `run_as_forward` is running
        self.awaits_backward = False  # whether a forward has yet to have its backward
        self.awaits_gradient = False  # whether no weight has got a gradient since that forward
        self.sync = True
        self.backward = _BackwardWatch()
        for module, unit in units.items():
            unit.on_gradient = self.on_gradient
            pre_forward = functools.partial(self.pre_forward, unit)
            post_forward = functools.partial(self.post_forward, unit)
            module.register_forward_pre_hook(pre_forward, prepend=True, with_kwargs=True)
            module.register_forward_hook(post_forward, always_call=True)
            module.register_load_state_dict_pre_hook(lambda *_, unit=unit: unit.reshard())
        model.register_state_dict_pre_hook(self.before_state_dict)
        vars(model).update(no_sync=functools.partial(_without_sync, self), reshard=self.reshard)
        for module in model.modules():
            module.register_load_state_dict_pre_hook(_shard_before_loading)
        _call_before_any_optimizer_step(self.before_step)

        # Two more things use the root's weights outside forward: `generate`, and a part of the
        # model that the loop calls by itself, as in `model.head(hidden)`.
        if hasattr(type(model), "generate"):
            vars(model)["generate"] = functools.partial(self.run_as_forward, model.generate)
        in_blocks = {inner for block in units if block is not model for inner in block.modules()}
        owners = {module for slot in self.root.slots for module, _ in slot.places}
        for part in owners - in_blocks - {model}:
            part.forward = self.with_the_root_unsharded(part.forward)

    def __deepcopy__(self, _memo: Any) -> NoReturn:
        raise ValueError("stage 3 can't be copied, so copy the model first, and then shard both")

    @torch.compiler.disable  # torch.compile must not trace into the hooks
    def pre_forward(self, unit: _Unit, _module: Any, args: Any, kwargs: Any) -> Any:
        self.recover()
        if not self.backward.is_running():  # or else this is a recompute
            if unit is self.root:
                self.reshard()  # the weights may have changed since the last forward
                self.ran, self.in_root = [], True
            if self.in_root:
                self.prefetch(self.next.get(unit), after=unit)
            else:
                unit.reshard()
        unit.unshard()
        return _cast(args, unit.dtype), _cast(kwargs, unit.dtype)

    @torch.compiler.disable
    def post_forward(self, unit: _Unit, _module: Any, _inputs: Any, output: Any) -> None:
        outputs = _tensors_in(output)
        storages = {one.untyped_storage() for one in outputs if one.layout == torch.strided}
        for slot in unit.slots:  # a module may return a weight, as a table of positions does
            slot.is_output |= slot.weight.table.untyped_storage() in storages
        if self.backward.is_running():  # a recompute, whose backward needs the weights next
            if unit is not self.root and unit not in (self.replaying or ()):  # a reentrant one
                position = len(self.todo)
                self.todo.append(unit)
                _before_backward_of(outputs, lambda _: self.go_back_to(position))
            return
        # The frozen blocks at the start of a model have no backward.
        trains = any(slot.trains() for slot in unit.slots) or any(o.requires_grad for o in outputs)
        has_backward = torch.is_grad_enabled() and (trains or bool(self.ran))
        if has_backward:
            hook = functools.partial(self.pre_backward, self.ran, len(self.ran))
            _before_backward_of(outputs, hook)
            if unit is not self.root:
                self.ran.append(unit)
        if unit is self.root:
            self.after_root_forward(has_backward)
        elif has_backward and self.in_root and unit in self.kept:
            for slot in unit.slots:
                slot.install_shard()
        else:
            unit.reshard()

    def after_root_forward(self, has_backward: bool) -> None:
        self.in_root = False
        if has_backward:
            self.awaits_backward = self.awaits_gradient = True
        # This forward may have no backward, while an earlier one still waits for its own. Or
        # `generate` may be running, and need the root again. In both cases the root stays.
        if self.awaits_backward or self.in_method:
            for slot in self.root.slots:
                slot.install_shard(lend_full=True)
        else:
            self.reshard()

    def run_as_forward(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        """Calls `method` between the root's two forward hooks."""
        args, kwargs = self.pre_forward(self.root, None, args, kwargs)
        was_in_method, self.in_method, output = self.in_method, True, None
        try:
            output = method(*args, **kwargs)
            return output
        finally:
            self.in_method = was_in_method
            # `generate` turns gradients off by itself, so only its output says if a backward comes.
            with torch.set_grad_enabled(any(one.requires_grad for one in _tensors_in(output))):
                self.post_forward(self.root, None, args, output)

    def with_the_root_unsharded(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(forward)
        def run(*args: Any, **kwargs: Any) -> Any:
            if self.root.is_unsharded:
                return forward(*args, **kwargs)
            return self.run_as_forward(forward, *args, **kwargs)

        return run

    def prefetch(self, unit: _Unit | None, after: _Unit) -> None:
        after.start_all_gather()  # it is needed sooner, so it goes first
        if unit:
            if self.prefetched.finish_all_gather and self.prefetched not in (after, unit):
                self.prefetched.reshard()  # our last guess was wrong, so free its buffer
            unit.start_all_gather()
            self.prefetched = unit

    def reshard(self) -> None:
        """Frees all the full tensors. The model's attributes are then its shards again."""
        self.recover()
        for unit in self.units:
            unit.reshard()

    def on_gradient(self) -> None:
        self.awaits_gradient = False
        self.join_backward()

    def join_backward(self) -> None:
        self.recover()
        if not self.backward.is_running():  # so this is its first hook
            self.backward.call_at_end(self.after_backward)
            self.current: _Unit | None = None  # the block whose backward is running
            self.replaying: list[_Unit] | None = None  # the blocks of the forward that it is from
            self.todo: list[_Unit] = []  # those of them that backward has yet to reach
            self.in_flight: list[Callable[[], None]] = []

    def pre_backward(self, ran: list[_Unit], position: int, _gradients: Any) -> None:
        self.join_backward()
        if ran is not self.replaying:  # one loss may come from several forwards
            self.go_back_to(0)
            self.replaying, self.todo = ran, list(ran)
            self.root.unshard()
        self.go_back_to(position)

    def go_back_to(self, position: int) -> None:
        while len(self.todo) > position:
            done, self.current = self.current, self.todo.pop()
            if done and done is not self.current:
                self.reduce(done)
                done.reshard()
            self.prefetch(self.todo[-1] if self.todo else None, after=self.current)
            self.current.unshard()

    def reduce(self, unit: _Unit) -> None:
        _wait_for(self.in_flight)  # which may be this same unit's, from another forward
        if self.sync and any(slot.trains() for slot in unit.slots):
            self.in_flight.append(unit.reduce())
            return
        # Under `no_sync`, a local gradient waits in the shard's `.grad`, for `zero_grad` to find.
        # It is "partial", which means that the true value is the mean of what the ranks hold.
        unit.is_unreduced = any(slot.trains() for slot in unit.slots)
        for slot in unit.slots:
            if slot.trains() and (local := slot.take_local_gradient()) is not None:
                slot.shard.grad = DTensor.from_local(local, unit.mesh, [Partial("avg")])

    def after_backward(self) -> None:
        self.go_back_to(0)
        self.awaits_backward = False
        # Three kinds of block are left to reduce: the last one that backward reached, one that only
        # an earlier micro-batch ran, and one whose gradients came without passing any of our hooks.
        for unit in self.blocks:
            grads = [slot.weight.full.grad for slot in unit.slots if slot.trains()]
            if unit is self.current or unit.is_unreduced or any(one is not None for one in grads):
                self.reduce(unit)
            unit.reshard()
        self.reduce(self.root)
        _wait_for(self.in_flight)
        # A backward that never reached the model's output, such as that of one chunk of a loss, has
        # not finished with the root.
        if self.replaying is not None:
            self.root.reshard()
            self.ran = []

    @torch.compiler.disable
    def before_step(self, optimizer: Optimizer) -> None:
        """The last chance to see that the optimizer would not get the gradients that it should."""
        params = {one for group in optimizer.param_groups for one in group["params"]}
        slots = [slot for unit in self.units for slot in unit.slots if slot.trains()]
        slots = [slot for slot in slots if slot.shard in params]
        if not slots:  # it is the optimizer of some other model
            return
        for unit in self.units:
            if unit.is_unreduced:  # even the last backward was under `no_sync`
                receive = unit.reduce()
                receive()
        for slot in slots:
            slot.weight.gradient_watch.check(slot.shard.grad)
        # `backward(inputs=shards)` does nothing, as forward used the full tensors and no shard.
        if self.awaits_gradient and all(slot.shard.grad is None for slot in slots):
            raise RuntimeError(
                "no gradient has come since forward. Under stage 3, backward(inputs=...) gives "
                "none, so leave `inputs` out; or, if you meant to skip backward, skip the step too"
            )

    def before_state_dict(self, *_: Any) -> None:
        if current_thread() is main_thread():  # to another thread, a running backward looks failed
            self.recover()
        for unit in self.units:
            for slot in unit.slots:
                module, name = slot.places[0]
                slot.shard_watch.check(module._parameters[name])

    def recover(self) -> None:
        """A backward that raises leaves full tensors in the model, so `zero_grad` misses shards."""
        if self.backward.callback and not self.backward.is_running():  # it never reached its end
            self.backward.callback = None
            for slot in [slot for unit in self.units for slot in unit.slots if slot.weight]:
                slot.weight.full.grad = slot.shard.grad = None
            self.reshard()


class _Slot:
    """One weight of stage 3: its shard, its full tensor, and where the model keeps it."""

    def __init__(self, places: list[tuple[nn.Module, str]]) -> None:
        self.places = places  # a tied weight has several
        self.weight: Any = None  # a `_Weight`, from the first all-gather on
        self.version: int | None = None  # the shard's count of in-place changes, while unsharded
        self.is_output = False
        self.shard_watch = _DataWatch()
        self.find_shard()

    def find_shard(self) -> Any:
        module, name = self.places[0]
        self.shard: Any = module._parameters[name]  # load_state_dict(assign=True) can replace it
        self.shard_watch.check(self.shard)
        self.shard_watch.watch(self.shard)
        return self.shard

    def install_full(self) -> None:
        self.weight.full.requires_grad = self.shard.requires_grad
        for module, name in self.places:
            module._parameters[name] = self.weight.full
            vars(module).pop(name, None)

    def install_shard(self, lend_full: bool = False) -> None:
        """With `lend_full`, only `parameters()` finds the shard: a loss can use `head.weight`."""
        for module, name in self.places:
            if module._parameters[name] is self.weight.full:
                module._parameters[name] = self.shard
            vars(module).pop(name, None)
            if lend_full:  # `module.name` looks here first. An optimizer would refuse this view.
                with torch.inference_mode(False), torch.enable_grad():
                    vars(module)[name] = self.weight.full.view_as(self.weight.full)

    # Autograd keeps a full tensor from forward to backward, so we can't delete it. We shrink its
    # storage instead. Reading it then could crash the process, so we also change its version, and
    # autograd would raise "modified by an inplace operation" before it read anything.

    def allocate(self) -> None:
        if not self.is_output:
            self.weight.table.untyped_storage().resize_(self.weight.table.nbytes)
        self.version = self.shard._version
        _set_versions((self.weight.full,), (self.shard._version,))

    def free(self) -> None:
        version, self.version = self.version, None
        if self.weight.full._version != version:
            raise RuntimeError("a full weight was changed in place, so change model.parameters()")
        if not self.is_output:
            _set_versions((self.weight.full,), (self.weight.full._version + 1,))
            self.weight.table.untyped_storage().resize_(0)

    def trains(self) -> bool:
        return self.weight is not None and self.shard.requires_grad

    def take_local_gradient(self) -> Tensor | None:
        if self.version not in (None, self.shard._version):
            raise RuntimeError("the weights have changed since forward, so run the model again")
        if self.shard._backward_hooks or self.shard._post_accumulate_grad_hooks:
            raise RuntimeError("stage 3 can't run a gradient hook, so change .grad after backward")
        local = self.weight.add_up(self.shard.grad, self.weight.full.grad)
        self.weight.full.grad = self.shard.grad = None
        return local


def _shard_parameters(model: nn.Module, units: dict[nn.Module, _Unit]) -> None:
    """Replaces each parameter by this rank's shard. One that is in two blocks goes to the root."""
    places, users = defaultdict(list), defaultdict(set)
    unit_at: dict[str, _Unit] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        unit_at[path] = units.get(module) or unit_at[path.rpartition(".")[0]]  # or its parent's
        for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
            places[param].append((module, name))
            users[param].add(unit_at[path])
    for param in places:
        unit = users[param].pop() if len(users[param]) == 1 else units[model]
        weight = _Weight(param.detach(), unit.mesh)
        shard = nn.Parameter(weight.as_dtensor(weight.shard.clone()), param.requires_grad)
        for module, name in places[param]:
            setattr(module, name, shard)
        unit.slots.append(_Slot(places[param]))


def _shard_before_loading(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """torch's `load_state_dict` can copy only a DTensor into a DTensor, so we make it one."""
    shard: Any
    for name, shard in module.named_parameters(recurse=False, remove_duplicate=False):
        value = state.get(prefix + name)
        if isinstance(value, DTensor):
            _check_own_shard(value, shard.device_mesh.get_local_rank())
        elif isinstance(value, Tensor) and value.shape == shard.shape:  # or torch names the fault
            mesh, placements = shard.device_mesh, shard.placements
            # With no source rank, each rank cuts its shard from its own copy: nothing is sent.
            state[prefix + name] = distribute_tensor(
                value.detach(), mesh, placements, src_data_rank=None
            )


@torch.inference_mode(False)  # or they could never train
def _make_full_tensors(unit: _Unit) -> _Bucket:
    owner = weakref.proxy(unit)  # Python's collector can't free a cycle through a tensor's hook
    for slot in unit.slots:
        is_float = slot.shard.is_floating_point()
        dtype = unit.dtype if unit.dtype and is_float else slot.shard.dtype
        empty = torch.empty(slot.shard.shape, dtype=dtype, device=slot.shard.device)
        slot.weight = _Weight(nn.Parameter(empty, requires_grad=is_float), unit.mesh)
        if is_float:
            slot.weight.full.grad_dtype = slot.shard.dtype  # gradients add up in full precision
            slot.weight.full.register_post_accumulate_grad_hook(lambda _: owner.on_gradient())
    return _Bucket([slot.weight for slot in unit.slots], unit.tag)


def _cast(inputs: Any, dtype: torch.dtype | None) -> Any:
    if dtype is None or all(t.dtype == dtype for t in _tensors_in(inputs) if t.is_floating_point()):
        return inputs  # as they are, since the module may add to a list among them
    return tree_map_only(Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, inputs)


# Working with autograd. None of these functions of torch's has a public name.


class _BackwardWatch:
    """Knows whether a backward is running, and calls a function when it ends."""

    # A weak reference to our callback. If backward raises an error, autograd drops the callback
    # without calling it, and so we know that that backward is over too.
    callback: weakref.ref | None = None

    def is_running(self) -> bool:
        # An accelerator's backward has its own thread, which may drop the callback a little late.
        is_in_autograd = torch._C._current_graph_task_id() != -1
        return is_in_autograd and self.callback is not None and self.callback() is not None

    def call_at_end(self, function: Callable[[], None]) -> None:
        def at_end() -> None:
            # Reentrant recompute runs a backward inside an operation of the real one. If that is
            # the one that has ended, we start again after the operation, in the real backward.
            operation = torch._C._current_autograd_node()
            if operation is None:
                self.callback = None
                function()
                return

            def after_operation(*_: Any) -> None:
                handle.remove()
                self.call_at_end(function)

            handle = operation.register_hook(after_operation)
            self.callback = weakref.ref(after_operation)

        self.callback = weakref.ref(at_end)
        torch.autograd.Variable._execution_engine.queue_callback(at_end)


@contextmanager
def _without_sync(owner: _Reducer | _Schedule) -> Iterator[None]:
    before, owner.sync = owner.sync, False
    try:
        yield
    finally:
        owner.sync = before


def _hook_while_alive(reducer: _Reducer, param: Tensor) -> None:
    """Hooks a parameter for as long as its optimizer lives. If it has several, the newest acts."""
    if not param.is_floating_point():
        return
    owners, me = vars(param).setdefault("_zero_owners", []), id(reducer)
    owners.append(me)
    weak, register_after = weakref.proxy(reducer), param.register_post_accumulate_grad_hook
    required, param.requires_grad = param.requires_grad, True  # a frozen one may be unfrozen later
    before = param.register_hook(lambda _: weak.before_gradient() if owners[-1] == me else None)
    after = register_after(lambda one: weak.after_gradient(one) if owners[-1] == me else None)
    param.requires_grad = required
    for undo in (before.remove, after.remove, functools.partial(owners.remove, me)):
        weakref.finalize(reducer, undo)


def _call_before_any_optimizer_step(method: Callable[[Optimizer], None]) -> None:
    """Stage 3 never meets its optimizer, so it hooks them all. The hook keeps no model alive."""
    weak = weakref.WeakMethod(method)

    def hook(optimizer: Optimizer, *_: Any) -> None:
        if alive := weak():
            alive(optimizer)

    register_optimizer_step_pre_hook(hook)


def _before_backward_of(outputs: list[Tensor], hook: Callable) -> None:
    # Changing a view in place removes its operation from the graph, but not that of its base.
    for tensor in outputs + [one._base for one in outputs if one._base is not None]:
        if tensor.grad_fn is not None:
            tensor.grad_fn.register_prehook(hook)


def _tensors_in(value: Any) -> list[Tensor]:
    """The tensors in any nest of mappings, dataclasses, lists and tuples."""
    if isinstance(value, Mapping):
        value = list(value.values())
    elif is_dataclass(value):
        value = [getattr(value, field.name, None) for field in fields(value)]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


# Agreeing with rank 0, and guards


def _copy_from_rank_0(tensors: Iterable[Tensor], group: dist.ProcessGroup | None) -> None:
    for tensor in tensors:
        if isinstance(tensor, DTensor):
            raise ValueError("the model is sharded already, so use FSDP2 and not ZeRO with it")
        if tensor.is_complex() and tensor.requires_grad:
            raise ValueError("ZeRO can't train a complex weight, so store its view_as_real")
        if not tensor.is_meta:
            tensor.data = tensor.data.contiguous()
            dist.broadcast(tensor.data.view(-1).view(torch.uint8), group=group, group_src=0)


class _DataWatch:
    """A DTensor ignores `x.data = new`: it keeps its old values, and raises nothing.

    The assignment does replace its storage object, and so we can find out later that there was one.
    """

    storage: torch.UntypedStorage | None = None

    def watch(self, tensor: Any) -> None:
        self.id, self.values = id(tensor), weakref.ref(tensor._local_tensor)
        self.storage = tensor.untyped_storage()

    def check(self, tensor: Any) -> None:
        if self.storage is None or not isinstance(tensor, DTensor):
            return
        # A new gradient, or `model.to(...)`, gives another DTensor or other values. That is fine.
        is_the_same = id(tensor) == self.id and tensor._local_tensor is self.values()
        if is_the_same and tensor.untyped_storage() is not self.storage:
            raise ValueError(
                "something assigned to the .data of a sharded weight or gradient, which ignores "
                "that, so write x.data.copy_(new) in place of x.data = new"
            )


def _check_own_shard(saved: DTensor, rank: int) -> None:
    """A pickled DTensor holds one rank's shard, and its mesh still says which rank that was."""
    is_sharded = any(placement.is_shard() for placement in saved.placements)
    if is_sharded and list(saved.device_mesh.get_coordinate() or ()) != [rank]:
        raise ValueError(
            "the state is another rank's shard, so let each rank save its own, or save full tensors"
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


def _check_elementwise(make: Callable[[list[dict]], Optimizer], group: dict[str, Any]) -> None:
    """Tries a group's settings on a small tensor, whole and in two shards, and compares."""
    # An optimizer may choose its rule by the number of dims. A scalar is never sharded.
    for ndim, device in {(one.ndim, one.device) for one in group["params"] if one.ndim}:
        generator, shape = torch.Generator().manual_seed(0), (8,) + (3,) * (ndim - 1)
        start, *grads = 10 * torch.randn(6, *shape, generator=generator, device="cpu").to(device)
        start[::2] = 0  # in these rows, even a tiny update isn't rounded away
        results = []
        for rows in (slice(0, 8), slice(0, 3), slice(3, 8)):
            weight = start[rows].clone()
            optimizer = make([{**group, "params": [weight], "lr": 0.1}])
            if isinstance(optimizer, torch.optim.LBFGS):  # it can't be tried without a loss
                raise ValueError("LBFGS is not element-wise, so it can't work on shards; take DDP")
            for grad in grads:
                weight.grad = grad[rows].clone()
                optimizer.step()
            results.append(weight)
        whole, sharded = results[0][::2], torch.cat(results[1:])[::2]
        if (whole - sharded).norm() > 1e-4 * whole.norm():
            raise ValueError(
                f"{type(optimizer).__name__} is not element-wise, so it can't work on shards; "
                "use no ZeroOptimizer for any of the model's parameters, and take DDP or stage 3"
            )


def _check_can_shard(blocks: list[nn.Module], device_type: str) -> None:
    for block in blocks:
        if not isinstance(block, nn.Module) or type(block) in (nn.ModuleList, nn.ModuleDict):
            raise ValueError("blocks must be modules that forward calls, so pass [*model.layers]")
    if set(blocks) & {inner for block in blocks for inner in list(block.modules())[1:]}:
        raise ValueError("one block is inside another, so list only the outer one")
    if device_type == "meta":
        raise ValueError("the model is on the meta device, so give device_type")


def _check_in_step(tags_match: Tensor) -> None:
    # Unlike an `if`, this doesn't make the host wait for a GPU. Ascend lacks it, so there we wait.
    message = "the ranks are out of step: their backwards or their blocks differ"
    torch._assert_async(tags_match if tags_match.is_cuda else tags_match.cpu(), message)
