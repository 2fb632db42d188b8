"""How a run of train.py starts, resumes, saves and stops. None of this is a parallel technique.

One rule holds throughout: all ranks must take the same decision in the same step. A rank that saved
or stopped by itself would leave the others waiting in a collective.
"""

import json
import math
import os
import re
import signal
import sys
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._dynamo.exc import TorchDynamoException as CompileError  # has no public name

import accumulate
import checkpoint
import data
import device
from chores import flags
from chores.report import METRICS, say
from model import ModelConfig

# Starting


@contextmanager
def start(
    argv: Sequence[str] | None,
) -> Iterator[tuple[flags.Config, data.Corpus, torch.device, Path | None]]:
    """Reads the flags and the data, connects the ranks, and checks that the run can write.

    Gives the settings, the data, this rank's device, and the checkpoint to resume, if any.
    """
    with ExitStack() as until_the_end:
        with checking_input():
            given = flags.parse_given(argv)
            config, manifest = configure(given)
            if manifest:
                config, corpus, warning = _read_data_to_resume(config, given, manifest)
            else:
                corpus, warning = read_data(config), None
            where = device.pick_device(config.device)
            until_the_end.enter_context(connect(config, where))
        _check_ranks_have_the_same_data(corpus)
        if warning:  # we print it only now, when the ranks know which of them is rank 0
            say(f"warning     {warning}")
        if config.out:
            until_the_end.enter_context(claim(config.out))

        resume_from = find_start(config.resume, config.out)
        found_nothing = config.resume is not None and resume_from is None
        if config.export:
            path = config.export
            checkpoint.on_main(
                f"cannot export {path}", lambda: _check_export(path, config.out, found_nothing)
            )
        if found_nothing:
            say(f"starting    afresh, as {config.out} has no checkpoint")
        yield config, corpus, where, resume_from


def read_data(config: flags.Config, split_by_name: bool = True) -> data.Corpus:
    """Leaves out what this run, or the one that it resumes, has written into the data's folder."""
    flags.check_data(config.data, config.out)
    flags.check_data(config.validation_data, config.out)
    own = [Path(path) for path in (config.out, config.export, config.resume) if path]
    if config.resume and Path(config.resume, "..", METRICS).exists():  # a checkpoint's own run
        own.append(Path(config.resume, ".."))
    return data.load_corpus(
        config.data,
        config.seq_len,
        config.vocab_size,
        validation=config.validation_data,
        split_by_name=split_by_name,
        skip=own,
    )


def _check_ranks_have_the_same_data(corpus: data.Corpus) -> None:
    mine = (corpus.fingerprint, corpus.validation_fingerprint, len(corpus.train))
    if len(set(device.gather(mine))) > 1:
        raise Refusal(f"the ranks have read different data from {corpus.name}, so share a copy")


def read_export(path: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Exported weights, and what the file records of their model. An old export records nothing.

    The weights are memory-mapped, so that a rank reads only what it needs.
    """
    try:
        data.check_not_lfs_pointer(Path(path))
        weights = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        recorded = getattr(weights, "_metadata", {})
        return dict(weights), recorded.get("settings", {}) | (recorded.get("extra") or {})
    except data.DataError:
        raise
    except Exception as error:
        cause = getattr(error, "strerror", None) or "it is not a file that --export wrote"
        raise ValueError(f"cannot read {path}: {cause}") from None


def read_weights(path: str, shape: ModelConfig) -> dict[str, Tensor]:
    """Exported weights that are to start a model of this shape."""
    weights, exported = read_export(path)
    for name in ("heads", "kv_heads", "top_k"):  # the tensors' shapes show any other mistake
        if exported.get(name) not in (None, getattr(shape, name)):
            flag = flags.spelling(name)
            raise ValueError(f"{path} is a model with {flag} {exported[name]}, so add that")
    return weights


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
                f"the ranks cannot connect ({_first_line(error)}), "
                "so check --init-method, --backend and --timeout"
            ) from None
        yield


@contextmanager
def claim(folder: str | Path) -> Iterator[None]:
    """Makes `folder`, checks that all ranks share it, and keeps other runs out until the end."""
    checkpoint.check_writable(folder)
    context = f"cannot write to {folder}"
    name = checkpoint.on_main(context, lambda: tempfile.mkdtemp(prefix=".probe-", dir=folder))
    probe = Path(folder, Path(name).name)
    deadline = time.monotonic() + 3  # a network file system may lag
    while not probe.exists() and time.monotonic() < deadline:
        time.sleep(0.1)
    is_seen = device.gather(probe.exists())
    checkpoint.on_main(context, probe.rmdir)
    if not all(is_seen):
        rank = is_seen.index(False)
        raise Refusal(f"rank {rank} has another {folder}, so use a file system that they all share")

    with open(Path(folder, ".lock"), "a") as file:  # a lock ends with its process, even on a crash
        checkpoint.on_main(context, lambda: _lock(file))
        yield


def _lock(file: Any) -> None:
    if sys.platform == "win32":
        return
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise ValueError("another run is using it, so wait for that or choose another") from None
    except OSError as error:
        say(f"warning     cannot lock {file.name} ({error.strerror}) against a second run")


def _check_export(path: str, out: str | None, found_nothing_to_resume: bool) -> None:
    """Fails now if the export couldn't be written, or would replace what it should not."""
    file = Path(path)
    if file.is_dir() or os.path.basename(path) in ("", ".", ".."):
        raise ValueError("it is a folder, so name a file in it")
    if out and file.resolve() == Path(out, METRICS).resolve():
        raise ValueError("it is the run's log, so choose another name")
    if file.exists() and not (file.is_file() and _is_empty_or_weights(path)):
        raise ValueError("it exists and holds no earlier weights, so choose another name")
    if found_nothing_to_resume and file.exists() and file.stat().st_size > 0:
        raise ValueError(
            f"it exists, and {out} has no checkpoint to resume, so check --out; "
            "to replace it with a new run's weights, drop --resume"
        )
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".probe-", dir=file.parent) as scratch:
        final = Path(scratch, file.name)
        checkpoint.hidden(final).touch()
        checkpoint.hidden(final).replace(final)


def _is_empty_or_weights(path: str) -> bool:
    try:
        weights, _ = read_export(path)
        dtypes = [tensor.dtype for tensor in weights.values()]
        return any(dtype.is_floating_point for dtype in dtypes)
    except (ValueError, AttributeError):  # it is anything else
        return os.path.getsize(path) == 0


# Resuming and saving
#
# checkpoint.py restores the weights and the optimizer. Two numbers fix all the rest. The step gives
# the learning rate and the dropout masks, and the number of sequences seen gives the next batch.
#
# A resume has three rules:
#
# 1. The flags listed below, the data's path and the model's shape default to what the checkpoint
#    recorded. The layout and the device are those of the new launch.
# 2. A flag that is given wins, and the run says what that has changed.
# 3. Unless --data is given, the data must be what the checkpoint was trained on. Only a run with no
#    step left can do without it.

TRAINING = ["steps", "batch_size", "seq_len", "seed", "dropout", "balance", "dtype"]
TRAINING += ["lr", "warmup", "weight_decay", "clip"]
VALIDATING = ["validation_data", "eval_every", "eval_batches"]
SAVING = ["save_every", "keep", "save_form"]

NEW_ORDER = "the order of the data is new, so this epoch will repeat some of it and skip some"
SPLIT_OTHERWISE = (
    "is now split otherwise: the run may have trained on files that are now held out, "
    "and then its loss on them is too low"
)


class Saver:
    """Saves and loads the state that it is given: the model, the optimizer and the loss scale."""

    def __init__(
        self,
        config: flags.Config,
        settings: dict[str, Any],  # from `settings_of`
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        loss_scale: accumulate.LossScale | None,
    ) -> None:
        self.config, self.settings = config, settings
        self.model, self.optimizer, self.loss_scale = model, optimizer, loss_scale
        dtype = settings["dtype"].removeprefix("torch.")
        self.divergence = Divergence(config.steps, dtype, loss_scale, config.out)

    def load(self, path: Path) -> tuple[int, int]:
        """Loads a checkpoint. Returns how many steps are done, and how many sequences are seen."""
        config, must_match = self.config, asdict(self.config.shape)
        del must_match["seq_len"], must_match["dropout"]  # no weight depends on these
        loaded = checkpoint.load(path, self.model, self.optimizer, require=must_match)
        if loaded.step > config.steps:
            raise Refusal(
                f"{path} is past --steps {config.steps}, so ask for {loaded.step} or more"
            )
        if self.loss_scale and loaded.extra:
            vars(self.loss_scale).update(loaded.extra.get("loss_scale") or {})
        say(f"resumed     {path}")

        before = self.settings | loaded.settings
        if loaded.step < config.steps:
            # A finished run may lack its data, and then find that its last checkpoint is damaged.
            if self.settings["sequences_in_epoch"] < 1:
                raise Refusal(f"{path} has steps left, and its data is not at hand, so give --data")
            self.optimizer.param_groups[0]["weight_decay"] = config.weight_decay  # the matrices'
            self._say_what_has_changed(before, loaded.step)
        return loaded.step, sequences_seen(loaded.step, before, config.seq_len)

    def _say_what_has_changed(self, before: dict[str, Any], step: int) -> None:
        now = self.settings
        changed = {name for name in now if before[name] != now[name]}
        for name in ["data", "validation_data", *TRAINING]:
            if name in changed:
                what = name.replace("_", " ")
                say(f"warning     {what} was {before[name]} and is now {now[name]}")
        if changed & {"steps", "lr", "warmup"}:
            was, rate = self.optimizer.param_groups[0]["lr"], self.config.learning_rate(step + 1)
            say(f"warning     the learning rate was {was:.1e} and is now {rate:.1e}")
        if changed & {"data", "seed", "seq_len", "sequences_in_epoch"}:
            say(f"warning     {NEW_ORDER}")

    def after_step(self, metrics: Mapping[str, Any], seen: int, stopping: bool) -> None:
        """Saves the step if that is due and the step was finite. Ends a run that has diverged."""
        config, step = self.config, metrics["step"]
        is_finite = self.divergence.check(step, metrics["loss"], metrics["skipped"])
        if config.out and is_finite and (stopping or config.is_due(step, config.save_every)):
            path = checkpoint.save(
                config.out,
                step,
                self.model,
                self.optimizer,
                config.keep,
                sharded=config.save_form == "sharded",
                settings=self.settings | {"sequences_seen": seen},
                extra={"loss_scale": asdict(self.loss_scale) if self.loss_scale else None},
            )
            say(f"saved       {path}")
        if stopping:
            say(f"stopped     by a signal after step {step}")
            if config.out and not is_finite:
                say(f"warning     step {step} was not finite, so it is not saved")
            if config.export:
                say(f"warning     the run is not finished, so {config.export} is not written")


def sequences_seen(step: int, saved: Mapping[str, Any], seq_len: int) -> int:
    """Where a checkpoint's run had got to in its data, counted in sequences of `seq_len`."""
    # An older checkpoint has no count, and its run took its place in the data from the step.
    seen = saved.get("sequences_seen", step * saved["batch_size"])
    # If the length has changed, we keep the number of tokens seen, and so the share of the epoch.
    return seen * saved["seq_len"] // seq_len


def seed_dropout(config: flags.Config, step: int, batch_group: dist.ProcessGroup) -> None:
    """Seeds from the step, so that a checkpoint needs no generator state."""
    # Tensor-parallel ranks have the same tokens and must drop the same features, so they share a
    # seed. Under sequence parallelism, each of them has its own tokens again.
    stream = device.rank() if config.sequence_parallel else batch_group.rank()
    torch.manual_seed(zlib.crc32(f"{config.seed} {step} {stream}".encode()))


def settings_of(config: flags.Config, corpus: data.Corpus, dtype: torch.dtype) -> dict[str, Any]:
    """What each checkpoint records, so that a resume can take its flags and notice a change."""
    settings = asdict(config) | asdict(config.shape)
    settings |= {"ranks": device.world_size(), "dtype": str(dtype)}
    settings |= {"data": corpus.fingerprint, "is_text": corpus.is_text}
    settings["sequences_in_epoch"] = corpus.sequences_in_epoch
    for name, path in [("data_path", config.data), ("validation_data", config.validation_data)]:
        settings[name] = os.path.abspath(path) if path else None
    return settings


def was_trained_on_text(settings: Mapping[str, Any]) -> bool:
    """Older checkpoints and exports don't record it, so we go by the size of their vocabulary."""
    return settings.get("is_text", settings["vocab_size"] == 256)


def find_latest(folder: str | Path) -> Path | None:
    """A run's newest undamaged checkpoint."""
    if found := checkpoint.list_checkpoints(folder):
        check_no_lfs_pointer_in(found[0])  # or it would be taken for damage, and passed over
    return checkpoint.find_latest(folder, report=say)


def check_no_lfs_pointer_in(folder: Path) -> None:
    for file in sorted(folder.glob("*")):
        data.check_not_lfs_pointer(file)


def find_start(resume: str | None, out: str | None) -> Path | None:
    """The checkpoint to resume, if any. Refuses to mix this run's checkpoints with another's."""
    if resume == "" and out:  # --resume with no value
        return find_latest(out)
    path = Path(resume) if resume else None
    if path and path.is_file():
        raise Refusal(f"{path} is a file, so name a checkpoint's folder, or use --init-from")
    if path and checkpoint.list_checkpoints(path):  # a run's folder
        path = find_latest(path)
    elif path:
        check_no_lfs_pointer_in(path)
    if not out:
        return path

    present = [found.resolve() for found in checkpoint.list_checkpoints(out)]  # newest first
    resumes_from_out = path is not None and path.resolve().parent == Path(out).resolve()
    if present and not resumes_from_out:
        raise Refusal(f"{out} has checkpoints, so use a bare --resume or another --out")
    if path and path.resolve() in present[1:]:
        say(f"warning     a bare --resume will prefer {present[0].name} until this run passes it")
    return path


def newest_manifest(folder: str | Path | None) -> dict[str, Any] | None:
    """Of a checkpoint, or of a run's newest."""
    if folder:
        for path in [*checkpoint.list_checkpoints(folder), Path(folder)]:
            with suppress(checkpoint.CheckpointError):
                return checkpoint.read_manifest(path)
    return None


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


def _read_data_to_resume(
    config: flags.Config, given: dict[str, Any], manifest: dict[str, Any]
) -> tuple[flags.Config, data.Corpus, str | None]:
    """Reads the data under rule 3 above. Returns the settings, the data and any warning."""
    saved = manifest["settings"]
    try:
        if "data" not in given:
            _check_data_is_recorded(saved)
        corpus = read_data(config)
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
    is_text = was_trained_on_text(asdict(shape) | saved)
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
        whole = read_data(replace(config, validation_data=None), split_by_name=False)
    except data.DataError:  # then no run has read the folder as it is now
        return False
    return whole.fingerprint == saved.get("data")


# Stopping a run that has diverged

PATIENCE = 10  # the run ends after this many steps in a row with a loss or gradient of NaN or inf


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


# Stopping on a signal


@contextmanager
def stop_signals(where: torch.device) -> Iterator[Callable[[], bool]]:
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


# Stopping on an error: one sentence with the cause and the fix. Only a bug gets a traceback.


class Refusal(Exception):
    """Ends the run with one sentence."""


@contextmanager
def checking_input() -> Iterator[None]:
    """Goes around the set-up, where a ValueError means bad input. In the loop, it means a bug."""
    try:
        yield
    except ValueError as error:
        raise Refusal(error) from None


@contextmanager
def error_exits() -> Iterator[None]:
    try:
        yield
    except (Refusal, OSError, data.DataError, checkpoint.CheckpointError) as error:
        refuse(error)
    except CompileError as error:
        refuse(f"torch.compile failed ({_first_line(error)}), so drop --compile")
    except (MemoryError, RuntimeError) as error:
        # torch has a class for a GPU's lack of memory. The rest we can know only by their words,
        # which for a CPU's memory differ between Linux on x86, Windows and Arm.
        text = str(error).lower()
        says_memory = re.search("out of memory|can't allocate memory|not enough memory", text)
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or says_memory:
            refuse(f"a rank ran out of memory, {flags.LESS_MEMORY}")
        if re.search("timed out|wait timeout", text):
            refuse("a collective timed out, so look for a rank that is stuck, or raise --timeout")
        if re.search("connection (closed|reset) by peer", text):
            refuse("another rank has ended, so look for its error, or for a lack of memory")
        raise
    except KeyboardInterrupt:
        sys.exit(130)


def refuse(message: object) -> NoReturn:
    # torchrun follows our message with a traceback of its own, and ends with what is in this file.
    if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        details = {"py_callstack": str(message), "timestamp": int(time.time())}
        with suppress(OSError):
            Path(path).write_text(json.dumps({"message": {"message": "", "extraInfo": details}}))
    # Usually all ranks have the same error, and it should be printed once. So the others wait, and
    # torchrun ends them as soon as rank 0 has exited.
    if int(os.environ.get("LOCAL_RANK", 0)) != 0:
        time.sleep(5)
    sys.exit(f"error: {message}")


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
