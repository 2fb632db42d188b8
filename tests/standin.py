"""A pretend accelerator, on which the code for GPUs and NPUs runs on any Linux machine.

`install()` makes torch believe that it has "npu" devices, and an "hccl" backend for them. Their
memory is the host's and their values are real. What they share with a GPU is its rules:

- An operator raises if it gets a CPU tensor beside a device's.
- A collective raises if it gets a CPU tensor, as NCCL's do.
- New memory is full of NaN, so reading it before writing it shows.
- Whatever would make the host wait for the device is counted in `WAITS`. As on Ascend, that
  includes any copy from memory that is not pinned.

Streams and autocast do nothing. To run a script on it by hand:

    torchrun --nproc-per-node 2 tests/standin.py train.py --offload
"""

import contextlib
import fcntl
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
import traceback
import types
import warnings
import zlib
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map

SOURCE = Path(__file__).resolve().with_suffix(".cpp")
ROOT = SOURCE.parent.parent
WAITS = Counter()  # by the project's line that caused each, and the reason
COLLECTIVES = """allreduce_ allreduce_coalesced_ broadcast_ allgather_ _allgather_base_ gather_
    scatter_ allgather_into_tensor_coalesced_ _reduce_scatter_base_ reduce_scatter_tensor_coalesced_
    alltoall_base_ barrier send recv_"""
_registrations = []  # torch forgets a kernel when its Library object is freed
_cpu_groups = {}


class CannotBuild(Exception):
    pass


def build():
    """Compiles standin.cpp, once for each version of it and of torch. Returns the library."""
    if not shutil.which("g++"):
        raise CannotBuild("the pretend accelerator needs g++")
    home = Path(torch.__file__).parent
    key = zlib.crc32(SOURCE.read_bytes() + f"{home} {torch.__version__}".encode())
    library = Path(tempfile.gettempdir(), f"shardbook-{os.getuid()}", f"standin-{key:08x}.so")
    library.parent.mkdir(mode=0o700, exist_ok=True)
    with open(library.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            partial = library.with_suffix(".partial")
            command = ["g++", "-std=c++20", "-O0", "-shared", "-fPIC", "-w", SOURCE, "-o", partial]
            command += [f"-I{home}/include", f"-L{home}/lib", "-lc10", "-ltorch_cpu"]
            done = subprocess.run(command, capture_output=True, text=True, timeout=600)
            if done.returncode != 0:
                raise CannotBuild(f"it doesn't build on {torch.__version__}: {done.stderr[:500]}")
            partial.rename(library)
    return library


def install():
    """Can't be undone, so call it only in a process of its own."""
    torch.ops.load_library(build())
    torch.utils.rename_privateuse1_backend("npu")
    torch._register_device_module("npu", _device_module())
    # The backend is gloo, but registered for "npu" alone.
    dist.Backend.register_backend("hccl", dist.ProcessGroupGloo, devices=["npu"])

    own, aten, c10d = (torch.library.Library(name, "IMPL") for name in ("standin", "aten", "c10d"))
    _registrations.extend([own, aten, c10d])
    own.impl("note_wait", _note_wait, "CompositeExplicitAutograd")
    # `cpu_tensor.data = device_tensor` is legal on CUDA, and FSDP1's offload does it.
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        aten.impl("_has_compatible_shallow_copy_type", _neither_is_meta, key)
    with warnings.catch_warnings(action="ignore"):  # about overriding torch's kernels
        for name in COLLECTIVES.split():
            kernel = _on_gloo(getattr(torch.ops.c10d, name).default)
            c10d.impl(name, kernel, "PrivateUse1", allow_override=True)


def memory(reset_peak=False):
    """The device's bytes now, and at their peak."""
    return torch.ops.standin.memory(reset_peak)


def _note_wait(why):
    ours = [frame for frame in traceback.extract_stack() if Path(frame.filename).parent == ROOT]
    place = f"{Path(ours[-1].filename).name}:{ours[-1].lineno}" if ours else "torch"
    WAITS[f"{place} {why}"] += 1


def _neither_is_meta(a, b):
    return not a.is_meta and not b.is_meta


# What torch expects of a module such as torch.cuda


class _Idle:
    """A stream or an event. All work is done at once, so there is never any to wait for."""

    stream_id = device_index = 0
    device_type = int(torch._C._autograd.DeviceType.PrivateUse1)

    def __init__(self, *args, **kwargs):
        pass

    def __getattr__(self, name):
        return _nothing

    def record_event(self, *args):
        return _Idle()

    def query(self):
        return True


def _nothing(*args, **kwargs):
    pass


def _device_module():
    npu = types.ModuleType("torch.npu")
    npu.Stream = npu.Event = npu.current_stream = npu.default_stream = _Idle
    npu.stream = npu.device = contextlib.nullcontext
    npu.is_available = npu.is_initialized = npu.is_bf16_supported = lambda: True
    npu._lazy_init = _nothing  # without it, torch 2.11 takes the device as unused, and never waits
    npu._is_in_bad_fork = lambda: False
    npu.device_count = lambda: int(os.environ.get("STANDIN_DEVICES", 8))
    npu.current_device = torch.accelerator.current_device_index
    npu.set_device = torch.accelerator.set_device_index
    npu.synchronize = lambda *args: _note_wait("synchronize")
    npu.empty_cache = npu.manual_seed_all = npu.set_rng_state = _nothing
    npu.get_rng_state = lambda *args, **kwargs: torch.get_rng_state()
    npu.get_amp_supported_dtype = lambda: [torch.float16, torch.bfloat16]
    npu.memory_allocated = npu.memory_reserved = lambda *args: memory()[0]
    npu.max_memory_allocated = npu.max_memory_reserved = lambda *args: memory()[1]
    npu.mem_get_info = lambda *args: (2**36 - memory()[0], 2**36)
    return npu


# Collectives: gloo's own, on CPU views of the same memory


def _on_gloo(op):
    def kernel(*args):
        with torch._C._DisableTorchDispatch():
            result = op(*tree_map(_for_cpu, args))
            work = result[-1] if isinstance(result, tuple) else result
            if op.name() not in ("c10d::send", "c10d::recv_"):  # gloo lets only the caller wait
                dist.Work.unbox(work).wait()
        return (args[0], work) if isinstance(result, tuple) else work

    return kernel


def _for_cpu(value):
    if isinstance(value, torch.Tensor):
        assert not value.is_cpu, "a CPU tensor in a collective"
        assert value.device.index == torch.npu.current_device(), "on another rank's device"
        return torch.ops.standin.as_cpu(value.detach())
    if isinstance(value, torch.ScriptObject) and value._type().name() == "ProcessGroup":
        group = dist.ProcessGroup.unbox(value)
        if group not in _cpu_groups:
            same = _cpu_groups[group] = dist.ProcessGroup(
                dist.HashStore(), group.rank(), group.size()
            )
            gloo = group._get_backend(torch.device("npu"))
            same._register_backend(torch.device("cpu"), same.BackendType.GLOO, gloo)
        return _cpu_groups[group].boxed()
    return value


if __name__ == "__main__":
    install()
    sys.argv.pop(0)
    sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
    runpy.run_path(sys.argv[0], run_name="__main__")
