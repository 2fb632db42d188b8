import pytest
import torch
import torch.nn.functional as F
from helpers import Operators
from launch import assert_same
from torch._subclasses.fake_tensor import FakeTensorMode

from model import (
    Balance,
    Block,
    Experts,
    ModelConfig,
    MoE,
    MoEBlock,
    Rotary,
    Transformer,
    _can_group,
)


@pytest.mark.parametrize("experts", [0, 4])
def test_no_token_sees_a_later_one(experts):
    torch.manual_seed(0)
    model = Transformer(ModelConfig(dim=32, layers=2, experts=experts))
    tokens = torch.randint(255, (2, 10))
    changed = tokens + (torch.arange(10) == 6)
    before, after = model(tokens)[0], model(changed)[0]
    torch.testing.assert_close(before[:, :6], after[:, :6])
    assert (before[:, 7:] - after[:, 7:]).abs().amax(-1).min() > 1e-5


def test_rotary_scores_depend_on_distance_alone():
    torch.manual_seed(0)
    q, k = (Rotary(12, 8)(torch.randn(8).expand(1, 12, 1, 8))[0, :, 0] for _ in range(2))
    scores = q @ k.T
    torch.testing.assert_close(scores[1:, 1:], scores[:-1, :-1])
    assert scores[:, 0].std() > 0.1


@pytest.mark.parametrize("hidden", [16, 10])  # a grouped matmul can't take the second
@pytest.mark.parametrize("top_k", [1, 2, 5])
def test_experts_equal_a_loop_over_tokens(top_k, hidden):
    torch.manual_seed(0)
    moe = MoE(ModelConfig(dim=16, hidden=hidden, experts=5, top_k=top_k))
    x = 10 * torch.randn(2, 3, 16)
    y, _, counts = moe(x)
    for token, got in zip(x.flatten(0, 1), y.flatten(0, 1), strict=True):
        w = moe.experts
        expected = sum(
            p * (F.silu(token @ w.gate[e]) * (token @ w.up[e])) @ w.down[e]
            for p, e in zip(*moe.router(token).softmax(-1).topk(top_k), strict=True)
        )
        torch.testing.assert_close(got, expected)
    assert counts.sum(1).tolist() == [3 * top_k] * 2


def test_a_grouped_matmul_has_the_loops_gradients():
    torch.manual_seed(0)
    experts, x = Experts(ModelConfig(dim=16, experts=4)), torch.randn(7, 16, requires_grad=True)
    counts, inputs = torch.tensor([0, 6, 1, 0]), [x, *experts.parameters()]
    grouped, looped = (
        torch.autograd.grad(run(x, counts).square().sum(), inputs)
        for run in (experts, experts.one_by_one)
    )
    assert_same(dict(enumerate(grouped)), dict(enumerate(looped)))


@pytest.mark.parametrize("autocast", [False, True])
def test_the_operators_do_not_grow_with_the_experts(autocast):
    def operators(experts):
        model = Transformer(ModelConfig(dim=32, layers=1, experts=experts))
        with Operators() as seen:
            with torch.autocast("cpu", enabled=autocast):
                logits, _ = model(torch.arange(8)[None])
            logits.sum().backward()
        return seen.names

    assert operators(4) == operators(64)


def test_a_dense_block_returns_one_tensor_and_refuses_experts():
    x = torch.randn(2, 8, 32)
    assert Block(ModelConfig(dim=32))(x).shape == x.shape
    with pytest.raises(ValueError, match="take MoEBlock"):
        Block(ModelConfig(dim=32, experts=4))


def test_the_host_reads_no_counts_in_bfloat16():
    block = MoEBlock(ModelConfig(dim=32, experts=4)).bfloat16()
    x = torch.randn(2, 8, 32, dtype=torch.bfloat16)
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")  # a read would break it
    torch.testing.assert_close(compiled(x), block(x))


def test_balance_is_one_when_even_and_the_expert_count_when_collapsed():
    picked = torch.stack([torch.eye(4), torch.eye(4)[[0, 0, 0, 0]]])
    assert Balance()(picked, picked.long())[0].tolist() == [1, 4]


@pytest.mark.parametrize(
    ("sizes", "cause"),
    [({"dim": 30}, "multiple of 8"), ({"kv_heads": 3}, "must divide"), ({"experts": 1}, "top_k")],
)
def test_impossible_shapes_are_refused(sizes, cause):
    with pytest.raises(ValueError, match=cause):
        ModelConfig(**sizes)


def test_attention_gets_as_many_key_heads_as_query_heads():
    # With fewer, only CUDA's flash kernel and its quadratic one would do.
    model = Transformer(ModelConfig(dim=32, layers=1, heads=4, kv_heads=2))
    with torch.profiler.profile(record_shapes=True) as trace:
        model(torch.zeros(1, 3, dtype=torch.long))
    (call,) = (e for e in trace.events() if e.name == "aten::scaled_dot_product_attention")
    assert call.input_shapes[:3] == [[1, 4, 3, 8]] * 3


@pytest.mark.parametrize(("hip", "is_grouped"), [(None, True), ("6.4", False)])
def test_amds_mi200_is_not_taken_for_hopper(monkeypatch, hip, is_grouped):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    with FakeTensorMode():
        rows = torch.empty(4, 8, dtype=torch.bfloat16, device="cuda")
    assert _can_group(rows, torch.empty(2, 8, 8)) == is_grouped
