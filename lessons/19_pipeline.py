"""Lesson 19. Pipeline parallelism: give each rank some of the blocks.

    torchrun --nproc-per-node 4 lessons/19_pipeline.py

When links are too slow to send weights, give each rank some consecutive blocks: a pipeline stage.
But a stage must wait for the one before it. So we feed in M micro-batches, and the stages work on
different ones. Here are two orders of the same forwards (F) and backwards (B), with M = 3:

    GPipe: all forwards first                 1F1B: one forward, one backward, in turn
    rank 0   F1 F2 F3 .  .  B1 B2 B3          rank 0   F1 F2 .  B1 F3 B2 .  B3
    rank 1   .  F1 F2 F3 B1 B2 B3 .           rank 1   .  F1 B1 F2 B2 F3 B3 .

The idle time (.) is the bubble. In both orders, a rank idles for 2(N-1) ticks and works for 2M, so
use a large M. What differs is memory, since a micro-batch's activations live from its F to its B
(GPipe is arXiv:1811.06965, and Narayanan et al. 2021, arXiv:2104.04473, compare the two).

A rank holds 1/N of the model, and the activations of M micro-batches in GPipe, at most N in 1F1B.
It sends outputs to the next rank and gradients to the previous one, by plain send and receive.
Assumes that M is at least N, that all outputs have one shape, and that F and B each take one tick.
"""

from typing import Any

import torch
import torch.distributed as dist
from support import common, meters
from torch import Tensor, nn

rank, N = common.start()
common.require(4 % N == 0, "N must divide the 4 blocks")
M = 8
is_first, is_last = rank == 0, rank == N - 1
# In 1F1B, a stage starts with a forward for each later stage. Above, rank 0 has F + FB FB + B.
ahead = N - 1 - rank
ORDERS = {"GPipe": "F" * M + "B" * M, "1F1B": "F" * ahead + "FB" * (M - ahead) + "B" * ahead}
timeline: list[str] = []  # a letter for each tick, to print
in_flight: list[Any] = []


def my_stage(model: nn.Sequential) -> nn.Module:
    blocks = len(model) // N
    return model[rank * blocks : (rank + 1) * blocks]


def send(tensor: Tensor, to: int) -> None:
    # dist.send waits until the other rank receives, and isend doesn't. In 1F1B, two neighbours send
    # to each other in the same tick, so with dist.send both would wait for ever.
    in_flight.append(dist.isend(tensor.detach(), to))
    in_flight.append(dist.isend(torch.tensor(len(timeline)), to))  # only to draw the timeline


def receive(source: int) -> Tensor:
    tensor, sent_at = torch.empty(common.TOKENS // M, common.WIDTH), torch.tensor(0)
    dist.recv(tensor, source)
    dist.recv(sent_at, source)
    while len(timeline) < sent_at:  # only to draw the timeline: we were idle until then
        timeline.append(".")
    return tensor


for name, order in ORDERS.items():
    stage = my_stage(common.make_model())
    optimizer = torch.optim.Adam(stage.parameters())
    meter = meters.Meter(stage, optimizer)
    for step in meter.steps():
        inputs, labels = (list(tensor.chunk(M)) for tensor in common.batch(step))
        optimizer.zero_grad()
        timeline.clear()
        alive = []  # micro-batches that have had their F, but not yet their B
        for action in order:
            if action == "F":
                x = inputs.pop(0) if is_first else receive(rank - 1).requires_grad_()
                y = stage(x)
                timeline.append("F")
                if is_last:
                    y = nn.functional.cross_entropy(y, labels.pop(0)) / M
                else:
                    send(y, rank + 1)
                alive.append((x, y))  # y's graph keeps the activations
            else:
                x, y = alive.pop(0)  # the oldest
                y.backward(None if is_last else receive(rank + 1))  # as in lesson 12
                timeline.append("B")
                if x.grad is not None:  # on every stage but the first
                    send(x.grad, rank - 1)
        while in_flight:  # a real pipeline does this as it goes, to free the sent tensors sooner
            in_flight.pop().wait()
        optimizer.step()

    drawn = "".join(timeline).ljust(max(common.gather(len(timeline))), ".")
    common.show(name, drawn)
    meters.expect("idle ticks", drawn.count("."), "2 (N-1)", 2 * (N - 1))
    most_alive = meter.peak["hidden"] / (4 // N * 96 // M * 48 * 4)  # over one micro-batch's bytes
    claim = ("M", M) if name == "GPipe" else ("N - rank", N - rank)
    meters.expect("micro-batches whose activations are held", most_alive, *claim)
    meters.expect("bytes held per parameter", meter.peak["all"] / common.PARAMETERS, "16/N", 16 / N)
    meter.check_sent({"send": ("96 * 24 * 4 to each neighbour", 9216 * (2 - is_first - is_last))})
    whole = common.make_model()
    common.one_process(whole)
    expected = common.gradients(my_stage(whole).parameters())
    common.check(f"{name} gradients", common.gradients(stage.parameters()), expected)
common.finish()

# The real version: torch.distributed.pipelining; this project has only the lesson. It adds orders
# with smaller bubbles, and starts a send and a receive in one call, as GPUs need.
#
# Try: replace `alive.pop(0)` with `alive.pop()`. GPipe survives, as all stages then go backward in
# the same new order. In 1F1B, a gradient meets the wrong micro-batch, and the check fails.
