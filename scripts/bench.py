"""The benchmarks behind docs/performance.md.

    python scripts/bench.py [added] [speed] [titan] [link] [precision] [memory] [experts]
                            [checkpoint] [host] [start] [gpu]

Each part starts its own ranks, of one thread each. Contenders take turns step by step, in an order
that is shuffled every round, so a slow moment of the machine falls on all alike. A ratio is the
median over the rounds of the ratio within a round, with its quartiles.

`added` is the main figure: the time that each contender adds to a step with no communication. It
uses 8-token sequences, since at full size the matmuls' noise is larger than the differences.
`titan` holds train.py's whole step against torchtitan's, if that is installed. `link` slows a
private loopback down, so that overlap decides the time. `host` is the work of issuing a step's
operators, which a GPU may have to wait for. `gpu` runs only if it is named. Without a GPU, it
shrinks its models, which checks the benchmark and measures nothing.
"""

import argparse
import functools
import importlib.metadata
import importlib.util
import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import checkpoint
import device
import explain
import measure
import train
import zero
from chores import report
from chores.flags import Config
from model import Block, ModelConfig, Transformer
from model_parallel import summed_cross_entropy

CPU = torch.device("cpu")
SHAPE: dict[str, Any] = {"dim": 384, "layers": 6, "heads": 6, "seq_len": 256}  # 10.8M parameters
SIZES = {"1x": SHAPE, "10x": SHAPE | {"layers": 61}}
CONFIG = Config(**SHAPE, batch_size=4, clip=0, lr=1e-4)
ADAMW: dict[str, Any] = {"lr": 1e-4, "fused": True}
TOKENS = torch.randint(256, (4, 256), generator=torch.Generator().manual_seed(0))
BATCH = {"inputs": TOKENS, "labels": TOKENS.roll(-1, 1)}
TORCH_ZERO = "torch ddp + ZeroRedundancyOptimizer"
Step = Callable[[], Any]
# Runs a command in a network of its own, whose loopback carries 1 Gbit/s. It needs Linux.
SLOW = "ip link set lo up && tc qdisc add dev lo root tbf rate 1gbit burst 512k latency 2s"
ON_A_SLOW_LINK = [
    "unshare",
    "-rn",
    "sh",
    "-c",
    f'{SLOW} && GLOO_SOCKET_IFNAME=lo exec "$@"',
    "sh",
]


def race(steps: dict[str, Step], rounds: int, where: torch.device = CPU) -> dict[str, list[float]]:
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for turn in range(rounds + 3):
        for name in random.Random(turn).sample(list(steps), len(steps)):
            with device.timer(where, with_barrier=True) as took:
                steps[name]()
            if turn >= 3:  # after warming up
                seconds[name].append(took())
    return seconds


def ratio(these: list[float], those: list[float]) -> str:
    low, middle, high = statistics.quantiles([a / b for a, b in zip(these, those, strict=True)])
    return f"{middle:.2f} ({low:.2f}-{high:.2f})"


def milliseconds(seconds: list[float]) -> str:
    return f"{1000 * statistics.median(seconds):.0f}"


def sent(step: Step) -> float:
    """Bytes through the sockets in one step, as a mean over the ranks."""
    device.barrier()
    before = measure.bytes_written() or 0
    step()
    device.barrier()
    return device.all_reduce(float((measure.bytes_written() or 0) - before), "mean").item()


def loss_of(model: nn.Module, length: int = 256) -> torch.Tensor:
    inputs, labels = (BATCH[key].chunk(2)[device.rank()][:, :length] for key in BATCH)
    logits, routing = model(inputs)
    loss = summed_cross_entropy(logits, labels) / labels.numel()
    return loss + 0.01 * routing.imbalance.mean() if routing else loss


def bare_loop(
    model: nn.Module, optimizer: Any = None, dtype: Any = None, length: int = 256
) -> Step:
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), **ADAMW)

    def step() -> None:
        with torch.autocast("cpu", dtype) if dtype else nullcontext():
            loss = loss_of(model, length)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def train_py(**changes: Any) -> Step:
    job = train.build_job(replace(CONFIG, **changes), CPU)
    return lambda: job.step(1, BATCH)


def fresh(**changes: Any) -> Transformer:
    torch.manual_seed(0)
    return Transformer(ModelConfig(**SHAPE | changes))


def deepspeed_loop(stage: int, length: int) -> Step:
    import deepspeed

    model = fresh()
    settings = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": stage}}
    optimizer = torch.optim.AdamW(model.parameters(), **ADAMW)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)
    return lambda: (engine.backward(loss_of(engine, length)), engine.step())


def contenders(length: int) -> dict[str, Step]:
    """A bare training step on sequences of `length` tokens, under each way of sharing a model."""

    def loop(model: nn.Module, optimizer: Any = None) -> Step:
        return bare_loop(model, optimizer, length=length)

    def ddp() -> nn.Module:
        return DistributedDataParallel(fresh(), gradient_as_bucket_view=True)

    steps = {"no communication": loop(fresh()), "torch ddp": loop(ddp())}
    model = ddp()
    optimizer: Any = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, **ADAMW)
    steps[TORCH_ZERO] = loop(model, optimizer)
    policy = ModuleWrapPolicy([Block])
    steps["torch fsdp1"] = loop(
        FullyShardedDataParallel(
            fresh(), auto_wrap_policy=policy, device_id=CPU, use_orig_params=True
        )
    )
    model = fresh()
    for unit in (*model.layers, model):
        fully_shard(unit)
    steps["torch fsdp2"] = loop(model)
    for stage in (1, 2):
        model = fresh()
        optimizer = zero.ZeroOptimizer(model.parameters(), torch.optim.AdamW, stage, **ADAMW)
        steps[f"zero.py stage {stage}"] = loop(model, optimizer)
    model = fresh()
    zero.apply_zero3(model, model.layers)
    steps["zero.py stage 3"] = loop(model)
    if importlib.util.find_spec("deepspeed"):
        steps |= {f"DeepSpeed stage {n}": deepspeed_loop(n, length) for n in (1, 2, 3)}
    return steps


def added(rounds: int) -> None:
    steps = contenders(length=8)
    seconds = race(steps, rounds)
    alone = seconds.pop("no communication")
    extra = {name: [t - a for t, a in zip(seconds[name], alone, strict=True)] for name in seconds}
    rivals = {f"zero.py stage {n}": TORCH_ZERO for n in (1, 2)} | {"zero.py stage 3": "torch fsdp2"}
    size, rows = sum(p.nbytes for p in fresh().parameters()), []
    for name, times in extra.items():
        versus = f"{ratio(times, extra[rivals[name]])} x {rivals[name]}" if name in rivals else ""
        rows.append([name, milliseconds(times), f"{sent(steps[name]) / size:.2f}", versus])
    title = f"added to a step of {milliseconds(alone)} ms"
    report.say(explain.table([title, "ms", "sent / model", ""], rows))


def speed(rounds: int) -> None:
    steps = contenders(length=256)
    steps |= {f"train.py {name}": train_py(strategy=name) for name in ("ddp", "fsdp1", "fsdp2")}
    seconds = race(steps, rounds)
    rows = [
        [name, milliseconds(times), ratio(times, seconds["no communication"])]
        for name, times in seconds.items()
    ]
    report.say(explain.table(["a full-size step", "ms", "/ no communication"], rows))


def whole_step(name: str, layers: int = CONFIG.layers) -> Step:
    """torchtitan's step, or train.py's under a strategy. Both clip, as they do by default."""
    config = replace(CONFIG, layers=layers, clip=1.0)
    if name != "torchtitan":
        return train_py(strategy=name, layers=layers, clip=config.clip)
    import titan

    return titan.build_step(config, CPU, BATCH)


def titan_memory(name: str) -> None:
    """It has a launch of its own, since a process has only one peak."""
    whole_step(name, layers=1)()  # loads the code, which is not the model's cost

    def two_steps() -> None:
        step = whole_step(name)
        step()
        step()

    report.say(json.dumps(explain.readable(peak_growth(two_steps))))


def titan_speed(rounds: int, peaks: dict[str, str]) -> None:
    seconds = race({name: whole_step(name) for name in peaks}, rounds)
    rows = [
        [name, milliseconds(times), ratio(times, seconds["torchtitan"]), peaks[name]]
        for name, times in seconds.items()
    ]
    report.say(explain.table(["a whole step", "ms", "/ torchtitan", "peak"], rows))


def link(rounds: int, title: str) -> None:
    """A step's limit is the larger of its computation alone, and an all-reduce alone."""
    gradients = torch.zeros(sum(p.numel() for p in fresh().parameters()))
    steps = contenders(length=256) | {"link": lambda: torch.distributed.all_reduce(gradients)}
    del steps["torch fsdp1"]
    # DDP does better with 4 MB buckets than with its own 25 MB.
    ddp = DistributedDataParallel(fresh(), gradient_as_bucket_view=True, bucket_cap_mb=4)
    steps["torch ddp"] = bare_loop(ddp)
    model = fresh()
    zero.apply_zero3(model, model.layers, reshard_after_forward=False)
    steps["zero.py stage 3, no reshard"] = bare_loop(model)
    seconds = race(steps, rounds)
    limit = list(map(max, seconds["no communication"], seconds["link"]))
    rows = [
        [name, milliseconds(times), ratio(times, limit), ratio(times, seconds["torch ddp"])]
        for name, times in seconds.items()
    ]
    report.say(explain.table([title, "ms", "/ limit", "/ ddp"], rows))


def precision(rounds: int) -> None:
    steps = {}
    for dtype in ("float32", "bfloat16"):
        cast = torch.bfloat16 if dtype == "bfloat16" else None
        model = DistributedDataParallel(fresh(), gradient_as_bucket_view=True)
        steps[f"torch ddp {dtype}"] = bare_loop(model, dtype=cast)
        for name in ("ddp", "zero2", "zero3", "fsdp2"):
            steps[f"train.py {name} {dtype}"] = train_py(strategy=name, dtype=dtype)
    seconds = race(steps, rounds)
    names = [name.removesuffix(" float32") for name in steps if name.endswith(" float32")]
    rows = [[n, ratio(seconds[f"{n} float32"], seconds[f"{n} bfloat16"])] for n in names]
    report.say(explain.table(["precision", "fp32 time / bf16 time"], rows))


def moe_alone(rounds: int) -> None:
    def passes(model: nn.Module) -> Step:
        def step() -> None:
            loss_of(model).backward()
            model.zero_grad()

        return step

    seconds = race({"dense": passes(fresh()), "8 experts": passes(fresh(experts=8))}, rounds)
    rows = [[name, milliseconds(s), ratio(s, seconds["dense"])] for name, s in seconds.items()]
    report.say(explain.table(["one process, no optimizer", "ms", "/ dense"], rows))


def moe_spread(rounds: int) -> None:
    steps = {"fsdp2": train_py(experts=8), "ep 2": train_py(experts=8, ep=2)}
    seconds = race(steps, rounds)
    rows = [
        [name, milliseconds(s), ratio(s, seconds["fsdp2"]), explain.readable(sent(steps[name]))]
        for name, s in seconds.items()
    ]
    report.say(explain.table(["8 experts on 2 ranks", "ms", "/ fsdp2", "sent"], rows))


def host(rounds: int) -> None:
    """With tensors this small, nearly all of a step's time is the host's."""
    shape: dict[str, Any] = {"dim": 32, "layers": 8, "seq_len": 8}
    tokens = TOKENS[:1, :8]

    def passes(**changes: Any) -> Step:
        job = train.build_job(Config(**shape, strategy="single", **changes), CPU)
        return lambda: job.summed_loss({"inputs": tokens, "labels": tokens}).backward()

    steps = {f"{count} experts": passes(experts=count) for count in (4, 64)}
    for mode in ("none", "full", "selective"):
        steps[f"recompute {mode}"] = passes(recompute=mode)
        steps[f"recompute {mode}, compiled"] = passes(recompute=mode, compile=True)
    seconds, rows = race(steps, rounds), []
    for name, times in seconds.items():
        with Operators() if "compiled" not in name else nullcontext() as operators:
            steps[name]()
        count = operators.count if operators else "-"
        rows.append([name, count, milliseconds(times), ratio(times, seconds["recompute none"])])
    report.say(explain.table(["the host, in 8 blocks' passes", "operators", "ms", "/ none"], rows))


class Operators(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += 1
        return op(*args, **(kwargs or {}))


# The start


def first_weights(rounds: int) -> None:
    """`device.deferred` and its `materialize`, beside an ordinary build of the same model."""

    def deferred(shape: ModelConfig) -> None:
        model, materialize = device.deferred(lambda: Transformer(shape), CPU)
        materialize(model)

    shapes = {size: ModelConfig(**sizes) for size, sizes in SIZES.items()}
    shapes["wide"] = ModelConfig(dim=2048, layers=7, heads=16)
    rows = []
    for size, shape in shapes.items():
        steps: dict[str, Step] = {
            "deferred": functools.partial(deferred, shape),
            "ordinary": functools.partial(Transformer, shape),
        }
        seconds = race(steps, rounds)
        count = sum(parameter.numel() for parameter in Transformer(shape).parameters())
        ours = seconds["deferred"]
        for_a_billion = statistics.median(ours) * 1e9 / count
        times = [milliseconds(ours), f"{for_a_billion:.1f}", ratio(ours, seconds["ordinary"])]
        rows.append([size, f"{count / 1e6:.0f}M", *times])
    header = ["the start", "parameters", "ms", "s / billion", "/ an ordinary build"]
    report.say(explain.table(header, rows))


# On one GPU. One rank sends nothing, so these show what the computation costs by itself.

# Each has a head of its own, since torchtitan's Llama can't tie it to the embedding.
MODELS: dict[str, dict[str, Any]] = {
    "GPT-2's 124M shape": dict(dim=768, layers=12, heads=12, kv_heads=12, hidden=2048)
    | dict(vocab_size=50304, seq_len=1024, batch_size=32),
    "Llama 1B": dict(dim=2048, layers=16, heads=32, kv_heads=8, hidden=8192)
    | dict(vocab_size=128256, seq_len=2048, batch_size=4),
    "64 experts": dict(dim=1024, layers=12, heads=16, kv_heads=4, hidden=512, experts=64, top_k=8)
    | dict(vocab_size=50304, seq_len=2048, batch_size=8),
}


def gpu_models(rounds: int, name: str, compile: bool) -> None:
    """train.py's step under FSDP2, beside torchtitan's."""
    where = device.pick_device()
    config = fitting(Config(**MODELS[name], dtype="bfloat16", compile=compile), where)
    builders = {"train.py": lambda: warm_step(config, where)}
    can_run = where.type == "cuda" or not config.experts  # its router has no CPU kernel
    if has_titan() and can_run:
        import titan

        builders["torchtitan"] = lambda: titan.build_step(config, where, random_batch(config))
    seconds, peaks = race_with_peaks(builders, rounds, where)

    flops = config.batch_size * config.seq_len * report.flops_per_token(config.shape)
    peak_flops, rows = report.peak_flops(where, "bfloat16"), []
    for who, times in seconds.items():
        rate = flops / statistics.median(times)
        speed = [f"{rate / 1e12:.3g}", f"{rate / peak_flops:.0%}" if peak_flops else "-"]
        rows.append(
            [who, milliseconds(times), ratio(times, seconds["train.py"]), *speed, peaks[who]]
        )
    title = f"{name}, {'compiled' if compile else 'eager'}"
    report.say(explain.table([title, "ms", "/ train.py", "TFLOP/s", "MFU", "peak"], rows))


def has_titan() -> bool:
    return any(
        one.version == "0.2.2" for one in importlib.metadata.distributions(name="torchtitan")
    )


def gpu_settings(rounds: int) -> None:
    """train.py's step on one small model, under each strategy and each flag that affects speed."""
    where = device.pick_device()
    base = Config(dim=1024, layers=12, heads=16, seq_len=2048, batch_size=8, dtype="bfloat16")
    names = ("single", "ddp", "zero1", "zero2", "zero3", "fsdp1", "fsdp2")
    settings: dict[str, dict[str, Any]] = {name: {"strategy": name} for name in names}
    settings |= {f"fsdp2 {dtype}": {"dtype": dtype} for dtype in ("float16", "float32")}
    settings |= {f"fsdp2 {flag}": {flag: True} for flag in ("compile", "offload")}
    for mode in ("selective", "full"):
        settings[f"fsdp2 {mode} recompute"] = {"recompute": mode}
        settings[f"fsdp2 {mode} recompute, compile"] = {"recompute": mode, "compile": True}
    builders = {
        name: functools.partial(warm_step, fitting(replace(base, **changes), where), where)
        for name, changes in settings.items()
    }
    seconds, peaks = race_with_peaks(builders, rounds, where)
    rows = [[n, milliseconds(s), ratio(s, seconds["single"]), peaks[n]] for n, s in seconds.items()]
    report.say(explain.table(["each setting, on 139M parameters", "ms", "/ single", "peak"], rows))


def fitting(config: Config, where: torch.device) -> Config:
    """On a CPU, a tiny model takes the real one's place."""
    if where.type != "cpu":
        return config
    tiny: dict[str, Any] = {"dim": 64, "layers": 2, "heads": 4, "kv_heads": 2, "hidden": 32}
    tiny |= {"compile_backend": "aot_eager"} if config.compile else {}
    return replace(config, **tiny, vocab_size=512, seq_len=16, batch_size=2)


def random_batch(config: Config) -> dict[str, torch.Tensor]:
    tokens = torch.randint(config.shape.vocab_size, (config.batch_size, config.seq_len))
    return {"inputs": tokens, "labels": tokens.roll(-1, 1)}


def warm_step(config: Config, where: torch.device) -> Step:
    step = functools.partial(train.build_job(config, where).step, 1, random_batch(config))
    while step()["skipped"]:  # until fp16 has found its loss scale
        pass
    return step


def race_with_peaks(
    builders: Mapping[str, Callable[[], Step]], rounds: int, where: torch.device
) -> tuple[dict[str, list[float]], dict[str, str]]:
    """A peak is that of a warmed-up step, less what the earlier contenders hold."""
    steps, peaks = {}, {}
    for name, build in builders.items():
        before = device.memory_report(where).allocated
        steps[name] = build()
        steps[name]()
        if where.type != "cpu":
            torch.accelerator.reset_peak_memory_stats()
        steps[name]()
        peaks[name] = explain.readable(device.memory_report(where).peak_allocated - before)
    return race(steps, rounds, where), peaks


# Memory and checkpoints


def peak_growth(action: Step) -> int:
    """How far resident memory rises above its present level during `action`."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = device.memory_report(CPU).allocated
    action()
    return int(device.all_reduce(device.memory_report(CPU).peak_allocated - before, "max"))


def memory(strategy: str, size: str) -> None:
    warm_up = train_py(strategy=strategy, layers=1)  # loads the code, which is not the model's cost
    warm_up()
    config = replace(CONFIG, strategy=strategy, **SIZES[size])
    held: dict[str, int] = {}

    def two_steps() -> None:
        job = train.build_job(config, CPU)
        job.optimizer.register_step_post_hook(
            lambda *_: held.update(
                state=sum(measure.model_state(job.model, job.optimizer).values()),
                count=job.parameter_count,
            )
        )
        job.step(1, BATCH)
        job.step(2, BATCH)

    peak = peak_growth(two_steps)
    stage = strategy if strategy in ("ddp", "zero1", "zero2") else "zero3"
    formula = explain.plan(1, 2, "shardbook")["memory"][stage]
    row = [f"{held['state'] / held['count']:.2f}", f"{formula:.0f}", explain.readable(peak)]
    report.say(json.dumps([f"{strategy} {size}", *row]))


def checkpoints(size: str, rounds: int) -> None:
    job = train.build_job(replace(CONFIG, **SIZES[size]), CPU)
    job.step(1, BATCH)
    folder = Path(device.broadcast(tempfile.mkdtemp() if device.is_main() else None))

    def bare() -> None:
        state = dict(
            zip(("model", "optimizer"), get_state_dict(job.model, job.optimizer), strict=True)
        )
        dcp.save(state, storage_writer=dcp.FileSystemWriter(folder / "bare", sync_files=True))

    def ours() -> None:
        checkpoint.save(folder, 1, job.model, job.optimizer)

    seconds: dict[Step, list[float]] = {bare: [], ours: []}
    for turn in range(rounds):
        order = (bare, ours) if turn % 2 else (ours, bare)
        for save in order:
            if device.is_main():  # neither should pay for deleting the last round's files
                shutil.rmtree(folder, ignore_errors=True)
                os.sync()
            with device.timer(CPU, with_barrier=True) as took:
                save()
            seconds[save].append(took())
    growth, start = peak_growth(ours), time.perf_counter()
    checkpoint.load(folder / "step-00000001", job.model, job.optimizer)
    row = [size, milliseconds(seconds[ours]), ratio(seconds[ours], seconds[bare])]
    report.say(
        json.dumps([*row, explain.readable(growth), milliseconds([time.perf_counter() - start])])
    )
    device.barrier()
    shutil.rmtree(folder, ignore_errors=True)


def spawn(
    ranks: int,
    worker: Callable[..., None],
    *args: Any,
    exact_memory: bool = False,
    slow_link: bool = False,
) -> str:
    env = os.environ | {"OMP_NUM_THREADS": "1", "DS_ACCELERATOR": "cpu"}
    if exact_memory:  # glibc then returns freed tensors at once, so resident memory is live memory
        env["MALLOC_MMAP_THRESHOLD_"] = "65536"
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    if slow_link:
        launcher = [*ON_A_SLOW_LINK, *launcher, "--master-addr=127.0.0.1"]
    command = [*launcher, __file__, "--worker", json.dumps([worker.__name__, *args])]
    return subprocess.run(command, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout


def main() -> None:
    parts = [
        "added",
        "speed",
        "titan",
        "link",
        "precision",
        "memory",
        "experts",
        "checkpoint",
        "host",
        "start",
    ]
    parser = argparse.ArgumentParser(description="The benchmarks behind docs/performance.md.")
    parser.add_argument("parts", nargs="*", default=parts, help=f"of {', '.join(parts)}, gpu")
    parser.add_argument("--rounds", type=int, default=30, help="timed rounds, at least 2")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        name, *arguments = json.loads(args.worker)
        with device.process_group(device.pick_device() if name.startswith("gpu") else CPU):
            return globals()[name](*arguments)
    if set(args.parts) - {*parts, "gpu"} or args.rounds < 2:
        parser.error(f"choose parts from {parts} or gpu, and at least 2 rounds")

    if "added" in args.parts:  # its steps are short, so it can afford more rounds
        print(spawn(2, added, 3 * args.rounds))
    if "speed" in args.parts:
        print(spawn(2, speed, args.rounds))
    if "titan" in args.parts and not has_titan():
        print("torchtitan is skipped. To run it, install torchtitan==0.2.2 and triton.\n")
    elif "titan" in args.parts:  # the differences are small, so it takes more rounds
        peaks = {
            name: json.loads(spawn(2, titan_memory, name, exact_memory=True))
            for name in ("torchtitan", "fsdp2", "zero3")
        }
        print(spawn(2, titan_speed, 3 * args.rounds, peaks))
    if "link" in args.parts:
        print(spawn(2, link, args.rounds, "the usual loopback"))
        trial = [*ON_A_SLOW_LINK, "true"]
        if shutil.which("unshare") and subprocess.run(trial, capture_output=True).returncode == 0:
            print(spawn(2, link, args.rounds, "1 Gbit/s", slow_link=True))
        else:
            print("The slow link is skipped, as this machine can't make one with unshare and tc.\n")
    if "precision" in args.parts:
        print(spawn(2, precision, args.rounds))
    if "experts" in args.parts:
        print(spawn(1, moe_alone, args.rounds), spawn(2, moe_spread, args.rounds), sep="\n")
    if "host" in args.parts:
        print(spawn(1, host, args.rounds))
    if "start" in args.parts:
        print(spawn(1, first_weights, max(2, args.rounds // 6)))
    if "gpu" in args.parts:
        where = device.pick_device()
        if where.type == "cpu":
            print("There is no GPU, so these models are tiny, and their figures mean nothing.\n")
        else:
            print(f"On {torch.get_device_module(where).get_device_name()}.\n")
        if not has_titan():
            print("train.py runs alone. For a peer, install torchtitan==0.2.2 and triton.\n")
        for name in MODELS:
            for compile in (False, True):
                print(spawn(1, gpu_models, args.rounds, name, compile))
        print(spawn(1, gpu_settings, args.rounds))
    if "memory" in args.parts:
        names = ("ddp", "zero1", "zero2", "zero3", "fsdp2")
        rows = [spawn(2, memory, name, size, exact_memory=True) for size in SIZES for name in names]
        header = ["memory", "state / parameter", "formula", "peak"]
        print(explain.table(header, list(map(json.loads, rows))), end="\n\n")
    if "checkpoint" in args.parts:
        rounds = max(2, args.rounds // 3)
        rows = [spawn(2, checkpoints, size, rounds, exact_memory=True) for size in SIZES]
        header = ["checkpoint", "save ms", "/ bare dcp.save", "extra memory", "load ms"]
        print(explain.table(header, list(map(json.loads, rows))))


if __name__ == "__main__":
    main()
