"""Lesson 2. The host and the device: start work now, and wait for it later.

    torchrun --nproc-per-node 4 lessons/02_host_and_device.py

In lesson 1, each collective returned only when it was done. But most of that time goes into moving
bytes over a link, and meanwhile the rank could compute something else. With `async_op=True`, a
collective only starts, and returns a handle at once. The collective is then "in flight", until we
call the handle's `wait()`. Say that an all-reduce takes 20 ms, and some other computation 30 ms:

    blocking, or            link      ####
    waiting too soon        compute       ######      20 + 30 = 50 ms

    waiting later           link      ####
                            compute   ######          the longer of the two: 30 ms

In the second picture, the two overlap, and the all-reduce is "hidden": it adds no time. There is
one rule. While a collective is in flight, don't read or write its tensors. Nothing stops you, but
they may hold the old values, the new ones, or some of each.

On a GPU, all work is like this, and not only collectives. The CPU that runs our Python is called
the host, and the GPU is the device. For `y = x @ w`, the host just adds a matmul to a queue, called
a stream, and goes on to the next line. The device works through that queue in order, behind it:

    host      queues A, B and C    waits for C.item() .............    queues D
    device    runs A .......  runs B .......  runs C ..............    idle ...    runs D

So the host runs ahead, and the device always has its next task. But if Python needs a value, as
in `x.item()`, `x.tolist()`, `print(x)` or `if x > 0`, the host must wait until the device has got
that far. The queue is then empty, and the device is idle until the host has queued more. That is
why our real code takes care not to "make the host wait".

A GPU runs collectives on a second stream, so that they can overlap with the first. There, `wait()`
doesn't hold the host up at all. It tells the first stream to go no further until the collective is
done. The code and the rule stay the same, and so do the two pictures at the top.

A CPU has no streams, so below we can show only the collectives. A laptop's times are short and
noisy, so we slow it down to the 20 and 30 ms above.
Assumes that the computation doesn't need the all-reduce's result.
"""

import math
from collections.abc import Callable

import torch
import torch.distributed as dist
from support import clocks, common
from torch import Tensor

rank, N = common.start()
ALL_REDUCE, COMPUTE = 0.020, 0.030  # seconds
matrix = torch.ones(10, 10)  # to multiply it by itself takes 2,000 operations, or FLOPs
cluster = clocks.SlowCluster(flops=2000 / COMPUTE, bandwidth=math.inf, latency=ALL_REDUCE)


def compute() -> None:
    torch.mm(matrix, matrix)


def start_mean(tensor: Tensor) -> Callable[[], None]:
    """Starts to average `tensor` over the ranks, in place. Returns a function that finishes it."""
    work = dist.all_reduce(tensor, async_op=True)

    def finish() -> None:
        work.wait()
        tensor.div_(N)  # this needs the sum, so it must come after the wait

    return finish


def blocking(tensor: Tensor) -> None:
    dist.all_reduce(tensor)
    tensor.div_(N)
    compute()


def waiting_too_soon(tensor: Tensor) -> None:
    finish = start_mean(tensor)
    finish()  # `async_op` gains nothing by itself. The gain comes from what we do before the wait.
    compute()


def waiting_later(tensor: Tensor) -> None:
    finish = start_mean(tensor)
    compute()  # the all-reduce is in flight meanwhile
    finish()


everyones = torch.arange(1.0, 4 * N + 1).view(N, 4)  # a row for each rank
for way, seconds in [
    (blocking, ALL_REDUCE + COMPUTE),
    (waiting_too_soon, ALL_REDUCE + COMPUTE),
    (waiting_later, max(ALL_REDUCE, COMPUTE)),
]:
    for _ in cluster.steps():  # like range(3), but it times the last round
        mine = everyones[rank].clone()
        way(mine)
    # This prints what the clock showed, and an "ideal" time that leaves out the laptop's noise.
    cluster.check_time(way.__name__.replace("_", " "), seconds, show_mfu=False)
    common.check("the mean", [mine], [everyones.mean(dim=0)])
common.finish()

# The real version: zero.py starts its collectives in this way, and each returns a `finish`.
# train.py makes the host wait three times in a step, and docs/devices.md lists them.
#
# Try: replace `(tensor, async_op=True)` with `(tensor, async_op=True); work.wait()`. The mean is
# still right. But nothing overlaps any more, so "waiting later" takes 50 ms, and the check fails.
