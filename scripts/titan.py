"""torchtitan's training step for one of our model shapes, as a peer for bench.py.

It is written for torchtitan 0.2.2, whose trainer needs a tokenizer and a data set. So we put
together the parts that the trainer would: its model, compile, FSDP2, loss, clip and optimizer.

It sets a gradient divide factor, so FSDP2 asks for PREMUL_SUM, which gloo lacks. With device.py's
patch, it runs on the CPU unchanged.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torchtitan.components.loss import cross_entropy_loss
from torchtitan.config.job_config import Compile
from torchtitan.distributed.utils import clip_grad_norm_
from torchtitan.models import llama3, qwen3
from torchtitan.models.llama3.infra import parallelize as for_dense
from torchtitan.models.llama4.infra import parallelize as for_experts
from torchtitan.models.moe import MoEArgs

import device
from chores.flags import Config
from model import ModelConfig, Transformer


def build_step(
    config: Config, where: torch.device, batch: Mapping[str, Tensor]
) -> Callable[[], None]:
    """`batch` is the global batch, of which each rank takes an equal part."""
    ranks = device.world_size()
    if where.type == "cpu":
        device.patch_premul_sum()
    with torch.device("meta"):
        model: Any = build_model(config.shape)
        ours = Transformer(config.shape)
    assert count(model) == count(ours), "the two models are not of one size"

    loss_of = cross_entropy_loss
    if config.compile:
        settings = Compile(enable=True, backend=config.compile_backend)
        loss_of = torch.compile(loss_of, backend=config.compile_backend)
        if config.experts:
            for_experts.apply_compile(model, settings, ep_enabled=False)
        else:
            for_dense.apply_compile(model, settings)
    apply_fsdp = for_experts.apply_fsdp if config.experts else for_dense.apply_fsdp
    mesh, dtype = (
        init_device_mesh(where.type, (ranks,)),
        getattr(torch, config.dtype_on(where.type)),
    )
    apply_fsdp(model, mesh, param_dtype=dtype, reduce_dtype=torch.float32, pp_enabled=False)
    model.to_empty(device=where)
    with torch.no_grad():
        model.init_weights(buffer_device=where)
    optimizer = torch.optim.AdamW(model.parameters(), config.lr, betas=(0.9, 0.95), fused=True)

    def step() -> None:
        inputs = batch["inputs"].chunk(ranks)[device.rank()].to(where)
        labels = batch["labels"].chunk(ranks)[device.rank()].to(where)
        # Its FSDP2 sums the ranks' gradients, so the loss is divided by all the ranks' tokens.
        loss = loss_of(model(inputs), labels) / batch["labels"].numel()
        loss.backward()
        clip_grad_norm_(list(model.parameters()), config.clip, foreach=where.type == "cuda")
        optimizer.step()
        optimizer.zero_grad()

    return step


def build_model(shape: ModelConfig) -> nn.Module:
    """Its Llama 3, or for experts its Qwen3, without the parts that model.py lacks."""
    sizes = {"dim": shape.dim, "n_layers": shape.layers, "vocab_size": shape.vocab_size}
    sizes |= {"n_heads": shape.heads, "n_kv_heads": shape.kv_heads, "max_seq_len": shape.seq_len}
    if not shape.experts:  # it rounds the MLP's width up, so we start it low
        width = {"ffn_dim_multiplier": 0.1, "multiple_of": shape.hidden}
        return llama3.Transformer(llama3.TransformerModelArgs(**sizes, **width))
    experts = MoEArgs(
        num_experts=shape.experts,
        num_shared_experts=0,
        top_k=shape.top_k,
        score_func="softmax",
        score_before_experts=False,
    )
    sizes |= {"head_dim": shape.dim // shape.heads, "moe_inter_dim": shape.hidden}
    settings = qwen3.Qwen3ModelArgs(**sizes, qk_norm=False, moe_enabled=True, moe_args=experts)
    return qwen3.Qwen3Model(settings)


def count(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())
