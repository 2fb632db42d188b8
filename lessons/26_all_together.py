"""Lesson 26. All together: data x tensor x pipeline parallelism. After lessons 3, 9, 16 and 19.

    torchrun --nproc-per-node 8 lessons/26_all_together.py

A large run splits three things at once: the batch (dp), each block (tp) and the list of blocks (pp)
(Narayanan et al. 2021, arXiv:2104.04473). Its ranks form a mesh with three axes. Each technique
works just as it did alone, but on the group of ranks along its own axis. With 2 ranks on each:

                    stage 0: blocks 1 and 2      stage 1: blocks 3 and 4
    replica 0       [ 0  1 ]        ----->       [ 4  5 ]         [ ] is a tp pair
    replica 1       [ 2  3 ]        ----->       [ 6  7 ]

    axis   rank 0's group   its ranks have                      so they
    pp     0, 4             the same tokens, other blocks       send activations and gradients
    dp     0, 2             other tokens, the same weights      all-reduce weight gradients
    tp     0, 1             the same tokens, half of a block    all-reduce activations: f and g

What is the gradient divided by? Not by the 8 ranks. The loss is a mean over tokens, so count only
what splits the tokens: the 2 replicas, and the M micro-batches in each. Along tp and pp, a weight
has a single owner, whose gradient already covers all its replica's tokens. A wrong divisor is easy
to miss: Adam takes nearly the same steps with a gradient that is 4 times too small.

A rank holds 16 / (tp x pp) bytes per parameter, and in GPipe's order, M micro-batches' activations.
It sends what the table says. tp sends most often, so it gets neighbours, with the fastest links.
Assumes two stages, tp pairs, and that no token is padding.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import common, meters
from torch import Tensor

rank, N = common.start()
common.require(N in (4, 8, 12, 16), "N must be 2 stages x 2 tp ranks x 1 to 4 replicas", good=8)
PP, DP, TP, M = 2, N // 4, 2, 2
mesh = torch.arange(N).view(PP, DP, TP)
stage, replica, half = (mesh == rank).nonzero()[0].tolist()  # this rank's place on each axis
neighbour = int(mesh[1 - stage, replica, half])  # the same place, in the other stage


def group_along(axis: int) -> dist.ProcessGroup:
    """The ranks whose places differ from ours on this axis only. Every rank makes every group."""
    lines = mesh.movedim(axis, -1).flatten(0, 1)  # a row for each group, such as [0, 4] along pp
    return dist.new_subgroups_by_enumeration(lines.tolist())[0]


pp_group, dp_group, tp_group = group_along(0), group_along(1), group_along(2)


def sum_over_tp(partial: Tensor) -> Tensor:
    total = partial.clone()
    dist.all_reduce(total, group=tp_group)
    return total


class f(torch.autograd.Function):  # as in lesson 16: nothing in forward, and a sum in backward
    forward = staticmethod(lambda ctx, x: x)
    backward: Any = staticmethod(lambda ctx, gradient: sum_over_tp(gradient))


class g(torch.autograd.Function):  # a sum in forward, and nothing in backward
    forward = staticmethod(lambda ctx, partial: sum_over_tp(partial))
    backward: Any = staticmethod(lambda ctx, gradient: gradient)


def my_shards(weights: list[Tensor]) -> list[Tensor]:
    """From the model's [up, down, up, down, ...], our stage's, cut by columns and rows in turn."""
    of_my_stage = weights[4 * stage : 4 * stage + 4]
    return [w.chunk(TP, dim=1 if i % 2 == 0 else 0)[half] for i, w in enumerate(of_my_stage)]


def forward(x: Tensor) -> Tensor:
    for up, down in zip(shards[0::2], shards[1::2], strict=True):
        x = x + g.apply(F.gelu(f.apply(x) @ up) @ down)
    return x


def receive() -> Tensor:
    tensor = torch.empty(common.TOKENS // DP // M, common.WIDTH)
    dist.recv(tensor, neighbour, pp_group)
    return tensor


shards = torch.nn.ParameterList(w.clone() for w in my_shards([*common.make_model().parameters()]))
optimizer = torch.optim.Adam(shards)
meter = meters.Meter(shards, optimizer, {"dp": dp_group, "tp": tp_group, "pp": pp_group})
for step in meter.steps():
    inputs, labels = (tensor.chunk(DP)[replica].chunk(M) for tensor in common.batch(step))
    optimizer.zero_grad()
    alive = []
    for index in range(M):  # all the forwards
        x = inputs[index] if stage == 0 else receive().requires_grad_()
        y = forward(x)
        if stage == 0:  # a plain send is safe, as in GPipe only one stage is sending at a time
            dist.send(y.detach(), neighbour, pp_group)
        else:
            y = F.cross_entropy(y, labels[index]) / (DP * M)
        alive.append((x, y))
    while alive:  # all the backwards
        x, y = alive.pop(0)
        y.backward(receive() if stage == 0 else None)
        if x.grad is not None:  # in stage 1
            dist.send(x.grad, neighbour, pp_group)
    for shard in shards:  # a sum, since each loss is divided by DP already
        dist.all_reduce(shard.grad, group=dp_group)
    optimizer.step()

pair = dist.get_process_group_ranks(tp_group)
meters.expect("the distance between ranks within a tp pair", pair[1] - pair[0], "", 1)
meters.expect("bytes held per parameter", meter.peak["all"] / common.PARAMETERS, "16/(tp pp)", 4)
size = 96 // DP * 24 * 4  # the bytes of x, over all of a replica's micro-batches
meters.expect("bytes of hidden features", meter.peak["hidden"], "2 * 96/dp * 48/tp * 4", 2 * size)
in_blocks = ("(3 + stage) * x", (3 + stage) * size)  # 2 g and 2 f, but the first f is silent
sent = {"send over pp": ("x", size), "all-reduce over tp": in_blocks}
meter.check_sent({**sent, "all-reduce over dp": 1 / (TP * PP)})  # a rank has a quarter of the model
meter.check_flops("6/N", 6 / N)
expected = my_shards(common.one_process(common.make_model()))
common.check("gradient shards", common.gradients(shards), expected)
common.finish()

# The real version: `parallel.build_meshes` and `train.build_model`. They have no pipeline axis, and
# FSDP takes the place of plain dp. It averages over its own axis, so there the loss needs no 1/DP.
#
# Try: replace `(DP * M)` with `(N * M)`. Every gradient is 4 times too small, and the check fails.
