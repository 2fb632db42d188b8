"""Trains a small transformer in any layout. This is where the other files meet.

    torchrun --nproc-per-node 2 train.py                        # FSDP2
    torchrun --nproc-per-node 2 train.py --strategy zero2       # or ddp, zero1, zero3, fsdp1
    torchrun --nproc-per-node 4 train.py --replicas 2           # HSDP

This file assumes lessons 1 to 15. It is lesson 15's script, with flags that choose the layout.

A layout is a way to spread the work over the ranks, and it never changes the maths. With one seed,
every layout starts from the same weights and sees the same batches. Without dropout, whose masks
are random, every layout also gets the same gradients, up to rounding. The main part of a layout is
its strategy, which is the technique that averages the gradients: DDP, a stage of ZeRO, or FSDP.

The three functions that matter are `train`, which is the loop, `Job.step`, which is one optimizer
step, and `build_model`, which applies the techniques. Throughout, `config` holds the flags, so that
`--batch-size` is `config.batch_size`. The modules from the folder chores/ do the routine work of
starting, stopping, printing and checking the flags. You need not open them.

A few lines serve tensor parallelism (--tp) and models with experts (--experts), which come in
lessons 16 to 18. Without those flags they do nothing, and their code comes after the main part.
"""

from chores import ctrl_c  # noqa: F401 (keeps Ctrl-C quiet while torch loads, so it comes first)

# isort: split
import functools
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
from chores import errors, flags, report, resuming, saving, starting, stopping


def main(argv: Sequence[str] | None = None) -> None:
    # `start` reads the flags and the data, picks this rank's device, and connects the ranks. With
    # --resume, it also finds the checkpoint to go on from.
    with errors.error_exits(), starting.start(argv) as (config, corpus, where, resume_from):
        with errors.checking_input():  # turns a bad flag's exception into a one-line message
            job = build_job(config, where, resume_from=resume_from)
            flags.check_corpus(config, corpus)
        describe(job, corpus)
        train(job, corpus, resume_from)


def train(job: "Job", corpus: data.Corpus, resume_from: Path | None = None) -> None:
    config = job.config
    resumed_at = 0  # the step of the checkpoint that we go on from, if there is one
    # `seen` counts the sequences that we have read so far, and so is our place in the data. We
    # can't work it out from the step, because a run may resume with another batch size.
    seen = 0
    if resume_from:
        resumed_at, seen = resume(job, corpus, resume_from)
    divergence = watch_for_divergence(job)

    with (
        stopping.on_signals(job.device) as vote_to_stop,
        report.step_log(config, job.device, resumed_at) as log,
    ):
        for step in range(resumed_at + 1, config.steps + 1):
            with report.profile(config, step, resumed_at):  # does nothing without --profile
                start = time.perf_counter()
                # Every rank makes the same global batch, and `job.step` takes this rank's part.
                batch = corpus.batch_after(seen, config.batch_size, config.seed)
                metrics = job.step(step, batch)

                # Ctrl-C or a cluster's scheduler may ask us to stop, by a signal. That signal may
                # reach only one rank. If that rank stopped alone, the others would hang in their
                # next collective. So a rank only notes the signal, and here all ranks vote, by an
                # all-reduce. If any rank has had a signal, all ranks stop after this step.
                must_stop = vote_to_stop()

                # On a GPU, the host runs ahead of the device (lesson 2). So before we read the
                # clock, the host must wait for the device to finish the step. The vote has seen to
                # that, because it ends by reading its result from the device, as `.item()` does.
                metrics["seconds"] = time.perf_counter() - start

            seen += config.batch_size
            metrics["epoch"] = seen / corpus.sequences_in_epoch
            if config.eval_batches and config.is_due(step, config.eval_every):
                metrics["validation_loss"] = validate(job, corpus)
            log(metrics)

            # If a gradient has an inf or a NaN, `job.step` skips the update. That may be bad luck
            # with one batch, so we go on. But it may also mean that earlier updates have ruined the
            # weights, so we don't save now. After ten such steps in a row, `check` ends the run.
            # (In float16, a gradient that overflows now and then is normal, and doesn't count.)
            is_finite = divergence.check(step, metrics["loss"], metrics["skipped"])
            wants_to_save = must_stop or config.is_due(step, config.save_every)
            if config.out and wants_to_save and is_finite:  # `out` is the folder for checkpoints
                save(job, corpus, step, seen)
            if must_stop:
                stopping.say_stopped(config, step, is_finite)
                return
    finish(job, corpus, resumed_at)  # exports the weights, and prints a sample of generated text


# One step


@dataclass
class Job:
    """All that one rank needs to take a step."""

    config: flags.Config
    device: torch.device
    # Forward and backward may compute in 16 bits, which is faster. They then use 16-bit copies of
    # the weights. The optimizer always updates the originals, which have 32 bits.
    dtype: torch.dtype
    meshes: parallel.Meshes
    model: nn.Module
    optimizer: torch.optim.Optimizer
    # In float16, tiny gradients would round to 0. So `loss_scale` multiplies the loss by a large
    # number before backward, and we divide the gradients by it afterwards. Other dtypes need none.
    loss_scale: accumulate.LossScale | None
    cross_entropy: Callable[..., Tensor]  # F.cross_entropy with reduction="sum", in less memory
    parameter_count: int

    def step(self, step: int, batch: Mapping[str, Tensor]) -> dict[str, Any]:
        """One optimizer step on the global batch, which is all ranks' data. Returns its metrics."""
        config = self.config
        group = self.meshes.batch_group  # the ranks that split the batch: without --tp, all
        seed_dropout(config, step, group)
        for param_group in self.optimizer.param_groups:
            param_group["lr"] = learning_rate(config, step)

        # Forward and backward on each micro-batch, then clip, then update. We send no gradient
        # here. The hooks of DDP, zero.py or FSDP do that during backward.
        result = accumulate.train_step(
            self.model,
            self.optimizer,
            self.micro_batches(batch),
            self.summed_loss,
            group=group,
            sync=sync_mode(config),
            max_norm=config.clip or math.inf,  # --clip 0 turns clipping off
            loss_scale=self.loss_scale,
        )

        # `result` has the loss, the gradient's norm, and whether the update was skipped.
        metrics = {"step": step, **asdict(result), "lr": learning_rate(config, step)}
        if self.loss_scale:
            metrics["loss_scale"] = self.loss_scale.value
        return metrics

    def micro_batches(self, batch: Mapping[str, Tensor]) -> list[Any]:
        """This rank's sequences of the global batch, in micro-batches, on its device."""
        mine = accumulate.split_batch(
            batch,
            self.config.micro_batch_size,
            self.meshes.batch_group,
            same_size=self.config.compile,  # torch.compile would compile again for each new size
            check=False,  # `start` has already checked that all ranks have the same data
        )
        return device.to_device(mine, self.device, non_blocking=True)

    def summed_loss(self, micro: Mapping[str, Tensor]) -> Tensor:
        """The sum of the tokens' losses. As in lesson 5, `train_step` divides by their number."""
        logits, _ = self.forward(micro["inputs"])
        return self.cross_entropy(logits, micro["labels"])

    def forward(self, inputs: Tensor) -> Any:
        inputs = inputs.to(self.device)
        if self.dtype == torch.float32:
            return self.model(inputs)
        # We need 16-bit copies of the weights. A strategy that shards the weights makes copies
        # anyway, when it all-gathers them, and it casts those to `dtype` on the way. Under the
        # other strategies, torch's autocast makes the copies.
        if self.config.strategy in flags.SHARDS_WEIGHTS:
            return self.model(inputs)
        with torch.autocast(self.device.type, self.dtype):
            return self.model(inputs)


def learning_rate(config: flags.Config, step: int) -> float:
    """Rises in a line from 0 to --lr, and then falls along a cosine to a tenth of that.

    The rate follows from the step alone, so a checkpoint needs no state of a scheduler.
    """
    if step <= config.warmup:
        return config.lr * step / config.warmup
    fraction = (step - config.warmup) / max(1, config.steps - config.warmup)
    return config.lr * (0.1 + 0.9 * (1 + math.cos(math.pi * fraction)) / 2)


def sync_mode(config: flags.Config) -> str:
    """Says in which of a step's micro-batches the ranks average their gradients.

    "every"            They average in every backward.
    "last"             They use lesson 5's `no_sync`, and average only in the last backward.
    "replicas-last"    For HSDP, as in lesson 9. They reduce-scatter within a replica in every
                       backward, but all-reduce between the replicas only in the last backward.

    "last" sends least, but each rank must hold full gradients until the last backward. So we choose
    it only for the strategies that hold full gradients anyway.
    """
    if config.grad_sync:  # --grad-sync overrules us
        return config.grad_sync
    if config.strategy in ("single", "ddp", "zero1"):
        return "last"
    if config.strategy == "fsdp2" and config.replicas > 1:
        return "replicas-last"
    if config.strategy == "fsdp1":
        return sync_mode_of_fsdp1(config)  # usually "every", but two of its options need "last"
    return "every"  # zero2, zero3 and fsdp2 exist so as not to hold full gradients


def seed_dropout(config: flags.Config, step: int, batch_group: dist.ProcessGroup) -> None:
    """Seeds torch's random generator anew in each step, from --seed, the step and the rank.

    A run that resumes with the same flags and ranks then draws the same dropout masks as an
    unbroken run. So a checkpoint doesn't have to store the generator's state. We include the rank
    because otherwise all ranks would draw the same masks.
    """
    rank = rank_for_dropout(config, batch_group)
    torch.manual_seed(zlib.crc32(f"{config.seed} {step} {rank}".encode()))  # a hash of the three


# Building the model and the optimizer


def build_job(
    config: flags.Config,
    where: torch.device,
    *,
    resume_from: Path | None = None,
    meshes: parallel.Meshes | None = None,  # to reuse those of an earlier job
) -> Job:
    """Follows lesson 15: a model on the meta device, then sharding, then values, then AdamW."""
    flags.check_layout(config, device.world_size(), where.type)
    # `weights` is usually None, and the model then gets random ones. With --init-from FILE, it is
    # that file's weights. With --resume, it is zeros, which are quick to make. `train` will then
    # load the checkpoint's weights over those zeros.
    weights = starting.first_weights(config, resume_from)
    model, materialize = device.deferred(
        lambda: toy.Transformer(config.shape),  # `toy` is model.py
        where,
        seed=config.seed,
        weights=weights,
        offload=config.offload,  # --offload keeps the shards in the CPU's memory
    )
    flags.check_memory(config, count_parameters(model), device.world_size(), where)
    return job_from_meta_model(config, where, model, materialize, meshes)


def job_from_meta_model(
    config: flags.Config,
    where: torch.device,
    model: nn.Module,
    materialize: Callable[..., None],
    meshes: parallel.Meshes | None = None,
) -> Job:
    """The second half of `build_job`, which a tool can call with a meta model of its own."""
    meshes = meshes or build_meshes(config, where)
    dtype = getattr(torch, config.dtype_on(where.type))  # from a name such as "bfloat16"
    count = count_parameters(model)  # now, since under FSDP1 a rank would count only its shards
    model = build_model(config, model, meshes, dtype, materialize)
    # Sharding replaces the model's parameters. The optimizer needs the new ones, so it comes last.
    optimizer = build_optimizer(config, model, torch.optim.AdamW, betas=(0.9, 0.95), fused=True)
    loss_scale = accumulate.LossScale() if dtype == torch.float16 else None
    cross_entropy = build_cross_entropy(config)
    job_class = JobWithTpOrExperts if config.tp > 1 or config.experts else Job
    return job_class(
        config, where, dtype, meshes, model, optimizer, loss_scale, cross_entropy, count
    )


def build_model(
    config: flags.Config,
    model: nn.Module,
    meshes: parallel.Meshes,
    dtype: torch.dtype,
    materialize: Callable[..., None],
) -> nn.Module:
    """Takes a model on the meta device, which has shapes but no memory, to one ready to train.

    `materialize` gives memory and values to the model's meta tensors. Before sharding, those are
    the full weights. After sharding, they are only this rank's shards. So where we can, we shard
    first, and then no rank ever holds the whole model.
    """
    apply_model_parallelism(config, model, meshes)  # for --tp and --experts
    apply_recompute_and_compile(config, model)  # for --recompute (lesson 12) and --compile

    match config.strategy:
        case "single":  # one process
            materialize(model)
        case "zero1" | "zero2":  # these keep full weights. Their work is in `build_optimizer`.
            materialize(model)
        case "ddp":
            materialize(model)  # first, as DDP begins by copying rank 0's values to all ranks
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
        case "fsdp2":  # if the mesh has replicas, this is HSDP
            shard_experts(config, model, meshes, dtype)  # for --experts
            options = fsdp2_options(config, dtype)
            # `find_unused` is for a model whose forward sometimes skips a weight. Ours never does.
            parallel.apply_fsdp2(model, meshes.data, find_unused=False, **options)
            parallel.apply_prefetch(
                model, forward=config.forward_prefetch, backward=config.backward_prefetch
            )
            materialize(model)
        case "fsdp1":
            # FSDP1 can't shard a meta tensor. So we hand it `materialize`, and it goes through the
            # blocks one at a time: it materializes a block in full, and shards it at once.
            options = fsdp1_options(config, dtype)
            model = parallel.apply_fsdp1(model, meshes.data, materialize=materialize, **options)
    return model


def build_optimizer(
    config: flags.Config, model: nn.Module, kind: Callable[..., Any], **settings: Any
) -> torch.optim.Optimizer:
    # As is usual, the weights of the normalization layers get no weight decay. Most code finds
    # those weights by looking for 1-D parameters. But FSDP1 flattens its weights (lesson 13), and
    # then lists every one of them as a 1-D parameter. So we find the norms by their names.
    decayed = [p for name, p in model.named_parameters() if "norm" not in name]
    norms = [p for name, p in model.named_parameters() if "norm" in name]
    groups = [{"params": decayed, "weight_decay": config.weight_decay}]
    if norms:
        groups.append({"params": norms, "weight_decay": 0.0})
    if config.strategy in ("zero1", "zero2"):
        # zero.py has one optimizer for both stages. It keeps state for our shards alone, and its
        # hooks reduce-scatter the gradients in every backward, as in lesson 7. Stage 1 should do so
        # only once in a step, which is why `sync_mode` chooses "last" for it.
        stage = 1 if config.strategy == "zero1" else 2
        return zero.ZeroOptimizer(groups, kind, stage, model=model, lr=config.lr, **settings)
    return kind(groups, lr=config.lr, **settings)


# You can stop here. What follows is the code for lessons 16 to 18, and then small helpers.
#
# Tensor parallelism (tp), and a mixture of experts with expert parallelism (ep)
#
#     torchrun --nproc-per-node 4 train.py --experts 4 --tp 2 --ep 2


@dataclass
class JobWithTpOrExperts(Job):
    expert_counts: list[Tensor] = field(default_factory=list)  # of this step, for the log

    def step(self, step: int, batch: Mapping[str, Tensor]) -> dict[str, Any]:
        metrics = super().step(step, batch)
        if self.expert_counts:
            metrics["expert_load"] = report.expert_load(self.expert_counts, self.meshes.batch_group)
            self.expert_counts.clear()
        return metrics

    def summed_loss(self, micro: Mapping[str, Tensor]) -> Tensor:
        # Under tp, each rank has the logits of only a part of the vocabulary. We leave them split,
        # since our cross-entropy can work on those parts (lesson 24).
        with model_parallel.sharded_logits(self.model):
            logits, routing = self.forward(micro["inputs"])
        loss = self.cross_entropy(logits, micro["labels"])

        # In training, a balance loss keeps the router from always picking the same experts. Each
        # sequence has one. Our loss is a sum over tokens, so we count a sequence's balance loss
        # once for each of that sequence's tokens.
        if routing is not None and self.model.training:
            tokens = (micro["labels"] != accumulate.IGNORE).sum(1)  # in each sequence
            loss = loss + self.config.balance * (routing.imbalance * tokens).sum()
            is_real = (tokens > 0)[:, None, None]  # a masked sequence doesn't count
            self.expert_counts.append((routing.counts * is_real).sum(0))
        return loss


def apply_model_parallelism(
    config: flags.Config, model: nn.Module, meshes: parallel.Meshes
) -> None:
    if meshes.tp:
        plan = toy.TP_PLAN | (toy.TP_PLAN_MOE if config.experts else toy.TP_PLAN_MLP)
        model_parallel.apply_tp(  # test_parallel.py is this plan's check
            model, meshes.tp, plan, sequence_parallel=config.sequence_parallel, check=False
        )
    if meshes.ep:
        model_parallel.apply_ep(model, meshes.ep, toy.EXPERTS)


def shard_experts(
    config: flags.Config, model: nn.Module, meshes: parallel.Meshes, dtype: torch.dtype
) -> None:
    """Under tp or ep, FSDP2 must shard the experts over a mesh of their own."""
    if not meshes.expert_data:
        return
    # An expert's gradient is a sum over all ranks' tokens, so it has its own divisor, as in
    # lesson 18. The docstring of `apply_expert_fsdp` explains that, and the PREMUL_SUM patch.
    parallel.apply_expert_fsdp(
        model,
        meshes.expert_data,
        toy.EXPERTS,
        divide_factor=config.expert_divide_factor,
        force_sum=config.force_sum,
        **fsdp2_options(config, dtype),
    )
    if not config.force_sum and "nccl" not in dist.get_backend_config():
        device.patch_premul_sum()


def rank_for_dropout(config: flags.Config, batch_group: dist.ProcessGroup) -> int:
    """A number that ranks share if they have the same tokens, as they must drop the same features.

    The ranks of a tp group have the same tokens, and the same rank in their batch groups. But under
    sequence parallelism, each of them has tokens of its own again.
    """
    return device.rank() if config.sequence_parallel else batch_group.rank()


# From the flags to the library's arguments


def build_meshes(config: flags.Config, where: torch.device) -> parallel.Meshes:
    return parallel.build_meshes(
        where.type, replicas=config.replicas, tp=config.tp, ep=config.ep, experts=config.experts > 0
    )


def apply_recompute_and_compile(config: flags.Config, model: nn.Module) -> None:
    """parallel.py gives the reasons for this order, under "The order of the steps"."""
    if config.recompute == "selective":
        parts = ["layers.*.attention", toy.EXPERTS] if config.experts else None
        parallel.apply_recompute(model, "selective", blocks=parts)
    if config.compile:
        mode = None if config.compile_mode == "default" else config.compile_mode
        parallel.apply_compile(model, mode=mode, backend=config.compile_backend)
    if config.recompute in ("full", "reentrant"):
        parallel.apply_recompute(model, config.recompute)


def options_of_any_fsdp(config: flags.Config, dtype: torch.dtype) -> dict[str, Any]:
    reduce_dtype = getattr(torch, config.reduce_dtype)
    return {"dtype": dtype, "reduce_dtype": reduce_dtype, "offload": config.offload}


def fsdp2_options(config: flags.Config, dtype: torch.dtype) -> dict[str, Any]:
    own = {"reshard_after_forward": config.reshard_after_forward}
    return options_of_any_fsdp(config, dtype) | own


def fsdp1_options(config: flags.Config, dtype: torch.dtype) -> dict[str, Any]:
    return options_of_any_fsdp(config, dtype) | {
        "sharding": config.fsdp1_sharding,
        "backward_prefetch": config.fsdp1_prefetch,
        "limit_all_gathers": config.limit_all_gathers,
        "use_orig_params": config.use_orig_params,
    }


def sync_mode_of_fsdp1(config: flags.Config) -> str:
    if config.offload:  # FSDP1 would keep its latest reduction, and lose the earlier ones
        return "last"
    return "every" if config.shards_weights else "last"  # with NO_SHARD, FSDP1 is like DDP


def build_cross_entropy(config: flags.Config) -> Callable[..., Tensor]:
    function: Callable[..., Tensor] = model_parallel.summed_cross_entropy
    if config.compile:
        function = torch.compile(function, backend=config.compile_backend)
    # Nothing else uses our logits, so backward may write their gradient over them.
    return functools.partial(function, overwrite=True)


def count_parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


# Around the loop


def describe(job: Job, corpus: data.Corpus) -> None:
    sync = sync_mode(job.config)
    report.describe(job.config, corpus, job.meshes, job.model, job.parameter_count, sync)


def watch_for_divergence(job: Job) -> stopping.Divergence:
    config = job.config
    dtype_name = config.dtype_on(job.device.type)
    return stopping.Divergence(config.steps, dtype_name, job.loss_scale, config.out)


def validate(job: Job, corpus: data.Corpus) -> float:
    """The mean loss of a held-out token."""

    def summed_over_ranks(batch: Mapping[str, Tensor]) -> Tensor:
        mine = sum(job.summed_loss(micro) for micro in job.micro_batches(batch))
        return device.all_reduce(mine, group=job.meshes.batch_group)

    return report.validate(job.config, corpus, job.model, summed_over_ranks)


def save(job: Job, corpus: data.Corpus, step: int, seen: int) -> None:
    settings = saving.settings_of(job.config, corpus, job.dtype) | {"sequences_seen": seen}
    saving.save(job.config, step, job.model, job.optimizer, job.loss_scale, settings)


def resume(job: Job, corpus: data.Corpus, path: Path) -> tuple[int, int]:
    """Loads a checkpoint. Returns how many steps are done, and how many sequences are seen."""
    config = job.config
    if config.strategy == "ddp":
        # DDP rebuilds its buckets after its first backward, which changes how its sums round. To
        # match an unbroken run bit for bit, we take one step now. The load then overwrites it.
        tokens = torch.zeros(config.batch_size, config.seq_len, dtype=torch.long)
        job.step(1, {"inputs": tokens, "labels": tokens})
    settings = saving.settings_of(config, corpus, job.dtype)
    return resuming.load(
        path, config, job.model, job.optimizer, job.loss_scale, settings, learning_rate
    )


def finish(job: Job, corpus: data.Corpus, resumed_at: int) -> None:
    config, model = job.config, job.model
    if config.export:
        extra = {"is_text": corpus.is_text}  # scripts/use.py needs to know what a token is
        checkpoint.export(config.export, model, settings=asdict(config.shape), extra=extra)
        report.say(f"exported    {config.export}")
    if config.eval_batches and resumed_at == config.steps:  # the run had no step left to validate
        report.say(f"validation  loss {validate(job, corpus):.3f}")
    if config.sample_tokens:
        text = report.sample(config, corpus, model, job.forward)
        report.say("sample      " + text.replace("\n", "\n            "))


if __name__ == "__main__":
    main()
