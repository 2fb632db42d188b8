"""Lesson 16. Tensor parallelism: split the matmuls themselves.

    torchrun --nproc-per-node 4 lessons/16_tensor.py

Under ZeRO, every rank needs its own tokens, and a block's full weights to run them. When a block is
too large or tokens too few, let all ranks take the same tokens, and each do 1/N of the arithmetic.

A block adds gelu(x @ up) @ down to x. We split `up` by columns and `down` by rows. A rank's columns
of `up` make just the hidden features that its rows of `down` use, so nothing is sent between those
two matmuls (Shoeybi et al. 2019, "Megatron-LM", arXiv:1909.08053). In the paper's notation:

               +--  rank 0:  gelu(x @ left half of up)  @ top half of down     --+
    x --- f ---+                                                                 +--- g
               +--  rank 1:  gelu(x @ right half of up) @ bottom half of down  --+

In forward, f does nothing, and g sums the ranks' partial outputs. In backward, g does nothing, and
f sums the ranks' partial gradients of x, since every branch used x.

A rank holds 16/N bytes per parameter, 1/N of the hidden features, and all of x.
It sends no weights, but waits on an all-reduce in each f and g, so it needs fast links.
Assumes that N divides the hidden features, no dropout, and no bias (g would add N copies of it).
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import common, meters
from torch import Tensor

rank, N = common.start()
common.require(48 % N == 0, "N must divide the 48 hidden features")


def sum_over_ranks(partial: Tensor) -> Tensor:
    total = partial.clone()  # an all-reduce works in place, and autograd may still need `partial`
    dist.all_reduce(total)
    return total


class f(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x  # every rank has it already

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return sum_over_ranks(gradient)


class g(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, partial: Tensor) -> Tensor:
        return sum_over_ranks(partial)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient  # after g, all ranks compute the same loss, so each has the full gradient


def my_shards(weights: list[Tensor]) -> list[Tensor]:
    """From the model's [up, down, up, down, ...], this rank's columns, rows, columns, rows, ..."""
    return [w.chunk(N, dim=1 if i % 2 == 0 else 0)[rank] for i, w in enumerate(weights)]


full = [weight.data for weight in common.make_model().parameters()]
shards = torch.nn.ParameterList(shard.clone() for shard in my_shards(full))
del full
optimizer = torch.optim.Adam(shards)
meter = meters.Meter(shards, optimizer)
for step in meter.steps():
    x, labels = common.batch(step)  # the whole batch, on every rank
    optimizer.zero_grad()
    for up, down in zip(shards[0::2], shards[1::2], strict=True):
        hidden = F.gelu(f.apply(x) @ up)  # column-parallel: [96, 24] @ [24, 48/N]
        x = x + g.apply(hidden @ down)  # row-parallel: [96, 48/N] @ [48/N, 24]
    F.cross_entropy(x, labels).backward()
    optimizer.step()  # no averaging: each shard has one owner, which saw every token

meter.check_held("16/N", 16 / N)
meters.expect("bytes of hidden features", meter.peak["hidden"], "4 * 96 * 48/N * 4", 73728 / N)
# Each block has a g and an f. But the first f is silent, as the batch needs no gradient.
meter.check_sent({"all-reduce": ("7 * x * 2 (N-1)/N", 14 * x.nbytes * (N - 1) / N)})
meter.check_flops("6/N", 6 / N)
expected = my_shards(common.one_process(common.make_model()))
common.check("gradient shards", common.gradients(shards), expected)
common.finish()

# The real version: `model_parallel.apply_tp`. It also splits attention, as lesson 17 shows. Mind
# that nn.Linear stores its weight transposed, so our columns are its rows.
#
# Try: replace `f.apply(x)` with `x`. Forward is unchanged, but earlier blocks get only this rank's
# part of their gradient, and the check fails.
