"""Real processes for the tests, each launch with a deadline."""

import atexit
import functools
import io
import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import standin
import torch
import torch.distributed as dist

import device
import parallel

ROOT = Path(__file__).resolve().parent.parent
CPU = torch.device("cpu")
DEADLINE = 300  # seconds; it is there to end a hang, so it allows for a machine that is very busy

# Importing torch takes seconds. A fork server does it once, so a launch takes a fraction of one.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        "pytest",
        "torch._dynamo",
        "torch.distributed.checkpoint.state_dict",
        "torch.distributed.fsdp",
        "torch.distributed.tensor.parallel",
        "transformers.models.gpt2.modeling_gpt2",
        "transformers.models.llama.modeling_llama",
        "transformers.models.mixtral.modeling_mixtral",
    ]
)
POOLS = {}  # idle workers, by world size and kind of device
STORES = tempfile.TemporaryDirectory()


def launch(ranks, function, *args, deadline=DEADLINE, on="cpu"):
    """Runs `function(*args)` on `ranks` processes joined by gloo. Returns each rank's result.

    On "npu", each has a device of standin.py, and they are joined by its backend. On "cuda", they
    are joined by NCCL. The processes then wait for the next test, unless this one failed.
    """
    pool = POOLS.pop((ranks, on), [])
    # Idle workers are stopped, and a shell that exits may hang up on its stopped processes.
    if not pool or not all(worker.is_alive() for worker, _ in pool):
        for worker, _ in pool:
            worker.kill()
        pool = [*_start_workers(ranks, on)]
    results, end = {}, time.monotonic() + deadline
    try:
        for worker, pipe in pool:
            os.kill(worker.pid, signal.SIGCONT)
            pipe.send((function, args))
        while waiting := [pipe for _, pipe in pool if pipe not in results]:
            ready = wait(waiting, end - time.monotonic())
            assert ready, f"still running after {deadline} s"
            for pipe in ready:
                error, results[pipe] = torch.load(io.BytesIO(pipe.recv_bytes()), weights_only=False)
                assert not error, error
    except BaseException:
        for worker, _ in pool:
            worker.kill()
        raise
    for worker, _ in pool:  # even idle, gloo's polling would take time from the next test
        os.kill(worker.pid, signal.SIGSTOP)
    POOLS[ranks, on] = pool
    return [results[pipe] for _, pipe in pool]


@atexit.register
def _kill_workers():
    for pool in POOLS.values():
        for worker, _ in pool:
            worker.kill()


def _start_workers(ranks, on):
    store = Path(tempfile.mkdtemp(dir=STORES.name), "store")
    context = multiprocessing.get_context("spawn") if on == "cuda" else CONTEXT  # CUDA can't fork
    for rank in range(ranks):
        ours, theirs = context.Pipe()
        worker = context.Process(target=_serve, args=(rank, ranks, store, theirs, on), daemon=True)
        worker.start()
        theirs.close()
        yield worker, ours


def _share_the_cores():
    torch.set_num_threads(1)
    if hasattr(os, "SCHED_BATCH"):  # gloo spins less this way when ranks outnumber cores
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _take_a_gpu(rank, ranks):
    gpus = torch.cuda.device_count()
    os.environ["LOCAL_RANK"] = str(rank % gpus)
    if ranks > gpus:  # NCCL lets ranks share a GPU only if it takes them for different machines
        os.environ.update(NCCL_HOSTID=str(rank), NCCL_SOCKET_IFNAME="lo")
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # a daemon process may have no children


def _serve(rank, ranks, store, pipe, on):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks))
    _share_the_cores()
    if on == "cuda":
        _take_a_gpu(rank, ranks)
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if on == "npu":
        os.environ["LOCAL_RANK"] = str(rank)
        standin.install()
    where = device.pick_device(on)
    # Every gloo group has a thread that polls, so they must not pile up from test to test.
    parallel.build_meshes = functools.cache(parallel.build_meshes)
    with device.process_group(where, init_method=store.as_uri(), timeout=DEADLINE):
        while True:
            wait([pipe])
            torch.manual_seed(1000 + rank)  # nothing may count on the ranks having the same seed
            torch.compiler.reset()
            device.unpatch_premul_sum()
            reply = io.BytesIO()
            try:
                function, args = pipe.recv()
                torch.save((None, function(*args)), reply)
            except BaseException:
                torch.save((f"rank {rank}: {traceback.format_exc()}", None), reply := io.BytesIO())
            pipe.send_bytes(reply.getvalue())


def run_script(ranks, path, *argv, cwd=ROOT, deadline=DEADLINE):
    """Runs a script on fresh ranks, as torchrun would but in a tenth of the time.

    Returns the ranks' exit codes, and all that they printed.
    """
    # Like torchrun, we run the ranks' store. Its port is then ours from the moment it is chosen.
    store = dist.TCPStore("127.0.0.1", 0, is_master=True)
    env = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port)}
    env["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    command = [str(word) for word in (path, *argv)]
    with tempfile.NamedTemporaryFile("r") as output:
        workers = [
            CONTEXT.Process(
                target=_as_main, args=(command, cwd, env | {"RANK": str(rank)}, output.name)
            )
            for rank in range(ranks)
        ]
        end = time.monotonic() + deadline
        try:
            for worker in workers:
                worker.start()
            for worker in workers:
                worker.join(max(0, end - time.monotonic()))
                assert not worker.is_alive(), f"still running after {deadline} s\n{output.read()}"
        finally:
            for worker in workers:
                if worker.is_alive():
                    worker.kill()
        return [worker.exitcode for worker in workers], output.read()


def _as_main(command, cwd, env, output):
    sys.argv, path = command, Path(command[0])
    os.chdir(cwd)
    os.environ.update(env)
    _share_the_cores()
    with open(output, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.path.insert(0, str(path.parent))
    runpy.run_path(str(path), run_name="__main__")


def start(*command, cwd=ROOT, env=None, stdout=subprocess.PIPE):
    """Starts `python ...` or `torchrun ...` on the CPU, with this test run's interpreter."""
    program, *rest = map(str, command)
    launcher = {"python": [], "torchrun": ["-m", "torch.distributed.run"]}[program]
    if program == "torchrun" and "--master-port" not in rest:
        launcher.append("--standalone")  # a free port. torch 2.11 would always take 29500.
    env = {**os.environ, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", **(env or {})}
    return subprocess.Popen(
        [sys.executable, *launcher, *rest],
        cwd=cwd,
        env=env,
        text=True,
        stdout=stdout,
        stderr=subprocess.PIPE,
    )


def finish(process, *, ok=True, deadline=DEADLINE):
    """Waits for a process from `start`, and returns its (stdout, stderr)."""
    try:
        out, err = process.communicate(timeout=deadline)
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGTERM)  # torchrun passes it on, and then kills its workers
        try:
            process.communicate(timeout=40)
        finally:
            process.kill()
        raise
    assert (process.returncode == 0) == ok, f"exit status {process.returncode}\n{out}\n{err}"
    return out, err


def run(*command, ok=True, **options):
    return finish(start(*command, **options), ok=ok)


def assert_same(got, expected, tolerance=1e-5):
    """What "equals" means here: for each tensor, |error| <= 1e-5 |expected| + 1e-8 in L2 norm."""
    assert got.keys() == expected.keys(), got.keys() ^ expected.keys()
    for name, value in expected.items():
        error, size = (got[name] - value).norm().item(), value.norm().item()
        assert error <= tolerance * size + 1e-8, f"{name} is off by {error:.1e} in {size:.1e}"


def gradients_seen(state):
    """After one step of SGD with momentum, its buffers are exactly the gradients that it saw."""
    return {key.removesuffix(".momentum_buffer"): v for key, v in state["optimizer"].items()}
