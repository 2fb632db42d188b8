"""Trains a small transformer in any layout. This is where the other files meet.

    torchrun --nproc-per-node 2 train.py                        # FSDP2
    torchrun --nproc-per-node 4 train.py --replicas 2           # HSDP
    torchrun --nproc-per-node 4 train.py --experts 4 --tp 2 --ep 2

Read `build_model` for the order in which the techniques go on, `Job.step` for one optimizer step,
and `train` for the loop. The flags are in flags.py. The layout never changes the maths: with the
same seed, every layout starts from the same weights, sees the same batches and gets the same
gradients.
"""

import math
import os
import sys
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch._dynamo.exc import TorchDynamoException as CompileError  # has no public name
from torch.distributed.tensor import DTensor
from tqdm import tqdm

if TYPE_CHECKING or not __package__:  # run from a checkout
    import accumulate
    import checkpoint
    import data
    import device
    import flags
    import model_parallel
    import parallel
    import progress
    import zero
    from model import ModelConfig, Transformer
else:  # installed
    from . import (
        accumulate,
        checkpoint,
        data,
        device,
        flags,
        model_parallel,
        parallel,
        progress,
        zero,
    )
    from .model import ModelConfig, Transformer

__all__ = ["main"]

EXPERTS = "layers.*.mlp.experts"
# The embedding and the head stay whole on each tp rank, so any vocabulary size will do.
TP_PLAN = {
    "embed": "split",
    "layers.*.*_norm": "tokenwise",
    "layers.*.attention": "enter",
    "layers.*.attention.query": "colwise",
    "layers.*.attention.key": "colwise",
    "layers.*.attention.value": "colwise",
    "layers.*.attention.out": "rowwise",
    "norm": "tokenwise",
    "head": "join",
}
TP_PLAN_MLP = {
    "layers.*.mlp": "enter",
    "layers.*.mlp.gate": "colwise",
    "layers.*.mlp.up": "colwise",
    "layers.*.mlp.down": "rowwise",
}
TP_PLAN_MOE = {"layers.*.mlp.router": "tokenwise", "layers.*.mlp.balance": "join"}
SHARDS_WEIGHTS = ("zero3", "fsdp1", "fsdp2")
PATIENCE = 10  # steps in a row that may fail to be finite


class Refusal(Exception):
    """Ends the run with one sentence and no traceback."""


def build_model(
    config: flags.Config,
    model: nn.Module,
    meshes: parallel.Meshes,
    dtype: torch.dtype,
    materialize: Callable[..., None],
) -> nn.Module:
    """Takes a model on the meta device through TP, EP, compile, recompute and data parallelism."""
    if meshes.tp:
        plan = TP_PLAN | (TP_PLAN_MOE if config.experts else TP_PLAN_MLP)
        model_parallel.apply_tp(model, meshes.tp, plan, sequence_parallel=config.sequence_parallel)
    if meshes.ep:
        model_parallel.apply_ep(model, meshes.ep, EXPERTS)

    # "selective" has to see the matmuls and must not see FSDP, so it goes on first, on the
    # innermost parts. The other modes go around compile: inside it, a block with experts would
    # not be compiled at all.
    if config.recompute == "selective":
        parts = ["layers.*.attention", EXPERTS] if config.experts else None
        parallel.apply_recompute(model, "selective", blocks=parts)
    if config.compile:
        mode = None if config.compile_mode == "default" else config.compile_mode
        parallel.apply_compile(model, mode=mode, backend=config.compile_backend)
    if config.recompute != "selective":
        parallel.apply_recompute(model, config.recompute)

    policy: dict[str, Any] = {
        "dtype": dtype,
        "reduce_dtype": getattr(torch, config.reduce_dtype),
        "offload": config.offload,
    }
    if config.strategy == "fsdp1":  # it flattens real values, so it materialises as it goes
        return parallel.apply_fsdp1(
            model,
            meshes.data,
            sharding=config.fsdp1_sharding,
            backward_prefetch=config.fsdp1_prefetch,
            limit_all_gathers=config.limit_all_gathers,
            use_orig_params=config.use_orig_params,
            materialize=materialize,
            **policy,
        )
    if config.strategy == "fsdp2":
        policy["reshard_after_forward"] = config.reshard_after_forward
        if config.experts and meshes.expert_data:
            token_ranks = device.world_size() // (config.tp if config.sequence_parallel else 1)
            parallel.apply_expert_fsdp(
                model,
                meshes.expert_data,
                EXPERTS,
                divide_factor=config.expert_divide_factor or token_ranks,
                force_sum=config.force_sum,
                **policy,
            )
            if not config.force_sum and "nccl" not in dist.get_backend_config():
                device.patch_premul_sum()
        parallel.apply_fsdp2(model, meshes.data, **policy)
        parallel.apply_prefetch(
            model, forward=config.forward_prefetch, backward=config.backward_prefetch
        )
    if config.strategy == "zero3":
        blocks = parallel.find_blocks(model)
        zero.apply_zero3(model, blocks, device_type=meshes.data.device_type, dtype=dtype)

    materialize(model)
    if config.strategy == "ddp":  # it wraps real weights, so it comes last
        return parallel.apply_ddp(
            model, find_unused=config.find_unused, sync_buffers=config.sync_buffers
        )
    return model


def build_optimizer(
    config: flags.Config, model: nn.Module, kind: Callable[..., Any], **settings: Any
) -> torch.optim.Optimizer:
    """Two groups, the first of them decayed. They go by name, since FSDP1 hides the shapes."""
    decayed = [p for name, p in model.named_parameters() if "norm" not in name]
    norms = [p for name, p in model.named_parameters() if "norm" in name]
    groups = [{"params": decayed, "weight_decay": config.weight_decay}]
    groups += [{"params": norms, "weight_decay": 0.0}] if norms else []
    if config.strategy in ("zero1", "zero2"):
        return zero.ZeroOptimizer(groups, kind, int(config.strategy[-1]), lr=config.lr, **settings)
    return kind(groups, lr=config.lr, **settings)


@dataclass
class Job:
    """All that one rank needs to take a step."""

    config: flags.Config
    shape: ModelConfig
    device: torch.device
    dtype: torch.dtype
    meshes: parallel.Meshes
    model: nn.Module
    optimizer: torch.optim.Optimizer
    loss_scale: accumulate.LossScale | None
    parameter_count: int

    def forward(self, inputs: Tensor) -> Any:
        # The sharded strategies cast weights as they gather them. The others need autocast.
        casts = self.config.strategy in SHARDS_WEIGHTS or self.dtype == torch.float32
        with nullcontext() if casts else torch.autocast(self.device.type, self.dtype):
            return self.model(inputs)

    def micro_batches(self, batch: Mapping[str, Tensor]) -> list[Any]:
        size, group = self.config.micro_batch_size, self.meshes.batch_group
        mine = accumulate.split_batch(batch, size, group, same_size=self.config.compile)
        return device.to_device(mine, self.device, non_blocking=True)

    def step(self, step: int, batch: Mapping[str, Tensor]) -> dict[str, Any]:
        """One optimizer step on a global batch. Returns its metrics."""
        config, group = self.config, self.meshes.batch_group
        # Dropout depends on the step, so no generator needs saving. Ranks that have the same
        # tokens must drop the same ones.
        stream = device.rank() if config.sequence_parallel else group.rank()
        torch.manual_seed(zlib.crc32(f"{config.seed} {step} {stream}".encode()))
        lr = learning_rate(config, step)
        for settings in self.optimizer.param_groups:
            settings["lr"] = lr
        usage = torch.zeros(config.layers, config.experts, dtype=torch.long, device=self.device)

        def summed_loss(micro: Mapping[str, Tensor]) -> Tensor:
            logits, routing = self.forward(micro["inputs"])
            loss = summed_cross_entropy(logits, micro["labels"])
            if routing is not None:  # a sequence counts once for each of its valid tokens
                valid = (micro["labels"] != accumulate.IGNORE).sum(1)
                loss = loss + config.balance * (routing.imbalance * valid).sum()
                usage.add_((routing.counts * (valid > 0)[:, None, None]).sum(0))
            return loss

        result = accumulate.train_step(
            self.model,
            self.optimizer,
            self.micro_batches(batch),
            summed_loss,
            group=group,
            sync=config.sync,
            max_norm=config.clip or math.inf,
            loss_scale=self.loss_scale,
        )
        metrics = {"step": step, **asdict(result), "lr": lr}
        if config.experts and result.tokens:  # the busiest expert's tokens over an even share
            counts = device.all_reduce(usage, group=group).float()
            metrics["expert_load"] = (counts.max() / counts.mean()).item()
        if self.loss_scale:
            metrics["loss_scale"] = self.loss_scale.value
        return metrics


def summed_cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="sum")


def learning_rate(config: flags.Config, step: int) -> float:
    if step <= config.warmup:
        return config.lr * step / config.warmup
    progress = (step - config.warmup) / max(1, config.steps - config.warmup)
    return config.lr * (0.1 + 0.9 * (1 + math.cos(math.pi * progress)) / 2)


def build_job(
    config: flags.Config, where: torch.device, materialize: Callable[..., None] | None = None
) -> Job:
    """Raises ValueError for a layout that can't work. `materialize` stands in for the usual one."""
    sizes = {one.name: getattr(config, one.name) for one in fields(ModelConfig)}
    sizes["vocab_size"] = config.vocab_size or 256
    shape = ModelConfig(**sizes)
    check_degrees(config, shape)
    meshes = parallel.build_meshes(where.type, replicas=config.replicas, tp=config.tp, ep=config.ep)
    dtype = pick_dtype(config, where)
    with torch.device("meta"):
        model: nn.Module = Transformer(shape)
    count = sum(parameter.numel() for parameter in model.parameters())
    materialize = materialize or device.materializer(
        model, where, seed=config.seed, weights=read_weights(config), offload=config.offload
    )
    model = build_model(config, model, meshes, dtype, materialize)
    optimizer = build_optimizer(config, model, torch.optim.AdamW, betas=(0.9, 0.95), fused=True)
    loss_scale = accumulate.LossScale() if dtype == torch.float16 else None
    return Job(config, shape, where, dtype, meshes, model, optimizer, loss_scale, count)


def check_degrees(config: flags.Config, shape: ModelConfig) -> None:
    ranks = device.world_size()
    if config.strategy == "single" and ranks > 1:
        raise ValueError(f"--strategy single is for one process, not {ranks}, so use ddp")
    split = {"heads": shape.heads, "key-value heads": shape.kv_heads}
    split |= {} if config.experts else {"hidden features": shape.hidden}
    split |= {"tokens of a sequence": shape.seq_len} if config.sequence_parallel else {}
    for what, count in split.items():
        if count % config.tp:
            most = math.gcd(ranks // config.replicas, *split.values())
            raise ValueError(f"--tp {config.tp} does not divide {count} {what}, so try --tp {most}")


def pick_dtype(config: flags.Config, where: torch.device) -> torch.dtype:
    if config.dtype:
        return getattr(torch, config.dtype)
    if where.type == "cpu":
        return torch.float32
    native_only = {"including_emulation": False} if where.type == "cuda" else {}
    has_bf16 = torch.get_device_module(where).is_bf16_supported(**native_only)
    return torch.bfloat16 if has_bf16 else torch.float32


def read_weights(config: flags.Config) -> dict[str, Tensor] | None:
    if config.init_from is None:
        return None
    try:
        return dict(torch.load(config.init_from, "cpu", weights_only=True, mmap=True))
    except Exception as error:
        cause = getattr(error, "strerror", None) or "it is not a file that --export wrote"
        raise ValueError(f"cannot start from {config.init_from}: {cause}") from None


@contextmanager
def evaluating(job: Job) -> Iterator[None]:
    job.model.eval()
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):  # not worth a second compile
        yield
    job.model.train()


def evaluate(job: Job, corpus: data.Corpus) -> float:
    """Cross-entropy on held-out text, always on the same batches."""
    config, total = job.config, torch.zeros((), device=job.device)
    with evaluating(job):
        for index in range(config.eval_batches):
            batch = corpus.batch(index, config.batch_size, config.seed, validation=True)
            for micro in job.micro_batches(batch):
                total += summed_cross_entropy(job.forward(micro["inputs"])[0], micro["labels"])
    tokens = config.eval_batches * config.batch_size * config.seq_len
    return device.all_reduce(total, group=job.meshes.batch_group).item() / tokens


def sample(job: Job, corpus: data.Corpus) -> str:
    """Generates a little text. All ranks take part, since each holds part of the model."""
    length = job.config.seq_len
    generator = torch.Generator().manual_seed(job.config.seed)
    tokens = list(b"The ") if corpus.is_text and corpus.vocab_size > 127 else [0]
    with evaluating(job):
        for _ in range(job.config.sample_tokens):
            window = tokens[-length:]
            padded = window + [0] * (length - len(window))  # a length that the tp ranks can split
            logits, _ = job.forward(torch.tensor([padded], device=job.device))
            odds = (logits[0, len(window) - 1].float().cpu() / 0.7).softmax(-1)
            tokens.append(int(torch.multinomial(odds, 1, generator=generator)))
    if not corpus.is_text:
        return " ".join(map(str, tokens))
    text = bytes(min(token, 255) for token in tokens).decode(errors="replace")
    return "".join(c if " " <= c <= "~" or c == "\n" else "?" for c in text)  # safe to print


def say(text: str) -> None:
    if device.is_main():
        tqdm.write(text)  # above the bar, if there is one
        sys.stdout.flush()


def describe(job: Job, corpus: data.Corpus) -> None:
    config, meshes, ranks = job.config, job.meshes, device.world_size()

    def axes(*parts: Any) -> str:
        pairs = [pair for m in parts if m for pair in zip(m.mesh_dim_names, m.shape, strict=True)]
        return " x ".join(f"{name} {size}" for name, size in pairs)

    mesh, units = f"data {ranks}", "the whole model"
    if config.strategy in SHARDS_WEIGHTS:
        mesh, units = axes(meshes.data, meshes.tp), f"{config.layers} blocks and the root"
    if config.experts and meshes.expert_data:
        mesh += f"; experts on {axes(meshes.expert_data, meshes.ep)}"
        units = f"{config.layers} sets of experts, {units}"
    shards = (p.to_local() if isinstance(p, DTensor) else p for p in job.model.parameters())
    held = sum(shard.numel() for shard in shards)
    memory = device.all_reduce(device.memory_report(job.device).allocated, "max").item()
    dtype = str(job.dtype).removeprefix("torch.")
    say(f"device      {ranks} x {job.device.type} over {dist.get_backend()}, computing in {dtype}")
    say(f"mesh        {config.strategy} on {mesh}")
    say(f"units       {units}")
    say(f"parameters  {job.parameter_count:,} in all, {held:,} on rank 0")
    say(f"memory      {memory / 1e6:,.0f} MB per rank")
    say(f"data        {corpus.name}, {len(corpus.train):,} tokens to train on")


def summary(metrics: Mapping[str, Any]) -> str:
    text = f"loss {metrics['loss']:.3f}  grad norm {metrics['grad_norm']:.2f}"
    text += f"  {metrics['tokens'] / metrics['seconds']:,.0f} tokens/s"
    if "expert_load" in metrics:
        text += f"  busiest expert {metrics['expert_load']:.2f}x"
    return text + "  (skipped)" * metrics["skipped"]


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
    if config.resume == "":  # the flag with no value
        return checkpoint.find_latest(config.out, report=say)
    present = [one.resolve() for one in checkpoint.list_checkpoints(config.out)]
    if present and (path is None or path.resolve().parent != Path(config.out).resolve()):
        raise Refusal(f"{config.out} has checkpoints, so use a bare --resume or another --out")
    if path and path.resolve() in present[1:]:
        say(f"warning     a bare --resume will prefer {present[0].name} until this run passes it")
    return path


def resume(job: Job, path: Path, corpus: data.Corpus, settings: Mapping[str, Any]) -> int:
    """Returns the step, which is also the position in the data and in the schedule."""
    config = job.config
    if config.strategy == "ddp":
        # DDP sorts its buckets anew after one backward, which changes how its sums round. A step
        # that the load will overwrite brings them to where an unbroken run has them.
        job.step(1, corpus.batch(1, config.batch_size, config.seed))
    shape = {k: v for k, v in asdict(job.shape).items() if k not in ("seq_len", "dropout")}
    loaded = checkpoint.load(path, job.model, job.optimizer, require=shape)
    if loaded.step > config.steps:
        raise Refusal(f"{path} is past --steps {config.steps}, so ask for {loaded.step} or more")
    if job.loss_scale and (saved := (loaded.extra or {}).get("loss_scale")):
        job.loss_scale = accumulate.LossScale(**saved)
    say(f"resumed     {path}")
    # The flags have the last word, but a change of course should not go unnoticed.
    job.optimizer.param_groups[0]["weight_decay"] = config.weight_decay
    watched = "data batch_size seq_len seed steps lr warmup weight_decay clip dropout balance dtype"
    for name in watched.split():
        if (before := loaded.settings.get(name, settings[name])) != settings[name]:
            say(f"warning     {name.replace('_', ' ')} was {before} and is now {settings[name]}")
    return loaded.step


def save(job: Job, out: str, step: int, settings: Mapping[str, Any]) -> None:
    path = checkpoint.save(
        out,
        step,
        job.model,
        job.optimizer,
        job.config.keep,
        sharded=job.config.save_form == "sharded",
        settings=settings,
        extra={"loss_scale": job.loss_scale and asdict(job.loss_scale)},
    )
    say(f"saved       {path}")


def profiler(out: str) -> AbstractContextManager:
    path = str(Path(out, f"trace-rank{device.rank()}.json"))
    return torch.profiler.profile(on_trace_ready=lambda trace: trace.export_chrome_trace(path))


def train(job: Job, corpus: data.Corpus) -> None:
    config, out = job.config, job.config.out
    settings = asdict(config) | asdict(job.shape) | {"ranks": device.world_size()}
    settings |= {"data": corpus.fingerprint, "dtype": str(job.dtype)}
    start = find_start(config)
    done = resume(job, start, corpus, settings) if start else 0
    traced_step = min(done + 3, config.steps) if config.profile else None  # once warmed up
    file, failures = Path(out, "metrics.jsonl") if out else None, 0

    with (
        progress.stop_signals() as signals,
        progress.progress_log(config.steps, done=done, file=file, is_main=device.is_main()) as log,
    ):
        for step in range(done + 1, config.steps + 1):
            watch = profiler(out) if out and step == traced_step else nullcontext()
            with watch, device.timer(job.device) as took:
                metrics = job.step(step, corpus.batch(step, config.batch_size, config.seed))
            metrics["seconds"] = took()
            log(metrics, summary(metrics))

            # fp16 overflows now and then by design, while its scale comes down.
            can_rescale = job.loss_scale and job.loss_scale.value >= 1
            failed = not math.isfinite(metrics["loss"]) or (metrics["skipped"] and not can_rescale)
            failures, is_last = failures + 1 if failed else 0, step == config.steps
            if failures >= PATIENCE or (failures and is_last):
                raise Refusal(
                    f"the loss or its gradient has been non-finite since step {step - failures + 1}"
                    ", so lower --lr or use a wider --dtype"
                )

            # A signal may reach one rank only, or each in a different step, so the ranks confer.
            stopping = bool(device.all_reduce(len(signals)))
            if out and not failed and (is_due(step, config.save_every) or is_last or stopping):
                save(job, out, step, settings)
            if stopping:
                say(f"stopped     by a signal after step {step}")
                return
            if is_due(step, config.eval_every) and not is_last:
                say(f"validation  loss {evaluate(job, corpus):.3f} at step {step}")

    if config.export:
        checkpoint.export(config.export, job.model)
        say(f"exported    {config.export}")
    if config.eval_batches:
        say(f"validation  loss {evaluate(job, corpus):.3f}")
    if config.sample_tokens:
        say("sample      " + sample(job, corpus).replace("\n", "\n            "))


def is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def process_group(config: flags.Config, where: torch.device) -> AbstractContextManager:
    return device.process_group(
        where, backend=config.backend, init_method=config.init_method, timeout=config.timeout
    )


def refuse(message: object) -> NoReturn:
    # Usually all ranks have the same complaint. torchrun ends the others once rank 0 has made it.
    if int(os.environ.get("LOCAL_RANK", 0)):
        time.sleep(5)
    sys.exit(f"error: {message}")


def main(argv: Sequence[str] | None = None) -> None:
    try:
        with ExitStack() as stack:
            try:
                config = flags.parse(argv)
                corpus = data.load_corpus(config.data, config.seq_len, config.vocab_size)
                where = device.pick_device(config.device)
                stack.enter_context(process_group(config, where))
                job = build_job(config, where)
            except ValueError as error:  # bad input; from the loop, it would be a bug
                raise Refusal(error) from None
            describe(job, corpus)
            train(job, corpus)
    except (Refusal, OSError, data.DataError, checkpoint.CheckpointError) as error:
        refuse(error)
    except CompileError as error:
        refuse(f"torch.compile failed ({str(error).splitlines()[0]}), so drop --compile")


if __name__ == "__main__":
    main()
