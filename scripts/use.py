"""Prompts, scores or converts a model that train.py has trained. It runs in one process.

    python scripts/use.py prompt runs/a "The list"
    python scripts/use.py score runs/a held-out.txt
    python scripts/use.py to-hf runs/a my-model

The model is a file from --export, a run's folder, or one of its checkpoints. Each of them records
the model's shape. A model that was trained on text takes its bytes as tokens. A model that was
trained on a token file needs --tokenizer, to turn text into those tokens and back.
"""

import argparse
import json
import math
import sys
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import checkpoint
import data
import device
from chores import errors, flags, hf_config, reading, report, resuming
from model import ROPE_THETA, ModelConfig, Transformer
from model_parallel import summed_cross_entropy

TOKENS_IN_A_BATCH = 1024  # for `score`


@dataclass
class Trained:
    model: Transformer
    shape: ModelConfig
    is_text: bool  # its tokens are the bytes of UTF-8 text
    tokenizer: Any  # a Hugging Face tokenizer, or None

    def encode(self, text: str) -> list[int]:
        if self.tokenizer is not None:
            tokens = self.tokenizer(text, verbose=False).input_ids
        elif self.is_text:
            tokens = list(text.encode())
        else:
            raise ValueError("the model was trained on tokens, so for text, give their --tokenizer")
        if max(tokens, default=0) >= self.shape.vocab_size:
            size = self.shape.vocab_size
            raise ValueError(f"the text has token {max(tokens)}, outside a vocabulary of {size}")
        return tokens

    def decode(self, tokens: list[int]) -> str:
        if self.tokenizer is not None:
            return self.tokenizer.decode(tokens, skip_special_tokens=True)
        return bytes(tokens).decode(errors="replace")

    def logits(self, tokens: Tensor) -> Tensor:
        logits, _ = self.model(tokens.to(self.model.head.weight.device))
        return logits


def prompt(trained: Trained, text: str, count: int, temperature: float, seed: int) -> str:
    """Draws up to `count` tokens, one at a time, and returns the text with those tokens added."""
    tokens, tokenizer = trained.encode(text), trained.tokenizer
    if not tokens:
        raise ValueError("the prompt is empty, so give some text for the model to go on from")
    # A vocabulary is often padded to a round size, and the ids that were added have no text.
    real_ids = 256 if tokenizer is None else len(tokenizer)
    generator = torch.Generator().manual_seed(seed)
    for _ in range(count):
        window = tokens[-trained.shape.seq_len :]  # the model has never seen a longer sequence
        logits = trained.logits(torch.tensor([window]))[0, -1, :real_ids].cpu().double()
        if not logits.isfinite().all():
            raise ValueError("the model's logits are not finite, so use an earlier checkpoint")
        if temperature == 0:
            token = int(logits.argmax())
        else:
            probabilities = (logits / temperature).softmax(-1)
            token = int(torch.multinomial(probabilities, 1, generator=generator))
        if tokenizer is not None and token == tokenizer.eos_token_id:
            break
        tokens.append(token)
    return trained.decode(tokens)


def score(trained: Trained, file: Path) -> str:
    """Cuts the file into windows, as training does, and predicts each token but the very first."""
    tokens, predicted_bytes = _read_tokens(trained, file)
    seq_len, count = trained.shape.seq_len, len(tokens) - 1
    if count < 1:
        raise ValueError(f"{file} has fewer than 2 tokens, so there is nothing to predict")

    total, step = 0.0, seq_len * math.ceil(TOKENS_IN_A_BATCH / seq_len)
    for start in range(0, count, step):
        piece = torch.from_numpy(np.array(tokens[start : start + step + 1]).astype(np.int64))
        if not 0 <= piece.min() <= piece.max() < trained.shape.vocab_size:
            raise ValueError(f"{file} has a token outside the model's vocabulary")
        # The file's last window is short. We pad it with labels of -100, which have no loss.
        padding = (0, -(len(piece) - 1) % seq_len)
        inputs = F.pad(piece[:-1], padding).view(-1, seq_len)
        labels = F.pad(piece[1:], padding, value=-100)
        logits = trained.logits(inputs)
        total += summed_cross_entropy(logits, labels.to(logits.device)).item()

    loss = total / count
    line = f"tokens {count:,}  loss {loss:.4f}  perplexity {torch.tensor(loss).exp():,.2f}"
    if predicted_bytes:  # unlike the loss, this figure can compare models with other tokenizers
        line += f"  bits per byte {total / math.log(2) / predicted_bytes:.4f}"
    return line


def _read_tokens(trained: Trained, file: Path) -> tuple[Any, int | None]:
    """The file's tokens and, if it is text, how many of its bytes follow the first token."""
    if data.holds_tokens(file):
        if trained.is_text:
            raise ValueError(f"the model was trained on text, so score text, and not {file}")
        return data.read_files(str(file), [file], trained.shape.vocab_size)[0], None
    text = np.asarray(data.read_files(str(file), [file], 256)[0]).tobytes()
    tokens = trained.encode(text.decode())
    first = 1 if trained.is_text else len(trained.decode(tokens[:1]).encode())
    return tokens, len(text) - first


# Converting to Hugging Face's form
#
# A dense model computes exactly what their Llama does, so only the weights' names change. (Meta's
# own Llama pairs neighbouring channels for the rotary encoding, and its converter has to reorder
# rows. Like Hugging Face, we pair the two halves of a head.)
#
# A mixture is not a Mixtral, since Mixtral rescales the chosen experts' probabilities to sum to 1.
# Qwen2-MoE can leave them as they are. It also has a shared expert, which we give a width of 0.

NAMES = {
    "embed": "model.embed_tokens",
    "norm": "model.norm",
    "head": "lm_head",
}
NAMES_IN_A_BLOCK = {
    "attention_norm": "input_layernorm",
    "attention.query": "self_attn.q_proj",
    "attention.key": "self_attn.k_proj",
    "attention.value": "self_attn.v_proj",
    "attention.out": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "mlp.gate": "mlp.gate_proj",
    "mlp.up": "mlp.up_proj",
    "mlp.down": "mlp.down_proj",
    "mlp.router": "mlp.gate",
}


def to_hf(trained: Trained, folder: Path) -> str:
    from safetensors.torch import save_file  # it comes with transformers

    if folder.is_file() or any(folder.glob("[!.]*")):  # a fresh clone has only hidden files
        raise ValueError(f"{folder} is not an empty folder, so choose another")
    folder.mkdir(parents=True, exist_ok=True)
    save_file(_their_weights(trained), folder / "model.safetensors", {"format": "pt"})
    if trained.tokenizer is not None:
        trained.tokenizer.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(_their_config(trained), indent=2) + "\n")
    return f"from_pretrained can now open {folder}"


def _their_weights(trained: Trained) -> dict[str, Tensor]:
    theirs, dim = {}, trained.shape.dim
    for name, parameter in trained.model.named_parameters():  # a tied head is not listed
        name, weight = name.removesuffix(".weight"), parameter.detach()
        if name in NAMES:
            theirs[f"{NAMES[name]}.weight"] = weight
            continue
        _, layer, part = name.split(".", maxsplit=2)  # such as layers.3.attention.query
        block = f"model.layers.{layer}"
        if part in NAMES_IN_A_BLOCK:
            theirs[f"{block}.{NAMES_IN_A_BLOCK[part]}.weight"] = weight
            continue
        # We stack the experts' matrices as [expert, in, out]. They store each one as [out, in].
        matrix = part.removeprefix("mlp.experts.") + "_proj"
        for expert, one in enumerate(weight):
            theirs[f"{block}.mlp.experts.{expert}.{matrix}.weight"] = one.T.contiguous()
        empty = (dim, 0) if matrix == "down_proj" else (0, dim)
        theirs[f"{block}.mlp.shared_expert.{matrix}.weight"] = torch.zeros(empty)
        theirs[f"{block}.mlp.shared_expert_gate.weight"] = torch.zeros(1, dim)
    return theirs


def _their_config(trained: Trained) -> dict[str, Any]:
    shape = trained.shape
    config = {theirs: getattr(shape, ours) for ours, theirs in hf_config.SIZES.items()}
    config |= {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "dtype": "float32",
        "hidden_act": "silu",
        "max_position_embeddings": shape.seq_len,
        "tie_word_embeddings": shape.tie_embeddings,
        "rms_norm_eps": trained.model.norm.eps,  # their default would change the logits, silently
        "rope_theta": ROPE_THETA,
    }
    for name in ("bos_token_id", "eos_token_id", "pad_token_id"):  # by default, id 2 ends a text
        config[name] = getattr(trained.tokenizer, name, None)
    if shape.experts:
        config |= {
            "model_type": "qwen2_moe",
            "architectures": ["Qwen2MoeForCausalLM"],
            "num_experts": shape.experts,
            "num_experts_per_tok": shape.top_k,
            "moe_intermediate_size": shape.hidden,
            "shared_expert_intermediate_size": 0,
            "norm_topk_prob": False,
            "qkv_bias": False,
        }
    return config


# Loading the model and the tokenizer


def load(path: Path, tokenizer_name: str | None) -> Trained:
    if path.is_dir():
        path = (
            resuming.find_checkpoint(str(path), out=None) or path
        )  # of a run, its newest checkpoint
        settings = checkpoint.read_manifest(path)["settings"]
    else:
        weights, settings = reading.read_export(str(path))
    if not all(size.name in settings for size in fields(ModelConfig)):
        raise ValueError(
            f"{path} doesn't record a shape of model.py. If it is an early export, give it to "
            "train.py's --init-from, with its shape's flags and --steps 1 --lr 0 --export NEW"
        )
    shape = ModelConfig(**{size.name: settings[size.name] for size in fields(ModelConfig)})
    is_text = reading.was_trained_on_text(settings)
    if is_text and tokenizer_name:
        raise ValueError(f"{path} was trained on the bytes of text, so drop --tokenizer")
    tokenizer = _load_tokenizer(tokenizer_name, shape.vocab_size) if tokenizer_name else None

    model = Transformer(shape)
    if path.is_dir():
        checkpoint.load(path, model)
    else:
        model.load_state_dict(weights)
    return Trained(model.eval().requires_grad_(False), shape, is_text, tokenizer)


def _load_tokenizer(name: str, vocab_size: int) -> Any:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    if len(tokenizer) > vocab_size:
        raise ValueError(
            f"{name} has {len(tokenizer):,} tokens, and the model's vocabulary is {vocab_size:,}, "
            "so give the tokenizer that made its training data"
        )
    return tokenizer


def parse() -> argparse.Namespace:
    parser = flags.Parser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        one = commands.add_parser(name, help=summary, description=summary)
        one.add_argument("model", type=Path, help="an export, a run's folder or a checkpoint")
        one.add_argument("--tokenizer", help="a hub name or a folder, for a model of tokens")
        return one

    prompting = command("prompt", "go on from some text")
    prompting.add_argument("text")
    prompting.add_argument("--tokens", type=int, default=160, help="the most to add (default: 160)")
    prompting.add_argument(
        "--temperature", type=float, default=0.7, help="0 takes the likeliest token (default: 0.7)"
    )
    prompting.add_argument("--seed", type=int, default=0, help="for the draws (default: 0)")
    scoring = command("score", "the loss over a whole file")
    scoring.add_argument("file", type=Path, help="text or tokens, in any form that --data takes")
    for one in (prompting, scoring):
        one.add_argument("--device", choices=("cpu", "cuda", "npu"), help="(default: the best)")
    converting = command("to-hf", "write a Hugging Face model")
    converting.add_argument("folder", type=Path, help="a new or empty folder")

    args = parser.parse_args()
    if args.command == "prompt" and not (args.tokens >= 0 and 0 <= args.temperature < math.inf):
        raise ValueError("--tokens and --temperature must be finite and at least 0")
    return args


def answer(args: argparse.Namespace) -> str:
    trained = load(args.model, args.tokenizer)
    if args.command == "to-hf":
        return to_hf(trained, args.folder)
    trained.model.to(device.pick_device(args.device))
    if args.command == "score":
        return score(trained, args.file)
    return report.printable(prompt(trained, args.text, args.tokens, args.temperature, args.seed))


if __name__ == "__main__":
    with errors.error_exits(), errors.checking_input():
        try:
            report.say(answer(parse()))
        except ModuleNotFoundError as error:
            raise ValueError(f'this needs {error.name}, so pip install ".[examples]"') from None
