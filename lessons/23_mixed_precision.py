"""Lesson 23. Mixed precision: compute in 16 bits, but add up in 32. After lesson 6.

    torchrun --nproc-per-node 4 lessons/23_mixed_precision.py

A GPU's matmuls are far faster in 16 bits than in fp32's 32. But 16 bits lose things in three ways.
The master copy and the loss scale were devised for fp16 (Micikevicius et al. 2017,
arXiv:1710.03740), and bf16 came later (Kalamkar et al. 2019, arXiv:1905.12322):

    bf16 has 8 significant bits    1 + 0.001 is 1    so update an fp32 "master" copy of each weight
                                   256 + 1 is 256    so sum the ranks' gradients in fp32
    fp16 has 11, but less range    1e-8 is 0         so multiply the loss by a large "loss scale"

The gradients are divided by the scale again, in fp32. If the scale is too large, a gradient
overflows to inf, and we halve the scale and try again. After the reduce-scatter, that inf may be in
just one rank's shard, so the ranks must vote. bf16 has fp32's range, and needs no scale.

We add all this to lesson 6, with one micro-batch. It then counts its bytes as the ZeRO paper does:

                                  weight   gradient   master   Adam    stage 1      stage 2
    the other lessons, in fp32    4        4          -        8       8 + 8/N      4 + 12/N
    the paper, in 16 bits         2        2          4        8       4 + 12/N     2 + 14/N

Unsharded, both hold 16. But the master copy is sharded with Adam, so a stage's formula differs.

A rank holds 4 + 12/N bytes per parameter, until it trades its gradients for their fp32 shards.
It sends gradients in 32 bits and weights in 16, and one vote for each try.
Assumes that N divides each weight's rows, and that only the scale can make a gradient infinite.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import common, meters
from torch import Tensor

rank, N = common.start()
common.require(N > 1 and common.WIDTH % N == 0, "N must be over 1, and divide 24 rows")
expected = [full.chunk(N)[rank] for full in common.one_process(common.make_model())]

meters.expect("1 + 0.001 in bf16", (torch.tensor(1.0).bfloat16() + 0.001).item(), "1", 1)
total = torch.tensor({0: 256.0, 1: 1.0}.get(rank, 0.0)).bfloat16()
dist.all_reduce(total)
meters.expect("rank 0's 256 + rank 1's 1 in bf16", total.item(), "256", 256)
meters.expect("1e-8 in fp16", torch.tensor(1e-8).half().item(), "0", 0)


def compute_gradients(inputs: Tensor, labels: Tensor) -> bool:
    """Gives each master shard its gradient. Returns whether all of those are finite."""
    optimizer.zero_grad()
    logits = model(inputs.to(dtype))
    (F.cross_entropy(logits.float(), labels) * scale).backward()
    overflowed = torch.tensor(0)
    for weight, master in masters.items():
        assert weight.grad is not None
        mean = torch.empty_like(master)
        dist.reduce_scatter(mean, list(weight.grad.float().chunk(N)), dist.ReduceOp.AVG)
        master.grad, weight.grad = mean / scale, None
        overflowed += ~mean.isfinite().all()
    dist.all_reduce(overflowed)  # the vote: if any rank has overflowed, all try again
    return bool(overflowed == 0)


# As this first scale is halved, it passes 700,000, at which only two ranks of four overflow.
for dtype, first_scale in [(torch.bfloat16, 1), (torch.float16, 5_600_000)]:
    model = common.make_model()
    masters = {weight: weight.data.chunk(N)[rank].clone() for weight in model.parameters()}
    model.to(dtype)  # the same parameters, now in 16 bits
    optimizer = torch.optim.Adam(masters.values())
    meter, scale = meters.Meter(model, optimizer), first_scale
    for step in meter.steps():
        inputs, labels = (tensor.chunk(N)[rank] for tensor in common.batch(step))
        tries = 1
        while not compute_gradients(inputs, labels):
            scale, tries = scale // 2, tries + 1
            assert scale > 0, "the gradient is not finite at any scale"
        optimizer.step()
        for weight, master in masters.items():
            dist.all_gather(list(weight.data.chunk(N)), master.to(dtype))

    common.say(f"\n{dtype}")
    if dtype == torch.float16:
        meters.expect_at_most("the loss scale, after its overflows", scale, "", first_scale / 2)
        survivor = torch.tensor(1e-8 * scale).half().item() / scale
        meters.expect_at_least("1e-8 in fp16, under that scale", survivor, "", 0.99e-8)
    finer = torch.cat([(master != master.to(dtype)).flatten() for master in masters.values()])
    share = finer.float().mean().item()
    meters.expect_at_least("the share of master weights that 16 bits can't hold", share, "", 0.9)
    meter.check_held("4 + 12/N", 4 + 12 / N)  # its "weights" include the master shards
    meter.check_sent({"reduce-scatter": tries, "all-gather": 0.5})  # 16 bits are half a model
    meters.expect("votes", meter.scalars, "tries in the last step", tries)
    meter.check_flops("6/N for each try", 6 / N * tries)
    rounding = 4 * torch.finfo(dtype).eps  # the reference is in fp32, so we allow a few roundings
    common.check("gradient shards", common.gradients(masters.values()), expected, rounding)
common.finish()

# The real version: the `dtype` of `parallel.apply_fsdp2`, whose fp32 shards are the master copy.
# `accumulate.train_step` doesn't try a batch again, but skips its update if it overflows. Its
# `accumulate.LossScale` then halves, and doubles again after a while.
#
# Try: replace `dist.all_reduce(overflowed)` with `pass`. Some ranks then try again while the others
# go on to the update. Their collectives no longer match, and the lesson fails.
