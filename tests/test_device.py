import dataclasses
import re
import time
from collections import namedtuple

import pytest
import torch
import torch.distributed as dist
from launch import CPU, launch, run, run_script

import device


def helpers():
    me = device.rank()
    with device.process_group(CPU) if dist.is_initialized() else torch.no_grad():
        device.barrier()
    reduced = [device.all_reduce(me + 1, op).item() for op in ("sum", "mean", "min", "max")]
    last = device.broadcast({"from": me}, source=device.world_size() - 1)
    return device.is_main(), reduced, device.gather(me), last


def test_helpers_work_with_and_without_a_group():
    assert helpers() == (True, [1, 1, 1, 1], [0], {"from": 0})
    shared = [6, 2, 1, 3], [0, 1, 2], {"from": 2}
    assert launch(3, helpers) == [(True, *shared), (False, *shared), (False, *shared)]


def test_a_group_needs_no_launcher_and_shuts_down():
    with device.process_group(device.pick_device("cpu"), backend="gloo"):
        assert (dist.get_world_size(), dist.get_backend()) == (1, "gloo")
    assert not dist.is_initialized()
    with (
        pytest.raises(ValueError, match="no backend nope"),
        device.process_group(CPU, backend="nope"),
    ):
        pass


@pytest.mark.parametrize(
    "variables",
    [
        {"SLURM_STEP_NUM_TASKS": "4", "SLURM_NTASKS": "4"},
        {"OMPI_COMM_WORLD_SIZE": "4"},
        {"PMI_SIZE": "4", "RANK": "0"},
        {"WORLD_SIZE": "4", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"},
    ],
)
def test_one_of_several_processes_never_trains_alone(variables):
    _, errors = run("python", "train.py", "--steps", 1, "--timeout", 5, env=variables, ok=False)
    assert re.fullmatch(r"error: .*=4\), .* start them with torchrun, [\w ]*\n", errors), errors


def test_a_batch_script_and_torchrun_under_srun_are_fine(monkeypatch, tmp_path):
    monkeypatch.setenv("SLURM_NTASKS", "4")
    with device.process_group(CPU):
        assert dist.get_world_size() == 1
    for name, value in {"SLURM_STEP_NUM_TASKS": "4", "RANK": "0", "WORLD_SIZE": "1"}.items():
        monkeypatch.setenv(name, value)
    with device.process_group(CPU, init_method=(tmp_path / "store").as_uri()):
        assert dist.get_world_size() == 1


@pytest.mark.parametrize(
    ("version", "backend", "is_bound"),
    [("2.14.1", "nccl", False), ("2.15.0a0+git1", "nccl", True), ("2.16.0", "gloo", False)],
)
def test_a_newer_nccl_is_told_its_gpu(monkeypatch, version, backend, is_bound):
    """With no GPU to connect, we look only at what torch is asked for."""

    def stop(*_, device_id=None, **__):
        raise InterruptedError(device_id)

    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    monkeypatch.setattr(dist, "is_backend_available", lambda _: True)
    monkeypatch.setattr(dist, "init_process_group", stop)
    gpu = torch.device("cuda", 3)
    with pytest.raises(InterruptedError) as caught, device.process_group(gpu, backend=backend):
        pass
    assert caught.value.args == (gpu if is_bound else None,)


def test_a_rank_that_fails_does_not_shut_its_group_down(tmp_path):
    # NCCL's shutdown would wait for the other ranks. gloo's doesn't, so no hang would show this.
    (tmp_path / "fail.py").write_text(
        "import contextlib, torch, device\n"
        "with contextlib.suppress(ZeroDivisionError), device.process_group(torch.device('cpu')):\n"
        "    1 / 0\n"
        "assert torch.distributed.is_initialized()\n"
    )
    codes, out = run_script(1, tmp_path / "fail.py")
    assert codes == [0], out


def timed():
    with device.timer(CPU, with_barrier=True) as took:
        time.sleep(0.2 * device.rank())
    return took()


def test_a_timer_with_a_barrier_waits_for_the_slowest_rank():
    assert launch(2, timed)[0] > 0.1


def test_the_memory_report_follows_an_allocation():
    before = device.memory_report(CPU)
    block = torch.ones(2**25)
    after = device.memory_report(CPU)
    assert after.allocated - before.allocated > 0.9 * block.nbytes
    assert after.peak_reserved >= after.reserved


def test_moving_a_batch_drops_nothing_and_casts_only_floats():
    Pair = namedtuple("Pair", "x exact")
    Box = dataclasses.make_dataclass("Box", ["x"], frozen=True)
    x, ids = torch.ones(2), torch.ones(2, dtype=torch.long)
    batch = {"a": [(x, ids), Pair(x, x), Box(x)], "exact": {"b": x}, "text": ["hi"], "none": None}
    meta = torch.device("meta")
    moved = device.to_device(batch, meta, dtype=torch.half, keep_dtype=["exact"], non_blocking=True)
    plain, pair, box = moved["a"]
    tensors = [*plain, pair.x, pair.exact, box.x, moved["exact"]["b"]]
    half, single = torch.half, torch.float
    assert [t.dtype for t in tensors] == [half, torch.long, half, single, half, single]
    assert all(t.is_meta for t in tensors) and type(plain) is tuple
    assert (moved["text"], moved["none"]) == (["hi"], None) and batch["a"][2].x is x
