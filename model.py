"""A small Llama-style transformer, dense or mixture-of-experts.

This is plain single-process code: it holds every weight and sends nothing. The other files
spread it over ranks from the outside, and it helps them in two ways. Attention works with however
many heads it is given, and the experts always run, even on no tokens.

    import torch
    from model import ModelConfig, Transformer

    model = Transformer(ModelConfig(dim=64, layers=2, experts=4))
    logits, routing = model(torch.randint(256, (2, 16)))
    loss = logits.square().mean() + 0.01 * routing.imbalance.mean()
    loss.backward()

Shapes in comments: B sequences, T tokens in each, D = dim, E experts, K = top_k.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

__all__ = ["Block", "ModelConfig", "Routing", "Transformer"]

INIT_STD = 0.02
ROPE_THETA = 10_000.0  # the slowest pair in `Rotary` turns by about 1 / this for each token


@dataclass
class ModelConfig:
    vocab_size: int = 256
    dim: int = 128
    layers: int = 4
    heads: int = 4
    kv_heads: int = 0  # 0: half of `heads` if that leaves an even number, else all of them
    hidden: int = 0  # width of the MLP or of one expert; 0: about 8/3 x dim, over K for experts
    seq_len: int = 64
    experts: int = 0  # 0: dense
    top_k: int = 2
    tie_embeddings: bool = False
    dropout: float = 0.0

    def __post_init__(self) -> None:
        if not self.kv_heads:
            self.kv_heads = self.heads // 2 if self.heads % 4 == 0 else self.heads
        if not self.hidden:
            active = self.top_k if self.experts else 1
            self.hidden = 16 * math.ceil(8 / 3 * self.dim / active / 16)
        if self.dim % (2 * self.heads):
            raise ValueError(
                f"dim {self.dim} does not give {self.heads} heads of even width, "
                f"so choose a multiple of {2 * self.heads}"
            )
        if self.heads % self.kv_heads:
            raise ValueError(f"kv_heads {self.kv_heads} must divide heads {self.heads}")
        if 0 < self.experts < self.top_k:
            raise ValueError(f"top_k {self.top_k} must be at most experts {self.experts}")


class Routing(NamedTuple):
    """What the routers did, for each sequence."""

    imbalance: Tensor  # [B], the balance loss: 1 if experts are used evenly, at most E / K
    counts: Tensor  # [B, layers, E], the tokens that each expert got


class Linear(nn.Linear):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, bias=False)

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=INIT_STD)


class Embedding(nn.Embedding):
    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=INIT_STD)


class Rotary(nn.Module):
    """Encodes position by turning each pair of channels through an angle that grows with it."""

    cos: Tensor
    sin: Tensor

    def __init__(self, seq_len: int, head_dim: int) -> None:
        super().__init__()
        self.register_buffer("cos", torch.empty(seq_len, head_dim // 2), persistent=False)
        self.register_buffer("sin", torch.empty(seq_len, head_dim // 2), persistent=False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        positions, pairs = self.cos.shape
        speeds = ROPE_THETA ** (-torch.arange(pairs) / pairs)
        angles = torch.outer(torch.arange(positions), speeds)
        self.cos.copy_(angles.cos())
        self.sin.copy_(angles.sin())

    def forward(self, x: Tensor) -> Tensor:  # [B, T, heads, head_dim]
        # A channel `a` in the first half of a head is paired with a channel `b` in the second half.
        # Turning the pair gives (a cos - b sin, b cos + a sin). `x` holds (a, b) and `swapped`
        # holds (b, a), so two multiplications turn all the pairs at once.
        cos = self.cos[: x.size(1), None].to(x.dtype)  # [T, 1, head_dim / 2]
        sin = self.sin[: x.size(1), None].to(x.dtype)
        swapped = x.roll(x.size(-1) // 2, dims=-1)
        return x * torch.cat([cos, cos], dim=-1) + swapped * torch.cat([-sin, sin], dim=-1)


class Attention(nn.Module):
    """Causal attention in which groups of query heads share a key and value head."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.head_dim = config.dim // config.heads
        self.query = Linear(config.dim, config.dim)
        self.key = Linear(config.dim, config.kv_heads * self.head_dim)
        self.value = Linear(config.dim, config.kv_heads * self.head_dim)
        self.out = Linear(config.dim, config.dim)
        self.rotary = Rotary(config.seq_len, self.head_dim)

    def forward(self, x: Tensor) -> Tensor:  # [B, T, D]
        # The head count is left as -1: under tensor parallelism a rank has only some heads.
        q, k, v = (
            project(x).unflatten(-1, (-1, self.head_dim))  # [B, T, heads, head_dim]
            for project in (self.query, self.key, self.value)
        )
        q, k = self.rotary(q), self.rotary(k)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)  # [B, heads, T, head_dim]
        # Each query head gets a copy of its group's keys and values. `enable_gqa=True` would save
        # the copies. But before torch 2.14, it needs memory quadratic in T on CUDA in fp32, and on
        # any GPU older than Ampere.
        if (group := q.size(1) // k.size(1)) > 1:
            k, v = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(y.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    """SwiGLU."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.gate = Linear(config.dim, config.hidden)
        self.up = Linear(config.dim, config.hidden)
        self.down = Linear(config.hidden, config.dim)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Experts(nn.Module):
    """E SwiGLU networks with their weights stacked on dim 0."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.gate = nn.Parameter(torch.empty(config.experts, config.dim, config.hidden))
        self.up = nn.Parameter(torch.empty(config.experts, config.dim, config.hidden))
        self.down = nn.Parameter(torch.empty(config.experts, config.hidden, config.dim))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for weight in self.parameters():
            nn.init.normal_(weight, std=INIT_STD)

    def forward(self, x: Tensor, counts: Tensor) -> Tensor:
        """`x` is [rows, D], sorted by expert: the first `counts[0]` rows are for expert 0."""
        # An expert with no rows still runs. Its gradient is then zero, not missing, so every rank
        # has the same gradients to reduce.
        if not _can_group(x, self.gate):
            return self.one_by_one(x, counts)
        # A grouped matmul multiplies each expert's rows by that expert's matrix, all in one kernel.
        matmul = partial(F.grouped_mm, offs=counts.cumsum(0, dtype=torch.int32))
        gate, up, down = self.gate.to(x.dtype), self.up.to(x.dtype), self.down.to(x.dtype)
        return matmul(F.silu(matmul(x, gate)) * matmul(x, up), down)

    @torch.compiler.disable  # the shapes depend on the data, so each step would compile anew
    def one_by_one(self, x: Tensor, counts: Tensor) -> Tensor:
        """The same as a loop, for which the host must wait until the device has the counts."""
        experts = zip(x.split(counts.tolist()), self.gate, self.up, self.down, strict=True)
        return torch.cat([(F.silu(x @ gate) * (x @ up)) @ down for x, gate, up, down in experts])


class Balance(nn.Module):
    """The balance loss: E x the sum over experts of (share of tokens x mean probability).

    It is taken per sequence. Over a batch, it would depend on which sequences happen to share a
    micro-batch or a rank.
    """

    def forward(self, probs: Tensor, picked: Tensor) -> tuple[Tensor, Tensor]:  # both [B, T, E]
        counts = picked.sum(1)
        shares = counts / counts.sum(-1, keepdim=True)
        return probs.size(-1) * (shares * probs.mean(1)).sum(-1), counts


class MoE(nn.Module):
    """Sends each token to its K likeliest experts, dropping none, and mixes their answers."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.top_k = config.top_k
        self.router = Linear(config.dim, config.experts)
        self.experts = Experts(config)
        self.balance = Balance()

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        tokens = x.flatten(0, 1)  # [B T, D]
        scores = self.router(tokens)
        tokens = tokens.to(scores.dtype)  # autocast casts for a Linear, but not for grouped_mm
        probs = scores.float().softmax(-1)  # [B T, E]
        weights, chosen = probs.topk(self.top_k)  # [B T, K]
        picked = torch.zeros_like(probs, dtype=torch.long).scatter(1, chosen, 1)  # 1 where chosen
        y = self.mix(tokens, weights, chosen, picked.sum(0))
        by_sequence = (*x.shape[:2], -1)  # [B, T, E]
        imbalance, counts = self.balance(probs.view(by_sequence), picked.view(by_sequence))
        return y.view_as(x).to(x.dtype), imbalance, counts

    def mix(self, tokens: Tensor, weights: Tensor, chosen: Tensor, counts: Tensor) -> Tensor:
        # Sort the B T K choices by expert. We sort them as floats, as Ascend is slow on integers.
        order = chosen.flatten().float().argsort(stable=True)
        sorted_tokens = tokens.index_select(0, order // self.top_k)  # the token behind each choice
        answers = self.experts(sorted_tokens, counts)
        # Undo the sort: answer i belongs to choice order[i], so we copy it to that row.
        answers = torch.empty_like(answers).index_copy_(0, order, answers)
        answers = answers.unflatten(0, chosen.shape)  # [B T, K, D]
        # The weights are not rescaled to sum to 1: with K = 1 the router would get no gradient.
        return (answers * weights.unsqueeze(-1)).sum(1)


class Block(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(config.dim, eps=1e-5)
        self.attention = Attention(config)
        self.mlp_norm = nn.RMSNorm(config.dim, eps=1e-5)
        self.mlp = MoE(config) if config.experts else MLP(config)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        """Returns the new `x`, and after it the fields of `Routing` if the block has experts."""
        x = x + self.dropout(self.attention(self.attention_norm(x)))
        y = self.mlp(self.mlp_norm(x))
        if isinstance(y, Tensor):
            return (x + self.dropout(y),)
        y, imbalance, counts = y
        return x + self.dropout(y), imbalance, counts


class Transformer(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.embed = Embedding(config.vocab_size, config.dim)
        self.layers = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm = nn.RMSNorm(config.dim, eps=1e-5)
        self.head = Linear(config.dim, config.vocab_size)
        if config.tie_embeddings:
            self.head.weight = self.embed.weight

    def forward(self, tokens: Tensor) -> tuple[Tensor, Routing | None]:
        """Maps [B, T] tokens to [B, T, vocab_size] logits. A dense model has no routing."""
        x = self.embed(tokens)
        routings = []
        for layer in self.layers:
            x, *routing = layer(x)
            if routing:
                routings.append(routing)
        logits = self.head(self.norm(x))
        if not routings:
            return logits, None
        imbalances, counts = zip(*routings, strict=True)  # each has an entry for each layer
        return logits, Routing(torch.stack(imbalances, dim=1).mean(1), torch.stack(counts, dim=1))


def _can_group(x: Tensor, weights: Tensor) -> bool:
    """Whether F.grouped_mm is right for these rows and stacked weights, and beats our loop."""
    experts, dim, hidden = weights.shape
    if len(x) == 0 or experts >= 1024 or dim % 8 != 0 or hidden % 8 != 0:  # its own limits
        return False
    if x.is_cuda:
        # Its kernel needs bf16 and Hopper. Without those it is a loop too, with a wait in each
        # call. Blackwell's kernel gives an idle expert a wrong gradient (pytorch#172439).
        is_nvidia = torch.version.hip is None  # AMD's MI200 also reports a capability of (9, 0)
        is_hopper = is_nvidia and torch.cuda.get_device_capability(x.device) == (9, 0)
        return x.dtype == torch.bfloat16 and is_hopper
    if torch.compiler.is_compiling():  # the compiler knows it only in bf16
        return x.is_cpu and x.dtype == torch.bfloat16
    return x.is_cpu and x.dtype != torch.float64


# The model's parts by name, for the files that split it. `model_parallel.apply_tp` has the roles.
EXPERTS = "layers.*.mlp.experts"
TP_PLAN = {
    "embed": "vocabulary",
    "layers.*.*_norm": "tokenwise",
    "layers.*.attention": "enter",
    "layers.*.attention.query": "colwise",
    "layers.*.attention.key": "colwise",
    "layers.*.attention.value": "colwise",
    "layers.*.attention.out": "rowwise",
    "norm": "tokenwise",
    "head": "vocabulary",
}
TP_PLAN_MLP = {  # added for a dense model
    "layers.*.mlp": "enter",
    "layers.*.mlp.gate": "colwise",
    "layers.*.mlp.up": "colwise",
    "layers.*.mlp.down": "rowwise",
}
TP_PLAN_MOE = {  # added for a mixture of experts
    "layers.*.mlp.router": "tokenwise",
    "layers.*.mlp.balance": "join",
}
