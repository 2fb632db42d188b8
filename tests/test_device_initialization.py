"""`device.deferred` starts a model as an ordinary build would, in any layout, or refuses it."""

import copy
import functools
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers
from helpers import parse, started
from launch import CPU, launch
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils._python_dispatch import TorchDispatchMode

import checkpoint
import device
import measure
import parallel
import train
from chores import flags
from model import ModelConfig, Transformer

# Against an ordinary build


def tensors(model):
    return dict([*model.named_parameters(), *model.named_buffers()])


def assert_starts_as_usual(build):
    """Elements that are the same in two ordinary builds are fixed. The others are random."""
    model = started(build)
    torch.manual_seed(0)
    ours, usual, another = tensors(model), tensors(build()), tensors(build())
    assert list(ours) == list(usual)  # a tied weight is listed once, so the ties are the same too
    for name, value in ours.items():
        assert type(value) is type(usual[name]), name
        assert (value.dtype, value.shape) == (usual[name].dtype, usual[name].shape), name
        assert value.requires_grad == usual[name].requires_grad, name
        is_fixed = usual[name] == another[name]
        if is_fixed.float().mean() > 0.1 or value.dtype == torch.float32:  # 16 bits meet by chance
            assert torch.equal(value[is_fixed], usual[name][is_fixed]), name
        drawn, expected = value[~is_fixed].double(), usual[name][~is_fixed].double()
        if len(drawn) >= 16:
            chance = 6 / len(drawn) ** 0.5
            assert (drawn.std() / expected.std()).log().abs() < chance, name
            assert (drawn.mean() - expected.mean()).abs() < chance * expected.std(), name
    return model


SIZES = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 3}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
ATTENTION = SIZES | {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 48}
FAMILIES = {
    "llama": ATTENTION,
    "gpt2": SIZES | {"num_attention_heads": 4},  # tied, and scaled by depth
    "gemma2": ATTENTION | {"head_dim": 16},  # tied, with norms that start at zero
    "mixtral": ATTENTION | {"num_local_experts": 4},
    "mamba": SIZES,  # its time steps' bias is computed from a random draw
    "mamba2": SIZES | {"num_heads": 16, "head_dim": 8, "n_groups": 1, "state_size": 8},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_start_as_usual(family):
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family])
    build = functools.partial(transformers.AutoModelForCausalLM.from_config, config)
    model, plain = assert_starts_as_usual(build).eval(), build().eval()
    plain.load_state_dict(model.state_dict())
    tokens = torch.arange(8)[None]
    assert torch.equal(model(tokens).logits, plain(tokens).logits)


LAYERS = {
    "attention": lambda: nn.TransformerEncoder(  # which deep-copies its layer
        nn.TransformerEncoderLayer(32, 2, 64, batch_first=True), 2
    ),
    "lstm": lambda: nn.LSTM(16, 32, 2, bidirectional=True),
    "convolution": lambda: nn.Sequential(nn.Conv2d(8, 32, 3), nn.BatchNorm2d(32), nn.PReLU()),
    "padding": lambda: nn.Embedding(32, 16, padding_idx=3),
    "weight norm": lambda: parametrizations.weight_norm(nn.Linear(32, 32)),
    "spectral norm": lambda: parametrizations.spectral_norm(nn.Linear(32, 32)),
    "orthogonal": lambda: parametrizations.orthogonal(nn.Linear(32, 32)),
    "cast": lambda: nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32)).half(),
    "frozen": lambda: nn.Linear(32, 32).requires_grad_(False),
    "ours": lambda: Transformer(ModelConfig(dim=32, layers=2, experts=4, tie_embeddings=True)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_start_as_usual(name):
    assert_starts_as_usual(LAYERS[name])


def test_an_lstm_trains_although_it_keeps_its_weights_in_a_list_too():
    model = started(LAYERS["lstm"])
    model(torch.ones(3, 16))[0].sum().backward()
    assert all(weight.grad is not None for weight in model.parameters())


def three_layers(and_then=lambda model: None):
    model = nn.Sequential(nn.Embedding(32, 32), nn.Linear(32, 32), nn.Linear(32, 32))
    with torch.no_grad():
        and_then(model)
    return model


def by_depth(model):
    for depth, layer in enumerate(model, 1):
        layer.weight.data *= 0.1 / depth


def a_buffer(make):
    return lambda model: model.register_buffer("table", make(), persistent=False)


def in_float64(model):
    torch.set_default_dtype(torch.float64)
    try:
        model.register_buffer("table", torch.arange(5) / 3)
    finally:
        torch.set_default_dtype(torch.float32)


OUTSIDE = torch.arange(32.0)
HABITS = {
    "a write to .data": lambda m: m[0].weight.data.normal_(0, 0.02),
    "a new .data": lambda m: setattr(m[1].weight, "data", torch.eye(32)),
    "scaled by depth": by_depth,
    "truncated": lambda m: nn.init.trunc_normal_(m[1].weight, std=0.02, a=0, b=0.04),
    "orthogonal": lambda m: nn.init.orthogonal_(m[1].weight),
    "tied": lambda m: setattr(m[0], "weight", m[2].weight),
    "zeroed, as LoRA's B is": lambda m: nn.init.zeros_(m[2].weight),
    "one slice": lambda m: m[1].bias[8:16].fill_(1),
    "a mask": a_buffer(lambda: torch.ones(4, 4, dtype=torch.bool).tril()),
    "from a list": a_buffer(lambda: torch.tensor([1.0, 2.0]).mul_(3)),
    "from numpy": a_buffer(lambda: torch.from_numpy(np.arange(4.0)).exp()),
    "through Python": a_buffer(lambda: torch.tensor(torch.linspace(0, 1, 4).tolist())),
    "a shape that depends on values": a_buffer(lambda: torch.arange(9).remainder(3).nonzero()),
    "complex": a_buffer(lambda: torch.polar(torch.ones(4), torch.arange(4.0)).conj()),
    "another default dtype": in_float64,
    "a buffer from outside": a_buffer(lambda: OUTSIDE),
    "copied from outside": lambda m: m[1].bias.copy_(OUTSIDE * 2),
}


@pytest.mark.parametrize("name", HABITS)
def test_what_init_does_is_kept(name):
    assert_starts_as_usual(lambda: three_layers(HABITS[name]))


def test_a_weight_that_is_made_from_another_gets_that_ones_values():
    def build():
        model = three_layers(lambda m: m[2].weight.copy_(m[1].weight.T))
        return model.append(copy.deepcopy(model[1]))

    model = started(build)
    assert torch.equal(model[2].weight, model[1].weight.T)
    assert torch.equal(model[3].weight, model[1].weight)
    assert not torch.equal(model[2].bias, model[1].bias)


def test_a_branch_on_a_random_value_sees_the_value_that_the_weight_will_get():
    def note_the_sign(model):
        model.is_positive = bool(model[1].bias[0] > 0)

    models = [started(lambda: three_layers(note_the_sign), seed=seed) for seed in range(8)]
    assert all(model.is_positive == (model[1].bias[0] > 0) for model in models)
    assert {model.is_positive for model in models} == {True, False}


@pytest.mark.parametrize("seeded", [torch.manual_seed, torch.Generator().manual_seed])
def test_a_build_that_seeds_a_generator_gets_the_very_same_numbers(seeded):
    def draw(model):
        generator = seeded(7)
        for weight in model.parameters():
            weight.normal_(generator=generator)

    ours, usual = started(lambda: three_layers(draw)), three_layers(draw)
    torch.testing.assert_close(tensors(ours), tensors(usual), rtol=0, atol=0)


def test_the_seed_decides_every_kind_of_randomness_and_the_callers_is_left_alone():
    def numbers():
        return torch.tensor([torch.rand(()).item(), random.random(), np.random.rand()])

    def seed_the_caller(seed):
        torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)

    def table(seed, callers_seed):
        seed_the_caller(callers_seed)
        model, following = started(lambda: three_layers(a_buffer(numbers)), seed=seed), numbers()
        seed_the_caller(callers_seed)
        assert torch.equal(following, numbers())
        return model.table

    assert torch.equal(table(0, callers_seed=1), table(0, callers_seed=2))
    assert (table(0, callers_seed=1) != table(1, callers_seed=1)).all()


def test_marks_on_a_parameter_are_kept():
    model = started(lambda: three_layers(lambda m: setattr(m[1].bias, "no_weight_decay", True)))
    assert model[1].bias.no_weight_decay


# Random programs. Each step takes two 4 x 4 tensors, and may give a new one.

VIEWS = [
    lambda x: x,
    lambda x: x.data,
    lambda x: x.T,
    lambda x: x[1],
    lambda x: x[:, 1:3],
    lambda x: x[::2],
    lambda x: x.diagonal(),
    lambda x: x.unbind(1)[2],
    lambda x: x.chunk(2)[1].unsqueeze(0),
]
WRITES = [
    lambda view, other: view.normal_(),
    lambda view, other: view.uniform_(-1, 1),
    lambda view, other: view.bernoulli_(0.5),
    lambda view, other: view.zero_(),
    lambda view, other: view.fill_(3),
    lambda view, other: view.mul_(0.5),
    lambda view, other: view.clamp_(-0.5, 0.5),
    lambda view, other: view.copy_(other),
    lambda view, other: view.add_(other),
    lambda view, other: view.fill_(other.sum()),
    lambda view, other: view.add_(other.max().item()),
    lambda view, other: view.masked_fill_(other > 0, 2),
    lambda view, other: torch.neg(other, out=view),
    lambda view, other: torch._foreach_mul_([view, other], 2),
]
NEW_TENSORS = [
    lambda x, y: x.T,
    lambda x, y: x.detach(),
    lambda x, y: x.detach().t_(),
    lambda x, y: x.clone(),
    lambda x, y: x.double().float(),
    lambda x, y: (x @ y).tanh(),
    lambda x, y: torch.cat([x, y])[2:6],
    lambda x, y: x.sort().values,
    lambda x, y: torch.randn_like(x),
    lambda x, y: torch.empty_like(x).copy_(y),
]


def random_program(number, before_each_step):
    choose, pool = random.Random(number).choice, [torch.ones(4, 4), torch.arange(16.0).view(4, 4)]
    for _ in range(25):
        before_each_step()
        x, y = choose(pool), choose(pool)
        if choose([True, True, False]):
            view = choose(VIEWS)
            choose(WRITES)(view(x), view(y).clone())
        else:
            pool.append(choose(NEW_TENSORS)(x, y))
    model = nn.Module()
    for index, tensor in enumerate(pool):
        model.register_buffer(f"tensor_{index}", tensor)
    return model


@pytest.mark.parametrize("number", range(100))
def test_a_random_program_gives_the_values_that_it_gives_on_real_tensors(number):
    seeds = []  # each draw has a seed of its own, so the real run must be given the same ones
    ours = started(lambda: random_program(number, lambda: seeds.append(torch.initial_seed())))
    usual = random_program(number, lambda: torch.manual_seed(seeds.pop(0)))
    torch.testing.assert_close(tensors(ours), tensors(usual))


# What is refused


def catching_the_error(model):
    try:
        OUTSIDE.zero_()
    except ValueError:
        model[1].bias.zero_()


def partly_set():
    table = torch.empty(4)
    table[:3] = 1
    return table


@pytest.mark.parametrize(
    ("and_then", "words"),
    [
        (lambda m: m.append(nn.LazyLinear(4)), "give a lazy module its input size"),
        (lambda m: OUTSIDE.zero_(), "a tensor that it did not make, so clone"),
        (catching_the_error, "a tensor that it did not make"),
        (lambda m: m[1].bias.register_hook(print), r"1\.bias has a gradient hook"),
        (lambda m: setattr(m[2].weight, "data", m[1].weight), "1.weight and 2.weight.*share"),
        (a_buffer(partly_set), "nothing initializes table"),
        (a_buffer(lambda: torch.empty(4, dtype=torch.bool)), "nothing initializes table"),
        (a_buffer(lambda: torch.empty(4) + 1), "nothing initializes table"),
        (lambda m: m.append(nn.Linear(2, 2, device="meta")), "nothing initializes 3.weight"),
    ],
)
def test_what_cannot_be_recorded_is_refused(and_then, words):
    with pytest.raises(ValueError, match=words):
        started(lambda: three_layers(and_then))
    assert OUTSIDE[1] == 1


@pytest.mark.parametrize("mmap", [False, True])
def test_a_build_that_loads_a_file_is_refused(tmp_path, mmap):
    torch.save(three_layers().state_dict(), file := tmp_path / "weights.pt")
    with pytest.raises(ValueError, match=r"from a file.*pass them as `weights`"):
        started(lambda: three_layers(lambda m: m.load_state_dict(torch.load(file, mmap=mmap))))


def test_from_pretrained_is_refused(tmp_path):
    config = transformers.LlamaConfig(**ATTENTION)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"has memory already.*`weights`"):
        started(lambda: transformers.AutoModelForCausalLM.from_pretrained(tmp_path))


def with_a_collective():
    with pytest.raises(ValueError, match="collective, so do that after `materialize`"):
        started(lambda: three_layers(lambda m: dist.broadcast(m[1].weight, 0)))


def test_a_build_that_runs_a_collective_is_refused():
    launch(2, with_a_collective)


class Masked(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.masks = {"causal": torch.ones(4, 4).tril()}

    def forward(self, x):
        return super().forward(x) * self.masks["causal"]


@pytest.mark.parametrize("compiled", [False, True])
def test_a_tensor_that_is_a_plain_attribute_never_reaches_training(compiled):
    model = started(lambda: nn.Sequential(Masked()))
    if compiled:
        model = torch.compile(model, backend="aot_eager")
    with pytest.raises(Exception, match=r"0\.masks has no values.*register_buffer"):
        model(torch.ones(4, 4))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda m: nn.init.zeros_(m[1].weight), r"1\.weight was written to.*do that in `build`"),
        (lambda m: m.append(nn.Linear(2, 2, device="meta")), "made after `build` had returned"),
    ],
)
def test_a_change_between_deferred_and_materialize_is_refused(change, words):
    model, materialize = device.deferred(three_layers, CPU)
    change(model)
    with pytest.raises(ValueError, match=words):
        materialize(model)


# Layouts, and starting from `weights`


class Foreign(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(7, 4, padding_idx=5)
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(4, 2, 8) for _ in range(2))
        self.norm = nn.BatchNorm1d(4)
        self.head = nn.Linear(4, 7)
        self.head.weight = self.embed.weight
        self.register_buffer("table", torch.arange(4.0), persistent=False)


def sharded(strategy, weights=None):
    model, materialize = device.deferred(Foreign, CPU, weights=weights)
    mesh = parallel.build_meshes("cpu", replicas=2).data
    if strategy == "fsdp1":
        model = parallel.apply_fsdp1(model, mesh, materialize=materialize)
    else:
        parallel.apply_fsdp2(model, mesh)
        materialize(model)
        assert model.head.weight is model.embed.weight
    assert model.table.tolist() == [0, 1, 2, 3]
    return checkpoint.gather_state(model)["model"]


@pytest.mark.parametrize("strategy", ["fsdp1", "fsdp2"])
def test_the_weights_are_the_same_in_any_layout(strategy):
    plain = dict(started(Foreign).state_dict())
    torch.testing.assert_close(launch(4, sharded, strategy)[0], plain, rtol=0, atol=0)
    assert not torch.equal(plain["layers.0.linear1.weight"], plain["layers.1.linear1.weight"])


def test_values_can_come_from_full_tensors():
    weights = Foreign().state_dict()
    without_alias = {key: value for key, value in weights.items() if key != "embed.weight"}
    got = launch(4, sharded, "fsdp2", without_alias)[0]
    torch.testing.assert_close(got, dict(weights), rtol=0, atol=0)
    for bad, cause in [
        ({k: v for k, v in weights.items() if k != "head.bias"}, "lack head.bias"),
        (weights | {"extra": torch.ones(1)}, "have extra"),
        (weights | {"head.bias": torch.ones(1)}, r"head.bias is \[1\]"),
        (weights | {"head.weight": torch.ones(7, 4)}, "ties"),
    ]:
        with pytest.raises(ValueError, match=cause):
            started(Foreign, weights=bad)


def test_weights_that_are_not_strict_are_completed_and_reported():
    weights, reports = Foreign().state_dict(), []
    del weights["head.bias"], weights["head.weight"]  # the second is tied, so it isn't missing
    weights["old"] = torch.ones(1)
    model = started(Foreign, weights=weights, strict=False, report=reports.append)
    assert [report.rpartition(": ")[2] for report in reports] == ["old", "head.bias"]
    assert torch.equal(model.head.weight, weights["embed.weight"])
    assert torch.equal(model.head.bias, started(Foreign).head.bias)


def rotary_after_a_bf16_forward(strategy):
    torch.use_deterministic_algorithms(True)  # which fills new storage with NaN
    argv = f"--strategy {strategy} --dtype bfloat16 --dim 16 --heads 2 --layers 1 --seq-len 300"
    job = train.build_job(parse(argv.split()), CPU)
    torch.use_deterministic_algorithms(False)
    with torch.no_grad():
        assert job.forward(torch.zeros(1, 300, dtype=torch.long))[0].isfinite().all()
    return next(job.model.buffers())


@pytest.mark.parametrize("strategy", ["zero3", "fsdp1", "fsdp2"])
def test_buffers_are_rebuilt_and_stay_fp32(strategy):
    cos = launch(2, rotary_after_a_bf16_forward, strategy)[0]
    expected = next(Transformer(ModelConfig(dim=16, heads=2, seq_len=300)).buffers())
    torch.testing.assert_close(cos, expected, rtol=0, atol=0)
    assert not torch.equal(cos[256], cos[257])


def peak_while_building(strategy):
    with measure.Allocations() as made:
        job = train.build_job(flags.Config(strategy=strategy, layers=12), CPU)
    return made.peak / (4 * job.parameter_count)


@pytest.mark.parametrize("strategy", ["zero3", "fsdp1", "fsdp2"])
def test_no_rank_ever_holds_the_whole_model(strategy):
    for share in launch(4, peak_while_building, strategy):
        assert 0.25 < share < 0.5  # a quarter, and a block or two in passing


# The work of a start, counted in operators


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.append(op.overloadpacket.__name__)
        return op(*args, **(kwargs or {}))


def replayed(build, **options):
    model, materialize = device.deferred(build, CPU, **options)
    with Operators() as seen:
        materialize(model)
    return seen.names


def test_a_draw_that_is_overwritten_is_not_replayed():
    def draw_again(model):
        for weight in model.parameters():
            weight.normal_()

    names = replayed(lambda: three_layers(draw_again))
    assert (names.count("uniform_"), names.count("normal_")) == (0, 5)


def test_nothing_is_drawn_for_what_the_weights_give():
    assert "uniform_" in replayed(Foreign)
    assert not {"uniform_", "normal_"} & set(replayed(Foreign, weights=Foreign().state_dict()))


def test_ten_times_the_depth_is_ten_times_the_work():
    shallow = replayed(lambda: Transformer(ModelConfig(dim=16, layers=2)))
    deep = replayed(lambda: Transformer(ModelConfig(dim=16, layers=20)))
    assert len(deep) <= 10 * len(shallow)
