"""Reads a Hugging Face config.json as the flags of a model's shape, for explain.py."""

import json
import re
from pathlib import Path
from typing import Any

SIZES = {
    "vocab_size": "vocab_size",
    "dim": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "hidden": "intermediate_size",
}
EXPERT_SIZES = {"experts": "num_local_experts", "top_k": "num_experts_per_tok"}  # Mixtral's
# These differ from model.py only in biases, norms and positions, which cost next to nothing.
LIKE_LLAMA = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "phi3", "olmo", "olmo2", "granite")


def read_model_config(path: str, seq_len: int, allow_experts: bool) -> dict[str, Any]:
    try:
        found = json.loads(Path(path).read_bytes())
        found = {name: value for name, value in found.items() if value is not None}
    except (ValueError, AttributeError) as error:
        raise ValueError(f"{path} is not a model's config.json ({error})") from None

    def require(is_met: bool, name: str) -> None:
        if not is_met:
            what = f"{name} {found[name]!r:.40}" if name in found else f"no {name}"
            raise ValueError(f"{path} has {what}, so it is not a model of our shape")

    has_experts = allow_experts and found.get("model_type") == "mixtral"
    sizes = SIZES | EXPERT_SIZES if has_experts else SIZES
    for name in found:
        if re.search("expert|lora_rank|(text|vision)_config", name) and name not in sizes.values():
            require(not found[name], name)
    found.setdefault("num_key_value_heads", found.get("num_attention_heads"))
    for name in sizes.values():
        require(type(found.get(name)) is int and found[name] > 0, name)
    given = {ours: found[theirs] for ours, theirs in sizes.items()}
    given["tie_embeddings"] = found.get("tie_word_embeddings", False)

    if found.get("head_dim") not in (None, given["dim"] / given["heads"]):
        require(type(found["head_dim"]) is int and found["head_dim"] > 0, "head_dim")
        given["head_dim"] = found["head_dim"]  # a flag of explain.py, but not of train.py

    window = found.get("sliding_window") if found.get("use_sliding_window", True) else None
    require(found.get("hidden_act", "silu") == "silu", "hidden_act")
    require(not window or (type(window) is int and window >= seq_len), "sliding_window")
    require(found.get("model_type", "llama") in LIKE_LLAMA, "model_type")
    require(type(given["tie_embeddings"]) is bool, "tie_word_embeddings")
    return given
