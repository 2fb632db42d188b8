"""Each flag has its effect, through train.py's own wiring. Right gradients would not show that."""

import pytest
import standin
import torch
from helpers import TINY, main, metrics, parse
from launch import CPU, launch

import device
import explain
import train


def job_for(argv, where=CPU):
    return train.build_job(parse(f"{TINY} {argv}".split()), where)


def step(job):
    tokens = torch.arange(32).view(4, 8)
    return job.step(1, {"inputs": tokens, "labels": tokens})


def test_the_seed_chooses_the_weights_the_batches_and_the_dropout(tmp_path):
    def first_loss(argv):
        out = tmp_path / str(len(list(tmp_path.iterdir())))
        launch(1, main, f"--steps 1 --lr 0 --out {out} {argv}")
        return metrics(out)[0]["loss"]

    (same := tmp_path / "same.txt").write_text("a" * 99)  # on which all batches are alike
    first_loss(f"--export {tmp_path}/a.pt")
    fixed_weights, fixed_batch = f"--init-from {tmp_path}/a.pt", f"--data {same}"
    for argv in (fixed_batch, fixed_weights, f"{fixed_weights} {fixed_batch} --dropout 0.5"):
        first, again, other = (first_loss(f"{argv} --seed {seed}") for seed in (1, 1, 2))
        assert first == again != other, argv


@pytest.mark.parametrize(("form", "shards"), [("sharded", 2), ("full", 0)])
def test_the_save_form_chooses_the_files(tmp_path, form, shards):
    launch(2, main, f"--steps 1 --out {tmp_path} --save-form {form}")
    assert len(list(tmp_path.glob("step-*/*.distcp"))) == shards


def places_of_the_state(argv):
    job = job_for(argv, device.pick_device())
    step(job)
    moments = [state["exp_avg"] for state in job.optimizer.state.values()]
    return {tensor.device.type for tensor in [*job.model.parameters(), *moments]}


@pytest.mark.parametrize("layout", ["", "--experts 2 --ep 2", "--strategy fsdp1"])
def test_offload_keeps_the_state_on_the_cpu(layout):
    try:
        standin.build()
    except standin.CannotBuild as reason:
        pytest.skip(str(reason))
    for flag, place in [("", "npu"), ("--offload", "cpu")]:
        argv = f"--dtype float32 {layout} {flag}"
        assert launch(2, places_of_the_state, argv, on="npu") == [{place}] * 2


# What is sent, and when


def events_of(argv):
    """A step of three blocks, without the small collectives that count tokens and sum the loss."""
    events = explain.trace(parse(f"{TINY} --layers 3 {argv}".split()), CPU)
    return [event for event in events if event.get("size", 1e9) > 256]


def as_letters(events):
    letters = {"all-gather": "G", "forward": "F", "backward": "B", "reduce-scatter": "R"}
    return "".join((letters | {"all-reduce": "A"}).get(event["kind"], "") for event in events)


@pytest.mark.parametrize("layout", ["", "--strategy fsdp1", "--experts 2 --ep 2"])
def test_the_reduce_dtype_halves_the_gradients_bytes(layout):
    def sizes(dtype):
        events = launch(4, events_of, f"{layout} --reduce-dtype {dtype}")[0]
        return [event["size"] for event in events if event["kind"] == "reduce-scatter"]

    assert sizes("float32") == [2 * size for size in sizes("bfloat16")] != []


@pytest.mark.parametrize(
    ("when", "backward"),
    [
        ("pre", "GG B R G B R B R R"),  # the next block's all-gather starts before this backward
        ("post", "G B G R B G R B R R"),  # after this backward, but before its reduce-scatter
        ("none", "G B R G B R G B R R"),  # only when that block needs it
    ],
)
def test_fsdp1s_prefetch_moves_the_all_gathers(when, backward):
    events = launch(2, events_of, f"--strategy fsdp1 --fsdp1-prefetch {when}")[0]
    assert as_letters(events) == "GGFGFGF" + backward.replace(" ", "")


@pytest.mark.parametrize(
    ("argv", "counts"),
    [  # All-gathers, reduce-scatters and all-reduces. Only blocks are ever all-gathered twice.
        ("FULL_SHARD", [7, 4, 0]),
        ("SHARD_GRAD_OP", [4, 4, 0]),
        ("NO_SHARD", [0, 0, 4]),
        ("HYBRID_SHARD --replicas 2", [7, 4, 4]),
        ("_HYBRID_SHARD_ZERO2 --replicas 2", [4, 4, 4]),
    ],
)
def test_fsdp1s_sharding_chooses_the_collectives(argv, counts):
    letters = as_letters(launch(4, events_of, f"--strategy fsdp1 --fsdp1-sharding {argv}")[0])
    assert [letters.count(letter) for letter in "GRA"] == counts


def limits(flag):
    model = job_for(f"--strategy fsdp1 {flag}").model
    return [unit.limit_all_gathers for unit in model.fsdp_modules(model)]


def test_the_limit_on_all_gathers_reaches_every_unit():
    """It only makes the host wait for a GPU, so there is no effect to see here."""
    assert launch(2, limits, "--limit-all-gathers")[0] == [True, True]
    assert launch(2, limits, "--no-limit-all-gathers")[0] == [False, False]


def is_patched_after_a_step(flag):
    before = torch.distributed.all_reduce
    step(job_for(f"--experts 2 --ep 2 {flag}"))  # gloo would raise on a PREMUL_SUM
    return torch.distributed.all_reduce is not before


def test_force_sum_needs_no_patch():
    assert launch(4, is_patched_after_a_step, "") == [True] * 4
    assert launch(4, is_patched_after_a_step, "--force-sum") == [False] * 4


# DDP


def steps_that_skip_a_block(flag):
    job = job_for(f"--strategy ddp {flag}")
    job.model.module.layers[0].forward = lambda x: x
    try:
        return [step(job)["skipped"] for _ in range(2)]
    except RuntimeError as error:
        return str(error)


def test_find_unused_lets_a_step_skip_a_block():
    assert launch(1, steps_that_skip_a_block, "--find-unused") == [[False, False]]
    assert "find_unused" in launch(1, steps_that_skip_a_block, "")[0]


def buffer_after_a_step(flag):
    job = job_for(f"--strategy ddp {flag}")
    table = job.model.module.layers[0].attention.rotary.cos.fill_(device.rank())
    step(job)
    return table.unique().item()


def test_sync_buffers_copies_rank_0s():
    assert launch(2, buffer_after_a_step, "") == [0, 1]
    assert launch(2, buffer_after_a_step, "--sync-buffers") == [0, 0]


# Compile and recompute


def inductors_settings(mode):
    block = job_for(f"--strategy single --compile --compile-mode {mode}").model.layers[0]
    settings = block.forward.get_compiler_config()
    return settings["max_autotune"], settings["triton.cudagraphs"]


@pytest.mark.parametrize(
    ("mode", "autotunes", "has_graphs"),
    [
        ("default", False, False),
        ("reduce-overhead", False, True),
        ("max-autotune", True, True),
        ("max-autotune-no-cudagraphs", True, False),
    ],
)
def test_the_compile_mode_reaches_inductor(mode, autotunes, has_graphs):
    assert launch(1, inductors_settings, mode) == [(autotunes, has_graphs)]


def grad_mode_in_each_run(mode):
    job, modes = job_for(f"--recompute {mode}"), []
    attention = job.model.layers[0].attention
    attention.register_forward_pre_hook(lambda *_: modes.append(torch.is_grad_enabled()))
    step(job)
    return modes


@pytest.mark.parametrize(
    ("mode", "expected"), [("none", [True]), ("full", [True, True]), ("reentrant", [False, True])]
)
def test_reentrant_recompute_records_no_graph_in_its_first_run(mode, expected):
    assert launch(2, grad_mode_in_each_run, mode)[0] == expected
