"""Takes a run from its command line to ranks that are connected, and have the same data."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from torch import Tensor

import checkpoint
import data
import device
from chores import errors, flags, output, reading, resuming
from chores.errors import Refusal
from chores.report import say
from model import Transformer


@contextmanager
def start(
    argv: Sequence[str] | None,
) -> Iterator[tuple[flags.Config, data.Corpus, torch.device, Path | None]]:
    """Reads the flags and the data, connects the ranks, and checks that the run can write.

    Gives the settings, the data, this rank's device, and the checkpoint to resume, if any.
    """
    with ExitStack() as until_the_end:
        with errors.checking_input():
            given = flags.parse_given(argv)
            config, manifest = resuming.configure(given)
            if manifest:
                config, corpus, warning = resuming.read_its_data(config, given, manifest)
            else:
                corpus, warning = reading.read_data(config), None
            where = device.pick_device(config.device)
            until_the_end.enter_context(connect(config, where))
        _check_ranks_have_the_same_data(corpus)
        if warning:  # we print it only now, when the ranks know which of them is rank 0
            say(f"warning     {warning}")
        if config.out:
            until_the_end.enter_context(output.lock_folder(config.out))

        resume_from = resuming.find_checkpoint(config.resume, config.out)
        found_nothing = config.resume is not None and resume_from is None
        if config.export:
            path = config.export
            checkpoint.run_on_rank_0_and_broadcast(
                f"cannot export {path}",
                lambda: output.check_export(path, config.out, found_nothing),
            )
        if found_nothing:
            say(f"starting    afresh, as {config.out} has no checkpoint")
        yield config, corpus, where, resume_from


@contextmanager
def connect(config: flags.Config, where: torch.device) -> Iterator[None]:
    group = device.process_group(
        where, backend=config.backend, init_method=config.init_method, timeout=config.timeout
    )
    with ExitStack() as stack:
        try:
            stack.enter_context(group)
            device.all_reduce(torch.zeros((), device=where))  # can the backend carry our tensors?
        except device.LaunchError:  # its message has the fix, which is none of the flags below
            raise
        except (RuntimeError, ValueError, AssertionError, OSError) as error:
            raise ValueError(
                f"the ranks cannot connect ({errors.first_line(error)}), "
                "so check --init-method, --backend and --timeout"
            ) from None
        yield


def first_weights(config: flags.Config, resume_from: Path | None) -> dict[str, Tensor] | None:
    """The state dict that the model starts from, or None if its weights are to be drawn."""
    if resume_from:  # drawing is slow, and the checkpoint will replace these, so zeros will do
        with torch.device("meta"):
            shapes = Transformer(config.shape).state_dict()
        return {name: torch.zeros(()).expand_as(tensor) for name, tensor in shapes.items()}
    if config.init_from:
        return reading.read_weights(config.init_from, config.shape)
    return None


def _check_ranks_have_the_same_data(corpus: data.Corpus) -> None:
    mine = (corpus.fingerprint, corpus.validation_fingerprint, len(corpus.train))
    if len(set(device.gather(mine))) > 1:
        raise Refusal(f"the ranks have read different data from {corpus.name}, so share a copy")
