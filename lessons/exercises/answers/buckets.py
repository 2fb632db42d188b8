"""Lesson 3 overlaps its all-reduces with backward, but has one for each weight. Lesson 4 has just
one, which overlaps with nothing. Get the best of both, as torch's DDP does.

Write `on_gradient` and `after_backward`. Backward calls the first for each weight, as soon as its
`.grad` is ready. When the second returns, every `.grad` must be the mean over the ranks. Use only
all-reduces, as few as you can. Each may have at most `bucket_bytes`, a global that the loop sets.
Each but the last must be in flight while backward goes on. The 8 weights are equally large. The two
lists are yours, to use as you like.
"""

import math
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import common, meters
from torch import Tensor

rank, N = common.start()
waiting: list[Any] = []
in_flight: list[Any] = []


def on_gradient(weight: Tensor) -> None:
    waiting.append(weight.grad)
    has_room = (len(waiting) + 1) * weight.nbytes <= bucket_bytes
    is_last = len(waiting) + sum(len(gradients) for _, _, gradients in in_flight) == 8
    if is_last or not has_room:
        bucket = torch.cat([gradient.flatten() for gradient in waiting])
        work = dist.all_reduce(bucket, dist.ReduceOp.AVG, async_op=True)
        in_flight.append((work, bucket, waiting.copy()))
        waiting.clear()


def after_backward() -> None:
    while in_flight:
        work, bucket, gradients = in_flight.pop()
        work.wait()
        for gradient, mean in zip(gradients, bucket.chunk(len(gradients)), strict=True):
            gradient.copy_(mean.view_as(gradient))


for bucket_bytes in (14_000, 10_000, 25_000):  # a weight has 4,608
    model = common.make_model()
    optimizer = torch.optim.Adam(model.parameters())
    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(on_gradient)
    meter = meters.Meter(model, optimizer)
    for step in meter.steps():
        inputs, labels = (tensor.chunk(N)[rank] for tensor in common.batch(step))
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
        after_backward()
        optimizer.step()

    common.say(f"\nbuckets of {bucket_bytes:,} bytes")
    sizes, fewest = meter.sizes("all-reduce"), math.ceil(8 / (bucket_bytes // 4608))
    meter.check_sent({"all-reduce": 1})
    meters.expect_at_most("all-reduces", len(sizes), "", fewest)
    meters.expect_at_most("bytes in the largest", max(sizes, default=0), "", bucket_bytes)
    meters.expect_at_least("all-reduces that overlap a matmul", meter.overlapped, "", fewest - 1)
    meters.expect("all-reduces not waited for at the update", meter.in_flight_at_update, "0", 0)
    expected = common.one_process(common.make_model())
    common.check("gradients", common.gradients(model.parameters()), expected)
common.finish()
