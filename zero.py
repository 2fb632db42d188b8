"""ZeRO stages 1, 2 and 3, written by hand on two collectives. Stage 3 is what FSDP does inside.

This file assumes lessons 1 to 11. Lessons 6, 7 and 8 built the three stages in their simplest form
(arXiv:1910.02054). As there, each of N ranks owns 1/N of the rows of each weight: its shard.

              what is sharded          bytes per    reduce-scatters        all-gathers
                                       parameter    the gradients          the weights
    stage 1   the optimizer's state    8 + 8/N      in the last backward   after the update
    stage 2   the gradients too        4 + 12/N     in every backward      after the update
    stage 3   the weights too          16/N         in every backward      in forward and backward

The code here adds three things to those lessons:

1. Buckets. Many weights share one collective, which saves latency, as in lesson 4.
2. Overlap. We start a collective, go on computing, and wait for it later, as in lesson 2.
3. An ordinary `.grad`. The lessons gave the mean gradient to a separate tensor, where torch's own
   `clip_grad_norm_` would never find it. Here, backward leaves this rank's shard of the mean
   gradient in the parameter's own `.grad`, so an ordinary loop works. The shard fits there because
   we make it a DTensor, which reports the full tensor's shape.

To read such a gradient yourself, call its `.full_tensor()` on every rank, or you will see just one
shard. All ranks must run equally many backwards. In stage 3, they must also call the same blocks in
the same order. To accumulate micro-batches under stage 1, use `no_sync`, as you would with DDP.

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

# torch's two collectives. The lessons used forms that take a list with one tensor for each rank.
# These forms take one long tensor instead. Their names end in `_single` from torch 2.13 on.
_all_gather: Any = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter: Any = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


# A bucket, and its two collectives
#
# For each weight of the model, we keep a small object, a `_Weight`, which knows how its rows are
# shared out. Its `weight.full` is the parameter that forward and backward use, with all the rows.
#
# Backward gives `weight.full` a gradient from this rank's tokens alone. We call that the local
# gradient. The update needs the mean gradient, which is the mean of all ranks' local gradients.


class _Bucket:
    """Several weights that share one collective.

    Our collectives take a single tensor, so we pack the weights into a buffer. The buffer has one
    piece for each rank. Rank 0's piece has the rows that rank 0 owns, of every weight in the
    bucket, and so on. Here are 3 ranks, a weight A with 5 rows, and a weight B with 3 rows:

                           A         B
        rank 0's piece     a0 a1     b0
        rank 1's piece     a2 a3     b1
        rank 2's piece     a4 .      b2      The dot is padding, as all pieces must have one length.

    Every rank has such a buffer, with all three pieces. The two collectives use it in this way:

                          holds        before, a rank has filled in    afterwards, it has
        all-gather        weights      only its own piece              all the pieces
        reduce-scatter    gradients    all the pieces                  its own piece, summed

    The two methods only start their collective. As in lesson 2, each returns a function, `finish`.
    Call that later, to wait for the collective and unpack what has arrived.
    """

    def __init__(self, weights: list["_Weight"]) -> None:
        self.weights = weights
        self.params = {weight.full for weight in weights}
        self.collectives = _choose_collectives(weights)  # a `_Collectives`, the next class
        self.all_gather_buffer = _AllGatherBuffer(weights)

    def start_all_gather(self, shards: list[Tensor]) -> Callable[[], None]:
        """Takes this rank's shard of each weight. `finish` then fills in each `weight.full`."""
        buffer = self.all_gather_buffer
        buffer.pack(shards)
        wait = self.collectives.start_all_gather(buffer.pieces)

        def finish() -> None:
            wait()
            buffer.unpack_into_full_weights()
            buffer.check_all_ranks_sent_this_bucket()

        return finish

    def start_reduce_scatter(
        self, local_gradients: dict["_Weight", Tensor | None]
    ) -> Callable[[], dict["_Weight", Tensor]]:
        """Takes each local gradient. `finish` returns this rank's shard of each mean gradient."""
        buffer = _ReduceScatterBuffer(local_gradients)  # packs them, with zeros for a None
        wait = self.collectives.start_reduce_scatter(buffer.pieces)

        def finish() -> dict[_Weight, Tensor]:
            wait()
            buffer.check_all_ranks_sent_this_bucket()
            total = buffer.pieces[self.collectives.rank]  # our own piece, summed over the ranks
            return buffer.unpack(self.mean_of(total))

        return finish

    def mean_of(self, total: Tensor) -> Tensor:
        # `total` is a view, which keeps all N pieces of the buffer in memory. Dividing it makes a
        # new tensor that is only one piece long. We keep just that, and so the buffer is freed.
        return total / self.collectives.ranks


class _Collectives:
    """torch's two collectives, in place on `pieces`, whose shape is [N, the length of a piece].

    Each method starts its collective, and returns the function that waits for it.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group, self.rank, self.ranks = group, group.rank(), group.size()

    def start_all_gather(self, pieces: Tensor) -> Callable[[], Any]:
        """Sends our own piece to all ranks, and receives theirs into the other pieces."""
        output, own_piece = pieces.view(-1), pieces[self.rank]
        work = _all_gather(output, own_piece, group=self.group, async_op=True)
        return work.wait

    def start_reduce_scatter(self, pieces: Tensor) -> Callable[[], Any]:
        """Overwrites our own piece with the sum of what all ranks have in that piece."""
        output, all_pieces = pieces[self.rank], pieces.view(-1)
        work = _reduce_scatter(output, all_pieces, group=self.group, async_op=True)
        return work.wait


def _finish(in_flight: list[Callable[[], None]], leave: int = 0) -> None:
    """Calls the `finish` functions in a list, oldest first, until only `leave` of them are left."""
    while len(in_flight) > leave:
        finish = in_flight.pop(0)
        finish()


# Stages 1 and 2
#
# In these two stages, the model's parameters always have all their rows. As in lesson 6, our shard
# is a view of our own rows, and we call it `weight.shard`. Here is one parameter through a step:
#
#     when                             the parameter                  its .grad
#     after zero_grad                  up to date                     None
#     backward has reached it          up to date                     the local gradient
#     its bucket is in flight          up to date                     None
#     backward has ended               up to date                     our shard of the mean gradient
#     we have updated our shard        only our own rows are new      the same
#     the all-gather has finished      up to date                     the same
#
# The stages differ in when they reduce-scatter. Take a step of three micro-batches:
#
#                backward 1        backward 2        backward 3        the gradients add up in
#     stage 1    sends nothing     sends nothing     reduce-scatter    the full local gradients
#     stage 2    reduce-scatter    reduce-scatter    reduce-scatter    the shards of the mean
#
# So stage 1 sends less, and stage 2 holds less.
#
# Both stages use the same hooks, which reduce-scatter in every backward unless they are turned off.
# We can't turn them off ourselves, because only the training loop knows which backward is the last.
# So for stage 1, the loop must run the earlier backwards within lesson 5's `no_sync`. A loop that
# doesn't still gets the right gradient, but it sends as much as stage 2.
#
# So the argument `stage` changes neither what we send nor the result. It is only about memory. With
# `stage=2`, `mean_of` above puts the mean into a new, small tensor, and the bucket's full-size
# buffer is freed. With `stage=1`, we leave the mean in the buffer, which saves a little time. The
# buffer then stays until `zero_grad`. The code for that is `_BucketOfStage1`, which you can skip.


class ZeroOptimizer(Optimizer):
    """An `optimizer_class` with sharded state, for a model that is not wrapped in DDP.

    `params` is usually the model. All ranks then start from rank 0's parameters and buffers.
    `params` may also be parameters, or groups of them, as for any optimizer. In that case, pass
    `model` as well, so that we can copy rank 0's buffers. `defaults` go to `optimizer_class`.

    For stage 1, pass `stage=1`, and use `no_sync` for all but the last micro-batch. For stage 2,
    pass `stage=2`, and leave `no_sync` out.

    A rank updates only its own rows, so `optimizer_class` must update each element without looking
    at the others. SGD and Adam do. An optimizer that needs the whole matrix is refused.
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
        super().__init__(params, {})  # this fills in `self.param_groups`

        # The reducer hooks into backward, and reduce-scatters the gradients: see `_Reducer`.
        self._reducer = _ReducerForAnyLoop(group, stage, bucket_bytes)
        _check_can_update_shards(self, self.param_groups)
        for param_group in self.param_groups:
            self._reducer.add(param_group["params"])
        if model is not None:
            _copy_from_rank_0(model.buffers(), group)

        # There are two optimizers. This class is the outer one, which your loop talks to. It leaves
        # the updates to an inner one, whose parameters are only our shards, as in lesson 6.
        self._inner = self._make_inner(_param_groups_of_shards(self))
        _take_defaults_from_inner(self)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        # If the loop ran even its last backward under `no_sync`, we must send the gradients now.
        self._reducer.reduce_leftover_gradients()

        # 1. Update our shards. Each is a view, so this changes our own rows of the full weight.
        for weight in self._reducer.weights.values():
            weight.shard.grad = weight.local_tensor_of(weight.full.grad)  # unwraps the DTensor
        # A scheduler or a checkpoint sees only the outer optimizer. So between steps, that is where
        # we store the learning rate and our shards of Adam's moments.
        _give_state_to_inner(self)
        self._inner.step()
        _take_state_from_inner(self)
        # Your loop's `zero_grad` doesn't reach the inner optimizer, so we clear its gradients here.
        for weight in self._reducer.weights.values():
            weight.shard.grad = None

        # 2. All-gather the updated shards, so that every rank has all the new rows.
        in_flight = []
        for bucket in self._reducer.buckets:
            shards = [weight.shard for weight in bucket.weights]
            in_flight.append(bucket.start_all_gather(shards))
            _finish(in_flight, leave=1)  # unpacks the previous bucket while this one is in flight
        _finish(in_flight)
        return loss

    def no_sync(self) -> AbstractContextManager[None]:
        """Within this, backward sends nothing, and the local gradients add up in `.grad`."""
        return _without_sync(self._reducer)  # turns the reducer's `sync` off for a while

    # The other three methods are those that every optimizer has.

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        if hasattr(self, "_reducer"):  # `Optimizer.__init__` calls this too, before we have one
            _check_can_update_shards(self, [param_group])
            self._reducer.add(param_group["params"])

    def state_dict(self) -> dict[str, Any]:
        """What a plain optimizer would give, but with DTensors for the state that is sharded."""
        return _convert_state(self, super().state_dict(), _Weight.as_dtensor)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes what `state_dict()` gave on this rank, or the full state of a plain optimizer."""
        super().load_state_dict(_convert_state(self, state_dict, _shard_of_state))


class _Reducer:
    """The hooks that reduce-scatter each bucket while backward is still running.

    Autograd calls two hooks for each parameter: `before_gradient` just before it adds a gradient to
    `.grad`, and `after_gradient` just after. It has no hook for the start of a backward, so we
    treat the first `before_gradient` as the start. In a whole backward, the methods run in this
    order:

        before_backward                    once, at the start
        before_gradient, after_gradient    for each parameter. A bucket is sent when it is ready.
        after_backward                     once, when autograd has finished

    This class has all the hooks that a plain training step needs. `ZeroOptimizer` uses
    `_ReducerForAnyLoop`, a subclass that also copes with rarer loops. You can skip that one.
    """

    def __init__(self, group: Any, stage: int, bucket_bytes: int | None) -> None:
        _check_stage(stage)
        self.group = group
        self.planner = _BucketPlanner(group, stage, bucket_bytes)  # it puts weights into buckets
        self.weights = self.planner.weights  # for each parameter, its `_Weight`
        self.buckets: list[_Bucket] = []
        self.sync = True  # False within `no_sync`
        self.backward = _BackwardWatch()  # it notices when a backward begins and ends

    def add(self, params: list[Tensor]) -> None:
        _copy_from_rank_0(params, self.group)
        for param in params:
            self.planner.add(param)
            _register_gradient_hooks(param, self.before_gradient, self.after_gradient)

    def before_gradient(self) -> None:
        if self.backward.has_just_begun():
            self.backward.call_at_end(self.after_backward)
            self.before_backward()

    def before_backward(self) -> None:
        # The buckets come in the order in which we expect their gradients: the last layer's first.
        self.buckets = self.planner.plan()
        self.unsent = list(self.buckets)
        self.ready: set[Tensor] = set()  # the parameters that this backward has given a gradient
        self.in_flight: list[Callable[[], None]] = []

        # An earlier micro-batch may have left a shard of the mean gradient in `.grad`. Autograd is
        # about to add a full local gradient to `.grad`, and it can't add a full tensor to a shard.
        # So we move those shards into `means`, until this backward has ended.
        self.means: dict[Tensor, DTensor] = {}
        for param in self.weights:
            if isinstance(param.grad, DTensor):
                self.means[param] = param.grad
                param.grad = None

    def after_gradient(self, param: Tensor) -> None:
        self.ready.add(param)
        # If a model branches on its data, the ranks' buckets may become ready in different orders.
        # But all ranks must send them in the same order, or one rank's bucket would be added to
        # another rank's different bucket. So only the first unsent bucket may go, even if a later
        # bucket is ready sooner.
        while self.sync and self.unsent and self.is_ready(self.unsent[0]):
            self.send(self.unsent.pop(0))

    def is_ready(self, bucket: _Bucket) -> bool:
        return bucket.params.issubset(self.ready)

    def send(self, bucket: _Bucket) -> None:
        # `take_local_gradient` returns the parameter's `.grad`, and sets `.grad` to None.
        local_gradients = {weight: weight.take_local_gradient() for weight in bucket.weights}
        finish = bucket.start_reduce_scatter(local_gradients)
        del local_gradients  # they are in the buffer now, so this frees them

        def finish_and_accumulate() -> None:
            for weight, mean in finish().items():
                # As in lesson 7, the micro-batches add up in the shard. The result is a DTensor.
                self.means[weight.full] = weight.accumulate(self.means.get(weight.full), mean)

        # This bucket stays in flight while backward goes on. But we do wait for the previous
        # bucket. Otherwise the full-size buffers would pile up, and stage 2 would save nothing.
        self.in_flight.append(finish_and_accumulate)
        _finish(self.in_flight, leave=1)

    def after_backward(self) -> None:
        # If this rank's forward didn't use some weight, that weight's bucket never became ready.
        # Other ranks may be waiting for the bucket, so we send it now, and all those behind it.
        while self.sync and self.unsent:
            self.send(self.unsent.pop(0))
        _finish(self.in_flight)
        for param, mean in self.means.items():
            param.grad = mean
        self.means = {}


# Stage 3
#
# As in lesson 8, a full weight now has memory only while it is needed, and our shard has memory of
# its own. This stage has no `ZeroOptimizer`: you build a plain optimizer from `model.parameters()`.
# That optimizer must get the shards, so between steps, the model must hold them. We therefore keep
# two parameters for each weight, and swap them in and out of the model. One is the shard, as a
# DTensor. The other is the full weight, which forward and backward use. Here is a weight of the
# first block:
#
#     when                   the model has    full weight    full .grad        shard's .grad
#     after zero_grad        the shard        no memory      None              None
#     its block's forward    the full one     filled in      None              None
#     until its backward     the shard        no memory      None              None
#     its block's backward   the full one     filled in      local gradient    None
#     backward has ended     the shard        no memory      None              shard of the mean


def apply_zero3(
    model: nn.Module,
    blocks: Iterable[nn.Module],
    *,
    group: dist.ProcessGroup | None = None,
    device_type: str | None = None,
    dtype: torch.dtype | None = None,
    reshard_after_forward: bool = True,
) -> None:
    """Shards a model's weights, in place. Afterwards, give its parameters to a plain optimizer.

    A unit is a set of weights that are all-gathered together, in one bucket. Each of `blocks` is a
    unit. All the other weights, such as the embedding and the head, form one more unit: the root.

    To prefetch a unit is to start its all-gather early, while the model computes something else.
    When we later unshard that unit, we only have to wait for the all-gather to finish. To prefetch,
    we must know which block comes next, so list `blocks` in the order in which they run.

    Forward reshards neither the root nor the last block, because backward begins with those two.
    With three blocks, a micro-batch goes like this:

                    first, our hooks                                        then the model computes
        forward     unshard the root, prefetch 1                            the embedding
                    unshard 1, prefetch 2                                   block 1
                    reshard 1, unshard 2, prefetch 3                        block 2
                    reshard 2, unshard 3                                    block 3, the head
        backward                                                            the head
                    prefetch 2                                              block 3
                    reduce-scatter and reshard 3, unshard 2, prefetch 1     block 2
                    reduce-scatter and reshard 2, unshard 1                 block 1, the embedding
                    reduce-scatter and reshard 1, and then the root

    With `reshard_after_forward=False`, forward reshards no block at all. That takes more memory,
    but backward then needs no all-gather.

    With `dtype`, a unit computes in that dtype: we cast its floating-point weights and inputs.
    All ranks start from rank 0's parameters and buffers. The model may be on torch's "meta" device,
    with shapes but no memory yet. We then leave it there, and `device_type` says where it will run.

    The model gains two methods. `no_sync()` is like ZeroOptimizer's, and `reshard()` frees all the
    full weights. Its `load_state_dict` takes full tensors, or the shards that this rank saved.
    """
    blocks = list(dict.fromkeys(blocks))  # a block that is listed twice is still one unit
    device_type = device_type or next(model.parameters()).device.type
    _check_can_shard(model, blocks, device_type)
    _start_from_rank_0(model, group, device_type)

    mesh = DeviceMesh.from_group(group or _all_ranks(), device_type)
    units = {module: _Unit(mesh, dtype) for module in [model, *blocks]}
    _replace_parameters_by_shards(model, units)  # and gives each unit its weights
    _HooksForAnyLoop(model, units, reshard_after_forward)  # see `_Hooks`, below


class _Unit:
    """Does to one unit's weights what lesson 8 did: unshard, reshard and reduce-scatter.

    The unit keeps the two parameters of each weight in a `_ParameterPair`:

        pair.shard          the shard, which the optimizer updates
        pair.weight.full    the full weight. `pair.weight` is the `_Weight` that is in the bucket.
    """

    def __init__(self, mesh: DeviceMesh, dtype: torch.dtype | None) -> None:
        self.mesh, self.dtype = mesh, dtype
        self.pairs: list[_ParameterPair] = []
        self.finish_all_gather: Callable[[], None] | None = None  # set while one is in flight
        self.is_unsharded = False

    @functools.cached_property
    def bucket(self) -> _Bucket:
        """All of this unit's weights, in one bucket."""
        return _make_full_weights_and_bucket(self)

    def start_all_gather(self) -> None:
        """Does nothing if the unit is unsharded already, or its all-gather is in flight."""
        if self.pairs and not self.is_unsharded and not self.finish_all_gather:
            shards = [pair.local_shard() for pair in self.pairs]
            self.finish_all_gather = self.bucket.start_all_gather(shards)

    def unshard(self) -> None:
        self.start_all_gather()  # in case nothing has prefetched this unit
        if self.finish_all_gather:
            for pair in self.pairs:
                pair.allocate_full()
            self.finish_all_gather()
            self.finish_all_gather = None
            self.is_unsharded = True
        for pair in self.pairs:
            pair.put_full_in_model()

    def reshard(self) -> None:
        if self.finish_all_gather:  # we prefetched the unit, and then its block never ran
            self.unshard()  # a collective can't be cancelled, so we finish it
        if self.is_unsharded:
            self.is_unsharded = False
            for pair in self.pairs:
                pair.put_shard_in_model()
                pair.free_full()

    def start_reduce_scatter(self) -> Callable[[], None]:
        """Sends the local gradients. `finish` adds each mean gradient to its shard's `.grad`."""
        training = {pair.weight: pair for pair in self.pairs if pair.trains()}
        local_gradients = {weight: pair.take_local_gradient() for weight, pair in training.items()}
        finish = self.bucket.start_reduce_scatter(local_gradients)

        def finish_and_accumulate() -> None:
            for weight, mean in finish().items():
                shard = training[weight].shard
                shard.grad = weight.accumulate(shard.grad, mean)

        return finish_and_accumulate


class _Hooks:
    """The hooks that carry out the table in `apply_zero3`.

    This class is all that a plain training step needs. `apply_zero3` uses `_HooksForAnyLoop`, a
    subclass that adds `no_sync`, and copes with validation, frozen blocks and skipped blocks.
    """

    def __init__(
        self, model: nn.Module, units: dict[nn.Module, _Unit], reshard_after_forward: bool
    ) -> None:
        self.root, *self.blocks = units.values()
        # What to prefetch in forward: {root: block 1, block 1: block 2, ...}
        self.next_block = dict(itertools.pairwise(units.values()))
        self.stay_unsharded = self.blocks[-1:] if reshard_after_forward else self.blocks
        self.ran: list[_Unit] = []  # the blocks that the latest forward has run, in order
        self.current: _Unit | None = None  # the block whose backward is running
        self.in_flight: list[Callable[[], None]] = []  # for the reduce-scatters
        self.backward = _BackwardWatch()
        for module, unit in units.items():
            _cast_inputs_of(module, unit.dtype)
            pre_forward = functools.partial(self.pre_forward, unit)
            post_forward = functools.partial(self.post_forward, unit)
            module.register_forward_pre_hook(pre_forward, prepend=True)
            module.register_forward_hook(post_forward, always_call=True)

    def unshard(self, unit: _Unit, prefetch: _Unit | None) -> None:
        unit.start_all_gather()  # we need `unit` sooner than `prefetch`, so it goes first
        if prefetch:
            prefetch.start_all_gather()
        unit.unshard()  # waits for `unit` alone

    def pre_forward(self, unit: _Unit, _module: Any, _inputs: Any) -> None:
        if unit is self.root:  # a new forward of the whole model
            self.ran = []
        self.unshard(unit, prefetch=self.next_block.get(unit))

    def post_forward(self, unit: _Unit, _module: Any, _inputs: Any, output: Any) -> None:
        if unit is self.root:
            return
        # Backward will go through the blocks in reverse, so we list the blocks as they run.
        self.ran.append(unit)
        position = len(self.ran) - 1
        # As in lesson 8, the gradient of a block's output arrives just before the block's own
        # backward begins. So we put a hook on the output.
        _call_before_backward_of(output, functools.partial(self.pre_backward, self.ran, position))
        if unit not in self.stay_unsharded:
            unit.reshard()

    def pre_backward(self, ran: list[_Unit], position: int) -> None:
        if self.backward.has_just_begun():
            self.backward.call_at_end(self.after_backward)
        # Say that backward has just reached block 2. Then it has finished block 3, which is still
        # `self.current`. So we send block 3's gradients, unshard block 2, and prefetch block 1.
        if self.current:
            self.post_backward(self.current)
        self.current = ran[position]
        self.unshard(self.current, prefetch=ran[position - 1] if position > 0 else None)

    def post_backward(self, unit: _Unit) -> None:
        self.reduce_scatter(unit)
        unit.reshard()

    def reduce_scatter(self, unit: _Unit) -> None:
        _finish(self.in_flight)  # waits for the previous unit's, so that buffers don't pile up
        self.in_flight.append(unit.start_reduce_scatter())

    def after_backward(self) -> None:
        # Backward reached block 1 last, so no later `pre_backward` has sent that block's gradients.
        if self.current:
            self.post_backward(self.current)
            self.current = None
        self.post_backward(self.root)
        _finish(self.in_flight)


# You can stop here: that is the whole of ZeRO. What follows is:
#
#     1. which rows a rank owns, and how a buffer is packed
#     2. stages 1 and 2: rare loops, who shares a bucket, and the inner optimizer's state
#     3. stage 3: rare loops, and how a weight's two parameters are swapped
#     4. working with autograd
#     5. guards
#     6. a faster form of the two collectives, for gloo


# 1. Which rows a rank owns, and how a buffer is packed


class _Weight:
    """A full tensor, sharded by rows as `torch.chunk` does. 5 rows on 3 ranks are 2 + 2 + 1.

    We pad its memory once, so that every rank's part of it is equally long:

        rank 0    a0 a1      `full` is a view of a0 to a4.
        rank 1    a2 a3      `shard` is a view of this rank's rows.
        rank 2    a4 .       `bytes_by_rank` is a view of the whole picture, as [N, bytes].

    A scalar has no rows to share out. Each rank keeps and updates a copy of it, in its own part.
    `tag` is a number that all ranks give to this weight, and to no other.
    """

    def __init__(self, full: Any, mesh: DeviceMesh, tag: int = 0) -> None:
        self.full, self.mesh = full, mesh
        self.rank, self.ranks = mesh.get_local_rank(), mesh.size()
        self.tag = tag % (2**24 // self.ranks)  # so that a sum of N tags is exact in fp32
        self.is_scalar = full.ndim == 0
        self.placements: Any
        if self.is_scalar:
            self.rows_per_rank, self.placements = 1, (Replicate(),)
            padded = full.data.repeat(self.ranks)
            full.data = padded[self.rank]
        else:
            self.rows_per_rank, self.placements = math.ceil(len(full) / self.ranks), (Shard(0),)
            padded = _with_padding(full.data, self.ranks)
            full.data = padded[: len(full)]
        self.elements_per_rank = self.rows_per_rank * full.shape[1:].numel()
        bytes_per_rank = self.elements_per_rank * full.itemsize
        self.bytes_by_rank = padded.view(-1).view(torch.uint8).view(self.ranks, bytes_per_rank)
        self.shard = self.own_rows(full.data)
        self.address = full.data_ptr()
        self.specs: dict[torch.dtype, Any] = {}
        self.gradient_watch = _DataWatch()

    def own_rows(self, full: Tensor) -> Tensor:
        if self.is_scalar:
            return full
        return full[self.rank * self.rows_per_rank : (self.rank + 1) * self.rows_per_rank]

    def as_shard(self, flat: Tensor) -> Tensor:
        """Gives this weight's part of a piece the shape of the shard, which drops the padding."""
        return flat.as_strided(self.shard.shape, self.shard.stride())

    def as_dtensor(self, shard: Tensor) -> DTensor:
        """Labels `shard` as this rank's rows of the full tensor. Nothing is sent."""
        # `from_local` is slow. So we call it once, and keep the label that it makes: a "spec".
        if shard.dtype not in self.specs:
            like: Any = {"shape": self.full.shape, "stride": self.full.stride()}
            made = DTensor.from_local(shard, self.mesh, self.placements, **like)
            self.specs[shard.dtype] = made._spec
        return DTensor(shard, self.specs[shard.dtype], requires_grad=False)

    def local_tensor_of(self, gradient: Any) -> Any:
        """This rank's rows of a mean gradient, as a plain tensor. None stays None."""
        if gradient is None:
            return None
        self.gradient_watch.check(gradient)
        if gradient.placements != self.placements:  # the caller's own arithmetic can change them
            gradient = gradient.redistribute(placements=self.placements)
        return gradient._local_tensor.contiguous()

    def take_local_gradient(self) -> Tensor | None:
        local, self.full.grad = self.full.grad, None
        if local is not None and local.is_sparse:
            raise ValueError("ZeRO can't shard a sparse gradient, so use sparse=False, or DDP")
        return local

    @torch.no_grad()
    def accumulate(self, so_far: DTensor | None, mean: Tensor) -> DTensor:
        """Adds our shard of one more micro-batch's mean gradient to the gradient `so_far`."""
        if so_far is not None:
            mean = self.local_tensor_of(so_far).add_(mean)
        gradient = self.as_dtensor(mean.to(self.full.grad_dtype))
        self.gradient_watch.watch(gradient)
        return gradient

    @torch.no_grad()
    def merge_into_local(self, mean: DTensor, local: Tensor | None) -> Tensor:
        """Makes one local gradient that stands for both a `mean` gradient and a `local` one.

        A backward under `no_sync` may follow one that has reduced. A weight then has both kinds of
        gradient, but only one `.grad`. So we add N x our shard of `mean` to our own rows of
        `local`. No other rank adds to those rows. The next reduce-scatter therefore gives
        (the sum of all ranks' `local` + N x `mean`) / N, which is the mean of `local`, plus `mean`.

        Every rank has a copy of a scalar. So there, every rank must add `mean`, and just once.
        """
        shard = self.local_tensor_of(mean)
        if local is None:
            local = shard.new_zeros(self.full.shape)
        self.own_rows(local).add_(shard, alpha=1 if self.is_scalar else self.ranks)
        return local


def _with_padding(full: Tensor, ranks: int) -> Tensor:
    """Adds rows of zeros, if it must, so that each rank can have equally many."""
    missing_rows = -len(full) % ranks
    if missing_rows > 0:
        # `pad` takes two numbers for each dim, and those for dim 0 come last.
        full = nn.functional.pad(full, [0, 0] * (full.ndim - 1) + [0, missing_rows])
    return full.contiguous()


class _AllGatherBuffer:
    """The buffer of a bucket's all-gather. It holds bytes, so the weights' dtypes may differ.

    Each piece ends with the tag of the bucket's first weight. A rank that has sent some other
    bucket has sent another tag, and so we can tell. The tag also pads the piece to a multiple of 16
    bytes, on which NCCL is faster.
    """

    def __init__(self, weights: list[_Weight]) -> None:
        first = weights[0]
        # A 4-byte number must start at a multiple of 4 bytes. It does, if wider dtypes come first.
        in_order = sorted(weights, key=lambda weight: -weight.full.itemsize)
        self.sizes = [weight.bytes_by_rank.size(1) for weight in in_order]
        tag_size = 32 - sum(self.sizes) % 16
        self.sizes.append(tag_size)
        self.own_tag = torch.tensor(
            [*first.tag.to_bytes(tag_size)], device=first.full.device
        ).byte()
        self.all_tags = self.own_tag.repeat(first.ranks, 1)
        self.destinations = [weight.bytes_by_rank for weight in in_order] + [self.all_tags]

        # Making views takes the host some time, so we make those of our own piece only once. Then
        # we free the buffer's memory as lesson 8 does, which leaves the views as they are.
        self.pieces = self.own_tag.new_empty(first.ranks, sum(self.sizes))
        *parts, self.tag_in_piece = self.pieces[first.rank].split(self.sizes)
        part_of = dict(zip(in_order, parts, strict=True))
        self.shards_in_piece = [one.as_shard(part_of[one].view(one.full.dtype)) for one in weights]
        self.pieces.untyped_storage().resize_(0)

    @torch.no_grad()
    def pack(self, shards: list[Tensor]) -> None:
        self.pieces.untyped_storage().resize_(self.pieces.nbytes)
        torch._foreach_copy_(self.shards_in_piece, shards)  # one operator, which also casts them
        self.tag_in_piece.copy_(self.own_tag)

    def unpack_into_full_weights(self) -> None:
        # A weight's columns of `pieces` are that weight's `bytes_by_rank`. One operator copies all.
        torch.split_with_sizes_copy(self.pieces, self.sizes, dim=1, out=self.destinations)
        self.pieces.untyped_storage().resize_(0)

    def check_all_ranks_sent_this_bucket(self) -> None:
        _check_in_step((self.all_tags == self.own_tag).all())


class _ReduceScatterBuffer:
    """The buffer of one reduce-scatter. It is in fp32 or wider, so that no sum can overflow.

    Each piece ends with a footer. Here is one, from a rank that has a gradient for A but not for B:

        a0 a1   0   |   1      0      1          7
        A       B       A is   B is   padding    the tag of the bucket's
                        used   not               first weight

    The reduce-scatter sums the footers too. A sum of 0 then says that no rank used a weight. Such a
    weight must get no gradient, as in one process, or the optimizer would still decay it. And if
    all ranks have sent this same bucket, the tags sum to N x 7.
    """

    @torch.no_grad()
    def __init__(self, local_gradients: dict[_Weight, Tensor | None]) -> None:
        self.weights = list(local_gradients)
        self.is_used = [gradient is not None for gradient in local_gradients.values()]
        first = self.weights[0]
        dtypes = {weight.full.grad_dtype for weight in self.weights}
        dtype = functools.reduce(torch.promote_types, dtypes, torch.float32)

        tensors = []
        for weight, gradient in local_gradients.items():
            if gradient is None:
                gradient = torch.zeros_like(weight.full)
            if weight.is_scalar:  # it goes into every piece, so that every rank gets the sum
                gradient = gradient.repeat(first.ranks)
            if weight.elements_per_rank > 0:
                tensors.append(gradient.to(dtype))

        # We fill the footer in on the device. To copy it there would make Ascend's host wait.
        self.sizes = [weight.elements_per_rank for weight in self.weights]
        footer_size = len(self.weights) + 1
        footer_size += -(sum(self.sizes) + footer_size) % 4  # to a multiple of 16 bytes, for NCCL
        self.sizes.append(footer_size)
        footer = torch.ones(first.ranks, footer_size, dtype=dtype, device=first.full.device)
        footer[:, -1].fill_(first.tag)
        for index, is_used in enumerate(self.is_used):
            if not is_used:
                footer[:, index].zero_()

        # One operator pads each tensor, cuts it into N chunks, and puts chunk r into piece r.
        self.pieces = footer.new_empty(first.ranks, sum(self.sizes))
        torch._chunk_cat([*tensors, footer], dim=0, num_chunks=first.ranks, out=self.pieces)

    def check_all_ranks_sent_this_bucket(self) -> None:
        first = self.weights[0]
        _check_in_step(self.pieces[first.rank, -1] == first.tag * first.ranks)

    def unpack(self, piece: Tensor) -> dict[_Weight, Tensor]:
        """Each weight's shard, as a view of `piece`. A weight that no rank used is left out."""
        *parts, footer = piece.split(self.sizes)
        # To read the footer makes the host wait. If we used every weight ourselves, we needn't.
        by_any_rank = self.is_used if all(self.is_used) else footer.tolist()
        shards = {}
        for index, weight in enumerate(self.weights):
            if by_any_rank[index]:
                shards[weight] = weight.as_shard(parts[index])
        return shards


# 2. Stages 1 and 2: rare loops, who shares a bucket, and the inner optimizer's state


class _ReducerForAnyLoop(_Reducer):
    """Adds what `_Reducer` would get wrong in some loops. Each comment names its loop."""

    # A model may run its layers in another order than it defines them. So we note the order in
    # which backward reaches the parameters, and the planner then puts the buckets in that order.

    def before_backward(self) -> None:
        super().before_backward()
        self.reached: list[Tensor] = []

    def after_gradient(self, param: Tensor) -> None:
        self.reached.append(param)
        super().after_gradient(param)

    def send(self, bucket: _Bucket) -> None:
        # A loop may mix backwards with and without `no_sync`. Some ranks may then have merged a
        # weight's mean gradient into their local one. For a weight with rows, each rank does that
        # to its own rows, whatever the others do. But all ranks have a copy of a scalar's mean, and
        # it comes out right only if all of them merge it. So for a scalar, all ranks always do.
        for weight in bucket.weights:
            if weight.is_scalar:
                self.merge_mean_into_local(weight)
        super().send(bucket)

    def after_backward(self) -> None:
        # `torch.autograd.grad` runs a backward that adds to no `.grad`, so it has nothing to send.
        is_sending = self.sync and bool(self.ready)
        if is_sending:
            # Reentrant recompute can give a shared weight a second gradient after its bucket has
            # gone. That bucket must go again.
            self.unsent = [one for one in self.buckets if one in self.unsent or _has_local(one)]
        else:
            self.unsent = []
            # A backward under `no_sync` may follow one that has reduced, and left a mean.
            for weight in self.weights.values():
                if weight.full.grad is not None:
                    self.merge_mean_into_local(weight)
        super().after_backward()
        if is_sending:
            self.planner.learn_order(self.reached)

    def merge_mean_into_local(self, weight: _Weight) -> None:
        if weight.full in self.means:
            mean = self.means.pop(weight.full)
            weight.full.grad = weight.merge_into_local(mean, weight.take_local_gradient())

    def reduce_leftover_gradients(self) -> None:
        """Reduces local gradients that were made under `no_sync`, or were assigned by hand."""
        if self.backward.is_running():
            raise RuntimeError("gradients are reduced only when backward ends, so step after it")
        self.buckets = self.planner.plan()
        if any(type(param.grad) is Tensor for param in self.weights):
            self.before_backward()
            while self.unsent:
                self.send(self.unsent.pop(0))
            super().after_backward()


def _has_local(bucket: _Bucket) -> bool:
    return any(param.grad is not None for param in bucket.params)


class _BucketOfStage1(_Bucket):
    """Divides in place. This is the only thing that `ZeroOptimizer`'s argument `stage` changes.

    That saves making a new tensor. But the mean is then a view of the buffer, so all N pieces of
    the buffer stay in memory for as long as the mean does. Stage 1 can afford that, because it has
    memory for full gradients anyway. Stage 2 can't.
    """

    def mean_of(self, total: Tensor) -> Tensor:
        return total.div_(self.collectives.ranks)


class _BucketPlanner:
    """Groups the parameters that train into buckets, in the order that backward reaches them."""

    def __init__(self, group: Any, stage: int, bucket_bytes: int | None) -> None:
        self.group = group or _all_ranks()
        self.bucket_class = _BucketOfStage1 if stage == 1 else _Bucket
        self.mesh_on = functools.cache(functools.partial(DeviceMesh.from_group, self.group))
        # A GPU wants few collectives. On a CPU, small buffers stay in the cache.
        self.bucket_bytes = bucket_bytes or (6 if dist.get_backend(group) == "gloo" else 25) * 2**20
        self.weights: dict[Tensor, _Weight] = {}
        self.order: list[Tensor] = []  # the parameters, as rank 0's first backward reached them
        self.buckets: list[_Bucket] = []

    def add(self, param: Tensor) -> None:
        if not self.weights:
            # The tags count up from an arbitrary number, so that two optimizers' tags differ.
            number = torch.tensor(id(self) // 16, device=param.device)
            _copy_from_rank_0([number], self.group)
            self.first_tag = int(number)
        tag = self.first_tag + len(self.weights)
        self.weights[param] = _Weight(param, self.mesh_on(param.device.type), tag)

    def plan(self) -> list[_Bucket]:
        """The buckets are made anew only if something has changed, such as which weights train."""
        for param, weight in self.weights.items():
            if param.data_ptr() != weight.address or not param.is_contiguous():  # after `model.to`
                self.weights[param] = _Weight(param, self.mesh_on(param.device.type), weight.tag)
        # Until a backward has shown the order, we guess: the last layer first, and vectors last.
        guess = sorted(reversed(self.weights), key=lambda param: param.ndim < 2)
        params = dict.fromkeys(self.order + guess)
        weights = [self.weights[one] for one in params if one.requires_grad or one.grad is not None]
        if weights != [weight for bucket in self.buckets for weight in bucket.weights]:
            self.buckets, members, size = [], [], 0
            for weight in weights:
                members.append(weight)
                size += weight.full.nbytes
                if size >= self.bucket_bytes or weight is weights[-1]:
                    self.buckets.append(self.bucket_class(members))
                    members, size = [], 0
        return self.buckets

    def learn_order(self, reached: list[Tensor]) -> None:
        """Ranks may have reached the parameters in different orders, so all take rank 0's."""
        if self.order:
            return
        params = list(self.weights)
        place_of = {param: place for place, param in enumerate(dict.fromkeys(reached + params))}
        places = torch.tensor([place_of[param] for param in params], device=params[0].device)
        _copy_from_rank_0([places], self.group)
        self.order = [params[index] for index in places.argsort().tolist()]


def _param_groups_of_shards(outer: ZeroOptimizer) -> list[dict[str, Any]]:
    """The outer optimizer's groups and their settings, with each parameter's shard in its place."""
    shards = {param: weight.shard for param, weight in outer._reducer.weights.items()}
    return [one | {"params": [shards[p] for p in one["params"]]} for one in outer.param_groups]


def _take_defaults_from_inner(outer: ZeroOptimizer) -> None:
    """Also takes its state, since some optimizers, such as Adagrad, make that before any step."""
    outer.defaults = outer._inner.defaults
    _take_state_from_inner(outer)


def _give_state_to_inner(outer: ZeroOptimizer) -> None:
    outer._inner.param_groups = _param_groups_of_shards(outer)
    for param, weight in outer._reducer.weights.items():
        if param in outer.state:
            outer._inner.state[weight.shard] = outer.state[param]


def _take_state_from_inner(outer: ZeroOptimizer) -> None:
    for group, inner in zip(outer.param_groups, outer._inner.param_groups, strict=True):
        group.update(inner, params=group["params"])
    for param, weight in outer._reducer.weights.items():
        if weight.shard in outer._inner.state:
            outer.state[param] = outer._inner.state.pop(weight.shard)
        # An optimizer that writes `p.data = new` has given the shard memory of its own. We copy the
        # new values into the full weight, and make the shard a view again.
        if weight.shard.untyped_storage() is not param.untyped_storage():
            weight.shard.data = weight.own_rows(param.data).copy_(weight.shard)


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
        shard = weight.own_rows(state)
    if shard.shape != weight.shard.shape:
        raise ValueError("the state is for another model or another number of ranks")
    return shard.clone(memory_format=torch.contiguous_format)


# 3. Stage 3: rare loops, and how a weight's two parameters are swapped


class _HooksForAnyLoop(_Hooks):
    """Adds what `_Hooks` would get wrong in some loops. In an ordinary step, it just calls those.

    These are the loops, and the methods that see to them:

        a forward with no backward, as in validation       post_forward, after_root_forward
        a forward inside backward, which is a recompute    pre_forward, post_forward
        `generate`, or `model.head(x)` outside forward     run_as_forward
        a loss that doesn't use some block's output        pre_backward, catch_up
        a forward that skips a block, on all ranks         unshard, pre_forward
        frozen blocks, and `no_sync`                       reduce_scatter
        a backward that raises an error                    recover

    A weight that some rank didn't use needs nothing here. That is the reason why `_Hooks` goes by
    the order of the blocks, and doesn't wait for each weight's gradient as `_Reducer` does. If it
    waited, a rank with an unused weight would start the next block's all-gather while the other
    ranks started this block's reduce-scatter, and the job would hang.
    """

    def __init__(
        self, model: nn.Module, units: dict[nn.Module, _Unit], reshard_after_forward: bool
    ) -> None:
        super().__init__(model, units, reshard_after_forward)
        self.units = list(units.values())
        self.pairs = [pair for unit in self.units for pair in unit.pairs]
        self.prefetched = self.root  # the unit that we prefetched last
        self.in_root = False  # whether the model's own forward is running
        self.in_method = False  # whether `run_as_forward` is running
        self.awaits_backward = False  # whether a forward has yet to have its backward
        self.awaits_gradient = False  # whether no weight has got a gradient since that forward
        self.sync = True
        self.unreduced: set[_Unit] = set()  # the units in which `no_sync` has left local gradients
        for pair in self.pairs:
            pair.on_gradient = self.on_gradient
        vars(model).update(no_sync=functools.partial(_without_sync, self), reshard=self.reshard)

        for module, unit in units.items():
            module.register_load_state_dict_pre_hook(lambda *_, unit=unit: unit.reshard())
        for module in model.modules():
            module.register_load_state_dict_pre_hook(_shard_before_loading)
        model.register_state_dict_pre_hook(self.before_state_dict)
        _call_before_any_optimizer_step(self.before_step)

        # Two more things use the root's weights outside forward: `generate`, and a part of the
        # model that the loop calls by itself, as in `model.head(hidden)`.
        if hasattr(type(model), "generate"):
            vars(model)["generate"] = functools.partial(self.run_as_forward, model.generate)
        in_blocks = {inner for block in units if block is not model for inner in block.modules()}
        owners = {module for pair in self.root.pairs for module, _ in pair.places}
        for part in owners - in_blocks - {model}:
            part.forward = self.with_the_root_unsharded(part.forward)

    def __deepcopy__(self, _memo: Any) -> NoReturn:
        raise ValueError("stage 3 can't be copied, so copy the model first, and then shard both")

    def unshard(self, unit: _Unit, prefetch: _Unit | None) -> None:
        if prefetch:
            # Forward may skip a block that we have prefetched. Such buffers must not pile up.
            if self.prefetched.finish_all_gather and self.prefetched not in (unit, prefetch):
                self.prefetched.reshard()
            self.prefetched = prefetch
        super().unshard(unit, prefetch)

    def reshard(self) -> None:
        """Frees all the full weights. The model's attributes are then its shards again."""
        self.recover()
        for unit in self.units:
            unit.reshard()

    # Forward

    @torch.compiler.disable  # torch.compile must not trace into the hooks
    def pre_forward(self, unit: _Unit, module: Any, inputs: Any) -> None:
        self.recover()
        if self.backward.is_running():  # a recompute. Backward does the prefetching.
            unit.unshard()
        elif unit is self.root:
            self.reshard()  # the shards may have changed since any unit was last unsharded
            self.in_root = True
            super().pre_forward(unit, module, inputs)
        elif self.in_root:
            super().pre_forward(unit, module, inputs)
        else:  # the loop has called a block by itself, so we can't tell what comes next
            unit.reshard()
            unit.unshard()

    @torch.compiler.disable
    def post_forward(self, unit: _Unit, module: Any, inputs: Any, output: Any) -> None:
        outputs = _tensors_in(output)
        storages = {one.untyped_storage() for one in outputs if one.layout == torch.strided}
        for pair in unit.pairs:  # a module may return a weight, as a table of positions does
            if pair.weight.bytes_by_rank.untyped_storage() in storages:
                pair.is_output = True
        if self.backward.is_running():
            self.after_recompute(unit, outputs)
            return

        # There is no backward under no_grad, nor for the frozen blocks at the start of a model.
        needs_gradient = _trains(unit) or any(one.requires_grad for one in outputs)
        has_backward = torch.is_grad_enabled() and (needs_gradient or bool(self.ran))
        if unit is self.root:
            self.after_root_forward(outputs, has_backward)
            return
        if has_backward:
            super().post_forward(unit, module, inputs, outputs)
        if has_backward and self.in_root and unit in self.stay_unsharded:
            for pair in unit.pairs:  # a `zero_grad` before backward must find the shards
                pair.put_shard_in_model()
        else:
            unit.reshard()

    def after_recompute(self, unit: _Unit, outputs: list[Tensor]) -> None:
        """The unit stays unsharded, as its backward comes next."""
        # Under reentrant recompute, the first forward ran without autograd, and so is on no list.
        if unit is not self.root and unit not in (self.current_forward or ()):
            _call_before_backward_of(outputs, functools.partial(self.catch_up, len(self.to_reach)))
            self.to_reach.append(unit)

    def after_root_forward(self, outputs: list[Tensor], has_backward: bool) -> None:
        """The root stays unsharded only if it will be needed again.

        Otherwise, as after a validation, we reshard it. A later write to `model.head.weight` then
        reaches the shard, and not a copy that we are going to throw away.
        """
        self.in_root = False
        if has_backward:
            self.awaits_backward = self.awaits_gradient = True
            hook = functools.partial(self.pre_backward, self.ran, len(self.ran))  # past all blocks
            _call_before_backward_of(outputs, hook)
        # This forward may have no backward, while an earlier one still waits for its own. Or
        # `generate` may be running, and call the model again. In both cases the root stays.
        if self.awaits_backward or self.in_method:
            for pair in self.root.pairs:
                pair.put_shard_in_model()
                pair.lend_full_as_attribute()
        else:
            self.reshard()

    def run_as_forward(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        """Calls `method` between the root's two forward hooks."""
        self.pre_forward(self.root, None, args)
        args, kwargs = _cast(args, self.root.dtype), _cast(kwargs, self.root.dtype)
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

    # Backward

    def on_gradient(self) -> None:
        """A full weight has got a gradient, perhaps from a loss that passed no block's output."""
        self.awaits_gradient = False
        self.join_backward()

    def join_backward(self) -> None:
        self.recover()
        if self.backward.has_just_begun():
            self.backward.call_at_end(self.after_backward)
            self.current, self.in_flight = None, []
            self.current_forward: list[_Unit] | None = None  # the `ran` that backward is undoing
            self.to_reach: list[_Unit] = []  # those of its blocks that backward has yet to reach

    def pre_backward(self, ran: list[_Unit], position: int) -> None:
        self.join_backward()
        if ran is not self.current_forward:  # one loss may come from several forwards
            self.catch_up(0)
            self.current_forward, self.to_reach = ran, list(ran)
            self.root.unshard()
        self.catch_up(position)

    def catch_up(self, position: int) -> None:
        """Runs `_Hooks.pre_backward` for the block at `position`, and for any that were missed.

        If this rank's loss doesn't use a block's output, then the hook on that output never runs
        here. It may well run on other ranks, which then wait for us in that block's collectives.
        So we go through every block of the forward in reverse, and a hook only says how far to go.
        That is safe, because autograd runs the newest operation first. So by the time that it
        reaches one block, it has nothing left to do in any block that ran later.
        """
        while len(self.to_reach) > position:
            if self.current is self.to_reach[-1]:  # one block that ran twice in a row isn't done
                self.current = None
            super().pre_backward(self.to_reach, len(self.to_reach) - 1)
            self.to_reach.pop()

    def post_backward(self, unit: _Unit) -> None:
        # A backward may start below the model's output, as that of one chunk of a loss does. The
        # backward of the model itself is then still to come, and needs the root's full weights.
        is_needed_again = unit is self.root and self.current_forward is None
        if is_needed_again:
            self.reduce_scatter(unit)
        else:
            super().post_backward(unit)

    def reduce_scatter(self, unit: _Unit) -> None:
        self.unreduced.discard(unit)
        if not _trains(unit):
            return
        if self.sync:
            super().reduce_scatter(unit)
            return
        _finish(self.in_flight)  # so that no mean arrives after we have kept the local gradients
        self.unreduced.add(unit)
        for pair in unit.pairs:
            if pair.trains():
                pair.keep_local_gradient()

    def after_backward(self) -> None:
        self.catch_up(0)
        self.awaits_backward = False
        # Two kinds of block may have gradients though this backward never reached their hook: one
        # that only an earlier micro-batch ran, and one whose loss passed none of its outputs.
        for unit in self.blocks:
            if unit is not self.current:
                full_weights = [pair.weight.full for pair in unit.pairs if pair.trains()]
                if unit in self.unreduced or any(one.grad is not None for one in full_weights):
                    self.post_backward(unit)
                unit.reshard()
        super().after_backward()
        if self.current_forward is not None:
            self.ran = []

    def recover(self) -> None:
        """A backward that raises leaves full weights in the model, so `zero_grad` misses shards."""
        if self.backward.callback and not self.backward.is_running():  # it never reached its end
            self.backward.callback = None
            for pair in self.pairs:
                if pair.weight:
                    pair.weight.full.grad = pair.shard.grad = None
            self.reshard()

    # Between steps

    @torch.compiler.disable
    def before_step(self, optimizer: Optimizer) -> None:
        """The last chance to see that the optimizer would not get the gradients that it should."""
        updated = {one for group in optimizer.param_groups for one in group["params"]}
        pairs = [pair for pair in self.pairs if pair.trains() and pair.shard in updated]
        if not pairs:  # it is the optimizer of some other model
            return
        for unit in self.units:
            if unit in self.unreduced:  # even the last backward was under `no_sync`
                self.unreduced.remove(unit)
                _finish([unit.start_reduce_scatter()])
        for pair in pairs:
            pair.weight.gradient_watch.check(pair.shard.grad)
        # `backward(inputs=shards)` does nothing, as forward used the full weights and no shard.
        if self.awaits_gradient and all(pair.shard.grad is None for pair in pairs):
            raise RuntimeError(
                "no gradient has come since forward. Under stage 3, backward(inputs=...) gives "
                "none, so leave `inputs` out; or, if you meant to skip backward, skip the step too"
            )

    def before_state_dict(self, *_: Any) -> None:
        if current_thread() is main_thread():  # to another thread, a running backward looks failed
            self.recover()
        for pair in self.pairs:
            module, name = pair.places[0]
            pair.shard_watch.check(module._parameters[name])


def _trains(unit: _Unit) -> bool:
    return any(pair.trains() for pair in unit.pairs)


class _ParameterPair:
    """One weight of stage 3: its shard, its full weight, and where the model keeps it.

    `self.weight` has a `shard` too, but that is a view of the full weight, and loses its memory
    whenever the full weight does. `self.shard` is the one that lasts.
    """

    shard: Any

    def __init__(self, places: list[tuple[nn.Module, str]], mesh: DeviceMesh, tag: int) -> None:
        self.places = places  # a module and an attribute's name. A tied weight has several.
        self.mesh, self.tag = mesh, tag
        self.weight: Any = None  # a `_Weight`, from the first all-gather on
        self.version: int | None = None  # the shard's count of in-place changes, while unsharded
        self.is_output = False  # whether forward has returned this weight, so that it must stay
        self.on_gradient: Callable[[], None] = lambda: None
        self.shard_watch = _DataWatch()
        self.local_shard()  # which sets `self.shard`

    def local_shard(self) -> Tensor:
        # We look the shard up anew each time, as `load_state_dict(assign=True)` can replace it.
        module, name = self.places[0]
        self.shard = module._parameters[name]
        self.shard_watch.check(self.shard)
        self.shard_watch.watch(self.shard)
        return self.shard._local_tensor

    def make_full_weight(self, dtype: torch.dtype | None) -> _Weight:
        is_float = self.shard.is_floating_point()
        if dtype is None or not is_float:
            dtype = self.shard.dtype
        empty = torch.empty(self.shard.shape, dtype=dtype, device=self.shard.device)
        self.weight = _Weight(nn.Parameter(empty, requires_grad=is_float), self.mesh, self.tag)
        if is_float:
            self.weight.full.grad_dtype = self.shard.dtype  # gradients add up in full precision
            owner = weakref.proxy(self)  # Python can't collect a cycle through a tensor's hook
            self.weight.full.register_post_accumulate_grad_hook(lambda _: owner.on_gradient())
        return self.weight

    def put_full_in_model(self) -> None:
        self.weight.full.requires_grad = self.shard.requires_grad
        for module, name in self.places:
            module._parameters[name] = self.weight.full
            vars(module).pop(name, None)

    def put_shard_in_model(self) -> None:
        for module, name in self.places:
            if module._parameters[name] is self.weight.full:
                module._parameters[name] = self.shard
            vars(module).pop(name, None)

    def lend_full_as_attribute(self) -> None:
        """Lets a loss use the full `model.head.weight`, while `parameters()` finds the shard.

        Python looks for an attribute in `vars(module)` before torch looks among the parameters. We
        put a view there, and not the full weight itself, because an optimizer would refuse a view.
        """
        with torch.inference_mode(False), torch.enable_grad():
            for module, name in self.places:
                vars(module)[name] = self.weight.full.view_as(self.weight.full)

    # Autograd keeps a full weight from forward to backward, so we can't delete it. We shrink its
    # storage instead. To read it then could crash the process. So we also change its version, the
    # count of its in-place changes, and autograd would raise an error before it read anything.

    def allocate_full(self) -> None:
        memory = self.weight.bytes_by_rank
        if not self.is_output:
            memory.untyped_storage().resize_(memory.nbytes)
        self.version = self.shard._version
        _set_versions((self.weight.full,), (self.shard._version,))

    def free_full(self) -> None:
        version, self.version = self.version, None
        if self.weight.full._version != version:
            raise RuntimeError("a full weight was changed in place, so change model.parameters()")
        if not self.is_output:
            _set_versions((self.weight.full,), (self.weight.full._version + 1,))
            self.weight.bytes_by_rank.untyped_storage().resize_(0)

    def trains(self) -> bool:
        return self.weight is not None and self.shard.requires_grad

    @torch.no_grad()
    def take_local_gradient(self) -> Tensor | None:
        """This backward's local gradient, plus any that `keep_local_gradient` has kept."""
        if self.version not in (None, self.shard._version):
            raise RuntimeError("the weights have changed since forward, so run the model again")
        if self.shard._backward_hooks or self.shard._post_accumulate_grad_hooks:
            raise RuntimeError("stage 3 can't run a gradient hook, so change .grad after backward")
        local = self.weight.take_local_gradient()
        if self.shard.grad is not None and self.shard.grad.placements == (Partial("avg"),):
            kept, self.shard.grad = self.shard.grad.to_local(), None
            local = kept if local is None else local.add_(kept)
        return local

    def keep_local_gradient(self) -> None:
        """Under `no_sync`, the local gradient waits in the shard's `.grad`, for `zero_grad` to see.

        Its placement is Partial("avg"), which says that the true value is the ranks' mean.
        """
        local = self.take_local_gradient()
        if self.shard.grad is not None:
            local = self.weight.merge_into_local(self.shard.grad, local)
        if local is not None:
            self.shard.grad = DTensor.from_local(local, self.mesh, [Partial("avg")])


@torch.inference_mode(False)  # a tensor that is made in inference mode could never train
def _make_full_weights_and_bucket(unit: _Unit) -> _Bucket:
    """`apply_zero3` can't do this, as a model on the meta device has no real device yet."""
    return _Bucket([pair.make_full_weight(unit.dtype) for pair in unit.pairs])


def _replace_parameters_by_shards(model: nn.Module, units: dict[nn.Module, _Unit]) -> None:
    """A parameter goes to the unit that it is in. If it is in two blocks, it goes to the root."""
    places, users = defaultdict(list), defaultdict(set)
    unit_at: dict[str, _Unit] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        parent_path = path.rpartition(".")[0]
        unit_at[path] = units[module] if module in units else unit_at[parent_path]
        for name, param in module.named_parameters(recurse=False, remove_duplicate=False):
            places[param].append((module, name))
            users[param].add(unit_at[path])
    for tag, param in enumerate(places):
        unit = users[param].pop() if len(users[param]) == 1 else units[model]
        weight = _Weight(param.detach(), unit.mesh)
        shard = nn.Parameter(weight.as_dtensor(weight.shard.clone()), param.requires_grad)
        for module, name in places[param]:
            setattr(module, name, shard)
        unit.pairs.append(_ParameterPair(places[param], unit.mesh, tag))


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


def _cast_inputs_of(module: nn.Module, dtype: torch.dtype | None) -> None:
    @torch.compiler.disable
    def cast(_module: nn.Module, args: Any, kwargs: Any) -> Any:
        return _cast(args, dtype), _cast(kwargs, dtype)

    if dtype is not None:
        module.register_forward_pre_hook(cast, prepend=True, with_kwargs=True)


def _cast(inputs: Any, dtype: torch.dtype | None) -> Any:
    if dtype is None or all(t.dtype == dtype for t in _tensors_in(inputs) if t.is_floating_point()):
        return inputs  # as they are, since the module may add to a list among them
    return tree_map_only(Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, inputs)


# 4. Working with autograd. None of the functions of torch's that tell of backward is public.


class _BackwardWatch:
    """Knows whether a backward is running, and calls a function when it ends."""

    # A weak reference to our callback. If backward raises an error, autograd drops the callback
    # without calling it, and so we know that that backward is over too.
    callback: weakref.ref | None = None
    is_ending = False  # whether that function is running

    def is_running(self) -> bool:
        # An accelerator's backward has its own thread, which may drop the callback a little late.
        is_in_autograd = torch._C._current_graph_task_id() != -1
        return is_in_autograd and self.callback is not None and self.callback() is not None

    def has_just_begun(self) -> bool:
        """Asked from a hook in backward. It is true until `call_at_end` has been called."""
        return not self.is_running() and not self.is_ending

    def call_at_end(self, function: Callable[[], None]) -> None:
        def at_end() -> None:
            # Reentrant recompute runs a backward inside an operation of the real one. If that is
            # the one that has ended, we start again after the operation, in the real backward.
            operation = torch._C._current_autograd_node()
            if operation is None:
                self.callback, self.is_ending = None, True
                try:
                    function()
                finally:
                    self.is_ending = False
                return

            def after_operation(*_: Any) -> None:
                handle.remove()
                self.call_at_end(function)

            handle = operation.register_hook(after_operation)
            self.callback = weakref.ref(after_operation)

        self.callback = weakref.ref(at_end)
        torch.autograd.Variable._execution_engine.queue_callback(at_end)


@contextmanager
def _without_sync(owner: _Reducer | _HooksForAnyLoop) -> Iterator[None]:
    before, owner.sync = owner.sync, False
    try:
        yield
    finally:
        owner.sync = before


def _register_gradient_hooks(param: Tensor, before: Any, after: Any) -> None:
    """Has autograd call two methods of a reducer, before and after it adds to `param.grad`.

    The hooks must not keep the reducer alive, and they are removed when it is gone. If a loop makes
    a second optimizer for the same parameter, only the newer one's hooks act.
    """
    if not param.is_floating_point():
        return
    reducer = before.__self__
    weak_before: Any = weakref.WeakMethod(before)
    weak_after: Any = weakref.WeakMethod(after)
    owners, me = vars(param).setdefault("_zero_owners", []), id(reducer)
    owners.append(me)

    def before_hook(_gradient: Tensor) -> None:
        if owners[-1] == me:
            weak_before()()

    def after_hook(param: Tensor) -> None:
        if owners[-1] == me:
            weak_after()(param)

    # torch won't hook a frozen parameter, but the loop may unfreeze it later.
    required, param.requires_grad = param.requires_grad, True
    handles = [
        param.register_hook(before_hook),
        param.register_post_accumulate_grad_hook(after_hook),
    ]
    param.requires_grad = required
    for handle in handles:
        weakref.finalize(reducer, handle.remove)
    weakref.finalize(reducer, owners.remove, me)


def _call_before_any_optimizer_step(method: Callable[[Optimizer], None]) -> None:
    """Stage 3 never meets its optimizer, so it hooks them all. The hook keeps no model alive."""
    weak = weakref.WeakMethod(method)

    def hook(optimizer: Optimizer, *_: Any) -> None:
        if alive := weak():
            alive(optimizer)

    register_optimizer_step_pre_hook(hook)


def _call_before_backward_of(output: Any, hook: Callable[[], None]) -> None:
    # Changing a view in place removes its operation from the graph, but not that of its base.
    tensors = _tensors_in(output)
    for tensor in tensors + [one._base for one in tensors if one._base is not None]:
        if tensor.grad_fn is not None:
            tensor.grad_fn.register_prehook(lambda _gradients: hook())


def _tensors_in(value: Any) -> list[Tensor]:
    """The tensors in any nest of mappings, dataclasses, lists and tuples."""
    if isinstance(value, Mapping):
        value = list(value.values())
    elif is_dataclass(value):
        value = [getattr(value, field.name, None) for field in fields(value)]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


# 5. Starting from rank 0's values, and guards


def _all_ranks() -> dist.ProcessGroup:
    return dist.distributed_c10d._get_default_group()


def _start_from_rank_0(model: nn.Module, group: dist.ProcessGroup | None, device_type: str) -> None:
    buffers = [one for one in model.buffers() if one.device.type == device_type]
    _copy_from_rank_0([*model.parameters(), *buffers], group)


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


def _check_stage(stage: int) -> None:
    if stage not in (1, 2):
        raise ValueError(f"stage must be 1 or 2, not {stage}; for stage 3, use apply_zero3")


def _check_can_update_shards(outer: ZeroOptimizer, new_groups: list[dict[str, Any]]) -> None:
    _check_no_shared_memory({one for group in outer.param_groups for one in group["params"]})
    for group in new_groups:
        _check_elementwise(outer._make_inner, group)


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


def _check_can_shard(model: nn.Module, blocks: list[nn.Module], device_type: str) -> None:
    for block in blocks:
        if not isinstance(block, nn.Module) or type(block) in (nn.ModuleList, nn.ModuleDict):
            raise ValueError("blocks must be modules that forward calls, so pass [*model.layers]")
    if set(blocks) & {inner for block in blocks for inner in list(block.modules())[1:]}:
        raise ValueError("one block is inside another, so list only the outer one")
    if device_type == "meta":
        raise ValueError("the model is on the meta device, so give device_type")
    _check_no_shared_memory(model.parameters())


def _check_in_step(tags_match: Tensor) -> None:
    # Unlike an `if`, this doesn't make the host wait for a GPU. Ascend lacks it, so there we wait.
    message = "the ranks are out of step: their backwards or their blocks differ"
    torch._assert_async(tags_match if tags_match.is_cuda else tags_match.cpu(), message)


# 6. A faster form of the two collectives, for gloo


def _choose_collectives(weights: list[_Weight]) -> _Collectives:
    group, device = weights[0].mesh.get_group(), weights[0].full.device
    is_on_gloo = f"{device.type}:gloo" in dist.get_backend_config(group)
    if is_on_gloo and group.size() > 1:
        return _CollectivesOnGloo(group)
    return _Collectives(group)


class _CollectivesOnGloo(_Collectives):
    """The same two collectives, each as one all-to-all with the other ranks.

    gloo's own reduce-scatter is a whole all-reduce inside, and so sends twice the bytes. Its own
    all-gather copies everything twice. Its all-to-all does neither.
    """

    def start_all_gather(self, pieces: Tensor) -> Callable[[], Any]:
        arriving = self.other_ranks_pieces(pieces)
        copies_of_own = pieces[self.rank].expand_as(arriving)
        work = self.start_all_to_all("all-gather", copies_of_own, arriving)

        def wait() -> None:
            work.wait()
            # If `arriving` is a view of `pieces`, these two copies do nothing.
            pieces[: self.rank].copy_(arriving[: self.rank])
            pieces[self.rank + 1 :].copy_(arriving[self.rank :])

        return wait

    def start_reduce_scatter(self, pieces: Tensor) -> Callable[[], Any]:
        arriving = torch.empty_like(pieces[1:])
        work = self.start_all_to_all("reduce-scatter", self.other_ranks_pieces(pieces), arriving)

        def wait() -> None:
            work.wait()
            for piece in arriving:
                pieces[self.rank].add_(piece)
            arriving.untyped_storage().resize_(0)  # the next tensor can then reuse this memory

        return wait

    def other_ranks_pieces(self, pieces: Tensor) -> Tensor:
        """For the first and the last rank, those lie side by side, and so need no copy."""
        before, after = pieces[: self.rank], pieces[self.rank + 1 :]
        if len(before) == 0:
            return after
        if len(after) == 0:
            return before
        return torch.cat([before, after])

    def start_all_to_all(self, kind: str, leaving: Tensor, arriving: Tensor) -> Any:
        """Sends one piece to each other rank, and receives one from each."""
        counts = [0 if rank == self.rank else 1 for rank in range(self.ranks)]
        with torch.profiler.record_function(f"{kind} as all-to-all"):  # its name in traces
            return dist.all_to_all_single(
                arriving, leaving.contiguous(), counts, counts, group=self.group, async_op=True
            )
