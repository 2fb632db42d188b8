"""Times a step on a pretend cluster, for the lessons on latency and on overlap.

A laptop's own times are too short and too noisy to check a formula. No technique is in here.
"""

import math
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from support import common, meters, watchdog


def replay(
    meter: meters.Meter, latency: float = 0, bandwidth: float = math.inf, flops: float = math.inf
) -> float:
    """The seconds that all ranks' sends, receives and matmuls would take, in the order they ran.

    A send takes `latency` + its bytes / `bandwidth`, and a rank's link carries one at a time.
    A receive waits for its send to arrive. Collectives take no time. Every rank must call this.
    """
    events = [deque(one) for one in common.gather(meter.events)]
    clock, link_is_free = [0.0] * len(events), [0.0] * len(events)
    arrivals: dict[tuple[int, int], deque[float]] = defaultdict(deque)  # by sender and receiver
    while any(events):
        for rank, mine in enumerate(events):
            while mine and (mine[0].kind != "recv" or arrivals[mine[0].peer, rank]):
                kind, size, peer = mine.popleft()
                if kind == "matmul":
                    clock[rank] += size / flops
                elif kind == "send":
                    start = max(clock[rank], link_is_free[rank])
                    link_is_free[rank] = start + latency + size / bandwidth
                    arrivals[rank, peer].append(link_is_free[rank])
                elif kind == "recv":
                    clock[rank] = max(clock[rank], arrivals[peer, rank].popleft())
    return max(clock)


class _Moment(NamedTuple):
    """Seconds since the step began, on each clock."""

    wall: float
    ideal: float

    def plus(self, seconds: float) -> "_Moment":
        return _Moment(self.wall + seconds, self.ideal + seconds)

    def or_later(self, other: "_Moment") -> "_Moment":
        return _Moment(max(self.wall, other.wall), max(self.ideal, other.ideal))


class SlowCluster(TorchDispatchMode):
    """Slows matmuls and collectives down, so that a laptop can show how they overlap.

    A matmul takes its FLOPs / `flops`. A collective takes `latency` + the bytes that a rank sends /
    `bandwidth`, on a link that carries one collective at a time. The link works in the background:
    only a `wait()` holds the rank up, and a call without `async_op` waits at once.

    We time the last step twice. The wall clock shows it as it happened, with whatever else the
    machine was doing. An ideal clock follows the same calls, but moves only by those delays. It
    always reads the same, so it alone decides whether the lesson passes.
    """

    def __init__(self, flops: float, bandwidth: float, latency: float) -> None:
        super().__init__()
        self.flops, self.bandwidth, self.latency = flops, bandwidth, latency

    def steps(self) -> Iterator[int]:
        yield from range(common.STEPS - 1)  # these warm up
        wait = dist.Work.wait

        def slow_wait(work: dist.Work, *args: Any) -> bool:
            self._sleep_until(self._arrivals.pop(work, _Moment(0, 0)))
            return wait(work, *args)

        dist.barrier()
        self._start, self._ideal = time.perf_counter(), 0.0
        self._link_is_free, self._model_flops = _Moment(0, 0), 0
        self._arrivals: dict[dist.Work, _Moment] = {}
        dist.Work.wait = slow_wait  # type: ignore[assignment, method-assign]
        with self:
            yield common.STEPS - 1
        dist.Work.wait = wait  # type: ignore[method-assign]
        self.took = self._now()

    def check_time(self, what: str, predicted: float, show_mfu: bool = True) -> None:
        off = self.took.wall / predicted - 1
        wall = f"measured {1000 * self.took.wall:.0f} ms ({off:+.0%})"
        if show_mfu:
            wall += f", MFU {self._model_flops / self.took.wall / self.flops:.0%}"
        meters.expect(f"{what}: {wall}; ideal ms", 1000 * self.took.ideal, "", 1000 * predicted)
        if any(common.gather(len(self._arrivals))):
            common.fail_at_finish(f"{what}: a collective was left in flight, BUT EXPECTED a wait")

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        began = self._now()
        result = op(*args, **(kwargs or {}))
        if call := watchdog.describe(op, args):
            kind, group, named = call
            size = max(sum(t.nbytes for t in watchdog.tensors_in(one)) for one in named.values())
            seconds = self.latency + size * meters.share(kind, group.size()) / self.bandwidth
            self._link_is_free = began.or_later(self._link_is_free).plus(seconds)
            self._arrivals[watchdog.work_in(result)] = self._link_is_free
        elif op.overloadpacket.__name__ in ("mm", "addmm", "bmm"):
            flops = 2 * result.numel() * args[-1].size(-2)
            self._model_flops += flops
            self._sleep_until(began.plus(flops / self.flops))
        return result

    def _now(self) -> _Moment:
        return _Moment(time.perf_counter() - self._start, self._ideal)

    def _sleep_until(self, moment: _Moment) -> None:
        time.sleep(max(0, moment.wall - self._now().wall))
        self._ideal = max(self._ideal, moment.ideal)
