"""Lesson 1. Collectives: how processes share tensors.

    torchrun --nproc-per-node 4 lessons/01_collectives.py

When one GPU is too slow or too small, we use N of them, with a process for each. (These lessons use
CPU processes, so any laptop will do.) torchrun starts N copies of this script, called ranks and
numbered from 0. Each rank has its own memory. Ranks share tensors through collectives: calls that
every rank must make, in the same order. Each waits for the rest, so a missed call hangs the job.
(A lesson gives up after 15 seconds, and says where it was waiting.)

                      rank 0 has   rank 1 has      rank 0 gets   rank 1 gets
    broadcast         [1, 2]       [10, 20]        [1, 2]        [1, 2]         rank 0's tensor
    all-reduce        [1, 2]       [10, 20]        [11, 22]      [11, 22]       the sum
    reduce-scatter    [1, 2]       [10, 20]        [11]          [22]           a piece of the sum
    all-gather        [11]         [22]            [11, 22]      [11, 22]       all the pieces
    all-to-all        [1, 2]       [10, 20]        [1, 10]       [2, 20]        a piece from each

Look at the middle three rows: an all-reduce is a reduce-scatter followed by an all-gather. Each of
those cuts the tensor into N pieces, and a rank sends N-1 pieces. So in an all-reduce a rank sends
less than twice the tensor, however many ranks there are. In an all-to-all, a rank also sends N-1
pieces. A broadcast must deliver N-1 copies of the tensor, which is N-1 pieces per rank on average.

The lessons record which collectives they call, and print the bytes that this rule gives for them.
We call those the "ideal" bytes, because a library may send more. Ours for CPUs, gloo, runs a
reduce-scatter as a whole all-reduce, at twice the ideal bytes.

Assumes that the tensor has the same shape on every rank, and that it splits into N equal pieces.
"""

import torch
import torch.distributed as dist
from support import common, meters

rank, N = common.start()  # calls dist.init_process_group, which connects the ranks
common.require(N <= 9, "N must be at most 9, to give each rank its own digit in the sums")
mine = 10**rank * torch.arange(1, N + 1)  # 1 2 3 4 on rank 0, 10 20 30 40 on rank 1, and so on
common.show("each rank starts with", mine.tolist())
meter = meters.Meter()  # it watches what torch does, so that each lesson can check its claims
meter.start()

# A collective writes its result into a tensor that we give it.
copied = mine.clone()
dist.broadcast(copied, src=0)
common.show("broadcast: all get rank 0's tensor", copied.tolist())

summed = mine.clone()
dist.all_reduce(summed)
common.show("all-reduce: all get the sum", summed.tolist())

piece = torch.zeros(1, dtype=mine.dtype)
dist.reduce_scatter(piece, list(mine.chunk(N)))  # chunk(N) gives N equal pieces, as views
common.show("reduce-scatter: rank r gets piece r of the sum", piece.tolist())

gathered = torch.zeros_like(mine)
dist.all_gather(list(gathered.chunk(N)), piece)  # filling the views fills `gathered`
common.show("all-gather of those pieces: all get the sum, as in the all-reduce", gathered.tolist())

exchanged = torch.zeros_like(mine)
dist.all_to_all_single(exchanged, mine)
common.show("all-to-all: rank r gets piece r from every rank", exchanged.tolist())

meter.stop()
once, twice = ("(N-1) pieces of 8", (N - 1) * 8), ("2 (N-1) pieces of 8", 2 * (N - 1) * 8)
others = dict.fromkeys(["broadcast", "reduce-scatter", "all-gather", "all-to-all"], once)
meter.check_sent(others | {"all-reduce": twice})

# One process can work out all five from a table that has a row for each rank.
table = torch.stack([10**r * torch.arange(1, N + 1) for r in range(N)])
total = table.sum(dim=0)
common.check(
    "collectives",
    got=[copied, summed, piece, gathered, exchanged],
    expected=[table[0], total, total.chunk(N)[rank], total, table[:, rank]],
)
common.finish()

# The real version: real training makes these same calls. In the folder above this one, device.py
# has `device.process_group`, which connects ranks on GPUs too, with a timeout in place of a hang.
#
# Try: replace `dist.all_reduce(summed)` with `dist.reduce(summed, dst=0)`. Without the "all", only
# rank 0 gets the sum, and the check fails.
