"""A small transformer in the style of Llama, which predicts each next token of a sequence.

This file assumes no lesson, only that you know PyTorch, and what attention is. It is plain code for
one process: the model holds every weight and sends nothing. The project's other files take this
model as it is, and spread it over several processes.

    tokens -> embedding -> block -> block -> ... -> norm -> head -> logits

The model is "dense" by default, which means that all tokens go through the same layers. It can also
be a mixture of experts, in which different tokens go through different MLPs. The second half of
this file has that variant, and you don't need it for the first half.

    import torch
    from model import ModelConfig, Transformer

    model = Transformer(ModelConfig(dim=64, layers=2))
    logits, _ = model(torch.randint(256, (2, 16)))
    logits.square().mean().backward()

In the comments, shapes are written with B for the sequences in a batch, T for the tokens in a
sequence, and D for `dim`.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

__all__ = ["Block", "MoEBlock", "ModelConfig", "Routing", "Transformer"]

INIT_STD = 0.02  # every matrix starts as random numbers with this standard deviation
ROPE_THETA = 10_000.0  # how widely the speeds in `Rotary` range


@dataclass
class ModelConfig:
    vocab_size: int = 256  # how many different tokens there are
    dim: int = 128  # the length of each token's vector
    layers: int = 4  # the number of blocks
    heads: int = 4  # attention's query heads
    kv_heads: int = 0  # attention's key and value heads. 0 chooses a number: usually heads / 2.
    hidden: int = 0  # the width inside the MLP. 0 chooses Llama's: about 8/3 x dim.
    seq_len: int = 64  # the most tokens that a sequence may have
    experts: int = 0  # 0 makes the model dense
    top_k: int = 2  # how many of the experts each token goes through
    tie_embeddings: bool = False  # whether the head uses the embedding's matrix
    dropout: float = 0.0

    def __post_init__(self) -> None:
        self.kv_heads = self.kv_heads or _default_kv_heads(self)
        self.hidden = self.hidden or _default_hidden(self)
        _check_sizes(self)


class Transformer(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.has_experts = config.experts > 0
        block_class = MoEBlock if self.has_experts else Block
        self.embed = Embedding(config.vocab_size, config.dim)
        self.layers = nn.ModuleList(block_class(config) for _ in range(config.layers))
        self.norm = nn.RMSNorm(config.dim, eps=1e-5)
        self.head = Linear(config.dim, config.vocab_size)
        if config.tie_embeddings:  # both matrices have the shape [vocab_size, D]
            self.head.weight = self.embed.weight

    def forward(self, tokens: Tensor) -> tuple[Tensor, "Routing | None"]:
        """Returns the logits and, in a mixture of experts, which experts the tokens went to.

        A dense model has no experts, so its second result is None. It still returns a pair, so that
        one training loop can call both kinds of model.
        """
        if self.has_experts:
            return _forward_with_experts(self, tokens)
        x = self.embed(tokens)  # from [B, T] to [B, T, D]
        for layer in self.layers:
            x = layer(x)  # [B, T, D]
        logits = self.head(self.norm(x))  # [B, T, vocab_size]
        return logits, None


class Block(nn.Module):
    """One layer. Attention lets tokens look at each other, and the MLP works on each token alone.

    Each of the two adds its result to `x`, and doesn't replace `x`. Each also gets a normalized
    copy of `x` as its input. The norm is RMSNorm, which divides a token's vector by the root of its
    mean square, and then multiplies each feature by a learned weight.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.attention_norm = nn.RMSNorm(config.dim, eps=1e-5)
        self.attention = Attention(config)
        self.mlp_norm = nn.RMSNorm(config.dim, eps=1e-5)
        self.mlp = self.make_mlp(config)
        self.dropout = nn.Dropout(config.dropout)

    def make_mlp(self, config: ModelConfig) -> nn.Module:  # `MoEBlock` overrides this
        _check_is_dense(config)
        return MLP(config)

    def forward(self, x: Tensor) -> Tensor:  # [B, T, D]
        x = x + self.dropout(self.attention(self.attention_norm(x)))
        x = x + self.dropout(self.mlp(self.mlp_norm(x)))
        return x


class Attention(nn.Module):
    """Causal attention: each token looks at itself and at the tokens before it.

    Several query heads may share one key head and one value head, which saves weights. That is
    called grouped-query attention. With 4 query heads and 2 key and value heads:

        query head                 0    1    2    3
        uses key and value head    0    0    1    1
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.head_dim = config.dim // config.heads  # the features in one head
        self.query = Linear(config.dim, config.dim)
        self.key = Linear(config.dim, config.kv_heads * self.head_dim)
        self.value = Linear(config.dim, config.kv_heads * self.head_dim)
        self.out = Linear(config.dim, config.dim)
        self.rotary = Rotary(config.seq_len, self.head_dim)

    def forward(self, x: Tensor) -> Tensor:  # [B, T, D]
        q = self.split_into_heads(self.query(x))  # [B, T, heads, head_dim]
        k = self.split_into_heads(self.key(x))  # [B, T, kv_heads, head_dim]
        v = self.split_into_heads(self.value(x))
        q, k = self.rotary(q), self.rotary(k)  # this tells them their positions in the sequence

        # torch's attention takes the heads before the tokens: [B, heads, T, head_dim].
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        # By default, it also wants equally many heads in all three. So we repeat each key and value
        # head, as in the table, until each query head has its own copy.
        # torch's option `enable_gqa` would spare us the copies. But before torch 2.14, that option
        # can make a GPU fall back to a kernel that needs far more memory.
        copies = q.size(1) // k.size(1)
        if copies > 1:
            k, v = k.repeat_interleave(copies, dim=1), v.repeat_interleave(copies, dim=1)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)

        y = y.transpose(1, 2).flatten(2)  # joins the heads again: [B, T, D]
        return self.out(y)

    def split_into_heads(self, x: Tensor) -> Tensor:
        # The -1 has torch work out the number of heads from the size of `x`. We don't fix that
        # number, because model_parallel.py may leave each process with only some of the heads.
        return x.unflatten(-1, (-1, self.head_dim))


class MLP(nn.Module):
    """A SwiGLU network, as in Llama.

    `gate` and `up` each make a wider vector from the same token's vector. The first of those goes
    through the activation function, SiLU. We multiply the two, and `down` narrows the product.
    """

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.gate = Linear(config.dim, config.hidden)
        self.up = Linear(config.dim, config.hidden)
        self.down = Linear(config.hidden, config.dim)

    def forward(self, x: Tensor) -> Tensor:  # [B, T, D]
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Rotary(nn.Module):
    """Rotary position embedding, or RoPE (arXiv:2104.09864). It has no weights.

    We cut a head's features into two halves, and pair each feature `a` of the first half with the
    feature `b` at the same place in the second half. We treat a pair (a, b) as a point in a plane,
    and rotate it by an angle, which is the token's position times the pair's speed:

        (a, b)  ->  (a cos - b sin,  b cos + a sin)

    Attention takes the dot product of a query and a key. If both are rotated by the same angle,
    their dot product stays as it was. So all that counts is how much further we rotate one than
    the other. And that depends only on how far apart the two tokens are.

    Each pair has its own speed. The first pair is the fastest: it turns 1 radian further with each
    position. The last pair is thousands of times slower. We need fast pairs and slow pairs, as a
    clock needs both hands. A fast pair tells neighbours apart, but soon goes full circle, and then
    two distances look alike. A slow pair hardly moves between neighbours, but tells long distances
    apart.
    """

    cos: Tensor
    sin: Tensor

    def __init__(self, seq_len: int, head_dim: int) -> None:
        super().__init__()
        # These two tables can always be computed again, so there is no need to save them.
        # `persistent=False` leaves them out of the state dict.
        self.register_buffer("cos", torch.empty(seq_len, head_dim // 2), persistent=False)
        self.register_buffer("sin", torch.empty(seq_len, head_dim // 2), persistent=False)
        self.reset_parameters()

    def reset_parameters(self) -> None:  # torch's usual name for what sets initial values
        positions, pairs = self.cos.shape
        speeds = ROPE_THETA ** (-torch.arange(pairs) / pairs)
        angles = torch.outer(torch.arange(positions), speeds)  # [seq_len, pairs]
        self.cos.copy_(angles.cos())
        self.sin.copy_(angles.sin())

    def forward(self, x: Tensor) -> Tensor:  # [B, T, heads, head_dim]
        length = x.size(1)
        cos = self.cos[:length, None].to(x.dtype)  # [T, 1, pairs], as all heads use the same angles
        sin = self.sin[:length, None].to(x.dtype)
        # We rotate all the pairs at once, with the help of a copy of `x` whose halves are swapped:
        #
        #                 first half       second half
        #     x           a                b
        #     swapped     b                a
        #     result      a cos - b sin    b cos + a sin
        swapped = x.roll(x.size(-1) // 2, dims=-1)
        return x * torch.cat([cos, cos], dim=-1) + swapped * torch.cat([-sin, sin], dim=-1)


# torch's own two layers, but with our initial values, and with no bias.


class Linear(nn.Linear):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, bias=False)

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=INIT_STD)


class Embedding(nn.Embedding):
    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=INIT_STD)


# You can stop here: that is the whole dense model.
#
# A mixture of experts (MoE), which assumes lesson 18
#
# A block now has E MLPs, called experts, in place of one. A router picks K of them for each token.
# So the model can have many more weights, while a token's arithmetic stays the same.
#
# Left alone, a router comes to pick the same few experts for all tokens. So the model also returns
# a balance loss, which a training loop adds to its own:
#
#     logits, routing = model(tokens)
#     loss = cross_entropy(logits, labels) + 0.01 * routing.imbalance.mean()


class Routing(NamedTuple):
    """What the routers did, for each sequence."""

    imbalance: Tensor  # [B], the balance loss: 1 if experts are used evenly, at most E / K
    counts: Tensor  # [B, layers, E], the tokens that each expert got


def _forward_with_experts(model: Transformer, tokens: Tensor) -> tuple[Tensor, Routing]:
    x = model.embed(tokens)
    imbalances, counts = [], []
    for layer in model.layers:
        x, imbalance, count = layer(x)
        imbalances.append(imbalance)
        counts.append(count)
    logits = model.head(model.norm(x))
    return logits, Routing(torch.stack(imbalances, dim=1).mean(1), torch.stack(counts, dim=1))


class MoEBlock(Block):
    """A block with experts. After the new `x`, it returns this layer's part of `Routing`."""

    def make_mlp(self, config: ModelConfig) -> nn.Module:
        return MoE(config)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:  # type: ignore[override]
        x = x + self.dropout(self.attention(self.attention_norm(x)))
        y, imbalance, counts = self.mlp(self.mlp_norm(x))
        return x + self.dropout(y), imbalance, counts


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
        """Computes the same result with a Python loop over the experts.

        The loop needs the counts as Python numbers, so the host must wait until the device has
        computed them.
        """
        answers, rows_of_each = [], x.split(counts.tolist())
        for rows, gate, up, down in zip(rows_of_each, self.gate, self.up, self.down, strict=True):
            answers.append((F.silu(rows @ gate) * (rows @ up)) @ down)
        return torch.cat(answers)


class Balance(nn.Module):
    """The balance loss: E x the sum over experts of (share of tokens x mean probability).

    We take it for each sequence alone. If we took it over a whole batch, it would depend on which
    sequences happen to share a micro-batch or a rank, and so the layout would change the maths.
    """

    def forward(self, probs: Tensor, picked: Tensor) -> tuple[Tensor, Tensor]:  # both [B, T, E]
        counts = picked.sum(1)
        shares = counts / counts.sum(-1, keepdim=True)
        return probs.size(-1) * (shares * probs.mean(1)).sum(-1), counts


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


# Default sizes, and guards


def _default_kv_heads(config: ModelConfig) -> int:
    """Half of the query heads, if that leaves an even number for two processes to share."""
    return config.heads // 2 if config.heads % 4 == 0 else config.heads


def _default_hidden(config: ModelConfig) -> int:
    """Three matrices of width 8/3 x dim have as many weights as the classic MLP's two of 4 x dim.

    A token goes through K experts, so each gets 1/K of that width. We round up to a multiple of 16.
    """
    mlps_for_a_token = config.top_k if config.experts else 1
    return 16 * math.ceil(8 / 3 * config.dim / mlps_for_a_token / 16)


def _check_sizes(config: ModelConfig) -> None:
    if config.dim % (2 * config.heads) != 0:
        raise ValueError(
            f"dim {config.dim} does not give {config.heads} heads of even width, "
            f"so choose a multiple of {2 * config.heads}"
        )
    if config.heads % config.kv_heads != 0:
        raise ValueError(f"kv_heads {config.kv_heads} must divide heads {config.heads}")
    if 0 < config.experts < config.top_k:
        raise ValueError(f"top_k {config.top_k} must be at most experts {config.experts}")


def _check_is_dense(config: ModelConfig) -> None:
    if config.experts:
        raise ValueError("a Block is dense, so for a config with experts, take MoEBlock")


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
