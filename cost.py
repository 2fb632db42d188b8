"""Estimates a training step's time and memory, from a model's shape, a layout and a cluster.

This is plain arithmetic, with no torch. Read `estimate`, which is the formula, and then the classes
that it takes. You can stop there: the rest works out its terms. Lesson 27 derives the main idea on
a laptop, and docs/performance.md says how far it is from runs on real GPUs.

    import cost

    shape = cost.Shape(layers=32, dim=4096, hidden=14336, heads=32, kv_heads=8,
                       vocab_size=128256, seq_len=8192)
    layout = cost.Layout(ranks=64, zero_stage=3, batch_size=128, micro_batch_size=1)
    print(cost.estimate(shape, layout, cost.CLUSTERS["h100"]).tokens_per_second)

The model is a dense Llama-style transformer: blocks, and a root, which is the embedding and the
head. It trains with Adam, and its weights, gradients and optimizer state are stored in fp32. Sizes
are in bytes and times in seconds, and all are one rank's. The memory is that of model.py on a GPU,
and a trainer with fused kernels needs less.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

__all__ = ["CLUSTERS", "Cluster", "Estimate", "Layout", "Shape", "estimate", "flops_per_token"]

# The formula


def estimate(shape: Shape, layout: Layout, cluster: Cluster) -> Estimate:
    """A step = the device's work + its waits for the CPU + the communication that nothing hides."""
    micro_batches = layout.micro_batches
    peak = cluster.peak(layout.dtype)

    # One micro-batch. Matmuls are bound by FLOPs, and all other kernels by memory bandwidth.
    matmuls = _executed_flops(shape, layout) / (peak * cluster.efficiency)
    other_kernels = _memory_traffic(shape, layout, cluster) / cluster.memory_bandwidth
    # The next matmul needs the result of a tp collective, so nothing can hide those.
    tp_waits = sum(seconds_of(one, layout, cluster) for one in _tp_collectives(shape, layout))
    # The CPU launches kernels ahead of the device. If they are too small, the device waits for it.
    launching = cluster.launch * (shape.layers + 1) * _LAUNCHING[layout.recompute]
    idle = max(0.0, launching - (matmuls + other_kernels + tp_waits))

    # Weights and gradients are sent during forward and backward, and only the excess is exposed.
    exposed = _exposed(shape, layout, cluster, matmuls + other_kernels + tp_waits + idle)
    if layout.tp > 1:
        exposed["tp"] = micro_batches * tp_waits

    update = 2 * sum(state_of(shape, layout).values()) / cluster.memory_bandwidth  # read and write
    computation = micro_batches * (matmuls + other_kernels) + update
    seconds = computation + micro_batches * idle + sum(exposed.values())

    tokens_per_second = layout.batch_size * shape.seq_len / layout.ranks / seconds
    return Estimate(
        seconds=seconds,
        computation=computation,
        idle=micro_batches * idle,
        exposed=exposed,
        tokens_per_second=tokens_per_second,
        mfu=tokens_per_second * flops_per_token(shape) / peak,
        memory=_peak_memory(shape, layout),
        sent=traffic(shape, layout),
    )


def flops_per_token(shape: Shape) -> int:
    """The model's own FLOPs in forward and backward, as MFU counts them (arXiv:2204.02311).

    A weight in a matmul costs 2 in forward and 4 in backward. The embedding is a lookup, and costs
    none. Attention's two matmuls count as if each token saw the whole sequence, which is the
    convention, though a causal kernel skips about half of that. Recomputed work doesn't count.
    """
    block = 6 * shape.block_matrices + 12 * shape.query_dim * shape.seq_len
    return shape.layers * block + 6 * shape.vocab_size * shape.dim


# What goes in, and what comes out


@dataclass(frozen=True)
class Estimate:
    seconds: float  # a step: computation + idle + all that is exposed
    computation: float
    idle: float  # the device waits for the CPU to launch kernels
    exposed: dict[str, float]  # it waits for a collective, by the mesh's axis
    tokens_per_second: float  # for each rank
    mfu: float  # model FLOPs utilization: the model's own FLOP/s, over the device's peak
    memory: dict[str, float]  # the parts of the peak, and their "total"
    sent: dict[str, float]  # in a step, such as "all-gather over shard", and the "total"


@dataclass(frozen=True)
class Shape:
    layers: int
    dim: int
    hidden: int  # the width of the MLP, which has three matrices
    heads: int
    kv_heads: int
    vocab_size: int
    seq_len: int
    tie_embeddings: bool = False
    experts: int = 0
    head_dim: int = 0  # the width of a head; 0 is the usual dim / heads

    def __post_init__(self) -> None:
        if self.experts:
            raise ValueError("there is no estimate for a model with experts, only for dense ones")
        _check_positive(self, but=("tie_embeddings", "experts", "head_dim"))

    @property
    def query_dim(self) -> int:  # the width of all the query heads together
        return self.heads * self.head_dim if self.head_dim else self.dim

    @property
    def kv_dim(self) -> int:
        return self.query_dim * self.kv_heads // self.heads

    @property
    def block_matrices(self) -> int:  # query and out, key and value, and the MLP
        return self.dim * (2 * self.query_dim + 2 * self.kv_dim + 3 * self.hidden)


@dataclass(frozen=True)
class Layout:
    """The ranks form a mesh of replicas x shard x tp, in which tp ranks are neighbours."""

    ranks: int
    batch_size: int  # sequences in a step, over all ranks
    zero_stage: int = 3  # 0 is DDP, and 3 is FSDP
    tp: int = 1  # it splits the blocks, the embedding, the head and the loss
    micro_batch_size: int | None = None  # None: all of a rank's sequences at once
    replicas: int = 1  # more than 1 is HSDP
    recompute: str = "none"  # or "selective", which keeps the matmuls' results, or "full"
    sequence_parallel: bool = True  # wherever tp is above 1
    grad_sync: str | None = None  # as in lesson 21. None: defer whatever costs no memory.
    reshard_after_forward: bool = True  # in stage 3
    dtype: str = "bfloat16"  # to compute in
    reduce_dtype: str = "float32"  # to reduce gradients in

    def __post_init__(self) -> None:
        _check_layout(self)

    @property
    def shards(self) -> int:
        return self.ranks // self.replicas // self.tp

    @property
    def sequences(self) -> int:  # on the busiest rank
        return math.ceil(self.batch_size * self.tp / self.ranks)

    @property
    def micro_batches(self) -> int:
        return math.ceil(self.sequences / (self.micro_batch_size or self.sequences))

    @property
    def sync(self) -> str:
        default = "replicas-last" if self.replicas > 1 else "every"
        return self.grad_sync or ("last" if self.zero_stage < 2 else default)


@dataclass(frozen=True)
class Cluster:
    """Nodes of equal devices. A bandwidth is in bytes a second, in one direction."""

    peak_flops: float  # in 16 bits, without sparsity
    peak_flops_fp32: float
    memory: float
    memory_bandwidth: float
    ranks_per_node: int
    link_bandwidth: float  # from one rank to the others in its node
    network_bandwidth: float  # from one node to the others, shared by its ranks
    # These five, and the H100's network, were fitted to nanotron's runs on H100s in Hugging Face's
    # Ultra-Scale Playbook (Tazi et al. 2025). So they describe that software too.
    efficiency: float = 0.54  # the part of the peak that matmuls reach
    passes: float = 6.7  # how often the other kernels read or write each activation
    launch: float = 4.3e-3  # the CPU's time to launch a block's kernels, forward and backward
    latency: float = 0.83e-3  # all the fixed cost of a collective, for each doubling of its nodes
    overlap: float = 0.7  # the part of a pass that can hide collectives

    def __post_init__(self) -> None:
        _check_positive(self, but=("passes", "launch", "latency", "overlap"))
        if self.efficiency > 1 or self.overlap > 1:
            raise ValueError("efficiency and overlap are parts of 1, so write 55% as 0.55")
        if self.ranks_per_node % 1:
            raise ValueError(f"ranks_per_node must be a whole number, not {self.ranks_per_node}")

    def peak(self, dtype: str) -> float:
        return self.peak_flops_fp32 if dtype == "float32" else self.peak_flops


def _check_positive(given: Shape | Cluster, but: tuple[str, ...]) -> None:
    for field in fields(given):
        value = getattr(given, field.name)
        is_number = isinstance(value, int | float) and math.isfinite(value)
        if not is_number or value < 0 or (value == 0 and field.name not in but):
            raise ValueError(f"{field.name} must be a positive number, not {value!r}")


_H100 = Cluster(
    peak_flops=989e12,  # these three are from NVIDIA's datasheet, for the SXM card
    peak_flops_fp32=67e12,
    memory_bandwidth=3.35e12,
    memory=85.5e9,  # a card's "80 GB" is nearly 80 GiB
    ranks_per_node=8,
    link_bandwidth=360e9,  # NVLink, as the Playbook measured it: 0.8 of the datasheet's 450e9
    network_bandwidth=260e9,  # fitted: 0.65 of the 400e9 that such EFA nodes have on paper
)
CLUSTERS = {
    "h100": _H100,
    "h200": replace(_H100, memory=150e9, memory_bandwidth=4.8e12),  # its "141 GB", likewise
    "a100": Cluster(
        peak_flops=312e12,  # these three are from NVIDIA's datasheet, for the 80 GB SXM card
        peak_flops_fp32=19.5e12,
        memory_bandwidth=2.039e12,
        memory=85.5e9,
        ranks_per_node=8,
        link_bandwidth=240e9,  # assumed: 0.8 of the datasheet's 300e9, as for the H100
        network_bandwidth=130e9,  # assumed: half of the H100's, as a DGX A100 has half its rate
        efficiency=0.65,  # fitted to torchtitan's runs of Llama 2 and 3 on 64 A100s
    ),
}

# Computation, in one micro-batch

_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
# Recompute multiplies the CPU's work, as it runs Python for each saved tensor, and "selective" for
# each operator too. These are rounded from one small model's steps on an H100, without compile.
_LAUNCHING = {"none": 1, "full": 2, "selective": 3}


def _tokens(shape: Shape, layout: Layout) -> float:
    """In a micro-batch, on average: the last one may be short."""
    return shape.seq_len * layout.sequences / layout.micro_batches


def block_and_root(shape: Shape, layout: Layout) -> tuple[float, float]:
    """The parameters that tp leaves a rank in one block, and in the root: embedding and head."""
    tables = 1 if shape.tie_embeddings else 2
    block = shape.block_matrices / layout.tp + 2 * shape.dim  # tp doesn't split the norms
    return block, tables * shape.vocab_size * shape.dim / layout.tp + shape.dim


def _executed_flops(shape: Shape, layout: Layout) -> float:
    flops: float = flops_per_token(shape)
    if layout.recompute == "full":  # a block's forward is a third of its FLOPs, and runs twice
        flops += (flops - 6 * shape.vocab_size * shape.dim) / 3
    return flops * _tokens(shape, layout) / layout.tp


def _memory_traffic(shape: Shape, layout: Layout, cluster: Cluster) -> float:
    block, root = block_and_root(shape, layout)
    # Forward is a third of the work. Either kind of recompute runs its small kernels twice.
    repeats = 1 if layout.recompute == "none" else 4 / 3
    blocks = shape.layers * _activations(shape, layout, "none") * repeats
    loss = 3 * 4 * shape.vocab_size / layout.tp  # it goes through the logits in fp32
    activations = _tokens(shape, layout) * (blocks + loss)
    width = _BYTES[layout.dtype]
    use = 2 * width  # forward and backward each read a weight
    accumulate = 2 * width + 2 * 4  # its gradient is written and read, and so is their fp32 sum
    return cluster.passes * activations + (shape.layers * block + root) * (use + accumulate)


# Communication


class Collective(NamedTuple):
    kind: str
    axis: str
    size: float  # of the full tensor
    calls: int
    beside: str | None = None  # the pass that may hide it: "forward" or "backward"


def _tp_collectives(shape: Shape, layout: Layout) -> list[Collective]:
    """In a micro-batch. A block has 2 all-reduces in each direction, and the root has 1."""
    size = _tokens(shape, layout) * shape.dim * _BYTES[layout.dtype]
    calls = 4 * shape.layers + 2
    # Recompute repeats a block's forward as far as its last matmul. That takes both of its
    # all-gathers, but only the first of its reductions.
    again = 0 if layout.recompute == "none" else shape.layers
    if not layout.sequence_parallel:
        return [Collective("all-reduce", "tp", size, calls + again)]
    return [
        Collective("all-gather", "tp", size, calls + 2 * again),
        Collective("reduce-scatter", "tp", size, calls + again),
    ]


def data_collectives(shape: Shape, layout: Layout, is_last: bool) -> list[Collective]:
    """In a micro-batch. Each block is sent by itself, so that it can overlap with the others."""
    block, root = block_and_root(shape, layout)
    weight, gradient = _BYTES[layout.dtype], _BYTES[layout.reduce_dtype]
    found = []

    def whole_model(kind: str, axis: str, width: float, beside: str | None) -> None:
        found.append(Collective(kind, axis, width * block, shape.layers, beside))
        # Nothing hides the root: forward can't start without it, and backward ends with it.
        found.append(Collective(kind, axis, width * root, 1))

    axis = "shard" if layout.zero_stage == 3 else "data"
    if layout.zero_stage == 3:
        whole_model("all-gather", axis, weight, "forward")
        if layout.reshard_after_forward:  # the root stays unsharded in any case
            found.append(Collective("all-gather", axis, weight * block, shape.layers, "backward"))
    if is_last or layout.sync != "last":
        kind = "all-reduce" if layout.zero_stage == 0 else "reduce-scatter"
        whole_model(kind, axis, gradient, "backward")
    if is_last or layout.sync == "every":
        whole_model("all-reduce", "replicas", gradient / layout.shards, "backward")
    if is_last and layout.zero_stage in (1, 2):
        whole_model("all-gather", axis, 4, None)  # the updated fp32 weights
    return found


def _exposed(shape: Shape, layout: Layout, cluster: Cluster, each: float) -> dict[str, float]:
    """The seconds in a step that each axis can't hide behind micro-batches of `each` seconds."""
    exposed: dict[str, float] = defaultdict(float)
    can_hide = cluster.overlap * each
    for is_last, count in ((False, layout.micro_batches - 1), (True, 1)):
        spare = {"forward": can_hide / 3, "backward": can_hide * 2 / 3, None: 0.0}
        for one in data_collectives(shape, layout, is_last):
            seconds = seconds_of(one, layout, cluster)
            hidden = min(seconds, spare[one.beside])
            spare[one.beside] -= hidden
            if seconds > 0:
                exposed[one.axis] += count * (seconds - hidden)
    return dict(exposed)


def seconds_of(one: Collective, layout: Layout, cluster: Cluster) -> float:
    """Latency + bytes / bandwidth, within each node plus between the nodes.

    A byte crosses the network to a node only once, and spreads from there over the node's own
    links. So between nodes, a node sends what one rank would. But it does so for each group in it:
    with 8 ranks and tp 2, ranks 0, 2, 4 and 6 shard together, and so do 1, 3, 5 and 7.
    """
    ranks, apart = _group(one.axis, layout)
    span, per_node = ranks * apart, int(cluster.ranks_per_node)
    # A group that starts in the middle of a node may reach into one more, and all wait for it.
    offset = max(start % per_node for start in range(0, layout.ranks, span)[:per_node])
    nodes = min(ranks, math.ceil((offset + span) / per_node))
    groups = min(apart, per_node)  # that send over a node's network at the same time
    within = _sent(one, math.ceil(ranks / nodes)) / cluster.link_bandwidth
    between = groups * _sent(one, nodes) / cluster.network_bandwidth
    return one.calls * cluster.latency * math.log2(nodes) + within + between


def _group(axis: str, layout: Layout) -> tuple[int, int]:
    """How many ranks an axis has, and how far apart their numbers are."""
    if axis == "tp":
        return layout.tp, 1
    if axis == "replicas":
        return layout.replicas, layout.shards * layout.tp
    return layout.shards, layout.tp


def _sent(one: Collective, ranks: int) -> float:
    halves = 2 if one.kind == "all-reduce" else 1  # a reduce-scatter, and then an all-gather
    return one.calls * halves * share(ranks) * one.size


def share(ranks: int) -> float:
    """The part of a full tensor that each rank sends in an all-gather or a reduce-scatter."""
    return (ranks - 1) / ranks


def traffic(shape: Shape, layout: Layout) -> dict[str, float]:
    sent: dict[str, float] = defaultdict(float)
    for is_last, count in ((False, layout.micro_batches - 1), (True, 1)):
        for one in _tp_collectives(shape, layout) + data_collectives(shape, layout, is_last):
            ranks, _ = _group(one.axis, layout)
            if ranks > 1:
                sent[f"{one.kind} over {one.axis}"] += count * _sent(one, ranks)
    return dict(sent) | {"total": sum(sent.values())}


# Memory


def model_state(
    parameters: float, shards: int, zero_stage: int, sizes: tuple[int, int, int] = (4, 4, 8)
) -> dict[str, float]:
    """The ZeRO paper's formula (arXiv:1910.02054). Each stage shards one more part."""
    weight, gradient, optimizer = sizes
    return {
        "parameters": parameters * weight / (shards if zero_stage >= 3 else 1),
        "gradients": parameters * gradient / (shards if zero_stage >= 2 else 1),
        "optimizer": parameters * optimizer / (shards if zero_stage >= 1 else 1),
    }


def state_of(shape: Shape, layout: Layout) -> dict[str, float]:
    block, root = block_and_root(shape, layout)
    return model_state(shape.layers * block + root, layout.shards, layout.zero_stage)


def _activations(shape: Shape, layout: Layout, recompute: str) -> float:
    """What one block of model.py keeps from forward to backward, for each token."""
    width, dim, tp = _BYTES[layout.dtype], shape.dim, layout.tp
    if recompute == "full":
        return _stream(shape, layout)
    if recompute == "selective":  # query, attention, key, value, gate and up; then out and down
        split = 2 * shape.query_dim + 2 * shape.kv_dim + 2 * shape.hidden
        return _stream(shape, layout) + width * (split / tp + 2 * dim)
    # Queries, keys and values for each query head, the result, and its reshape
    attention = 5 * shape.query_dim
    mlp = 4 * shape.hidden  # gate, its SiLU, up, and their product
    return 2 * _norm(shape, layout) + width * (attention + mlp) / tp


def _stream(shape: Shape, layout: Layout) -> float:
    """A rank's bytes of the residual stream, for each token."""
    # Stage 3 casts the weights. The others use autocast, which leaves the stream in fp32.
    width = _BYTES[layout.dtype] if layout.zero_stage == 3 else 4
    return width * shape.dim / (layout.tp if layout.sequence_parallel else 1)


def _norm(shape: Shape, layout: Layout) -> float:
    """A GPU's fused norm keeps its input, and the next matmul keeps the whole of its output."""
    return _stream(shape, layout) + _BYTES[layout.dtype] * shape.dim


def _peak_memory(shape: Shape, layout: Layout) -> dict[str, float]:
    """Activations shrink during backward, and gradients grow. We take the worst of four moments."""
    block, root = block_and_root(shape, layout)
    width, whole = _BYTES[layout.dtype], shape.layers * block + root
    tokens = shape.seq_len * min(layout.micro_batch_size or layout.sequences, layout.sequences)
    saved = tokens * shape.layers * _activations(shape, layout, layout.recompute)
    one_block = tokens * _activations(shape, layout, "none")  # its recompute, or its gradients
    # The loss takes a chunk of the logits to fp32 at a time, and writes their gradient over them.
    logits = tokens * shape.vocab_size / layout.tp
    loss = {"activations": saved + tokens * _norm(shape, layout)}
    loss["logits"] = width * logits + 4 * min(logits, 2**25)

    # The model state as a backward ends, and as it starts.
    at_end = state_of(shape, layout)
    accumulates = layout.micro_batches > 1
    if accumulates and layout.sync == "last":  # the gradients are not sharded until then
        at_end["gradients"] = 4 * whole
    keeps_gradients = accumulates or layout.zero_stage == 0  # DDP never frees its buckets
    at_start = at_end if keeps_gradients else at_end | {"gradients": 0.0}

    # Buffers: full weights in the dtype of the computation, and gradients on their way out.
    if layout.zero_stage == 3:
        buffers = width * (root if layout.reshard_after_forward else whole)
    else:
        buffers = 0 if layout.dtype == "float32" else width * whole  # autocast's copies
    if accumulates and layout.zero_stage == 0:
        buffers += 4 * whole  # under no_sync, the gradients add up outside DDP's buckets
    if accumulates and layout.replicas > 1 and layout.sync == "replicas-last":
        buffers += 4 * root  # FSDP2 then keeps the input of its latest reduce-scatter
    table = width * shape.vocab_size * shape.dim / layout.tp  # the head's or embedding's gradient
    # A block's weights and gradients, the next one's weights, and the last one's fp32 gradients.
    in_a_block = table + (3 * width + 4) * block

    moments = [  # backward at the head, the last block, the first block, and the root's reduction
        at_start | loss | {"buffers": buffers + table},
        at_start | {"activations": saved + one_block, "buffers": buffers + in_a_block},
        at_end | {"activations": one_block, "buffers": width * root + in_a_block},
        at_end | {"buffers": 2 * table + 4 * root},
    ]
    peak = max(moments, key=lambda parts: sum(parts.values()))
    # Each block also has its rotary table, of one fp32 number for each position and head channel.
    peak["buffers"] += shape.layers * 4 * shape.seq_len * shape.query_dim / shape.heads
    return peak | {"total": sum(peak.values())}


# A guard


def _check_layout(layout: Layout) -> None:
    for name in ("ranks", "batch_size", "tp", "micro_batch_size", "replicas"):
        if getattr(layout, name) is not None and getattr(layout, name) < 1:
            raise ValueError(f"{name} must be at least 1, not {getattr(layout, name)}")
    choices: dict[str, list[object]] = {
        "zero_stage": [0, 1, 2, 3],
        "recompute": ["none", "selective", "full"],
        "grad_sync": [None, "every", "replicas-last", "last"],
        "dtype": [*_BYTES],
        "reduce_dtype": [*_BYTES],
    }
    for name, allowed in choices.items():
        if getattr(layout, name) not in allowed:
            raise ValueError(f"{name} must be one of {allowed}, not {getattr(layout, name)!r}")
    if layout.ranks % (layout.replicas * layout.tp) != 0:
        raise ValueError(
            f"replicas {layout.replicas} x tp {layout.tp} does not divide {layout.ranks} ranks"
        )
    if layout.replicas > 1 and layout.zero_stage < 3:
        raise ValueError("replicas are for HSDP, so take zero_stage 3")
