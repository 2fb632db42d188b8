"""Stops a run early: when a signal asks for that, or when the loss has diverged.

All ranks must take the same decision in the same step. A rank that stopped by itself would leave
the others waiting in a collective.
"""

import math
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

import accumulate
import checkpoint
import device
from chores import flags
from chores.errors import Refusal
from chores.report import say

PATIENCE = 10  # the run ends after this many steps in a row with a loss or gradient of NaN or inf


@contextmanager
def on_signals(where: torch.device) -> Iterator[Callable[[], bool]]:
    """Puts off requests to stop. Gives a function that tells whether any rank has had one.

    They are SIGTERM, Ctrl-C, SIGUSR1 (Slurm's usual warning) and SIGHUP (the terminal has closed).
    A signal may reach only one rank, or each rank in a different step, so that function is a vote.
    """
    received: list[int] = []
    kinds = [signal.SIGTERM, signal.SIGINT]
    if sys.platform != "win32":
        kinds.append(signal.SIGUSR1)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup asks the run to go on
            kinds.append(signal.SIGHUP)
    before = [signal.signal(kind, lambda number, _: received.append(number)) for kind in kinds]
    try:
        yield lambda: bool(device.all_reduce(torch.full((), len(received), device=where)))
    finally:
        for kind, handler in zip(kinds, before, strict=True):
            signal.signal(kind, handler)


def say_stopped(config: flags.Config, step: int, is_finite: bool) -> None:
    say(f"stopped     by a signal after step {step}")
    if config.out and not is_finite:
        say(f"warning     step {step} was not finite, so it is not saved")
    if config.export:
        say(f"warning     the run is not finished, so {config.export} is not written")


@dataclass
class Divergence:
    """Watches a run's steps. All ranks have the same loss and norm, so they all decide alike."""

    last_step: int
    dtype: str
    loss_scale: accumulate.LossScale | None
    checkpoints: str | Path | None  # their folder
    failures: int = 0  # how many steps in a row have not been finite

    def check(self, step: int, loss: float, skipped: bool) -> bool:
        """Returns whether the step was finite, and so may be saved. Raises if the run is lost."""
        # In fp16, a skipped step is normal for as long as the loss scale can still come down.
        can_rescale = self.loss_scale is not None and self.loss_scale.value >= 1
        if math.isfinite(loss) and (can_rescale or not skipped):
            self.failures = 0
            return True
        self.failures += 1
        if self.failures >= PATIENCE or step == self.last_step:
            since = step - self.failures + 1
            raise Refusal(
                f"the loss or its gradient has been non-finite since step {since}, {self._advice()}"
            )
        return False

    def _advice(self) -> str:
        """Weights can be far too large and still finite, so a saved step may be ruined already."""
        remedy = "with a lower --lr"
        if self.dtype != "float32":
            remedy += " or with --dtype float32"
        saved = checkpoint.list_checkpoints(self.checkpoints) if self.checkpoints else []
        if not saved:
            return f"so start anew {remedy}"
        way = "start anew in another --out"
        if len(saved) > 1:
            way = f"--resume an earlier checkpoint, from before the loss rose, or {way}"
        return f"and {saved[0]} may be ruined too, so {way}, {remedy}"
