"""Resumes a run: takes its flags from its checkpoint, checks its data, and loads it.

checkpoint.py restores the weights and the optimizer. Two numbers fix all the rest. The step gives
the learning rate and the dropout masks, and the number of sequences seen gives the next batch.

A resume has three rules:

1. The flags listed below, the data's path and the model's shape default to what the checkpoint
   recorded. The layout and the device are those of the new launch.
2. A flag that is given wins, and the run says what that has changed.
3. Unless --data is given, the data must be what the checkpoint was trained on. Only a run with no
   step left can do without it.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

import accumulate
import checkpoint
import data
from chores import flags, reading
from chores.errors import Refusal
from chores.report import say
from model import ModelConfig

TRAINING = ["steps", "batch_size", "seq_len", "seed", "dropout", "balance", "dtype"]
TRAINING += ["lr", "warmup", "weight_decay", "clip"]
VALIDATING = ["validation_data", "eval_every", "eval_batches"]
SAVING = ["save_every", "keep", "save_form"]

NEW_ORDER = "the order of the data is new, so this epoch will repeat some of it and skip some"
SPLIT_OTHERWISE = (
    "is now split otherwise: the run may have trained on files that are now held out, "
    "and then its loss on them is too low"
)


# The flags


def configure(given: dict[str, Any]) -> tuple[flags.Config, dict[str, Any] | None]:
    """The settings for these flags, and the manifest that --resume has taken the others from."""
    folder = given.get("resume") or given.get("out")
    manifest = newest_manifest(folder) if "resume" in given else None
    return flags.Config(**_with_saved_flags(given, manifest) if manifest else given), manifest


def _with_saved_flags(given: dict[str, Any], manifest: dict[str, Any]) -> dict[str, Any]:
    saved = manifest["settings"]
    names = [*TRAINING, *VALIDATING, "micro_batch_size", *(one.name for one in fields(ModelConfig))]
    if "out" in given:
        names += SAVING
    defaults = {name: saved[name] for name in names if name in saved}
    defaults["dtype"] = saved.get("dtype", "").removeprefix("torch.") or None
    defaults["data"] = saved.get("data_path")

    # A given flag also wins over a saved one that would contradict it.
    if given.get("eval_every") and defaults.get("eval_batches") == 0:
        del defaults["eval_batches"]
    if (defaults | given).get("eval_batches") == 0:
        defaults["eval_every"] = 0
    return defaults | given | {"init_from": None}  # the checkpoint's weights would replace those


def newest_manifest(folder: str | Path | None) -> dict[str, Any] | None:
    """Of a checkpoint, or of a run's newest."""
    if folder:
        for path in [*checkpoint.list_checkpoints(folder), Path(folder)]:
            with suppress(checkpoint.CheckpointError):
                return checkpoint.read_manifest(path)
    return None


# The data


def read_its_data(
    config: flags.Config, given: dict[str, Any], manifest: dict[str, Any]
) -> tuple[flags.Config, data.Corpus, str | None]:
    """Reads the data under our third rule. Returns the settings, the data and any warning."""
    saved = manifest["settings"]
    try:
        if "data" not in given:
            _check_data_is_recorded(saved)
        corpus = reading.read_data(config)
        if _is_split_otherwise(config, corpus, saved):
            return config, corpus, f"{corpus.name} {SPLIT_OTHERWISE}"
        # With no path, the data is the built-in text, which may differ with Python's version.
        if "data" not in given and config.data and corpus.fingerprint != saved.get("data"):
            raise data.DataError(
                f"{corpus.name} is not the data that the checkpoint was trained on, "
                "so give its --data, or name the new data with that flag"
            )
        return config, corpus, None
    except data.DataError:
        asks_for_data = any(given.get(name) for name in ["data", *VALIDATING])
        if config.steps != manifest["step"] or asks_for_data:
            raise

    # The data is not at hand. But the run has no step left, so it would only have validated on it.
    # We turn validation off and give it an empty corpus, with which it can still export.
    shape, nothing = config.shape, np.empty(0, np.uint8)
    is_text = reading.was_trained_on_text(asdict(shape) | saved)
    corpus = data.Corpus("no data", nothing, nothing, shape.seq_len, shape.vocab_size, is_text, "")
    return replace(config, eval_batches=0, eval_every=0), corpus, None


def _check_data_is_recorded(saved: dict[str, Any]) -> None:
    """The first checkpoints of format 1 have their data's fingerprint, but not its path."""
    if "data_path" not in saved and saved.get("data") != data.load_corpus(None, 1).fingerprint:
        raise data.DataError("the checkpoint doesn't say where its data is, so give its --data")


def _is_split_otherwise(config: flags.Config, corpus: data.Corpus, saved: dict[str, Any]) -> bool:
    """Whether the saved run took this very folder as one corpus, as earlier releases did."""
    has_held_out_files = corpus.sources.validation or corpus.sources.unused
    if corpus.fingerprint == saved.get("data") or not has_held_out_files:
        return False
    try:
        whole = reading.read_data(replace(config, validation_data=None), split_by_name=False)
    except data.DataError:  # then no run has read the folder as it is now
        return False
    return whole.fingerprint == saved.get("data")


# The checkpoint


def find_checkpoint(resume: str | None, out: str | None) -> Path | None:
    """The checkpoint to resume, if any. Refuses to mix this run's checkpoints with another's."""
    if resume == "" and out:  # --resume with no value
        return find_latest(out)
    path = Path(resume) if resume else None
    if path and path.is_file():
        raise Refusal(f"{path} is a file, so name a checkpoint's folder, or use --init-from")
    if path and checkpoint.list_checkpoints(path):  # a run's folder
        path = find_latest(path)
    elif path:
        reading.check_no_lfs_pointer_in(path)
    if not out:
        return path

    present = [found.resolve() for found in checkpoint.list_checkpoints(out)]  # newest first
    resumes_from_out = path is not None and path.resolve().parent == Path(out).resolve()
    if present and not resumes_from_out:
        raise Refusal(f"{out} has checkpoints, so use a bare --resume or another --out")
    if path and path.resolve() in present[1:]:
        say(f"warning     a bare --resume will prefer {present[0].name} until this run passes it")
    return path


def find_latest(folder: str | Path) -> Path | None:
    """A run's newest undamaged checkpoint."""
    if found := checkpoint.list_checkpoints(folder):
        reading.check_no_lfs_pointer_in(found[0])  # or it would be passed over as damaged
    return checkpoint.find_latest(folder, report=say)


def load(
    path: Path,
    config: flags.Config,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    loss_scale: accumulate.LossScale | None,
    settings: Mapping[str, Any],  # of this launch, from `saving.settings_of`
    learning_rate: Callable[[flags.Config, int], float],  # of a step, to say if it has changed
) -> tuple[int, int]:
    """Loads a checkpoint. Returns how many steps are done, and how many sequences are seen."""
    must_match = asdict(config.shape)
    del must_match["seq_len"], must_match["dropout"]  # no weight depends on these
    loaded = checkpoint.load(path, model, optimizer, require=must_match)
    if loaded.step > config.steps:
        raise Refusal(f"{path} is past --steps {config.steps}, so ask for {loaded.step} or more")
    if loss_scale and loaded.extra:
        vars(loss_scale).update(loaded.extra.get("loss_scale") or {})
    say(f"resumed     {path}")

    before = {**settings, **loaded.settings}  # an older checkpoint lacks some of the settings
    if loaded.step < config.steps:
        # A finished run may lack its data, and then find that its last checkpoint is damaged.
        if settings["sequences_in_epoch"] < 1:
            raise Refusal(f"{path} has steps left, and its data is not at hand, so give --data")
        matrices = optimizer.param_groups[0]
        matrices["weight_decay"] = config.weight_decay
        next_rate = learning_rate(config, loaded.step + 1)
        _say_what_has_changed(before, settings, matrices["lr"], next_rate)
    return loaded.step, sequences_seen(loaded.step, before, config.seq_len)


def _say_what_has_changed(
    before: Mapping[str, Any], now: Mapping[str, Any], last_rate: float, next_rate: float
) -> None:
    changed = {name for name in now if before[name] != now[name]}
    for name in ["data", "validation_data", *TRAINING]:
        if name in changed:
            say(f"warning     {name.replace('_', ' ')} was {before[name]} and is now {now[name]}")
    if changed & {"steps", "lr", "warmup"}:
        say(f"warning     the learning rate was {last_rate:.1e} and is now {next_rate:.1e}")
    if changed & {"data", "seed", "seq_len", "sequences_in_epoch"}:
        say(f"warning     {NEW_ORDER}")


def sequences_seen(step: int, saved: Mapping[str, Any], seq_len: int) -> int:
    """Where a checkpoint's run had got to in its data, counted in sequences of `seq_len`."""
    # An older checkpoint has no count, and its run took its place in the data from the step.
    seen = saved.get("sequences_seen", step * saved["batch_size"])
    # If the length has changed, we keep the number of tokens seen, and so the share of the epoch.
    return seen * saved["seq_len"] // seq_len
