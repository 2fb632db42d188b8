"""Write `broadcast`, which fills `tensor` on every rank with that of the rank `source`.

Round a ring, that would take N-1 hops. The tensor is small, so only the latencies count, and you
must finish in log2(N) of them, rounded up. That is 3, for these 7 ranks. A rank's link carries one
send at a time, so it takes k latencies to send to k ranks, but different ranks can send at once.

Use only sends and receives, and N-1 sends over all the ranks.
"""

import math

import torch
import torch.distributed as dist
from support import clocks, common, meters
from torch import Tensor

rank, N = common.start()


def broadcast(tensor: Tensor, source: int) -> None:
    me = (rank - source) % N  # counted from the source
    have_it = 1  # how many ranks do. Each of them gives it to one more, so this doubles.
    while have_it < N:
        if me < have_it and me + have_it < N:
            dist.send(tensor, (rank + have_it) % N)
        elif have_it <= me < 2 * have_it:
            dist.recv(tensor, (rank - have_it) % N)
        have_it *= 2


for source in (0, N // 2, N - 1):
    common.say(f"\nfrom rank {source}")
    everyones = torch.randn(N, 5, generator=torch.Generator().manual_seed(source))
    tensor = everyones[rank].clone()
    with meters.measuring(meters.Meter()) as meter:
        broadcast(tensor, source)
    meter.check_only("send")
    meters.expect("sends in all", sum(common.gather(len(meter.sizes("send")))), "N-1", N - 1)
    took, least = clocks.replay(meter, latency=1), math.ceil(math.log2(N))
    meters.expect_at_most("latencies until the last rank has it", took, "log2(N)", least)
    common.check("the tensor", [tensor], [everyones[source]])
common.finish()
