"""Lesson 3. Distributed data parallel (DDP): split the batch, and average the gradients.

    torchrun --nproc-per-node 4 lessons/03_ddp.py

One device takes too long over a batch. So each of N ranks keeps a copy of the model and takes 1/N
of the batch. The mean of their gradients is the gradient of the whole batch. Every rank applies
that mean, so the copies stay equal (Li et al. 2020, "PyTorch Distributed", arXiv:2006.15704).

Our model is in support/common.py. It takes a batch of 96 tokens, each a vector, through 4
feed-forward blocks to logits. A block has 2 weight matrices, and when we count parameters we count
the numbers in those.

Backward starts at block 4, so we can all-reduce its gradients while block 3 runs. Over time:

    plain        backward     4 3 2 1
                 all-reduce           1 2 3 4  update

    overlapped   backward     4 3 2 1
                 all-reduce     4 3 2 1  update

A rank holds 16 bytes per parameter: 4 for its value, 4 for its gradient, 8 for Adam's two moments.
It sends one all-reduce of each gradient in each step.
It computes 1/N of the 6 FLOPs that a parameter costs for each token: 2 in forward, 4 in backward.
Assumes equal weights at the start, equally many tokens on each rank, and that every weight is used
(an unused one has no gradient, so its rank would miss an all-reduce).
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import common, meters
from torch import Tensor

rank, N = common.start()
common.require(common.TOKENS % N == 0, "N must divide the 96 tokens of a batch")
# The check: after 3 steps, our gradients must equal those of one process that took whole batches.
expected = common.one_process(common.make_model())


# Plain: finish backward, then average.
def average_gradients(model: torch.nn.Module) -> None:
    for weight in model.parameters():
        dist.all_reduce(weight.grad, dist.ReduceOp.AVG)


model = common.make_model()
optimizer = torch.optim.Adam(model.parameters())
meter = meters.Meter(model, optimizer)
for step in meter.steps():  # like range(3), but it measures each step
    inputs, labels = common.batch(step)
    optimizer.zero_grad()
    loss = F.cross_entropy(model(inputs.chunk(N)[rank]), labels.chunk(N)[rank])
    loss.backward()
    average_gradients(model)
    optimizer.step()
meter.check_held("16", 16)
meter.check_sent({"all-reduce": 1})  # the whole model's gradient, once
meter.check_flops("6/N", 6 / N)
common.check("plain gradients", common.gradients(model.parameters()), expected)

# Overlapped: autograd calls a hook for each weight, as soon as that weight's gradient is ready.
in_flight: list[dist.Work] = []


def start_all_reduce(weight: Tensor) -> None:
    # As in lesson 2, the call returns at once, and the all-reduce goes on in the background.
    in_flight.append(dist.all_reduce(weight.grad, op=dist.ReduceOp.AVG, async_op=True))


model = common.make_model()
optimizer = torch.optim.Adam(model.parameters())
for weight in model.parameters():
    weight.register_post_accumulate_grad_hook(start_all_reduce)
meter = meters.Meter(model, optimizer)
for step in meter.steps():
    inputs, labels = common.batch(step)
    optimizer.zero_grad()
    loss = F.cross_entropy(model(inputs.chunk(N)[rank]), labels.chunk(N)[rank])
    loss.backward()
    while in_flight:  # the update must not read a gradient that is still on its way
        in_flight.pop().wait()
    optimizer.step()
meter.check_held("16", 16)
meter.check_sent({"all-reduce": 1})
meter.check_flops("6/N", 6 / N)
meters.expect("all-reduces that overlap a matmul", meter.overlapped, "8 weights - the last", 7)
meters.expect("all-reduces not waited for at the update", meter.in_flight_at_update, "0", 0)
common.check("overlapped gradients", common.gradients(model.parameters()), expected)
common.finish()

# The real version: `parallel.apply_ddp`, which calls torch's DistributedDataParallel. That starts
# by broadcasting the weights. It joins gradients into buckets, and lesson 4 shows why.
#
# Try: replace `(weight.grad, dist.ReduceOp.AVG)` with `(weight.grad, dist.ReduceOp.SUM)`. Gradients
# are N times too large. Adam cancels that, so the loss would look normal, but the check fails.
