"""The "work it out" exercises, with their answers. To try one, use practice.py, and don't read on.

Each is a function whose docstring is the task. `cases` gives the inputs that it is marked on, and
what cost.py says for each.
"""

import bisect
import itertools
import math
from typing import Any


def all_reduce_bytes(parameters: int, ranks: int) -> float:
    """The bytes that one rank sends, to all-reduce a model's fp32 gradients over `ranks` ranks.

    Try it for 8 billion parameters on 8 ranks, and then on 1,024. Why is the second not far larger?
    """
    return 2 * 4 * parameters * (ranks - 1) / ranks


def does_it_fit(parameters: int, device_bytes: float, stage: int) -> int | None:
    """The fewest ranks on which the model state fits each device, or None if no number is enough.

    `stage` is ZeRO's 1, 2 or 3, or 0 for DDP. Train in fp32 with Adam, and leave out activations
    and whatever is unsharded for just a moment. To fill a device exactly is to fit it.
    Does an 8B model fit 80 GB under DDP? In stage 1?
    """
    whole, sharded = [(16, 0), (8, 8), (4, 12), (0, 16)][stage]
    room = device_bytes - whole * parameters
    if sharded == 0:
        return 1 if room >= 0 else None
    return math.ceil(sharded * parameters / room) if room > 0 else None


def tp_traffic(layers: int, dim: int, tokens: int, tp: int) -> float:
    """The bytes that one of `tp` ranks sends in the forward and backward of `tokens` tokens.

    Each of the `layers` transformer layers has two pairs of split matmuls: attention's and the
    MLP's. A token's vector has `dim` numbers of 2 bytes. Leave out the embedding and the head.
    For 32 layers of width 4,096 and 8,192 tokens, compare tp 8 with DDP's all-reduce of 8B weights.
    """
    all_reduces = layers * 2 * 2
    return all_reduces * 2 * (tp - 1) / tp * tokens * dim * 2


def step_traffic(
    parameters: int, shards: int, replicas: int, micro_batches: int, mode: str
) -> tuple[float, float]:
    """The bytes that one rank sends in a step of HSDP: (within its replica, between the replicas).

    All is in fp32. Weights are sharded over `shards` ranks and all-gathered as in lesson 9. `mode`
    is lesson 21's "every", "replicas-last" or "last". Which link does each mode spare?
    """
    model = 4 * parameters
    reduce_scatters = 1 if mode == "last" else micro_batches
    all_reduces = micro_batches if mode == "every" else 1
    within = (2 * micro_batches + reduce_scatters) * model * (shards - 1) / shards
    return within, all_reduces * 2 * model / shards * (replicas - 1) / replicas


def network_bound(batch_tokens: int, flops: float, bandwidth: float) -> float:
    """The number of ranks above which the network, and not the devices, sets the pace of ZeRO-3.

    The ranks share out `batch_tokens` tokens, as one micro-batch each. Each computes `flops` FLOPs
    a second, and sends `bandwidth` bytes a second. All is in fp32, with no latency. The answer need
    not be whole. How many H100s (500e12) can a batch of 4 million tokens keep busy on 50e9 bytes/s?
    """
    return 1 + batch_tokens * bandwidth / (2 * flops)


def training_days(parameters: int, tokens: float, ranks: int, peak: float, mfu: float) -> float:
    """The days that `ranks` devices of `peak` FLOP/s need to train on `tokens` tokens, at this MFU.

    The sequences are short, so leave out attention. `mfu` is a fraction, such as 0.4. How long do
    64 H100s (989e12) take for an 8B model and a trillion tokens?
    """
    return 6 * parameters * tokens / (ranks * peak * mfu) / 86_400


# What cost.py says


def cases(name: str, cost: Any) -> list[tuple[tuple[Any, ...], Any]]:
    """Pairs of arguments and an answer. cost.py has a few more terms, which stay below 1% here."""

    def shape(layers: int, dim: int = 4096, seq_len: int = 1) -> Any:
        return cost.Shape(layers, dim, 4 * dim, 32, 32, vocab_size=8, seq_len=seq_len)

    def count(layers: int) -> int:
        return layers * 16 * 4096**2

    def step(model: Any, cluster: Any = cost.CLUSTERS["h100"], **layout: Any) -> Any:
        return cost.estimate(model, cost.Layout(**{"dtype": "float32"} | layout), cluster)

    def fewest_ranks(parameters: int, device_bytes: float, stage: int) -> int | None:
        sizes = (sum(cost.model_state(parameters, n, stage).values()) for n in range(1, 10_000))
        return next((n for n, size in enumerate(sizes, start=1) if size <= device_bytes), None)

    def most_ranks(tokens: int, flops: float, bandwidth: float) -> int:
        ideal = cost.Cluster(flops, flops, 1, 1e30, 1, 1e30, bandwidth, 1, 0, 0, 0, 1)

        def waits(ranks: int) -> bool:
            found = step(shape(32), ideal, ranks=ranks, batch_size=tokens)
            return found.mfu < 0.999

        return bisect.bisect(range(1, 100_000), False, key=waits)

    found: list[tuple[tuple[Any, ...], Any]] = []
    if name == "all_reduce_bytes":
        for layers, ranks in ((30, 2), (30, 8), (4, 3), (260, 1024)):
            sent = step(shape(layers), ranks=ranks, batch_size=ranks, zero_stage=0).sent
            found.append(((count(layers), ranks), sent["total"]))
    elif name == "does_it_fit":
        counts = (10**9, 8_030_000_000, 70_600_000_000, 5 * 10**9, 10**10)  # two fit exactly
        for sizes in itertools.product(counts, [80e9], range(4)):
            found.append((sizes, fewest_ranks(*sizes)))
    elif name == "tp_traffic":
        for layers, dim, tokens, tp in (
            (80, 8192, 8192, 8),
            (126, 4096, 2048, 2),
            (96, 512, 99, 4),
        ):
            model = shape(layers, dim, tokens)
            sent = step(model, ranks=tp, tp=tp, batch_size=1, dtype="bfloat16").sent
            found.append(((layers, dim, tokens, tp), sent["total"]))
    elif name == "step_traffic":
        modes = ("every", "replicas-last", "last")
        for (shards, replicas, micro), mode in itertools.product(((8, 16, 4), (2, 3, 5)), modes):
            mesh = {"ranks": shards * replicas, "replicas": replicas, "grad_sync": mode}
            batch = {"batch_size": shards * replicas * micro, "micro_batch_size": 1}
            sent = step(shape(30), **mesh, **batch).sent
            between = sent["all-reduce over replicas"]
            found.append(
                ((count(30), shards, replicas, micro, mode), (sent["total"] - between, between))
            )
    elif name == "network_bound":
        for given in (
            (4_000_000, 500e12, 50e9),
            (16_000_000, 500e12, 250e9),
            (10**6, 150e12, 1e11),
        ):
            found.append((given, most_ranks(*given)))
    elif name == "training_days":
        for layers, total, ranks, cluster in ((30, 1e12, 64, "h100"), (260, 15e12, 2048, "a100")):
            device = cost.CLUSTERS[cluster]
            one = step(
                shape(layers, seq_len=64),
                device,
                ranks=ranks,
                batch_size=128 * ranks,
                dtype="bfloat16",
            )
            days = total / (one.tokens_per_second * ranks) / 86_400
            found.append(((count(layers), total, ranks, device.peak_flops, one.mfu), days))
    return found
