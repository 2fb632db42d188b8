"""Write `ring_all_reduce`, which replaces `tensor` by its sum over the ranks. The lesson's takes
only a length that N divides. Yours must take any contiguous tensor, even one with fewer numbers
than there are ranks.

Use only sends and receives, and send only to the next rank. A rank may send at most 2 (N-1) times,
and each time at most the length / N numbers, rounded up.
"""

import math
from typing import Any

import torch
import torch.distributed as dist
from support import common, meters
from torch import Tensor

rank, N = common.start()


def ring_all_reduce(tensor: Tensor) -> None:
    pieces = tensor.view(-1).tensor_split(N)  # unlike chunk, this always gives N, if need be empty

    def hop(leaving: int) -> tuple[Tensor, Tensor]:
        """Sends one piece. Returns our piece before that one, and what has arrived for it."""
        mine = pieces[(leaving - 1) % N]
        arriving = torch.empty_like(mine)
        sending: Any = dist.isend(pieces[leaving % N], (rank + 1) % N)
        dist.recv(arriving, (rank - 1) % N)
        sending.wait()
        return mine, arriving

    for number in range(N - 1):
        mine, arrived = hop(rank - 1 - number)
        mine += arrived
    for number in range(N - 1):
        mine, arrived = hop(rank - number)
        mine.copy_(arrived)


for shape in [(8,), (1001,), (5,), (3, 7), (2,), (1,)]:
    common.say(f"\nshape {shape}")
    everyones = torch.randn(N, *shape, generator=torch.Generator().manual_seed(0))
    tensor = everyones[rank].clone()
    with meters.measuring(meters.Meter()) as meter:
        ring_all_reduce(tensor)
    sizes, piece = meter.sizes("send"), 4 * math.ceil(tensor.numel() / N)
    elsewhere = [one for one in meter.events if one.kind == "send" and one.peer != (rank + 1) % N]
    meter.check_only("send")
    meters.expect("sends to any rank but the next", len(elsewhere), "0", 0)
    meters.expect_at_most("sends", len(sizes), "2 (N-1)", 2 * (N - 1))
    meters.expect_at_most("bytes in the largest send", max(sizes, default=0), "a piece", piece)
    common.check("the sum", [tensor], [everyones.sum(dim=0)])
common.finish()
