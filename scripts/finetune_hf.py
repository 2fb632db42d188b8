"""Fine-tunes a Hugging Face model on text or conversations, with FSDP2 and this project's files.

    torchrun --nproc-per-node 2 scripts/finetune_hf.py --out runs/tuned --data chat.jsonl --check

No rank holds the whole model while it trains. `from_pretrained` memory-maps the weights, and each
rank copies its own rows into a model that was sharded on the meta device. (Weights that it has to
convert, such as Mixtral's, do fill each rank's RAM for a while.) At the end, rank 0 gathers them,
and writes the same kind of model in the same dtype. There is no balance loss for experts.
"""

import argparse
import dataclasses
import math
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from huggingface_hub import snapshot_download
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import chat

import accumulate
import checkpoint
import data
import device
import flags
import parallel
import run
from report import say

# What a checkpoint records, and --resume takes as its defaults
SAVED = ["model", "data", "steps", "batch_size", "micro_batch_size"]
SAVED += ["seq_len", "lr", "dtype", "save_every"]


def finetune(args: argparse.Namespace, where: torch.device) -> None:
    latest = find_checkpoint(args)
    folder = find_model(args.model)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model, stops = build_model(folder, where, getattr(torch, args.dtype))
    batch_at, stops = open_data(args, tokenizer, stops)
    say(f"the tuned model will stop at {' or '.join(map(tokenizer.decode, stops)) or 'no token'}")
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, weight_decay=0, fused=True)
    scale = accumulate.LossScale() if args.dtype == "float16" else None

    done, settings = 0, {name: vars(args)[name] for name in SAVED}
    if latest:
        loaded = checkpoint.load(latest, model, optimizer)
        done, optimizer.param_groups[0]["lr"] = loaded.step, args.lr
        say(f"resumed {latest}")
        for name, was in loaded.settings.items():
            if was != settings[name]:
                say(f"warning: {flags.spelling(name)} was {was} and is now {settings[name]}")
        if scale and loaded.extra:
            scale = accumulate.LossScale(**loaded.extra)

    def summed_loss(micro: accumulate.Batch) -> Tensor:
        # The model gets no labels: it would shift them again, and take a mean in place of the sum.
        logits = model(input_ids=micro["inputs"]).logits.flatten(0, 1).float()
        return F.cross_entropy(logits, micro["labels"].flatten(), reduction="sum")

    for step in range(done + 1, args.steps + 1):
        is_checked = args.check and step == 1
        model.train(not is_checked)  # with dropout, the two losses could not be compared
        torch.manual_seed(step * device.world_size() + device.rank())
        batch = device.to_device(batch_at(step), where)
        micro_batches = accumulate.split_batch(batch, args.micro_batch_size)
        result = accumulate.train_step(
            model, optimizer, micro_batches, summed_loss, max_norm=1.0, loss_scale=scale
        )
        say(f"step {step}  loss {result.loss:.6f}  grad norm {result.grad_norm:.3f}")
        if is_checked and device.is_main():
            say(f"plain transformers  loss {plain_loss(folder, batch, where):.6f}")
        if step % args.save_every == 0 or step == args.steps:
            extra = dataclasses.asdict(scale) if scale else None
            checkpoint.save(
                args.out, step, model, optimizer, keep=1, settings=settings, extra=extra
            )

    weights = checkpoint.gather_state(model)["model"]
    if device.is_main():
        write_model(args.out, weights, folder, stops)
        tokenizer.save_pretrained(args.out)
        say(f"from_pretrained can now open {args.out}")


def build_model(folder: Path, where: torch.device, dtype: torch.dtype) -> tuple[Any, list[int]]:
    """The sharded model, and the tokens at which it stops generating."""
    whole = read_model(folder)
    model, materialize = device.deferred(
        lambda: AutoModelForCausalLM.from_config(whole.config, dtype=torch.float32),
        where,
        weights=whole.state_dict(),
    )
    parallel.apply_recompute(model, "full")
    parallel.apply_fsdp2(model, parallel.build_meshes(where.type).data, dtype=dtype)
    materialize(model)
    stops = whole.generation_config.eos_token_id
    return model, [stops] if isinstance(stops, int) else stops or []


# Reading and writing files


def find_checkpoint(args: argparse.Namespace) -> Path | None:
    latest = checkpoint.find_latest(args.out, report=say) if args.resume else None
    if not latest and any(args.out.glob("[!.]*")):
        raise ValueError(f"{args.out} is not empty, so choose another --out, or --resume its run")
    if args.resume and not latest:
        say(f"{args.out} has no checkpoint, so starting afresh")
    return latest


def find_model(name: str) -> Path:
    if Path(name).is_dir():
        return Path(name)
    files = ["*.safetensors", "*.json", "*.txt", "*.jinja", "*.model"]
    return Path(snapshot_download(name, allow_patterns=files))


def open_data(
    args: argparse.Namespace, tokenizer: Any, stops: list[int]
) -> tuple[Callable[[int], dict[str, Tensor]], list[int]]:
    """A function from a step to its global batch, and the stop tokens for the tuned model."""
    flags.check_data(args.data, args.out)
    if chat.is_chat(args.data):
        examples = chat.read(args.data, tokenizer, args.seq_len, say)
        stops = chat.end_at_stops(examples, tokenizer, stops)
        return lambda step: chat.batch(examples, step, args.batch_size), stops

    seq_len, end = args.seq_len or 128, tokenizer.eos_token
    if end is None:
        raise ValueError("the tokenizer has no eos_token to end a text with, so give it one")
    text = data.load_corpus(args.data, seq_len, skip=[args.out], end_of_row=end)
    words = np.concatenate([text.train, text.validation]).tobytes().decode()
    tokens = np.array(tokenizer(words, verbose=False).input_ids)
    if len(tokens) <= seq_len:
        raise ValueError(f"{text.name} has only {len(tokens)} tokens, so lower --seq-len")
    if end in words and tokenizer.eos_token_id not in stops:
        stops = [*stops, tokenizer.eos_token_id]
    # The last window is filled up from the start, so that an epoch leaves no token out.
    tokens = np.resize(tokens, math.ceil((len(tokens) - 1) / seq_len) * seq_len + 1)
    corpus = dataclasses.replace(text, train=tokens, vocab_size=len(tokenizer))
    return lambda step: corpus.batch(step, args.batch_size, seed=0), stops


def read_model(folder: Path) -> Any:
    """Refuses a model that we could not write back whole."""
    config = AutoConfig.from_pretrained(folder)
    if any(getattr(one, "quantization_config", None) for one in (config, config.get_text_config())):
        raise ValueError(f"{folder} has quantized weights, so choose the unquantized model")
    model, info = AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, ignore_mismatched_sizes=True
    )
    if absent := [*info["missing_keys"], *(name for name, *_ in info["mismatched_keys"])]:
        raise ValueError(f"the weights in {folder} lack a {min(absent)} that fits its config.json")
    if info["unexpected_keys"] or type(model.config) is not type(config):
        lost = min(info["unexpected_keys"], default="what is not for text")
        raise ValueError(f"a tuned copy of {folder} would lose {lost}, so choose a text-only model")
    return model


def write_model(out: Path, weights: dict[str, Tensor], folder: Path, stops: list[int]) -> None:
    model = read_model(folder)
    model.load_state_dict(weights)  # which casts each to the dtype that it came in
    # save_pretrained refuses some published generation settings, so we write those ourselves.
    generation, model.generation_config = model.generation_config, GenerationConfig()
    model.save_pretrained(out)
    generation.eos_token_id = stops or None
    generation.to_json_file(out / "generation_config.json")
    for file in folder.glob("*processor_config.json"):  # for a model that also takes images
        shutil.copyfile(file, out / file.name)


@torch.no_grad()
def plain_loss(folder: Path, batch: dict[str, Tensor], where: torch.device) -> float:
    plain = read_model(folder).float().to(where)
    # transformers wants each label in line with its token, and shifts them itself.
    tokens, labels = F.pad(batch["inputs"], (0, 1)), F.pad(batch["labels"], (1, 0))
    return plain(tokens, labels=labels).loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(
        epilog=chat.ROW, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--data", help="text, or a .jsonl of `messages` rows; None is Python's own help text")
    add("--out", type=Path, required=True, help="an empty folder for the result")
    add("--steps", type=int, default=10, help="optimizer steps")
    add("--batch-size", type=int, default=4, help="sequences in a step, over all ranks")
    add("--micro-batch-size", type=int, default=2, help="sequences in one forward")
    add("--seq-len", type=int, help="tokens in a sequence; None is 128, or a whole conversation")
    add("--lr", type=float, default=5e-5, help="learning rate")
    add("--dtype", choices=("float32", "bfloat16", "float16"), default="float32", help="to compute")
    add("--device", choices=("cpu", "cuda", "npu"), help="None is the best there is")
    add("--save-every", type=int, default=100, help="steps between saves; the last is saved too")
    add("--resume", action="store_true", help="go on from the checkpoint in --out, with its flags")
    add("--check", action="store_true", help="in step 1, also print a plain model's loss")
    args = parser.parse_args()
    if args.resume and (manifest := run.newest_manifest(args.out)):
        parser.set_defaults(**manifest["settings"])
        args = parser.parse_args()
    for name in ("model", "data"):  # so that the run can resume from another folder
        if vars(args)[name] and os.path.exists(vars(args)[name]):
            vars(args)[name] = os.path.abspath(vars(args)[name])
    sizes = [args.batch_size, args.seq_len, args.save_every]
    if any(size is not None and size < 1 for size in sizes):
        parser.error("--batch-size, --seq-len and --save-every must be at least 1")
    try:
        where = device.pick_device(args.device)
        with device.process_group(where), run.claim(args.out):
            finetune(args, where)
    except (ValueError, OSError, checkpoint.CheckpointError, run.Refusal) as error:
        run.refuse(error)


if __name__ == "__main__":
    main()
