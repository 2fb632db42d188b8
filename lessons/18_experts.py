"""Lesson 18. Expert parallelism: send each token to the rank that holds its expert.

    torchrun --nproc-per-node 4 lessons/18_experts.py

A mixture of experts has many feed-forward networks side by side, and a small router that picks one
for each token. ZeRO-3 would all-gather every expert to every rank. It is cheaper to leave each on
one rank and move the tokens (Lepikhin et al. 2020, "GShard", arXiv:2006.16668). Say the tokens are
a to f. The router picks expert 0 for b, d and f, and expert 1 for the rest. Answers are capitals:

              tokens    sorted by expert    all-to-all    expert    all-to-all back    unsorted
    rank 0    a b c     b | a c             b d f         B D F     B | A C            A B C
    rank 1    d e f     d f | e             a c e         A C E     D F | E            D E F

As in DDP, each rank's loss is the mean over its own tokens, and we want the mean of N gradients.
The router gets it by all-reduce. An expert has one copy, so there is nothing to all-reduce. But it
ran tokens from every rank, so its gradient is the sum for all N losses. We divide that by N.

A rank holds the router, and one expert of the N.
It sends token counts, tokens there and back, their gradients in reverse, and the router's gradient.
Assumes one expert on each rank, one expert for each token, and equally many tokens on each rank.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import common, meters
from torch import Tensor

rank, N = common.start()
common.require(common.TOKENS % N == 0, "N must divide the 96 tokens of a batch")


class AllToAll(torch.autograd.Function):
    """Sends `send[r]` tokens to each rank r, in order, and takes `receive[r]` tokens from it."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, send: list[int], receive: list[int]) -> Tensor:
        ctx.send, ctx.receive = send, receive
        arrived = torch.empty(sum(receive), common.WIDTH)
        dist.all_to_all_single(  # unlike lesson 1's, these pieces differ in size
            arrived, tokens.contiguous(), output_split_sizes=receive, input_split_sizes=send
        )
        return arrived

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return AllToAll.apply(gradient, ctx.receive, ctx.send), None, None  # back the way they came


model = common.MixtureOfExperts(experts=N)
router, expert = model.router, model.experts[rank]
model.experts = torch.nn.ModuleList([expert])  # which frees the other ranks' experts
optimizer = torch.optim.Adam(model.parameters())
meter = meters.Meter(model, optimizer)
for step in meter.steps():
    x, labels = (tensor.chunk(N)[rank] for tensor in common.batch(step))
    x.requires_grad_()  # as it would in a real model, where other layers come first
    optimizer.zero_grad()
    # 1. Route. Each rank then tells the others how many tokens to expect from it.
    probability, choice = router(x).softmax(dim=1).max(dim=1)
    order = choice.argsort()
    send, receive = choice.bincount(minlength=N), torch.zeros(N, dtype=torch.long)
    dist.all_to_all_single(receive, send)
    # 2. There and back. The router learns because its probability scales the expert's answer.
    arrived = AllToAll.apply(x[order], send.tolist(), receive.tolist())
    answers = AllToAll.apply(expert(arrived), receive.tolist(), send.tolist())
    logits = probability[:, None] * answers[order.argsort()]  # order.argsort() undoes the sort
    F.cross_entropy(logits, labels).backward()
    # 3. Average over the ranks.
    dist.all_reduce(router.weight.grad, dist.ReduceOp.AVG)
    for gradient in common.gradients(expert.parameters()):
        gradient /= N
    optimizer.step()

common.show("tokens that arrived from each rank", receive.tolist())
meters.expect("bytes held", meter.peak["all"], "16 * (router + one expert)", 16 * (24 * N + 2304))
moved = int((choice != rank).sum() + receive.sum() - receive[rank])  # tokens that left or visited
tokens = ("2 * 96 for each token moved + the counts", 2 * 96 * moved + 8 * (N - 1))
meter.check_sent({"all-to-all": tokens, "all-reduce": ("the router * 2 (N-1)/N", 192 * (N - 1))})
whole = common.MixtureOfExperts(experts=N)
common.one_process(whole)
expected = common.gradients([whole.router.weight, *whole.experts[rank].parameters()])
common.check("gradients", common.gradients([router.weight, *expert.parameters()]), expected)
common.finish()

# The real version: `model_parallel.apply_ep` on `model.MoE`, with several experts for each rank and
# each token. `parallel.apply_expert_fsdp` also shards the experts, and sets their divisor.
#
# Try: replace `gradient /= N` with `pass`. The experts' gradients are then N times too large, and
# the check fails.
