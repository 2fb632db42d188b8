"""Lesson 25. Muon: an optimizer that needs whole matrices. After lesson 6.

    torchrun --nproc-per-node 4 lessons/25_muon.py

Lesson 6 could cut a weight by rows because Adam treats each number alone. Muon doesn't. It keeps a
running sum of the gradients, called momentum, and then "orthogonalizes" that matrix: it evens out
its singular values, so that no direction dominates the update (Jordan et al. 2024; Liu et al. 2025,
arXiv:2502.16982). Each row of the result depends on all the rows.

Given a shard, Muon raises no error. It orthogonalizes that shard, and so takes a step that one
process wouldn't. The cure is to share out whole matrices. Each has an owner, which updates it:

                    rank 0   rank 1   rank 2   rank 3
    by rows         #---     -#--     --#-     ---#      a quarter of each of the matrices A to H
    by owner        A, E     B, F     C, G     D, H      the whole of two matrices

    backward  ->  reduce each gradient to its owner  ->  owners update  ->  broadcast each weight

A reduce is an all-reduce whose result only one rank gets. It takes the place of the reduce-scatter,
and the broadcast takes that of the all-gather. Owners also share out the work of orthogonalizing.

A rank holds 8 + 4/N bytes per parameter, as Muon keeps one number for each, where Adam keeps two.
It sends one reduce and one broadcast of each weight: on average over the ranks, as much as DDP.
Assumes that N divides the 8 matrices, and that they are equally large, so that the shares are even.
Our momentum is the plain kind. Real Muon uses Nesterov's, which changes nothing about the sharding.
"""

from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import common, meters
from torch import Tensor

rank, N = common.start()
common.require(N in (2, 4, 8), "N must be over 1, and divide the 8 matrices")


def orthogonalize(x: Tensor) -> Tensor:
    """Newton-Schulz iteration. Its constants are tuned to bring the singular values near 1 fast."""
    if len(x) > x.size(1):  # keeps `square` small
        return orthogonalize(x.T).T
    x = x / x.norm()  # so that none starts above 1
    for _ in range(5):
        square = x @ x.T  # here the rows meet
        x = 3.4445 * x + (-4.7750 * square + 2.0315 * square @ square) @ x
    return x


class Muon(torch.optim.Optimizer):
    def __init__(self, weights: Iterable[Tensor]) -> None:
        super().__init__(weights, {})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for weight in self.param_groups[0]["params"]:
            momentum = 0.95 * self.state[weight].get("momentum", 0) + weight.grad
            self.state[weight]["momentum"] = momentum
            weight -= 0.02 * orthogonalize(momentum)


# By rows: this rank's part of the first update, from the shard alone and from the whole gradient.
model, (inputs, labels) = common.make_model(), common.batch(0)
F.cross_entropy(model(inputs), labels).backward()
gradient = common.gradients(model.parameters())[0]
by_rows, right = orthogonalize(gradient.chunk(N)[rank]), orthogonalize(gradient).chunk(N)[rank]
percent = 100 * common.error([by_rows], [right])
meters.expect_at_least("by rows, the update's error in percent", percent, "", 10)

# By owner.
model = common.make_model()
owners = {weight: index % N for index, weight in enumerate(model.parameters())}
mine = [weight for weight, owner in owners.items() if owner == rank]
optimizer = Muon(mine)
meter = meters.Meter(model, optimizer)
for step in meter.steps():
    inputs, labels = (tensor.chunk(N)[rank] for tensor in common.batch(step))
    model.zero_grad()  # the optimizer would clear only our own weights' gradients
    (F.cross_entropy(model(inputs), labels) / N).backward()  # so that a sum gives the mean
    for weight, owner in owners.items():
        assert weight.grad is not None
        dist.reduce(weight.grad, dst=owner)
    optimizer.step()
    for weight, owner in owners.items():
        dist.broadcast(weight.data, src=owner)

meter.check_held("8 + 4/N", 8 + 4 / N)
meter.check_sent({"reduce": 1, "broadcast": 1})
meter.check_flops("6/N", 6 / N)
one_matrix = 5 * 2 * 24 * 24 * (48 + 24 + 48)  # FLOPs in 5 rounds of 3 matmuls
meters.expect("matrices orthogonalized", meter.flops_of_update / one_matrix, "8/N", 8 / N)
expected = common.one_process(common.make_model(), make_optimizer=Muon)[rank::N]
common.check("by owner, the gradients", common.gradients(mine), expected)
common.finish()

# The real version: torch.optim.Muon, which is for the blocks' matrices, with Adam for the embedding
# and the norms. torch's ZeroRedundancyOptimizer gives each weight an owner, as we do. Under FSDP2,
# Muon's own matmuls fetch the other rows, at a cost in traffic. `zero.ZeroOptimizer` refuses Muon.
#
# Try: replace `Muon(mine)` with `Muon(model.parameters())`. Each rank then updates every matrix,
# and the broadcast overwrites that. The gradients stay right, but the saving is gone.
