"""Fine-tunes a Hugging Face model on text or conversations, with FSDP2 and this project's files.

    torchrun --nproc-per-node 2 scripts/finetune_hf.py --out runs/tuned --data chat.jsonl --check

No rank holds the whole model while it trains: the model is sharded on the meta device, and each
rank copies its own rows out of the memory-mapped weights. Rank 0 gathers it at the end, and loads a
plain copy for --check. Weights that transformers must convert cost more, and the run then says so.
It adds no balance loss for experts, and refuses quantized weights.
"""

import argparse
import dataclasses
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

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


def finetune(args: argparse.Namespace, where: torch.device) -> None:
    latest = find_checkpoint(args)
    folder = find_model(args.model)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    batch_at = open_data(args, tokenizer)
    model = build_model(folder, where, getattr(torch, args.dtype))
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, weight_decay=0, fused=True)
    scale = accumulate.LossScale() if args.dtype == "float16" else None

    done, settings = 0, {key: vars(args)[key] for key in ("data", "batch_size", "seq_len", "lr")}
    if latest:
        loaded = checkpoint.load(latest, model, optimizer)
        done, optimizer.param_groups[0]["lr"] = loaded.step, args.lr
        say(f"resumed {latest}")
        if loaded.settings != settings:
            say(f"warning: the run had {loaded.settings}, and now has {settings}")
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
        write_model(args.out, weights, folder)
        tokenizer.save_pretrained(args.out)
        say(f"from_pretrained can now open {args.out}")


def build_model(folder: Path, where: torch.device, dtype: torch.dtype) -> Any:
    model = on_meta(folder)
    materialize = device.materializer(model, where, weights=read_weights(model, folder))
    parallel.apply_recompute(model, "full")
    parallel.apply_fsdp2(model, parallel.build_meshes(where.type).data, dtype=dtype)
    materialize(model)
    return model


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


def open_data(args: argparse.Namespace, tokenizer: Any) -> Callable[[int], dict[str, Tensor]]:
    """Returns a function from a step to its global batch."""
    flags.check_data(args.data, args.out)
    if chat.is_chat(args.data):
        examples = chat.read(args.data, tokenizer, args.seq_len, say)
        return lambda step: chat.batch(examples, step, args.batch_size)
    text = data.load_corpus(args.data, args.seq_len, skip=[args.out])
    words = (text.train.tobytes() + text.validation.tobytes()).decode()
    tokens = np.array(tokenizer(words, verbose=False).input_ids)
    if len(tokens) <= args.seq_len:
        raise ValueError(f"{text.name} has only {len(tokens)} tokens, so lower --seq-len")
    corpus = dataclasses.replace(text, train=tokens, vocab_size=len(tokenizer))
    return lambda step: corpus.batch(step, args.batch_size, seed=0)


def on_meta(folder: Path) -> Any:
    config = AutoConfig.from_pretrained(folder)
    if any(getattr(one, "quantization_config", None) for one in (config, config.get_text_config())):
        raise ValueError(f"{folder} has quantized weights, so choose the unquantized model")
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def read_weights(model: Any, folder: Path) -> dict[str, Tensor]:
    """The weights under this model's names, and memory-mapped if the files allow it."""
    names, weights = model.state_dict().keys(), {}
    for file in folder.glob("*.safetensors"):
        for key, tensor in load_file(file).items():
            # GPT-2's files leave out "transformer.", and hold masks that the model no longer has.
            for name in names & {key, f"{model.base_model_prefix}.{key}"}:
                weights[name] = tensor
    if all(name in weights for name, _ in model.named_parameters()):
        return weights
    # Mixtral's files, for one, have a tensor for each expert, where the model stacks them.
    say("transformers has to convert these weights, so each rank loads all of them into its RAM")
    whole, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    if info["missing_keys"]:
        raise ValueError(f"the weights in {folder} lack {min(info['missing_keys'])}")
    return whole.state_dict()


def write_model(out: Path, weights: dict[str, Tensor], folder: Path) -> None:
    model = on_meta(folder)
    model.load_state_dict(weights, assign=True)
    model.tie_weights()  # so that a tied weight is stored once
    model.save_pretrained(out)
    if (folder / "generation_config.json").exists():  # it has the tokens that end an answer
        shutil.copyfile(folder / "generation_config.json", out / "generation_config.json")


@torch.no_grad()
def plain_loss(folder: Path, batch: dict[str, Tensor], where: torch.device) -> float:
    plain = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(where)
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
    add("--seq-len", type=int, default=128, help="tokens in a sequence")
    add("--lr", type=float, default=5e-5, help="learning rate")
    add("--dtype", choices=("float32", "bfloat16", "float16"), default="float32", help="to compute")
    add("--device", choices=("cpu", "cuda", "npu"), help="None is the best there is")
    add("--save-every", type=int, default=100, help="steps between saves; the last is saved too")
    add("--resume", action="store_true", help="go on from the checkpoint in --out")
    add("--check", action="store_true", help="in step 1, also print a plain model's loss")
    args = parser.parse_args()
    if min(args.batch_size, args.seq_len, args.save_every) < 1:
        parser.error("--batch-size, --seq-len and --save-every must be at least 1")
    try:
        where = device.pick_device(args.device)
        with device.process_group(where), run.claim(args.out):
            finetune(args, where)
    except (ValueError, OSError, checkpoint.CheckpointError, run.Refusal) as error:
        run.refuse(error)


if __name__ == "__main__":
    main()
