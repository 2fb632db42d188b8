"""Lesson 7. ZeRO stage 2: shard the gradients too.

    torchrun --nproc-per-node 4 lessons/07_zero2.py
    diff lessons/06_zero1.py lessons/07_zero2.py

In stage 1, a rank keeps every full gradient until backward is over, and then needs only a shard of
each. Stage 2 reduce-scatters a gradient from a hook, as soon as backward has made it. Each full
gradient then lives for only a moment (Rajbhandari et al. 2019, arXiv:1910.02054).

                    rank 0   rank 1   rank 2   rank 3    bytes per parameter
    weights         ####     ####     ####     ####      4
    gradients       #---     -#--     --#-     ---#      4/N
    Adam's state    #---     -#--     --#-     ---#      8/N

There is a price. No full gradient is left to accumulate in, so every micro-batch must
reduce-scatter its own gradients, and those add up in the shard.

A rank holds 4 + 12/N bytes per parameter. (If you read the paper, you will find other formulas,
because it trains in 16 bits. Lesson 23 derives those.)
It sends as much as DDP if a step has one micro-batch. Each extra one adds half an all-reduce.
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
    shard.grad = mean if shard.grad is None else shard.grad + mean  # micro-batches add up
    weight.grad = None  # frees the full gradient


def all_gather_weight(weight: nn.Parameter) -> None:
    """Fills the full weight from every rank's shard. `.data` hides the write from autograd."""
    dist.all_gather(list(weight.data.chunk(N)), shards[weight])


for weight in model.parameters():
    weight.register_post_accumulate_grad_hook(reduce_scatter_gradient)

meter = meters.Meter(model, optimizer)
for step in meter.steps():
    optimizer.zero_grad()
    inputs, labels = (tensor.chunk(N)[rank] for tensor in common.batch(step))
    for x, y in zip(inputs.chunk(2), labels.chunk(2), strict=True):  # two micro-batches
        loss = F.cross_entropy(model(x), y)
        (loss / 2).backward()  # with no padding, the mean of two means is right
    optimizer.step()
    for weight in model.parameters():
        all_gather_weight(weight)

meter.check_held("4 + 12/N", 4 + 12 / N, peak=("4 + 12/N + one full gradient", 4.5 + 12 / N))
meter.check_sent({"reduce-scatter": 2, "all-gather": 1})
meter.check_flops("6/N", 6 / N)
expected = [full.chunk(N)[rank] for full in common.one_process(common.make_model())]
common.check("gradient shards", common.gradients(shards.values()), expected)
common.finish()

# The real version: `zero.ZeroOptimizer` with stage=2. Its hook starts a bucket's reduce-scatter,
# and then waits only for the bucket before, so one is in flight while backward goes on. And the
# ranks send in the same order even if their gradients are ready in different orders.
#
# Try: replace `shard.grad + mean` with `mean`. Only the last micro-batch then counts, and the check
# fails.
