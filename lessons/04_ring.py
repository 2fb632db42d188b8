"""Lesson 4. The ring: how an all-reduce works, and what it costs. After lesson 3.

    torchrun --nproc-per-node 4 lessons/04_ring.py

A network can only send from one rank to another. If every rank sent its tensor to rank 0 to be
added up, that one link would carry N-1 tensors. So we put the ranks in a ring, in which each sends
only to the next, and all links share the work (Patarasuk and Yuan 2009, "Bandwidth optimal
all-reduce algorithms for clusters of workstations").

Each rank cuts its tensor into N pieces. In one hop, every rank passes one piece on. Here we follow
just piece 2, for N = 3. The ranks start with a, b and c in it, and each row is after its hop:

                                  rank 0          rank 1          rank 2
    reduce-scatter, hop 0         a      ---->    a+b             c
                    hop 1         a               a+b    ---->    a+b+c
    all-gather,     hop 0         a+b+c  <--------------------    a+b+c     (rank 2's next is 0)
                    hop 1         a+b+c  ---->    a+b+c           a+b+c

Pieces 0 and 1 do the same at the same time: piece p starts on rank p+1. So there are 2 (N-1)
hops, and in each a rank sends 1/N of the tensor: 2 (N-1)/N of it in all, which is under 2.

A send also has a latency: a fixed time, however small it is. A hop can't start until the one before
has arrived, so an all-reduce takes 2 (N-1) x (latency + a piece's bytes / bandwidth). With more
ranks, the bytes level off, but the latencies keep adding up. And every all-reduce pays them anew.
That is why real DDP joins many gradients into one tensor, called a bucket, and all-reduces that.

Assumes that N divides the tensor's length.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import clocks, common, meters
from torch import Tensor

rank, N = common.start()
common.require(N > 1 and common.TOKENS % N == 0, "N must be over 1, and divide the 96 tokens")
LATENCY, BANDWIDTH = 10e-6, 10e9  # of a pretend network, in seconds and in bytes a second


def pass_on(leaving: Tensor) -> Tensor:
    """Sends a piece to the next rank, and returns the piece that the rank before has sent."""
    arriving = torch.empty_like(leaving)
    # dist.send waits until the other rank receives. If all called it, none would get to receive.
    sending: Any = dist.isend(leaving, (rank + 1) % N)  # this returns at once, with a handle
    dist.recv(arriving, (rank - 1) % N)
    sending.wait()
    return arriving


def ring_all_reduce(tensor: Tensor) -> None:
    """Replaces `tensor` by its sum over the ranks.

    A rank starts by sending piece rank - 1. The numbers wrap around, so rank 0 sends the last
    piece, as in the picture. The rank before us starts in the same way, so what arrives is piece
    rank - 2. In every later hop, we send on the piece that has just arrived.
    """
    pieces = tensor.view(-1).chunk(N)  # views, so writing to them writes to `tensor`
    for hop in range(N - 1):  # reduce-scatter: afterwards, pieces[rank] is the sum over all ranks
        pieces[(rank - hop - 2) % N].add_(pass_on(pieces[(rank - hop - 1) % N]))
    for hop in range(N - 1):  # all-gather: each finished piece goes round
        pieces[(rank - hop - 1) % N].copy_(pass_on(pieces[(rank - hop) % N]))


def one_by_one(gradients: list[Tensor]) -> None:
    for gradient in gradients:
        ring_all_reduce(gradient)


def in_one_bucket(gradients: list[Tensor]) -> None:
    bucket = torch.cat([gradient.flatten() for gradient in gradients])
    ring_all_reduce(bucket)
    for gradient, summed in zip(gradients, bucket.chunk(8), strict=True):  # ours are equally large
        gradient.copy_(summed.view_as(gradient))


# Lesson 3's plain DDP, on our own all-reduce. The model has 8 weights.
for sum_over_ranks, all_reduces in [(one_by_one, 8), (in_one_bucket, 1)]:
    model = common.make_model()
    optimizer = torch.optim.Adam(model.parameters())
    meter = meters.Meter()
    for step in meter.steps():
        inputs, labels = (tensor.chunk(N)[rank] for tensor in common.batch(step))
        optimizer.zero_grad()
        (F.cross_entropy(model(inputs), labels) / N).backward()  # so that a sum gives the mean
        sum_over_ranks(common.gradients(model.parameters()))
        optimizer.step()

    common.say(f"\n{sum_over_ranks.__name__}")
    hops, sent = all_reduces * 2 * (N - 1), 4 * common.PARAMETERS * 2 * (N - 1) / N
    meters.expect("sends", meter.calls["send"], f"{all_reduces} * 2 (N-1)", hops)
    meter.check_sent({"send": ("the model's bytes * 2 (N-1)/N", sent)})
    # clocks.replay plays those sends back in their order, on our pretend network, and times them.
    took, formula = clocks.replay(meter, LATENCY, BANDWIDTH), hops * LATENCY + sent / BANDWIDTH
    meters.expect("pretend microseconds", 1e6 * took, "latencies + bytes", 1e6 * formula)
    expected = common.one_process(common.make_model())
    common.check("gradients", common.gradients(model.parameters()), expected)
common.finish()

# The real version: NCCL, which carries collectives between GPUs, has rings, and other patterns
# with fewer hops for small tensors. One bucket couldn't start until backward had ended, so torch's
# DDP, in `parallel.apply_ddp`, has several of about 25 MB. Run this on 2 and 8 ranks, and compare.
#
# Try: replace `.copy_(pass_on(` with `.add_(pass_on(`. The finished sum is then added to the
# partial sum that a rank still has in that piece, and the check fails.
