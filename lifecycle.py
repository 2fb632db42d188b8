"""How a run of train.py starts, saves and ends. None of this is a parallel technique.

`start` loads a checkpoint if the flags ask for one, and gives the `Run` that the loop calls between
steps. One rule holds throughout: all ranks must take the same decision in the same step. A rank
that saved or stopped by itself would leave the others waiting in a collective.
"""

import math
import os
import sys
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor
from torch._dynamo.exc import TorchDynamoException as CompileError  # has no public name

if TYPE_CHECKING or not __package__:  # run from a checkout
    import accumulate
    import checkpoint
    import data
    import device
    import flags
    import progress
    import report
else:  # installed
    from . import accumulate, checkpoint, data, device, flags, progress, report
if TYPE_CHECKING:
    from model import ModelConfig
    from train import Job

PATIENCE = 10  # the run ends after this many steps in a row with a loss or gradient of NaN or inf

# Between steps


@contextmanager
def start(job: "Job", corpus: data.Corpus) -> Iterator["Run"]:
    """Resumes if asked to, then opens the log and starts to listen for signals."""
    config = job.config
    settings = asdict(config) | asdict(job.shape)
    settings |= {"ranks": device.world_size(), "data": corpus.fingerprint, "dtype": str(job.dtype)}
    path = find_start(config)
    step = resume(job, path, corpus, settings) if path else 0
    file = Path(config.out, "metrics.jsonl") if config.out else None
    with (
        progress.stop_signals() as signals,
        progress.progress_log(config.steps, done=step, file=file, is_main=device.is_main()) as log,
    ):
        yield Run(job, corpus, settings, step, log, signals)


@dataclass
class Run:
    job: "Job"
    corpus: data.Corpus
    settings: dict[str, Any]  # saved in each checkpoint, so that a resume can notice a change
    resumed_step: int  # 0 for a fresh start
    record: Callable[[Mapping[str, float], str], None]
    signals: list[int]  # the requests to stop that this rank has received
    stopping: bool = False  # whether any rank had received one by the end of the last step
    failures: int = 0  # how many steps in a row have not been finite

    @contextmanager
    def timed(self, step: int) -> Iterator[Callable[[], float]]:
        """Times a step. With --profile it also traces the third one, when all is warmed up."""
        config = self.job.config
        watch: AbstractContextManager = nullcontext()
        if config.out and config.profile and step == min(self.resumed_step + 3, config.steps):
            watch = profiler(config.out)
        with watch:
            start = time.perf_counter()
            yield lambda: end - start  # `end` is set below
            # A signal may reach only one rank, or each rank in a different step. So all ranks add
            # up their signals, to stop together. Reading that sum also waits until the device has
            # finished the step, so the clock needs no wait of its own.
            signals = torch.full((), len(self.signals), device=self.job.device)
            self.stopping = bool(device.all_reduce(signals))
            end = time.perf_counter()

    def log(self, metrics: dict[str, Any], seconds: float) -> None:
        """Records a step, and ends a run whose loss has blown up."""
        metrics = metrics | {"seconds": seconds}
        self.record(metrics, report.summary(metrics))

        # In fp16, a skipped step is normal for as long as the loss scale can still come down.
        can_rescale = self.job.loss_scale is not None and self.job.loss_scale.value >= 1
        if math.isfinite(metrics["loss"]) and (can_rescale or not metrics["skipped"]):
            self.failures = 0
            return
        self.failures += 1
        if self.failures >= PATIENCE or metrics["step"] == self.job.config.steps:
            first = metrics["step"] - self.failures + 1
            raise Refusal(
                f"the loss or its gradient has been non-finite since step {first}, "
                "so lower --lr or use a wider --dtype"
            )

    def save_or_stop(self, step: int) -> bool:
        """Saves if a save is due, or if a signal has come. Returns whether the run should stop."""
        config = self.job.config
        wanted = self.stopping or is_due(step, config.save_every) or step == config.steps
        if config.out and wanted and self.failures == 0:
            save(self.job, config.out, step, self.settings)
        if self.stopping:
            report.say(f"stopped     by a signal after step {step}")
        return self.stopping

    def validate_if_due(self, step: int) -> None:
        config = self.job.config
        if is_due(step, config.eval_every) and step < config.steps:  # `finish` does the last
            loss = report.evaluate(self.job, self.corpus)
            report.say(f"validation  loss {loss:.3f} at step {step}")

    def finish(self) -> None:
        """Exports, validates and samples, as far as the flags ask."""
        config = self.job.config
        if config.export:
            checkpoint.export(config.export, self.job.model)
            report.say(f"exported    {config.export}")
        if config.eval_batches:
            report.say(f"validation  loss {report.evaluate(self.job, self.corpus):.3f}")
        if config.sample_tokens:
            text = report.sample(self.job, self.corpus)
            report.say("sample      " + text.replace("\n", "\n            "))


def is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def profiler(out: str) -> AbstractContextManager:
    path = str(Path(out, f"trace-rank{device.rank()}.json"))
    return torch.profiler.profile(on_trace_ready=lambda trace: trace.export_chrome_trace(path))


# Saving and resuming


def save(job: "Job", out: str, step: int, settings: Mapping[str, Any]) -> None:
    path = checkpoint.save(
        out,
        step,
        job.model,
        job.optimizer,
        job.config.keep,
        sharded=job.config.save_form == "sharded",
        settings=settings,
        extra={"loss_scale": asdict(job.loss_scale) if job.loss_scale else None},
    )
    report.say(f"saved       {path}")


def resume(job: "Job", path: Path, corpus: data.Corpus, settings: Mapping[str, Any]) -> int:
    """Loads a checkpoint. Returns its step, which also fixes the next batch and learning rate."""
    config = job.config
    if config.strategy == "ddp":
        # DDP rebuilds its buckets after its first backward, which changes how its sums round. To
        # match an unbroken run bit for bit, we take one step now. The load then overwrites it.
        job.step(1, corpus.batch(1, config.batch_size, config.seed))
        job.optimizer.state.clear()  # or it would be held beside the state that is loaded
    must_match = asdict(job.shape)
    del must_match["seq_len"], must_match["dropout"]  # no weight depends on these
    loaded = checkpoint.load(path, job.model, job.optimizer, require=must_match)
    if loaded.step > config.steps:
        raise Refusal(f"{path} is past --steps {config.steps}, so ask for {loaded.step} or more")
    saved_scale = (loaded.extra or {}).get("loss_scale")
    if job.loss_scale and saved_scale:
        job.loss_scale = accumulate.LossScale(**saved_scale)
    report.say(f"resumed     {path}")

    # Where today's flags differ from the checkpoint's, the flags win, and we warn.
    job.optimizer.param_groups[0]["weight_decay"] = config.weight_decay
    watched = "data batch_size seq_len seed steps lr warmup weight_decay clip dropout balance dtype"
    for name in watched.split():
        now = settings[name]
        before = loaded.settings.get(name, now)
        if before != now:
            report.say(f"warning     {name.replace('_', ' ')} was {before} and is now {now}")
    return loaded.step


def seed_dropout(job: "Job", step: int) -> None:
    """Seeds from the step, so that a checkpoint needs no generator state."""
    # Tensor-parallel ranks have the same tokens and must drop the same features, so they share a
    # seed. Under sequence parallelism, each of them has its own tokens again.
    stream = device.rank() if job.config.sequence_parallel else job.meshes.batch_group.rank()
    torch.manual_seed(zlib.crc32(f"{job.config.seed} {step} {stream}".encode()))


def find_start(config: flags.Config) -> Path | None:
    """Checks the places that the run will write to. Returns the checkpoint to resume, if any."""
    if config.export:
        if Path(config.export).is_dir():
            raise Refusal(f"--export {config.export} is a folder, so name a file in it")
        checkpoint.check_writable(Path(config.export).parent)
    path = Path(config.resume) if config.resume else None
    if not config.out:
        return path
    checkpoint.check_writable(config.out)
    if config.resume == "":  # --resume with no value
        return checkpoint.find_latest(config.out, report=report.say)

    present = [found.resolve() for found in checkpoint.list_checkpoints(config.out)]  # newest first
    resumes_from_out = path is not None and path.resolve().parent == Path(config.out).resolve()
    if present and not resumes_from_out:
        raise Refusal(f"{config.out} has checkpoints, so use a bare --resume or another --out")
    if path and path.resolve() in present[1:]:
        newest = present[0].name
        report.say(f"warning     a bare --resume will prefer {newest} until this run passes it")
    return path


# Setting up


def process_group(config: flags.Config, where: torch.device) -> AbstractContextManager:
    return device.process_group(
        where, backend=config.backend, init_method=config.init_method, timeout=config.timeout
    )


def pick_dtype(config: flags.Config, where: torch.device) -> torch.dtype:
    """--dtype, or else bf16 on an accelerator that has it in hardware, or else fp32."""
    if config.dtype:
        return getattr(torch, config.dtype)
    if where.type == "cpu":
        return torch.float32
    native_only = {"including_emulation": False} if where.type == "cuda" else {}
    has_bf16 = torch.get_device_module(where).is_bf16_supported(**native_only)
    return torch.bfloat16 if has_bf16 else torch.float32


def read_weights(config: flags.Config) -> dict[str, Tensor] | None:
    """The weights in --init-from, memory-mapped, so that a rank reads only what it needs."""
    if config.init_from is None:
        return None
    try:
        return dict(torch.load(config.init_from, map_location="cpu", weights_only=True, mmap=True))
    except Exception as error:
        cause = getattr(error, "strerror", None) or "it is not a file that --export wrote"
        raise ValueError(f"cannot start from {config.init_from}: {cause}") from None


def check_degrees(config: flags.Config, shape: "ModelConfig") -> None:
    """Refuses a layout that doesn't fit the number of ranks, or the sizes of the model."""
    ranks = device.world_size()
    if config.strategy == "single" and ranks > 1:
        raise ValueError(f"--strategy single is for one process, not {ranks}, so use ddp")
    split_by_tp = {"heads": shape.heads, "key-value heads": shape.kv_heads}
    if not config.experts:
        split_by_tp["hidden features"] = shape.hidden
    if config.sequence_parallel:
        split_by_tp["tokens of a sequence"] = shape.seq_len
    for what, count in split_by_tp.items():
        if count % config.tp != 0:
            most = math.gcd(ranks // config.replicas, *split_by_tp.values())
            raise ValueError(f"--tp {config.tp} does not divide {count} {what}, so try --tp {most}")


def check_cuda_graphs(config: flags.Config, where: torch.device) -> None:
    """A CUDA graph reuses its outputs' memory, so a gradient can't live into the next forward."""
    uses_graphs = where.type == "cuda" and config.compile_mode in (
        "reduce-overhead",
        "max-autotune",
    )
    rows = math.ceil(config.batch_size / max(1, device.world_size() // config.tp))  # on one rank
    if uses_graphs and (config.micro_batch_size or rows) < rows:
        raise ValueError(
            f"--compile-mode {config.compile_mode} uses CUDA graphs, which can't accumulate "
            "gradients, so drop --micro-batch-size or use max-autotune-no-cudagraphs"
        )


# Error exits: bad input gets one sentence, and a bug gets its traceback


class Refusal(Exception):
    """Ends the run with one sentence and no traceback."""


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
        refuse(f"torch.compile failed ({str(error).splitlines()[0]}), so drop --compile")


def refuse(message: object) -> NoReturn:
    # Usually all ranks have the same error, and it should be printed once. So the others wait, and
    # torchrun ends them as soon as rank 0 has exited.
    if int(os.environ.get("LOCAL_RANK", 0)) != 0:
        time.sleep(5)
    sys.exit(f"error: {message}")
