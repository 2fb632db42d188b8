"""Lesson 6. ZeRO stage 1: shard the optimizer's state.

    torchrun --nproc-per-node 4 lessons/06_zero1.py

Under DDP, all N ranks keep the same Adam state and compute the same update. The Zero Redundancy
Optimizer, ZeRO, removes such copies in three stages (Rajbhandari et al. 2019, arXiv:1910.02054). In
the first, a rank updates just 1/N of the rows of each weight matrix: its shard. It then needs
Adam's state for its shards only. Each # is a quarter that the rank holds:

                    rank 0   rank 1   rank 2   rank 3    bytes per parameter
    weights         ####     ####     ####     ####      4
    gradients       ####     ####     ####     ####      4
    Adam's state    #---     -#--     --#-     ---#      8/N

An all-reduce is a reduce-scatter and then an all-gather (lesson 1). We put the update between them:

    all micro-batches  ->  reduce-scatter gradients  ->  update shards  ->  all-gather weights

A rank holds 8 + 8/N bytes per parameter, where DDP holds 16.
It sends, for each weight, one reduce-scatter and one all-gather in each step: as much as DDP.
Assumes that N divides each weight's rows, that every weight is used, and that no token is padding.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import common, meters
from torch import nn

rank, N = common.start()
common.require(common.WIDTH % N == 0, "N must divide the 24 rows of the shortest weight")
model = common.make_model()
# A shard is a view of this rank's rows, so updating it updates those rows of the full weight.
shards = {weight: weight.data.chunk(N)[rank] for weight in model.parameters()}
optimizer = torch.optim.Adam(shards.values())  # Adam updates any tensor that we give a .grad


def reduce_scatter_gradient(weight: nn.Parameter) -> None:
    """Trades this rank's full gradient for its shard of the mean gradient over the ranks."""
    assert weight.grad is not None
    shard = shards[weight]
    mean = torch.empty_like(shard)
    dist.reduce_scatter(mean, list(weight.grad.chunk(N)), dist.ReduceOp.AVG)
    shard.grad = mean
    weight.grad = None  # frees the full gradient


def all_gather_weight(weight: nn.Parameter) -> None:
    """Fills the full weight from every rank's shard. `.data` hides the write from autograd."""
    dist.all_gather(list(weight.data.chunk(N)), shards[weight])


meter = meters.Meter(model, optimizer)
for step in meter.steps():
    optimizer.zero_grad()
    inputs, labels = (tensor.chunk(N)[rank] for tensor in common.batch(step))
    for x, y in zip(inputs.chunk(2), labels.chunk(2), strict=True):  # two micro-batches
        loss = F.cross_entropy(model(x), y)
        (loss / 2).backward()  # with no padding, the mean of two means is right
    for weight in model.parameters():
        reduce_scatter_gradient(weight)
    optimizer.step()
    for weight in model.parameters():
        all_gather_weight(weight)

meter.check_held("8 + 8/N", 8 + 8 / N)
meter.check_sent({"reduce-scatter": 1, "all-gather": 1})
meter.check_flops("6/N", 6 / N)
expected = [full.chunk(N)[rank] for full in common.one_process(common.make_model())]
common.check("gradient shards", common.gradients(shards.values()), expected)
common.finish()

# The real version: `zero.ZeroOptimizer` with stage=1. It sends many tensors in one collective,
# overlaps that with backward, and copes with uneven rows, unused weights and state dicts.
#
# Try: replace `all_gather_weight(weight)` with `pass`. Each rank then sees only its own rows
# change, so the copies of the model drift apart, and the check fails.
