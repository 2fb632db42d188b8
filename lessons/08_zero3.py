"""Lesson 8. ZeRO stage 3, or fully sharded data parallel (FSDP): shard the weights too.

    torchrun --nproc-per-node 4 lessons/08_zero3.py
    diff lessons/07_zero2.py lessons/08_zero3.py

In stage 2, the full weights must still fit on every rank, though only one block runs at a time. In
stage 3, a rank keeps only shards, and a block's weights are full only while it runs. To "unshard"
is to all-gather them. To "reshard" is just to free them again (arXiv:1910.02054 and 2304.11277).

                 before each block              after it
    forward      unshard (pre-forward hook)     reshard (forward hook)
    backward     unshard (hook on its output)   reduce-scatter, reshard (hook on each weight)

No all-gather follows the update now, because the next forward all-gathers the new weights anyway.

A rank holds 16/N bytes per parameter, and for a moment one block's full weights and gradients.
It sends two all-gathers and a reduce-scatter in every micro-batch. Those are three halves of an
all-reduce, so one micro-batch sends 1.5 times what DDP sends in a whole step.
Assumes that N divides each weight's rows, that every weight is used, that no token is padding, and
that each block runs once in a forward and returns one tensor.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import common, meters
from torch import Tensor, nn

rank, N = common.start()
common.require(common.WIDTH % N == 0, "N must divide the 24 rows of the shortest weight")
model = common.make_model()
# A shard is now a copy of this rank's rows, since the full weight's memory will come and go.
shards = {weight: weight.data.chunk(N)[rank].clone() for weight in model.parameters()}
optimizer = torch.optim.Adam(shards.values())  # Adam updates any tensor that we give a .grad


def reduce_scatter_gradient(weight: nn.Parameter) -> None:
    """Trades this rank's full gradient for its shard of the mean gradient over the ranks."""
    assert weight.grad is not None
    shard = shards[weight]
    mean = torch.empty_like(shard)
    dist.reduce_scatter(mean, list(weight.grad.chunk(N)), dist.ReduceOp.AVG)
    shard.grad = mean if shard.grad is None else shard.grad + mean  # micro-batches add up
    weight.grad = None  # frees the full gradient
    reshard(weight)  # backward has finished with this weight


# Autograd keeps each weight tensor from forward to backward, so we can't just delete it. But a
# tensor is a shape and a storage, which has the bytes. We keep the shape and resize the storage.
def unshard(block: nn.Module) -> None:
    for weight in block.parameters():
        weight.untyped_storage().resize_(weight.numel() * weight.element_size())
        dist.all_gather(list(weight.data.chunk(N)), shards[weight])


def reshard(weight: nn.Parameter) -> None:
    weight.untyped_storage().resize_(0)


def after_forward(block: nn.Module, inputs: object, output: Tensor) -> None:
    for weight in block.parameters():
        reshard(weight)
    # The output's gradient arrives just before the block's own backward begins.
    output.register_hook(lambda gradient: unshard(block))


for block in model:
    block.register_forward_pre_hook(lambda block, inputs: unshard(block))
    block.register_forward_hook(after_forward)
for weight in model.parameters():
    weight.register_post_accumulate_grad_hook(reduce_scatter_gradient)
    reshard(weight)

meter = meters.Meter(model, optimizer)
for step in meter.steps():
    optimizer.zero_grad()
    inputs, labels = (tensor.chunk(N)[rank] for tensor in common.batch(step))
    for x, y in zip(inputs.chunk(2), labels.chunk(2), strict=True):  # two micro-batches
        loss = F.cross_entropy(model(x), y)
        (loss / 2).backward()  # with no padding, the mean of two means is right
    optimizer.step()

meter.check_held("16/N", 16 / N, peak=("16/N + a block and its gradients", 16 / N + 2))
meter.check_sent({"reduce-scatter": 2, "all-gather": 4})
meter.check_flops("6/N", 6 / N)
expected = [full.chunk(N)[rank] for full in common.one_process(common.make_model())]
common.check("gradient shards", common.gradients(shards.values()), expected)
common.finish()

# The real version: `zero.apply_zero3`, or torch's own in `parallel.apply_fsdp2`. Both can start
# from a model that no rank ever holds in full. Both can also all-gather the next block while this
# one runs, though in forward, torch's does so only if asked. Lesson 13 uses torch's.
#
# Try: replace `Adam(shards.values())` with `Adam(model.parameters())`. The full weights keep no
# gradient, so the optimizer updates nothing and raises no error. The check fails.
