"""Trains a small transformer in any layout. This is where the other files meet.

    torchrun --nproc-per-node 2 train.py                        # FSDP2
    torchrun --nproc-per-node 4 train.py --replicas 2           # HSDP
    torchrun --nproc-per-node 4 train.py --experts 4 --tp 2 --ep 2

From the top: `train` is the loop, `Job.step` is one optimizer step, and `build_model` and
`apply_strategy` apply the techniques in order. You can stop there. The flags, the printing,
and how a run starts, resumes and stops are in the folder chores/, which you need not read.

A layout is a way to spread the work over the ranks, and it never changes the maths. With one seed,
every layout starts from the same weights, sees the same batches and gets the same gradients.
(Only dropout's random masks differ.)
"""

from chores import ctrl_c  # noqa: F401 (it must come before torch)

# isort: split
import math
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import accumulate
import checkpoint
import data
import device
import model as toy
import model_parallel
import parallel
import zero
from chores import errors, flags, reading, report, resuming, saving, starting, stopping


def train(job: "Job", corpus: data.Corpus, resume_from: Path | None = None) -> None:
    config, model = job.config, job.model
    settings = saving.settings_of(config, corpus, job.dtype)
    done, seen = 0, 0  # the steps that are done, and the sequences that they have trained on
    if resume_from:
        done, seen = resume(job, resume_from, settings)
    dtype_name = config.dtype_on(job.device.type)
    divergence = stopping.Divergence(config.steps, dtype_name, job.loss_scale, config.out)
    with (
        stopping.on_signals(job.device) as vote_to_stop,
        report.step_log(config, job.device, done) as log,
    ):
        for step in range(done + 1, config.steps + 1):
            with report.profile(config, step, done):
                start = time.perf_counter()
                # Every rank makes the same global batch, and `job.step` takes this rank's part.
                batch = corpus.batch_after(seen, config.batch_size, config.seed)
                metrics = job.step(step, batch)
                # A signal to stop may reach only one rank, so the ranks vote, by an all-reduce. To
                # read its result makes the host wait for the device, so the time below is true.
                must_stop = vote_to_stop()
                metrics["seconds"] = time.perf_counter() - start
            seen += config.batch_size
            metrics["epoch"] = seen / corpus.sequences_in_epoch
            if config.eval_batches and config.is_due(step, config.eval_every):
                metrics["validation_loss"] = report.validate(config, corpus, model, job.batch_loss)
            log(metrics)

            is_finite = divergence.check(step, metrics["loss"], metrics["skipped"])
            if config.out and is_finite and (must_stop or config.is_due(step, config.save_every)):
                settings["sequences_seen"] = seen
                saving.save(config, step, model, job.optimizer, job.loss_scale, settings)
            if must_stop:
                stopping.say_stopped(config, step, is_finite)
                return
    finish(job, corpus, done)


# One step


@dataclass
class Job:
    """All that one rank needs to take a step."""

    config: flags.Config
    device: torch.device
    dtype: torch.dtype
    meshes: parallel.Meshes
    model: nn.Module
    optimizer: torch.optim.Optimizer
    loss_scale: accumulate.LossScale | None  # for fp16
    cross_entropy: Callable[..., Tensor]  # `summed_cross_entropy`, which may be compiled
    parameter_count: int
    expert_counts: list[Tensor] = field(default_factory=list)  # of this step, for the log

    def step(self, step: int, batch: Mapping[str, Tensor]) -> dict[str, Any]:
        """One optimizer step on the global batch, which is all ranks' data. Returns its metrics."""
        config, group = self.config, self.meshes.batch_group
        seed_dropout(config, step, group)
        for param_group in self.optimizer.param_groups:
            param_group["lr"] = learning_rate(config, step)

        # Forward and backward on each micro-batch, then clip, then update.
        result = accumulate.train_step(
            self.model,
            self.optimizer,
            self.micro_batches(batch),
            self.summed_loss,
            group=group,
            sync=sync_mode(config),
            max_norm=config.clip or math.inf,
            loss_scale=self.loss_scale,
        )

        metrics = {"step": step, **asdict(result), "lr": learning_rate(config, step)}
        if self.expert_counts:
            metrics["expert_load"] = report.expert_load(self.expert_counts, group)
            self.expert_counts.clear()
        if self.loss_scale:
            metrics["loss_scale"] = self.loss_scale.value
        return metrics

    def micro_batches(self, batch: Mapping[str, Tensor]) -> list[Any]:
        """This rank's sequences of the global batch, in micro-batches, on its device."""
        size, group = self.config.micro_batch_size, self.meshes.batch_group
        # The ranks compared their data at the start of the run, so we need no check in each step.
        mine = accumulate.split_batch(
            batch, size, group, same_size=self.config.compile, check=False
        )
        return device.to_device(mine, self.device, non_blocking=True)

    def summed_loss(self, micro: Mapping[str, Tensor]) -> Tensor:
        """The sum of the tokens' losses, which `train_step` turns into a mean over all tokens."""
        with model_parallel.sharded_logits(self.model):  # under tp, no rank holds all the logits
            logits, routing = self.forward(micro["inputs"])
        loss = self.cross_entropy(logits, micro["labels"], overwrite=True)
        # With --experts, a block has several MLPs, and a router picks a few for each token. In
        # training, an extra loss keeps the router from always picking the same ones.
        if routing is not None and self.model.training:
            tokens = (micro["labels"] != accumulate.IGNORE).sum(1)  # in each sequence
            loss = loss + self.config.balance * (routing.imbalance * tokens).sum()
            is_real = (tokens > 0)[:, None, None]  # a masked sequence doesn't count
            self.expert_counts.append((routing.counts * is_real).sum(0))
        return loss

    def batch_loss(self, batch: Mapping[str, Tensor]) -> Tensor:
        """The same sum over a whole global batch, for validation."""
        mine = sum(map(self.summed_loss, self.micro_batches(batch)))
        return device.all_reduce(mine, group=self.meshes.batch_group)

    def forward(self, inputs: Tensor) -> Any:
        inputs = inputs.to(self.device)
        # ZeRO-3 and FSDP cast the weights as they all-gather them. The others need autocast.
        if self.dtype == torch.float32 or self.config.strategy in flags.SHARDS_WEIGHTS:
            return self.model(inputs)
        with torch.autocast(self.device.type, self.dtype):
            return self.model(inputs)


def learning_rate(config: flags.Config, step: int) -> float:
    """A linear warm-up, and then a cosine down to a tenth.

    The rate follows from the step alone, so a checkpoint needs no state of a scheduler.
    """
    if step <= config.warmup:
        return config.lr * step / config.warmup
    fraction = (step - config.warmup) / max(1, config.steps - config.warmup)
    return config.lr * (0.1 + 0.9 * (1 + math.cos(math.pi * fraction)) / 2)


def sync_mode(config: flags.Config) -> str:
    """Which of a step's micro-batches reduce their gradients, unless --grad-sync says.

    To reduce only after the last micro-batch sends least, as lesson 5's `no_sync` does. But until
    then, a rank must add up full gradients. So we put a reduction off only where that takes no more
    memory, or where we must. Lesson 21 has the three modes.
    """
    if config.grad_sync:
        return config.grad_sync
    if config.strategy == "fsdp2" and config.replicas > 1:
        return "replicas-last"  # HSDP's all-reduce can wait, since the shards add up meanwhile
    if config.strategy == "fsdp1" and config.offload:
        return "last"  # we must: FSDP1 would keep its latest reduction, and lose the earlier ones
    if config.shards_weights or config.strategy == "zero2":
        return "every"  # these keep no full gradients
    return "last"  # DDP and stage 1 hold full gradients anyway


def seed_dropout(config: flags.Config, step: int, batch_group: dist.ProcessGroup) -> None:
    """Seeds from the step, so that a checkpoint needs no generator state."""
    # Tensor-parallel ranks have the same tokens and must drop the same features, so they share a
    # seed. Under sequence parallelism, each of them has its own tokens again.
    stream = device.rank() if config.sequence_parallel else batch_group.rank()
    torch.manual_seed(zlib.crc32(f"{config.seed} {step} {stream}".encode()))


# The wiring


def build_model(
    config: flags.Config,
    model: nn.Module,
    meshes: parallel.Meshes,
    dtype: torch.dtype,
    materialize: Callable[..., None],
) -> nn.Module:
    """Takes a model on the meta device, which has shapes but no memory, to one ready to train."""
    # 1. Split the computation: tensor parallelism (tp) and expert parallelism (ep).
    if meshes.tp:
        plan = toy.TP_PLAN | (toy.TP_PLAN_MOE if config.experts else toy.TP_PLAN_MLP)
        model_parallel.apply_tp(  # test_parallel.py is this plan's check
            model, meshes.tp, plan, sequence_parallel=config.sequence_parallel, check=False
        )
    if meshes.ep:
        model_parallel.apply_ep(model, meshes.ep, toy.EXPERTS)

    # 2. Recompute and compile. The top of parallel.py gives the reasons for this order.
    if config.recompute == "selective":
        parts = ["layers.*.attention", toy.EXPERTS] if config.experts else None
        parallel.apply_recompute(model, "selective", blocks=parts)
    if config.compile:
        mode = None if config.compile_mode == "default" else config.compile_mode
        parallel.apply_compile(model, mode=mode, backend=config.compile_backend)
    if config.recompute in ("full", "reentrant"):
        parallel.apply_recompute(model, config.recompute)

    # 3. Split the batch: data parallelism, which may shard the weights too.
    return apply_strategy(config, model, meshes, dtype, materialize)


def apply_strategy(
    config: flags.Config,
    model: nn.Module,
    meshes: parallel.Meshes,
    dtype: torch.dtype,
    materialize: Callable[..., None],
) -> nn.Module:
    """`materialize` gives memory and values to all that this rank holds, so it follows sharding."""
    match config.strategy:
        case "single" | "zero1" | "zero2":  # these ZeRO stages are in `build_optimizer`
            materialize(model)
        case "ddp":
            materialize(model)
            model = parallel.apply_ddp(
                model, find_unused=config.find_unused, sync_buffers=config.sync_buffers
            )
        case "zero3":
            zero.apply_zero3(
                model,
                parallel.find_blocks(model),
                device_type=meshes.data.device_type,
                dtype=dtype,
                reshard_after_forward=config.reshard_after_forward,
            )
            materialize(model)
        case "fsdp2":  # with replicas in the mesh, this is HSDP
            shard_with_fsdp2(config, model, meshes, dtype)
            materialize(model)
        case "fsdp1":  # it can shard only real values, so it materializes each block as it goes
            model = parallel.apply_fsdp1(
                model,
                meshes.data,
                sharding=config.fsdp1_sharding,
                dtype=dtype,
                reduce_dtype=getattr(torch, config.reduce_dtype),
                backward_prefetch=config.fsdp1_prefetch,
                limit_all_gathers=config.limit_all_gathers,
                use_orig_params=config.use_orig_params,
                offload=config.offload,
                materialize=materialize,
            )
    return model


def shard_with_fsdp2(
    config: flags.Config, model: nn.Module, meshes: parallel.Meshes, dtype: torch.dtype
) -> None:
    options: dict[str, Any] = {
        "dtype": dtype,
        "reduce_dtype": getattr(torch, config.reduce_dtype),
        "offload": config.offload,
        "reshard_after_forward": config.reshard_after_forward,
    }
    if meshes.expert_data:  # under tp or ep, experts have a mesh of their own
        # An expert's gradient is a sum over all ranks' tokens, so it has its own divisor, as in
        # lesson 18. The docstring of `apply_expert_fsdp` explains that, and the PREMUL_SUM patch.
        parallel.apply_expert_fsdp(
            model,
            meshes.expert_data,
            toy.EXPERTS,
            divide_factor=config.expert_divide_factor,
            force_sum=config.force_sum,
            **options,
        )
        if not config.force_sum and "nccl" not in dist.get_backend_config():
            device.patch_premul_sum()
    parallel.apply_fsdp2(model, meshes.data, find_unused=False, **options)  # ours uses every weight
    parallel.apply_prefetch(
        model, forward=config.forward_prefetch, backward=config.backward_prefetch
    )


def build_optimizer(
    config: flags.Config, model: nn.Module, kind: Callable[..., Any], **settings: Any
) -> torch.optim.Optimizer:
    # Weight decay applies to all but the norms. We find norms by name, because FSDP1 makes every
    # parameter 1-D.
    decayed = [p for name, p in model.named_parameters() if "norm" not in name]
    norms = [p for name, p in model.named_parameters() if "norm" in name]
    groups = [{"params": decayed, "weight_decay": config.weight_decay}]
    if norms:
        groups.append({"params": norms, "weight_decay": 0.0})
    if config.strategy in ("zero1", "zero2"):
        stage = 1 if config.strategy == "zero1" else 2
        return zero.ZeroOptimizer(groups, kind, stage, model=model, lr=config.lr, **settings)
    return kind(groups, lr=config.lr, **settings)


def build_job(
    config: flags.Config,
    where: torch.device,
    *,
    meshes: parallel.Meshes | None = None,  # of an earlier job that has the same layout
    resumes: bool = False,
    dry_run: bool = False,
) -> Job:
    """Raises ValueError for a layout that can't work. A dry run's model gets no memory."""
    flags.check_layout(config, device.world_size(), where.type)
    meshes = meshes or parallel.build_meshes(
        where.type, replicas=config.replicas, tp=config.tp, ep=config.ep, experts=config.experts > 0
    )
    dtype = getattr(torch, config.dtype_on(where.type))
    model, materialize = device.deferred(
        lambda: toy.Transformer(config.shape),
        where,
        seed=config.seed,
        weights=None if dry_run else first_weights(config, resumes),
        offload=config.offload,
    )
    count = sum(parameter.numel() for parameter in model.parameters())
    if dry_run:
        wrapped = build_model(config, model, meshes, dtype, materialize=lambda _: None)
    else:
        flags.check_memory(config, count, device.world_size(), where)
        wrapped = build_model(config, model, meshes, dtype, materialize)
    optimizer = build_optimizer(config, wrapped, torch.optim.AdamW, betas=(0.9, 0.95), fused=True)
    loss_scale = accumulate.LossScale() if dtype == torch.float16 else None
    cross_entropy: Callable[..., Tensor] = model_parallel.summed_cross_entropy
    if config.compile:
        cross_entropy = torch.compile(cross_entropy, backend=config.compile_backend)
    return Job(config, where, dtype, meshes, wrapped, optimizer, loss_scale, cross_entropy, count)


def first_weights(config: flags.Config, resumes: bool) -> dict[str, Tensor] | None:
    """The state dict that the model starts from, or None if its weights are to be drawn."""
    if resumes:  # drawing is slow, and the checkpoint will replace the weights, so zeros will do
        with torch.device("meta"):
            shapes = toy.Transformer(config.shape).state_dict()
        return {name: torch.zeros(()).expand_as(tensor) for name, tensor in shapes.items()}
    if config.init_from:
        return reading.read_weights(config.init_from, config.shape)
    return None


# Before and after the loop


def resume(job: Job, path: Path, settings: Mapping[str, Any]) -> tuple[int, int]:
    """Loads a checkpoint. Returns how many steps are done, and how many sequences are seen."""
    config = job.config
    if config.strategy == "ddp":
        # DDP rebuilds its buckets after its first backward, which changes how its sums round. To
        # match an unbroken run bit for bit, we take one step now. The load then overwrites it.
        tokens = torch.zeros(config.batch_size, config.seq_len, dtype=torch.long)
        job.step(1, {"inputs": tokens, "labels": tokens})
    return resuming.load(
        path, config, job.model, job.optimizer, job.loss_scale, settings, learning_rate
    )


def finish(job: Job, corpus: data.Corpus, done: int) -> None:
    config, model = job.config, job.model
    if config.export:
        extra = {"is_text": corpus.is_text}  # scripts/use.py needs to know what a token is
        checkpoint.export(config.export, model, settings=asdict(config.shape), extra=extra)
        report.say(f"exported    {config.export}")
    if config.eval_batches and done == config.steps:  # the run had no step left to validate
        report.say(f"validation  loss {report.validate(config, corpus, model, job.batch_loss):.3f}")
    if config.sample_tokens:
        text = report.sample(config, corpus, model, job.forward)
        report.say("sample      " + text.replace("\n", "\n            "))


def main(argv: Sequence[str] | None = None) -> None:
    with errors.error_exits(), starting.start(argv) as (config, corpus, where, resume_from):
        with errors.checking_input():
            job = build_job(config, where, resumes=resume_from is not None)
            flags.check_corpus(config, corpus)
        report.describe(
            config, corpus, job.meshes, job.model, job.parameter_count, sync_mode(config)
        )
        train(job, corpus, resume_from)


if __name__ == "__main__":
    main()
