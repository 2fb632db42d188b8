"""Lesson 10. Clipping: the norm of a gradient that no rank holds in full. After lesson 9.

    torchrun --nproc-per-node 4 lessons/10_clipping.py

One bad batch can give a huge gradient, and its update can undo much of the training. So just before
the update, we clip: if the gradient's norm is over a limit, we scale the gradient down to that norm
(Pascanu et al. 2012, arXiv:1211.5063). This is the global norm, of all weights' gradients as one
long vector. All are scaled by the same factor, and so the direction stays as it was.

The norm is the root of a sum of squares. Roots don't add up, but squares do. So each rank sums the
squares that it holds, and we add those up so that every number counts exactly once. Say that the
gradient, already averaged over the ranks, is (1, 2, 2, 4). Its squares sum to 25, so its norm is 5:

                         rank 0     rank 1     rank 2     rank 3     add up over
    replicated (DDP)     1 2 2 4    1 2 2 4    1 2 2 4    1 2 2 4    this rank alone: 25
    sharded (ZeRO)       1          2          2          4          all ranks: 1 + 4 + 4 + 16
    both (HSDP)          1 2        2 4        1 2        2 4        one replica: 5 + 20

One rule covers all three: add up over the S ranks that hold different shards, and never over ranks
that hold copies. In lesson 9's words, that is one replica: under DDP a single rank, and under ZeRO
all N. There are two ways to get the group wrong, and neither raises an error:

    too small     Each rank takes its own shard's norm, which is too small. It clips too little,
                  and by a factor of its own, so even the direction changes.
    too large     With R replicas, each square counts R times. The norm is sqrt(R) times too
                  large, so every machine that you add clips harder.

A rank holds nothing more. It sends one all-reduce of a single number, or under DDP nothing at all.
Assumes that all weights are sharded in the same way, and that S divides each weight's rows.
"""

import math

import torch
import torch.distributed as dist
from support import common, meters
from torch import Tensor

rank, N = common.start()
common.require(N in (4, 6, 8), "N must be 4, 6 or 8, for two replicas that share out 24 rows")


def global_norm(shards: list[Tensor], group: dist.ProcessGroup | None) -> float:
    """The norm of all that the ranks of `group` hold. A group of None is all the ranks."""
    squares = torch.stack([shard.square().sum() for shard in shards]).sum()
    if dist.get_world_size(group) > 1:
        dist.all_reduce(squares, group=group)
    return math.sqrt(squares)


def clip(shards: list[Tensor], max_norm: float, group: dist.ProcessGroup | None) -> None:
    norm = global_norm(shards, group)
    if norm > max_norm:  # all ranks have the same norm, so all decide alike
        for shard in shards:
            shard *= max_norm / norm


# We needn't train here. We take one process's gradient, and cut it up as each layout would hold it.
full = common.one_process(common.make_model())
true_norm = torch.nn.utils.get_total_norm(full).item()
MAX_NORM = true_norm / 2
expected = common.one_process(one_model := common.make_model())
torch.nn.utils.clip_grad_norm_(one_model.parameters(), MAX_NORM)  # halves `expected`, in place

for name, S in [("replicated", 1), ("sharded", N), ("both", N // 2)]:
    mesh = torch.arange(N).view(N // S, S)  # a row for each replica, as in lesson 9
    within_replica, _ = dist.new_subgroups_by_enumeration(mesh.tolist())
    shards = [gradient.chunk(S)[rank % S].clone() for gradient in full]

    common.say(f"\n{name}: R = {N // S}, S = {S}. Three norms over the true one, so 1 is right:")
    alone = torch.nn.utils.get_total_norm(shards).item() / true_norm
    meters.expect_at_most("  on this rank alone", alone, "a little over 1/sqrt(S)", 1.1 / S**0.5)
    over_all = round(global_norm(shards, None) / true_norm, 2)
    meters.expect("  over all ranks", over_all, "sqrt(R)", round(math.sqrt(N // S), 2))
    over_replica = round(global_norm(shards, within_replica) / true_norm, 4)
    meters.expect("  over one replica, which is our rule", over_replica, "1", 1)

    clip(shards, 2 * true_norm, within_replica)  # under the limit, so this must change nothing
    with meters.measuring(meters.Meter()) as meter:
        clip(shards, MAX_NORM, group=within_replica)
    meters.expect("all-reduces of a single number", meter.scalars, "", 0 if S == 1 else 1)
    meter.check_sent({})  # and no larger one
    mine = [gradient.chunk(S)[rank % S] for gradient in expected]
    common.check("clipped gradients", shards, mine)
common.finish()

# The real version: `accumulate.clip_gradients`, and `accumulate.train_step`, which clips in the
# same way. They also cope with weights that are sharded in different ways. Do log the norm. Adam
# hides a gradient that is wrong by a constant factor, but the norm shows it.
#
# Try: replace `group=within_replica` with `group=None`. Each replica's squares then count again, so
# the gradients are clipped too far, and the check fails.
