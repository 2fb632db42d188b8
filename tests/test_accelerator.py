"""The code for GPUs and NPUs, on the pretend accelerator of standin.py, against one CPU process."""

import contextlib
import functools
import gc
import inspect
import io
import os
import warnings

import pytest
import standin
import torch
import torch.distributed as dist
from helpers import (
    BASE,
    MOE,
    ListOfExperts,
    batch_for,
    check_that_checkpoints_move,
    in_layout,
    job_in_fp32,
    one_process,
    retrying_a_step,
)
from launch import assert_same, launch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import checkpoint
import data
import device
import measure
import model_parallel
import parallel
import train
import zero
from chores import flags


@pytest.fixture(autouse=True, scope="module")
def built():
    try:
        standin.build()
    except standin.CannotBuild as reason:
        pytest.skip(str(reason))


def on_devices(ranks, function, *args):
    return launch(ranks, function, *args, on="npu")


# Gradients and checkpoints


def check(ranks, layout, scene=None):
    got = on_devices(ranks, in_layout, f"--dtype float32 {layout}", scene)[0]
    expected = one_process(*got["model"], scene)
    assert got["device"] == "npu"
    torch.testing.assert_close(got["start"], expected["start"], rtol=0, atol=0)
    assert_same(got["gradients"], expected["gradients"])
    assert_same(got["end"], expected["end"])


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        *((2, f"--strategy {name}") for name in ("ddp", "zero1", "zero2", "zero3", "fsdp1")),
        (2, "--strategy fsdp2 --recompute selective --tie-embeddings"),
        (2, "--strategy fsdp1 --offload"),
        (2, "--strategy fsdp2 --offload"),
        (4, "--replicas 2"),
        (4, f"{MOE} --tp 2 --ep 2 --sequence-parallel"),
        (2, f"{MOE} --ep 2 --offload"),
    ],
)
def test_a_layout_on_devices_equals_one_cpu_process(ranks, layout):
    check(ranks, layout)


def test_control_a_wrong_scale_is_caught_on_devices():
    with pytest.raises(AssertionError, match=r"embed\.weight is off by"):
        check(2, "--strategy fsdp2", "wrong scale")


def with_a_buffer_from_outside():
    table, where = torch.ones(2), device.pick_device()

    def build():
        model = nn.Sequential(nn.Linear(2, 2))
        model.register_buffer("table", table)
        return model

    model, materialize = device.deferred(build, where)
    zero.apply_zero3(model, model, device_type=where.type)
    materialize(model)
    with pytest.raises(ValueError, match=r"puts a tensor on npu.*leave that to `materialize`"):
        device.deferred(lambda: build().to(where), where)
    return model(model.table).device.type


def test_only_materialize_moves_a_model_to_its_device():
    assert on_devices(2, with_a_buffer_from_outside) == ["npu"] * 2


def break_the_rules():
    on_device = torch.ones(2, device=device.pick_device())
    with pytest.raises(RuntimeError, match="same device"):
        on_device + torch.ones(2)
    with pytest.raises(RuntimeError, match="cpu"):
        dist.all_reduce(torch.ones(2))
    standin.WAITS.clear()
    on_device.cpu(), on_device.nonzero(), on_device.sum().item(), torch.accelerator.synchronize()
    return standin.WAITS.total()


def test_control_the_device_has_a_gpus_rules():
    assert on_devices(2, break_the_rules) == [4, 4]


@pytest.mark.parametrize("sharded", [True, False])
def test_checkpoints_move_between_devices_and_layouts(tmp_path, sharded):
    check_that_checkpoints_move("npu", tmp_path, sharded)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_failed_backward_on_the_devices_own_thread(stage):
    """That thread lets go of a failed backward a little late, in about one try of five."""
    got = on_devices(2, retrying_a_step, stage, "model", 40)[0]
    assert_same(got, retrying_a_step(0, "model", 40))


# How often the host waits


def waits_in_a_step(layout):
    """In train.py's whole loop, from the draw of the third batch to that of the fourth."""
    job = job_in_fp32(f"{BASE} --steps 9 --clip 1 --eval-batches 0 {layout}")
    corpus = data.Corpus("", *[torch.arange(60).numpy()] * 2, 8, 67, False, "")

    def batch_after(self, seen, size, seed, real=data.Corpus.batch_after):
        if seen == 3 * size:
            raise KeyboardInterrupt
        standin.WAITS.clear()
        return real(self, seen, size, seed)

    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()):
        patch.setattr(data.Corpus, "batch_after", batch_after)
        with pytest.raises(KeyboardInterrupt):
            train.train(job, corpus)
    return standin.WAITS.copy()


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        *((f"--strategy {name}", 3) for name in flags.STRATEGIES if name != "single"),
        ("--batch-size 2", 3),  # one micro-batch, where the others have four
        ("--tp 2 --sequence-parallel --batch-size 2", 3),
        (MOE, 4 + 2 * 4),  # for 2 layers, whose experts run one by one on this device
        (f"{MOE} --ep 2", 4 + 2 * 2 * 4),
        (f"{MOE} --recompute full", 4 + 2 * 2 * 4),
    ],
)
def test_host_waits_in_a_step(layout, expected):
    lines, first = inspect.getsourcelines(zero._check_in_step)
    the_check = f"zero.py:{first + len(lines) - 1} "
    for waits in on_devices(2, waits_in_a_step, f"--micro-batch-size 1 {layout}"):
        # zero.py's check of the tags waits too, but not on CUDA, which has `_assert_async`.
        of_the_tags = sum(count for place, count in waits.items() if place.startswith(the_check))
        assert waits.total() - of_the_tags == expected, waits
        assert (of_the_tags > 0) == ("zero" in layout)


def moved_without_waiting():
    batch = [torch.arange(3).expand(2, 3), torch.arange(6.0).view(2, 3).T]
    standin.WAITS.clear()
    moved = device.to_device(batch, device.pick_device(), non_blocking=True)
    waits = standin.WAITS.total()
    torch.testing.assert_close([one.cpu() for one in moved], batch)
    return waits


def test_any_batch_goes_to_the_device_through_pinned_memory():
    assert on_devices(1, moved_without_waiting) == [0]


# Device memory


def extra_memory(action):
    """The most that `action` holds on the device at any moment, beyond what it holds at its end."""
    gc.collect()
    standin.memory(reset_peak=True)
    result = action()
    now, peak = standin.memory()
    return result, peak - now


def memory_while_building_and_loading(folder, layout):
    job, building = extra_memory(
        lambda: job_in_fp32(f"--dim 32 --layers 1 --vocab-size 8192 {layout}")
    )
    extras = [building]
    for sharded in (True, False):
        path = checkpoint.save(folder, 0, job.model, job.optimizer, sharded=sharded)
        extras.append(extra_memory(functools.partial(checkpoint.load, path, job.model))[1])
    return max(extras) / job.model.embed.weight.nbytes


@pytest.mark.parametrize("layout", ["--strategy zero3", "--tp 2", "--offload"])
def test_no_full_tensor_visits_the_device(tmp_path, layout):
    assert max(on_devices(4, memory_while_building_and_loading, tmp_path, layout)) < 0.25


def memory_while_loading_adam(folder):
    saved, fresh = job_in_fp32("--dim 64"), job_in_fp32("--dim 64")
    saved.step(1, batch_for(1))
    path = checkpoint.save(folder, 1, saved.model, saved.optimizer)
    _, extra = extra_memory(lambda: checkpoint.load(path, fresh.model, fresh.optimizer))
    return extra / measure.model_state(fresh.model, fresh.optimizer)["parameters"]


def test_loading_holds_no_more_than_a_step_does(tmp_path):
    assert max(on_devices(2, memory_while_loading_adam, tmp_path)) < 1.1  # 1 is the gradients


def memory_while_gathering_experts():
    model = ListOfExperts()
    model.experts = nn.ModuleList(nn.Linear(256, 256) for _ in range(16))
    model_parallel.apply_ep(model, parallel.build_meshes("npu", ep=4).ep, "experts")
    model.to(device.pick_device())
    state, extra = extra_memory(lambda: checkpoint.gather_state(model)["model"])
    return len(state), extra / (256 * 256 * 4)


def test_experts_are_gathered_one_at_a_time():
    results = on_devices(4, memory_while_gathering_experts)
    assert results[0][0] == 2 + 2 * 16
    assert max(extra for _, extra in results) < 1.1


# Choosing the device


def pick(kind, environment):
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stderr(io.StringIO()) as said:
        for name, value in environment.items():
            patch.setenv(name, value)
        try:
            return str(device.pick_device(kind)), said.getvalue()
        except ValueError as error:
            return "refused", str(error)


def test_with_too_few_devices_one_machine_uses_its_cpu():
    short = {"STANDIN_DEVICES": "1", "LOCAL_WORLD_SIZE": "2"}
    notice = "2 ranks need a npu device each, and this machine has 1, so they run on the CPU\n"
    assert on_devices(2, pick, None, short) == [("cpu", notice), ("cpu", "")]
    assert on_devices(2, pick, None, short | {"STANDIN_DEVICES": "2"})[1] == ("npu:1", "")
    for kind, environment in [("npu", short), (None, short | {"WORLD_SIZE": "4"})]:
        outcome, message = on_devices(2, pick, kind, environment)[1]
        assert outcome == "refused" and "--device cpu" in message


def test_a_launcher_may_show_each_rank_only_its_own_device():
    own = {"STANDIN_DEVICES": "1", "LOCAL_WORLD_SIZE": "2", "LOCAL_RANK": "0"}
    assert on_devices(2, pick, None, own | {"ASCEND_RT_VISIBLE_DEVICES": "3"})[0] == ("npu:0", "")

    # Under torchrun, rank 0 has the same variables in both jobs, and asks through its store.
    shared = {"STANDIN_DEVICES": "1", "LOCAL_WORLD_SIZE": "2"}
    for environment, expected in [(own, "npu:0"), (shared, "cpu")]:
        store = dist.TCPStore("127.0.0.1", 0, is_master=True)
        agent = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port)}
        agent |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "ASCEND_RT_VISIBLE_DEVICES": "0"}
        picked = on_devices(2, pick, None, environment | agent)
        assert [where for where, _ in picked] == [expected] * 2


# Ascend's operators


def dtypes_sorted():
    class Sorts(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if "sort." in str(op):
                dtypes.append(args[0].dtype)
            return op(*args, **(kwargs or {}))

    job, dtypes = job_in_fp32(f"{MOE} --ep 2 --layers 1"), []
    with Sorts():
        job.forward(torch.zeros(1, 8).long())
    return dtypes


def test_the_routing_sorts_no_integers():
    assert on_devices(2, dtypes_sorted) == [[torch.float32] * 2] * 2


def attention_calls(mode):
    """An operator with torch_npu's name stands in for its kernel."""
    calls = []
    library = torch.library.Library("npu", "FRAGMENT")
    name = f"npu_fusion_attention{'_v3' if os.environ['RANK'] == '1' else ''}"
    library.define(f"{name}(Tensor x) -> Tensor")
    library.impl(name, lambda x: (calls.append(1), x.clone())[1], "CPU")
    torch.library.register_autograd(f"npu::{name}", lambda _, gradient: gradient, lib=library)
    block = nn.Linear(2, 2)
    block.forward = lambda x: getattr(torch.ops.npu, name)(x).sin()
    parallel.apply_recompute(nn.Sequential(block), mode)
    block(torch.ones(2, requires_grad=True)).sum().backward()
    library._destroy()
    return len(calls)


def test_selective_recompute_saves_ascends_attention():
    assert on_devices(2, attention_calls, "full") == [2, 2]
    assert on_devices(2, attention_calls, "selective") == [1, 1]


def matmul_calls(mode):
    """torch_npu gives `matmul` a kernel of its own, so that it never becomes `mm`. So do we."""
    calls = []
    library = torch.library.Library("aten", "IMPL")

    def below_autograd(keys, a, b):
        return torch.ops.aten.matmul.default.redispatch(
            keys & torch._C._after_autograd_keyset, a, b
        )

    with warnings.catch_warnings(action="ignore"):  # about overriding torch's kernels
        library.impl("matmul", below_autograd, "AutogradCPU", with_keyset=True)
        library.impl("matmul", lambda a, b: (calls.append(1), a.mm(b))[1], "CPU")
    block = nn.Linear(2, 2)
    block.forward = lambda x: (x @ x * block.bias).sin()
    parallel.apply_recompute(nn.Sequential(block), mode)
    block(torch.ones(2, 2)).sum().backward()
    library._destroy()
    return len(calls)


def test_selective_recompute_saves_ascends_matmul():
    assert [on_devices(1, matmul_calls, mode)[0] for mode in ("full", "selective")] == [2, 1]
