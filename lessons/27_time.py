"""Lesson 27. Time: how long a step takes, and when its communication hides. Needs lessons 3 and 8.

    torchrun --nproc-per-node 4 lessons/27_time.py

A matmul takes its FLOPs / the device's FLOP/s. A collective takes a latency + its bytes / the
link's bandwidth. The device and the link can work at once, and then only the slower one counts.
As in lesson 2, we slow both down until a clock can show it.

Our model has 4 layers of one matrix each. For one layer, forward (F) takes f seconds, backward (B)
2f, an all-gather (G) or a reduce-scatter (S) g, and an all-reduce (A) a, which is about 2g. Think
of each column as waiting for the one before:

    DDP, overlapped     device  F1 F2 F3 F4 | B4 | B3 | B2 | B1 |
                        link                |    | A4 | A3 | A2 | A1

    ZeRO-3, overlapped  device     | F1 | F2 | F3 | F4 |    | B4 | B3    | B2    | B1 |
                        link    G1 | G2 | G3 | G4 |    | G4 | G3 | S4 G2 | S3 G1 | S2 | S1

So we add up the slower row of each column. With no overlap, we add up everything. The output
gives each step's measured time, and then its time on an ideal clock, which counts only our delays.
Model FLOPs utilization (MFU) is the model's own FLOPs in a step, over what the device could have
done in that time (Chowdhery et al. 2022, "PaLM", arXiv:2204.02311). Here, only waiting lowers it.
Assumes equal layers, and that sending doesn't slow the computation.
"""

from collections.abc import Iterator

import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import clocks, common
from torch import Tensor

rank, N = common.start()
common.require(common.WIDTH % N == 0 and N > 1, "N must be above 1, and divide a weight's 24 rows")
FLOPS, BANDWIDTH, LATENCY = 2.4e6, 75e3, 0.002  # in FLOP/s, bytes/s and seconds
P = common.WIDTH**2  # the parameters in a layer


def unshard(shards: list[Tensor], prefetch: bool) -> Iterator[Tensor]:
    """Yields each full weight in turn. With `prefetch`, the next one is on its way by then."""
    started = {}  # the all-gathers in flight, each with its full weight
    for i in range(len(shards)):
        wanted = (i, i + 1) if prefetch else (i,)
        for j in wanted:
            if j < len(shards) and j not in started:
                full = torch.empty(common.WIDTH, common.WIDTH)
                started[j] = dist.all_gather(list(full.chunk(N)), shards[j], async_op=True), full
        work, full = started.pop(i)
        work.wait()
        yield full


def forward_backward(held: list[Tensor], x: Tensor, y: Tensor, zero3: bool, overlap: bool) -> None:
    """Sets each `.grad` in `held`: full weights, or else shards. We do backward by hand."""
    inputs, in_flight = [], []
    weights = unshard(held, overlap) if zero3 else held
    for weight in weights:
        inputs.append(x)
        x = x @ weight.T  # 2 FLOPs for each parameter and token
    dx = (x.softmax(1) - F.one_hot(y, common.WIDTH)) / len(y)  # the gradient of the cross-entropy
    backwards = held[::-1]
    weights = unshard(backwards, overlap) if zero3 else backwards
    for mine, weight in zip(backwards, weights, strict=True):
        gradient, dx = dx.T @ inputs.pop() / N, dx @ weight  # 4 more. With / N, a sum is the mean.
        if zero3:
            mine.grad = torch.empty_like(mine)
            in_flight.append(dist.reduce_scatter(mine.grad, list(gradient.chunk(N)), async_op=True))
        else:
            mine.grad = gradient
            in_flight.append(dist.all_reduce(mine.grad, async_op=True))
        if not overlap:
            in_flight.pop().wait()
    for work in in_flight:
        work.wait()


def predict(tokens: int, zero3: bool, overlap: bool) -> float:
    sent = 4 * P * (N - 1) / N  # in a G or an S: 4 bytes a parameter, for all rows but a rank's own
    f, g, a = 2 * P * tokens / FLOPS, LATENCY + sent / BANDWIDTH, LATENCY + 2 * sent / BANDWIDTH
    if not overlap:
        return 4 * (f + 2 * f + (g + g + g if zero3 else a))
    if not zero3:  # from here on, the terms are the picture's columns, from left to right
        return 4 * f + 2 * f + 3 * max(2 * f, a) + a
    forward = g + 3 * max(f, g) + f
    return forward + g + max(2 * f, g) + 2 * max(2 * f, 2 * g) + max(2 * f, g) + g


got, expected = [], []
reference = common.one_process(common.make_layers())
cluster = clocks.SlowCluster(FLOPS, BANDWIDTH, LATENCY)
for copies in (1, 4):  # copies of a rank's tokens take longer, and have the same mean gradient
    tokens = copies * common.TOKENS // N
    for name, zero3 in (("DDP", False), ("ZeRO-3", True)):
        for how, overlap in (("plain", False), ("overlapped", True)):
            rows = slice(rank * common.WIDTH // N, (rank + 1) * common.WIDTH // N)
            rows = rows if zero3 else slice(None)
            held = [weight.data[rows].clone() for weight in common.make_layers().parameters()]
            optimizer = torch.optim.Adam(held)
            for step in cluster.steps():
                x, y = (torch.cat([one.chunk(N)[rank]] * copies) for one in common.batch(step))
                forward_backward(held, x, y, zero3, overlap)
                optimizer.step()
            cluster.check_time(f"{tokens} tokens, {name}, {how}", predict(tokens, zero3, overlap))
            got += common.gradients(held)
            expected += [gradient[rows] for gradient in reference]

# If f >= g, every collective that shares a column with a matmul hides. The others never do: they
# are DDP's A1, and ZeRO-3's first G1, its G4 between the passes, and its S1. Without the latency, P
# cancels: the model's size doesn't matter, only the tokens in one rank's micro-batch.
enough = 2 * (N - 1) / N * FLOPS / BANDWIDTH
common.say(f"communication hides if tokens >= 2 (N-1)/N x FLOPS / BANDWIDTH = {enough:.0f}")
common.check("gradients", got, expected)
common.finish()

# The real version: `cost.estimate`. An H100 that reaches 500e12 FLOP/s, with fp32 gradients and a
# network of 250e9 bytes/s, needs about 2 x 500e12 / 250e9 = 4,000 tokens. That is a whole node's
# network, and we don't divide it by the node's 8 ranks, as they share what arrives over NVLink.
#
# Try: replace `(i, i + 1) if prefetch else (i,)` with `(i,)`. The gradients stay right, but each
# layer waits for its own all-gather, so the step is slower than predicted.
