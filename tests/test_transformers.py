"""The library files on models that nobody here wrote."""

import copy
import functools
import re

import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import started
from launch import CPU, assert_same, gradients_seen, launch
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

import accumulate
import checkpoint
import device
import measure
import model_parallel
import parallel
import zero

COMMON = {"vocab_size": 52, "num_hidden_layers": 2, "num_attention_heads": 4, "hidden_size": 16}
COMMON |= {"tie_word_embeddings": True, "bos_token_id": 1, "eos_token_id": 1}
LLAMA = COMMON | {"intermediate_size": 24, "num_key_value_heads": 2, "pad_token_id": 0}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**LLAMA),
    "qwen3": lambda: transformers.Qwen3Config(**LLAMA, head_dim=4),
    "gpt2": lambda: transformers.GPT2Config(**COMMON, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0),
    "mixtral": lambda: transformers.MixtralConfig(**LLAMA, num_local_experts=4),
}
TP_PLAN = {
    "model.layers.*.self_attn.[qkv]_proj": "colwise",
    "model.layers.*.self_attn.o_proj": "rowwise",
    "model.layers.*.mlp.gate_proj": "colwise",
    "model.layers.*.mlp.up_proj": "colwise",
    "model.layers.*.mlp.down_proj": "rowwise",
    "model.embed_tokens": ColwiseParallel(output_layouts=Replicate()),
    "lm_head": RowwiseParallel(input_layouts=Replicate()),
}


def padded_batch():
    tokens = torch.randint(1, 52, (5, 9), generator=torch.Generator().manual_seed(0))
    mask = torch.arange(9) < torch.tensor([[9], [2], [6], [9], [4]])
    return {"input_ids": tokens * mask, "mask": mask, "labels": tokens.masked_fill(~mask, -100)}


def partly_frozen(name):
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[name]())
    for key, parameter in model.named_parameters():
        parameter.requires_grad_(
            not re.search(r"\.0\.(input_layernorm|ln_1|self_attn.k_norm)|wpe", key)
        )
    return model


@functools.cache
def one_process(name):
    """Built in transformers' usual way, buffers and loss included. Only the weights are ours."""
    model = partly_frozen(name)
    model.load_state_dict(started(lambda: partly_frozen(name)).state_dict())
    batch = padded_batch()
    model(batch["input_ids"], attention_mask=batch["mask"], labels=batch["labels"]).loss.backward()
    return {k: p.grad for k, p in model.named_parameters() if p.requires_grad}


def build(name, strategy, recompute):
    model, materialize = device.deferred(lambda: partly_frozen(name), CPU)
    meshes = parallel.build_meshes("cpu", tp=2 if strategy == "tp" else 1)
    if strategy == "tp":
        norms = {"model.layers.*.self_attn.[qk]_norm": "headwise"} if name == "qwen3" else {}
        model_parallel.apply_tp(model, meshes.tp, TP_PLAN | norms)
    parallel.apply_recompute(model, recompute)
    if strategy == "fsdp1":
        model = parallel.apply_fsdp1(model, meshes.data, materialize=materialize)
    elif strategy in ("fsdp2", "tp"):
        parallel.apply_fsdp2(model, meshes.data)
    elif strategy == "zero3":
        zero.apply_zero3(model, parallel.find_blocks(model), device_type="cpu")
    materialize(model)
    model = parallel.apply_ddp(model) if strategy == "ddp" else model
    make = torch.optim.SGD
    if strategy in ("zero1", "zero2"):
        make = functools.partial(zero.ZeroOptimizer, optimizer_class=make, stage=int(strategy[-1]))
    return model, make(model.parameters(), lr=0.1, momentum=0.9), meshes.batch_group


def step(model, optimizer, group):
    def summed_loss(micro):
        logits = model(micro["input_ids"], attention_mask=micro["mask"]).logits
        return F.cross_entropy(
            logits[:, :-1].flatten(0, 1), micro["labels"].flatten(), reduction="sum"
        )

    batch = padded_batch()
    micro_batches = accumulate.split_batch(batch | {"labels": batch["labels"][:, 1:]}, 2, group)
    accumulate.train_step(model, optimizer, micro_batches, summed_loss, group=group)
    return checkpoint.gather_state(model, optimizer)


def train_and_save(folder, *layout):
    model, optimizer, group = build(*layout)
    first = step(model, optimizer, group)
    return first, checkpoint.save(folder, 1, model, optimizer), step(model, optimizer, group)


def resume(path, *layout):
    model, optimizer, group = build(*layout)
    checkpoint.load(path, model, optimizer)
    return step(model, optimizer, group)


STRATEGIES = ["ddp", "zero1", "zero2", "zero3", "fsdp1", "fsdp2"]
CASES = [
    (name, strategy, ["full", "selective", "reentrant"][(i + j) % 3])
    for i, name in enumerate(["llama", "gpt2", "mixtral"])
    for j, strategy in enumerate(STRATEGIES)
]


@pytest.mark.parametrize(
    "layout", [*CASES, ("llama", "tp", "full"), ("qwen3", "tp", "none")], ids="-".join
)
def test_gradients_equal_one_process_and_a_checkpoint_resumes_elsewhere(tmp_path, layout):
    first, path, second = launch(2, train_and_save, tmp_path, *layout)[0]
    assert_same(gradients_seen(first), one_process(layout[0]))
    resumed = launch(4 if "tp" in layout else 3, resume, path, *layout)[0]
    assert_same(resumed["model"], second["model"])
    assert_same(resumed["optimizer"], second["optimizer"])


def qwen3_with_no_role_for_its_norms():
    model = started(lambda: partly_frozen("qwen3"))
    model_parallel.apply_tp(model, parallel.build_meshes("cpu", tp=2).tp, TP_PLAN)
    with pytest.raises(ValueError, match=r"layers.0.self_attn.q_norm.weight differs.*headwise"):
        model(padded_batch()["input_ids"]).logits.square().sum().backward()


def test_a_norm_of_the_heads_needs_its_role():
    launch(2, qwen3_with_no_role_for_its_norms)


def with_two_key_value_heads():
    model = partly_frozen("llama")
    with pytest.raises(ValueError, match=r"tp 4 does not divide the 2 heads of .*k_proj"):
        model_parallel.apply_tp(model, parallel.build_meshes("cpu", tp=4).tp, TP_PLAN)


def test_heads_that_tp_does_not_divide_are_refused():
    launch(4, with_two_key_value_heads)


def t5():
    """Its decoder has a copy of the config."""
    sizes = {
        "vocab_size": 52,
        "d_model": 16,
        "d_kv": 8,
        "d_ff": 24,
        "num_layers": 2,
        "num_heads": 2,
    }
    config = transformers.T5Config(**sizes, dropout_rate=0.0, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config)


def generating_between_steps(strategy):
    torch.manual_seed(0)
    model, tokens, seen = t5(), padded_batch()["input_ids"], {}
    if strategy == "fsdp2":
        parallel.apply_fsdp2(model, parallel.build_meshes("cpu").data)
    elif strategy == "zero3":
        zero.apply_zero3(model, parallel.find_blocks(model))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    for step in range(3):
        seen[step] = torch.stack(model.generate(tokens, min_new_tokens=3, **options).logits)
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        model.zero_grad()
    return seen


@pytest.mark.parametrize("strategy", ["fsdp2", "zero3"])
def test_an_encoder_decoder_generates_as_one_process_does(strategy):
    for seen in launch(2, generating_between_steps, strategy):
        assert_same(seen, generating_between_steps(None))


class Wrapper(torch.nn.Module):
    """It has no config at all."""

    def __init__(self):
        super().__init__()
        self.inner = transformers.AutoModelForCausalLM.from_config(CONFIGS["llama"]())

    def forward(self, *args, **kwargs):
        return self.inner(*args, **kwargs)


@pytest.mark.parametrize("mode", ["full", "selective", "reentrant"])
@pytest.mark.parametrize("make", [t5, Wrapper])
def test_recompute_turns_off_the_cache_in_every_config(make, mode):
    torch.manual_seed(0)
    plain, tokens = make(), padded_batch()["input_ids"]
    parallel.apply_recompute(model := copy.deepcopy(plain), mode)
    for one in (plain, model):
        one(tokens, labels=tokens).loss.backward()
    assert max(measure.compare_gradients(model, plain).values()) < 1e-5


def test_reentrant_recompute_refuses_a_cache_that_is_asked_for_by_name():
    parallel.apply_recompute(model := Wrapper(), "reentrant")
    with torch.no_grad():  # as in generating
        assert model(padded_batch()["input_ids"], use_cache=True).past_key_values is not None
    with pytest.raises(ValueError, match="drop use_cache"):
        model(padded_batch()["input_ids"], use_cache=True)
