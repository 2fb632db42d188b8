"""Every layout on a real GPU over NCCL, against one CPU process. Without a GPU, all are skipped.

One GPU is enough, since the ranks then share it. `pytest tests/test_gpu.py -rP` prints each
layout's worst error.
"""

import contextlib
import copy
import io
import warnings

import pytest
import torch
from helpers import (
    BASE,
    LOW_PRECISION,
    MOE,
    STRATEGIES,
    behind_a_frozen_head,
    check_that_checkpoints_move,
    in_layout,
    job_in_fp32,
    one_process,
    retrying_a_step,
)
from launch import assert_same, launch

import accumulate
import data
import device
import parallel
import train
import zero
from model import ModelConfig, Transformer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

TOLERANCES = {"float32": 1e-5, **dict(LOW_PRECISION)}
ALL_EXPERTS = (
    f"{MOE} --top-k 4"  # every token visits every expert, so rounding can't change a route
)


def on_gpus(ranks, function, *args):
    return launch(ranks, function, *args, on="cuda")


def check(ranks, layout, dtype="float32", scene=None):
    got = on_gpus(ranks, in_layout, f"--dtype {dtype} {layout}", scene)[0]
    expected = one_process(*got["model"], scene)
    assert got["device"] == "cuda"
    torch.testing.assert_close(got["start"], expected["start"], rtol=0, atol=0)
    errors = [(got["gradients"][k] - v).norm() / v.norm() for k, v in expected["gradients"].items()]
    print(f"worst error in {dtype}: {max(errors):.1e}")
    assert_same(got["gradients"], expected["gradients"], TOLERANCES[dtype])
    assert_same(got["end"], expected["end"], TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(
    "layout",
    [
        *(f"--strategy {name}" for name in STRATEGIES),
        "--strategy fsdp1 --offload",
        "--strategy fsdp2 --offload",
    ],
)
def test_every_strategy_on_gpus(layout, dtype):
    check(2, layout, dtype)


@pytest.mark.parametrize("mode", ["full", "selective", "reentrant"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_recompute_on_gpus(strategy, mode):
    check(2, f"--strategy {strategy} --recompute {mode} --tie-embeddings", "bfloat16")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_inductor_on_gpus(strategy, dtype):
    check(2, f"--strategy {strategy} --compile", dtype)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(
    "layout",
    [
        "--strategy zero3 --grad-sync last",
        "--strategy fsdp1 --replicas 2",
        "--replicas 2 --grad-sync replicas-last --forward-prefetch 1 --backward-prefetch 2",
        "--tp 2 --tie-embeddings",
        f"{ALL_EXPERTS} --ep 2",  # NCCL's own PREMUL_SUM
        f"{ALL_EXPERTS} --ep 2 --tp 2 --sequence-parallel --reduce-dtype DTYPE",
        f"{ALL_EXPERTS} --ep 2 --replicas 2 --offload",
    ],
)
def test_four_ranks_on_gpus(layout, dtype):
    check(4, layout.replace("DTYPE", dtype), dtype)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])  # the loop, and the grouped matmul
@pytest.mark.parametrize("layout", ["--ep 2", "--strategy ddp", "--compile"])
def test_experts_with_no_tokens_on_gpus(layout, dtype):
    check(2, f"{MOE} {layout}", dtype, "idle experts")


def test_control_a_wrong_scale_is_caught_on_gpus():
    with pytest.raises(AssertionError, match=r"embed\.weight is off by"):
        check(2, "--strategy fsdp2", scene="wrong scale")


@pytest.mark.parametrize("sharded", [True, False])
def test_checkpoints_move_between_gpu_layouts(tmp_path, sharded):
    check_that_checkpoints_move("cuda", tmp_path, sharded)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_cuda_graphs_on_gpus(strategy):
    check(2, f"--strategy {strategy} --compile --compile-mode reduce-overhead --micro-batch-size 4")


@pytest.mark.parametrize("stage", [2, 3])
def test_a_failed_backward_on_gpus(stage):
    got = on_gpus(2, retrying_a_step, stage, "model", 40)[0]
    assert_same(got, retrying_a_step(0, "model", 40))


@pytest.mark.parametrize("stage", [2, 3])
def test_reentrant_recompute_sends_each_gradient_once_on_gpus(stage):
    (got, sent), (_, usual) = (on_gpus(2, behind_a_frozen_head, stage, r)[0] for r in (True, False))
    assert_same(got, behind_a_frozen_head(0, False)[0])
    assert 0 < sent == usual


def an_ordinary_loop(strategy):
    """It has a seed for each rank, validates, writes to the head, and loads full tensors."""
    where = device.pick_device() if strategy else torch.device("cpu")
    torch.manual_seed(device.rank())
    model = Transformer(ModelConfig(dim=32, layers=2, seq_len=8))
    full = copy.deepcopy(model.norm.state_dict())
    if strategy == "zero3":
        zero.apply_zero3(model.to(where), model.layers)
    elif strategy:  # FSDP2 moves the model to the GPU by itself
        replicas = 2 if strategy == "hsdp" else 1
        parallel.apply_fsdp2(model, parallel.build_meshes("cuda", replicas=replicas).data)
    optimizer, tokens = torch.optim.SGD(model.parameters(), lr=0.1), torch.arange(32).view(4, 8)
    tokens, seen = tokens.to(where), {}
    for step in range(3):
        if strategy:
            torch.cuda.set_sync_debug_mode("error")  # its check must not make the host wait
        accumulate.split_batch({"labels": torch.arange(4)})
        (mine,) = accumulate.split_batch({"labels": tokens})
        if strategy:
            torch.cuda.set_sync_debug_mode("default")
        model(mine["labels"])[0].square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            model(tokens)
            model.head.weight.data.mul_(0.5)
            model.norm.load_state_dict(full)
            seen[step] = (model(tokens)[0] + model.head(model.embed(tokens))).cpu()
    return seen


@pytest.mark.parametrize("strategy", ["zero3", "fsdp2", "hsdp"])
def test_an_ordinary_loop_on_gpus(strategy):
    for seen in on_gpus(2, an_ordinary_loop, strategy):
        assert_same(seen, an_ordinary_loop(None))


def waits_in_a_step(layout):
    """As torch itself counts them. The difference of two runs leaves out the start and the end."""
    totals = []
    for steps in (3, 3, 4):  # the first run warms up
        job = job_in_fp32(
            f"{BASE} --steps {steps} --clip 1 --sample-tokens 0 --eval-batches 0 {layout}"
        )
        with (
            contextlib.redirect_stdout(io.StringIO()),
            warnings.catch_warnings(record=True, action="always") as caught,
        ):
            torch.cuda.set_sync_debug_mode("warn")
            train.train(job, data.Corpus("", *[torch.arange(60).numpy()] * 2, 8, 67, False, ""))
            torch.cuda.set_sync_debug_mode("default")
        totals.append(sum("called a synchronizing" in str(one.message) for one in caught))
    return totals[2] - totals[1]


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        *((f"--strategy {name}", 3) for name in STRATEGIES),
        (MOE, 4 + 2 * 4),  # for 2 layers and 4 micro-batches
        (f"{MOE} --ep 2", 4 + 2 * 2 * 4),
    ],
)
def test_host_waits_on_gpus(layout, expected):
    assert on_gpus(2, waits_in_a_step, f"--micro-batch-size 1 {layout}") == [expected] * 2


@pytest.mark.parametrize(("layout", "expected"), [(MOE, 4), (f"{MOE} --ep 2", 4 + 2 * 4)])
def test_host_waits_with_a_grouped_matmul(layout, expected):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("it needs Hopper")
    layout = f"--micro-batch-size 1 --dtype bfloat16 {layout}"
    assert on_gpus(2, waits_in_a_step, layout) == [expected] * 2
