"""The proof that the layout never changes the maths.

`one_process` trains the model with nothing but torch: one batch, one mean loss, one backward.
`in_layout` trains it with train.py's own wiring, on real processes. They must agree on every
parameter's gradient, on the gradient norm, and on the weights some steps later.

The sizes are awkward on purpose. Seven sequences and 67 tokens divide by no number of ranks, the
sequences have different numbers of valid labels, and two have none. The optimizer is SGD, because
Adam would hide a gradient that is wrong by a constant factor.
"""

import dataclasses
import functools

import pytest
import torch
import torch.nn.functional as F
from launch import CPU, assert_same, gradients_seen, launch

import checkpoint
import device
import flags
import train
from measure import Collectives
from model import ModelConfig, Transformer

BASE = "--vocab-size 67 --dim 32 --layers 3 --heads 4 --hidden 24 --seq-len 8 --batch-size 7 "
BASE += "--lr 0.1 --warmup 0 --steps 3 --weight-decay 0 --clip 0"
MOE = "--experts 4 --balance 0.1"
MAX_NORM = 0.5  # from the second step on; low enough to bite


def batch_for(step):
    generator = torch.Generator().manual_seed(step)
    inputs, labels = torch.randint(67, (2, 7, 8), generator=generator)
    for row, valid in enumerate([0, 0, 8, 1, 5, 8, 3]):
        labels[row, valid:] = -100
    return {"inputs": inputs, "labels": labels}


def rig(model, scene):
    """Sets up a special case, in the same way for both sides."""
    if scene == "idle experts":  # all tokens choose experts 0 and 1, so other ranks get none
        bias = torch.tensor([3.0, 2.0, 0.0, 0.0])
        for name, module in model.named_modules():
            if name.endswith("router"):
                module.register_forward_hook(lambda _, __, logits: logits + bias)


@functools.cache
def one_process(shape_fields, balance, scene):
    with torch.device("meta"):
        model = Transformer(ModelConfig(*shape_fields))
    device.materializer(model, CPU)(model)
    rig(model, scene)
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
    seen = {"start": {k: v.clone() for k, v in model.state_dict().items()}, "steps": []}
    for step in (1, 2, 3):
        batch = batch_for(step)
        logits, routing = model(batch["inputs"])
        loss = F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())
        if routing:
            valid = (batch["labels"] != -100).sum(1)
            loss = loss + balance * (routing.imbalance * valid).sum() / valid.sum()
        optimizer.zero_grad()
        loss.backward()
        if step == 1:
            seen["gradients"] = {name: p.grad.clone() for name, p in model.named_parameters()}
            seen["routes"] = routes(batch["inputs"], routing)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM if step > 1 else 1e9)
        assert norm > MAX_NORM
        optimizer.param_groups[0]["lr"] = train.learning_rate(flags.parse(BASE.split()), step)
        optimizer.step()
        seen["steps"].append([loss.item(), norm.item()])
    return seen | {"end": model.state_dict()}


def routes(inputs, routing):
    """For each sequence, how many of its tokens went to each expert."""
    pairs = zip(inputs.tolist(), routing.counts.tolist(), strict=True) if routing else []
    return {tuple(sequence): counts for sequence, counts in pairs}


def build(layout):
    size = 2 if device.world_size() < 4 else 1  # so that there are several micro-batches
    job = train.build_job(flags.parse(f"{BASE} --micro-batch-size {size} {layout}".split()), CPU)
    job.optimizer = train.build_optimizer(job.config, job.model, torch.optim.SGD, momentum=0.9)
    return job


def in_layout(layout, scene):
    job = build(layout)
    rig(job.model, scene)
    if scene == "wrong scale":  # what a sum in place of a mean would do, only much less
        job.model.register_forward_hook(lambda _, __, out: out[0].register_hook(nudge) and None)
    if job.loss_scale:
        job.loss_scale.value = 1024.0  # low enough that no step is skipped
    seen = {"start": checkpoint.gather_state(job.model)["model"], "steps": [], "routes": {}}
    watch = job.model.register_forward_hook(
        lambda _, inputs, output: seen["routes"].update(routes(inputs[0], output[1]))
    )
    for step in (1, 2, 3):
        metrics = job.step(step, batch_for(step))
        seen["steps"].append([metrics["loss"], metrics["grad_norm"]])
        if step == 1:
            watch.remove()
            seen["gradients"] = gradients_seen(checkpoint.gather_state(job.model, job.optimizer))
            job.config = dataclasses.replace(job.config, clip=MAX_NORM)
    seen["end"] = checkpoint.gather_state(job.model)["model"]
    return seen | {"model": (dataclasses.astuple(job.shape), job.config.balance)}


def nudge(gradient):
    return gradient * 1.0001


def check(ranks, layout, scene=None, tolerance=1e-5):
    results = launch(ranks, in_layout, layout, scene)
    got, expected = results[0], one_process(*results[0]["model"], scene)
    torch.testing.assert_close(got["start"], expected["start"], rtol=0, atol=0)
    # If a token went to another expert, the gradients would differ for no fault of the layout.
    assert {k: v for result in results for k, v in result["routes"].items()} == expected["routes"]
    assert_same(got["gradients"], expected["gradients"], tolerance)
    assert all(result["steps"] == got["steps"] for result in results), "the ranks disagree"
    torch.testing.assert_close(got["steps"], expected["steps"], rtol=tolerance, atol=0)
    assert_same(got["end"], expected["end"], tolerance)


SHARDED = ["zero3", "fsdp1", "fsdp2"]
STRATEGIES = ["ddp", "zero1", "zero2", *SHARDED]


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_strategy(ranks, strategy):
    check(ranks, f"--strategy {strategy}" + " --tie-embeddings" * (ranks % 2))


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (1, "--strategy single --micro-batch-size 3"),
        (2, "--strategy ddp --grad-sync every --find-unused --sync-buffers"),
        (3, "--strategy zero1 --grad-sync every"),
        (3, "--strategy zero2 --grad-sync last"),
        (3, "--strategy zero3 --grad-sync last"),
        (3, "--strategy fsdp1 --grad-sync last --fsdp1-prefetch post"),
        (3, "--strategy fsdp1 --fsdp1-sharding shard_grad_op --no-limit-all-gathers"),
        (2, "--strategy fsdp1 --fsdp1-sharding no_shard --fsdp1-prefetch none"),
        (2, "--strategy fsdp1 --fsdp1-sharding hybrid_shard --micro-batch-size 3"),
        (3, "--strategy fsdp1 --no-use-orig-params --tie-embeddings"),
        (4, "--strategy fsdp1 --replicas 2"),
        (4, "--strategy fsdp1 --replicas 2 --fsdp1-sharding _Hybrid_Shard_Zero2 --grad-sync last"),
        (3, "--grad-sync last --no-reshard-after-forward"),
        (2, "--offload --forward-prefetch 2 --backward-prefetch 1"),
        (3, "--replicas 3"),
        (4, "--replicas 2 --grad-sync every"),
        (4, "--replicas 2 --grad-sync replicas-last --offload --backward-prefetch 2"),
        (4, "--replicas 2 --grad-sync last --forward-prefetch 1"),
        (8, "--replicas 2 --tie-embeddings"),  # more ranks than sequences
    ],
)
def test_every_option(ranks, layout):
    check(ranks, layout)


@pytest.mark.parametrize("mode", ["full", "selective", "reentrant"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_recompute(strategy, mode):
    check(2, f"--strategy {strategy} --recompute {mode} --tie-embeddings")


COMPILE = "--compile --compile-backend aot_eager"  # inductor has one test, in tests/test_train.py


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_compile(strategy):
    recompute = {"zero2": "reentrant", "zero3": "full", "fsdp2": "selective"}.get(strategy, "none")
    check(2, f"--strategy {strategy} {COMPILE} --recompute {recompute}")


# bf16 keeps 8 significant bits and fp16 keeps 11. Each may be off by 8 of its roundings.
LOW_PRECISION = [("bfloat16", 8 * 2**-8), ("float16", 8 * 2**-11)]


@pytest.mark.parametrize(("dtype", "tolerance"), LOW_PRECISION)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_low_precision(strategy, dtype, tolerance):
    check(2, f"--strategy {strategy} --dtype {dtype}", tolerance=tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), LOW_PRECISION)
@pytest.mark.parametrize("strategy", ["fsdp1", "fsdp2"])
def test_low_precision_reduction(strategy, dtype, tolerance):
    check(2, f"--strategy {strategy} --dtype {dtype} --reduce-dtype {dtype}", tolerance=tolerance)


@pytest.mark.parametrize("scene", [None, "idle experts"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_experts_under_every_strategy(strategy, scene):
    check(2, f"{MOE} --strategy {strategy} --micro-batch-size {1 if scene else 4}", scene)


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (2, "--tp 2"),
        (4, "--tp 2 --sequence-parallel --tie-embeddings --grad-sync last"),
        (4, "--tp 2 --replicas 2 --recompute selective"),
        (2, f"{MOE} --ep 2 {COMPILE} --recompute selective --forward-prefetch 1"),
        (2, f"--tp 2 --sequence-parallel {COMPILE} --recompute full"),
        (2, f"{MOE} --tp 2"),
        (4, f"{MOE} --ep 2"),
        (4, f"{MOE} --ep 4 --top-k 1"),
        (4, f"{MOE} --ep 2 --force-sum --offload --grad-sync last --recompute reentrant"),
        (2, f"{MOE} --ep 2 --force-sum --recompute selective"),
        (4, f"{MOE} --ep 2 --tp 2"),
        (4, f"{MOE} --ep 2 --tp 2 --sequence-parallel --forward-prefetch 1 --backward-prefetch 2"),
        (4, f"{MOE} --ep 2 --replicas 2"),
        (2, f"{MOE} --ep 2 --tp 2 --sequence-parallel {COMPILE} --recompute full"),
        (8, f"{MOE} --ep 2 --tp 2 --replicas 2 --grad-sync every"),
        (8, f"{MOE} --ep 2 --tp 2 --replicas 2 --grad-sync last --recompute full"),
        (8, f"{MOE} --ep 2 --tp 2 --replicas 2 --sequence-parallel --tie-embeddings"),
    ],
)
def test_tensor_and_expert_parallelism(ranks, layout):
    check(ranks, layout)


@pytest.mark.parametrize("layout", ["--ep 2", "--ep 4 --recompute full"])
def test_ranks_whose_experts_get_no_tokens(layout):
    check(4, f"{MOE} {layout}", "idle experts")


@pytest.mark.parametrize(("dtype", "tolerance"), LOW_PRECISION)
@pytest.mark.parametrize("layout", ["--replicas 2", "--sequence-parallel"])
def test_experts_in_low_precision(layout, dtype, tolerance):
    # Every token visits every expert, so rounding can't change a route.
    layout += f" {MOE} --top-k 4 --tp 2 --ep 2 --dtype {dtype} --reduce-dtype {dtype}"
    check(4, layout, tolerance=tolerance)


@pytest.mark.parametrize(
    ("layout", "scene", "culprit"),
    [
        ("--strategy ddp", "wrong scale", "embed.weight"),
        ("--strategy fsdp2", "wrong scale", "embed.weight"),
        (f"{MOE} --ep 2 --expert-divide-factor 1", None, "experts.gate"),  # FSDP's own default
    ],
)
def test_control_a_wrong_scale_is_caught(layout, scene, culprit):
    with pytest.raises(AssertionError, match=f"{culprit} is off by"):
        check(2, layout, scene)


def count_collectives(layouts):
    counts = {}
    for layout in layouts:
        job = build(layout)
        batch = {key: torch.ones(16, 8, dtype=torch.long) for key in ("inputs", "labels")}
        for step in (1, 2):  # DDP sorts its buckets anew as its second step begins
            job.step(step, batch)
        with Collectives() as log:
            job.step(3, batch)
        kinds = ("all-gather", "reduce-scatter", "all-reduce", "all-to-all")
        counts[layout] = tuple(log.counts()[kind] for kind in kinds)
    return counts


def test_collectives_in_each_sync_mode():
    # 4 micro-batches and 4 units, of which the root is gathered once a pass and the others twice.
    # DDP and ZeRO-1 and -2 have one bucket. On gloo, ZeRO's reduce-scatter is an all-to-all.
    expected = {
        "--strategy ddp --grad-sync every": (0, 0, 4, 0),
        "--strategy ddp": (0, 0, 1, 0),
        "--strategy zero1": (1, 0, 0, 1),
        "--strategy zero2": (1, 0, 0, 4),
        "--strategy zero3": (24, 0, 0, 16),  # it also keeps the last block
        "--strategy zero3 --grad-sync last": (24, 0, 0, 4),
        "--strategy fsdp1 --replicas 2": (28, 16, 16, 0),
        "--strategy fsdp1 --replicas 2 --grad-sync last": (28, 4, 4, 0),
        "--replicas 2 --grad-sync every": (28, 16, 16, 0),
        "--replicas 2": (28, 16, 4, 0),
        "--replicas 2 --grad-sync last": (28, 4, 4, 0),
        "--no-reshard-after-forward": (16, 16, 0, 0),
    }
    assert launch(4, count_collectives, list(expected))[0] == expected
