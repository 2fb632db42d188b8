"""Fine-tunes a Hugging Face model on a text file, with FSDP2 and this project's files.

    torchrun --nproc-per-node 2 scripts/finetune_hf.py --out runs/tuned --data notes.txt --check

No rank holds the whole model while it loads or trains: the model is sharded on the meta device,
and each rank copies its own rows out of the memory-mapped weights. Rank 0 gathers it at the end.
"""

import argparse
import dataclasses
import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import accumulate
import checkpoint
import data
import device
import parallel


def summed_loss(model: torch.nn.Module, batch: accumulate.Batch) -> torch.Tensor:
    # The model gets no labels: it would shift them again, and take a mean where we need the sum.
    logits = model(input_ids=batch["inputs"]).logits
    return F.cross_entropy(logits.flatten(0, 1).float(), batch["labels"].flatten(), reduction="sum")


def finetune(args: argparse.Namespace, where: torch.device) -> None:
    if args.out.exists() and any(args.out.iterdir()):
        raise ValueError(f"{args.out} is not empty, so choose another --out")
    checkpoint.check_writable(args.out)
    text = data.load_corpus(args.data, args.seq_len)
    folder = args.model
    if not Path(folder).is_dir():
        files = ["*.safetensors", "*.json", "*.txt", "*.jinja", "*.model"]
        folder = snapshot_download(args.model, allow_patterns=files)
    config, tokenizer = AutoConfig.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)

    words = (text.train.tobytes() + text.validation.tobytes()).decode()
    tokens = np.array(tokenizer(words, verbose=False).input_ids)
    if len(tokens) <= args.seq_len:
        raise ValueError(f"{text.name} has only {len(tokens)} tokens, so lower --seq-len")
    corpus = dataclasses.replace(text, train=tokens, vocab_size=config.vocab_size)

    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    weights = {k: v for f in Path(folder).glob("*.safetensors") for k, v in load_file(f).items()}
    materialize = device.materializer(model, where, weights=weights)
    parallel.apply_recompute(model, "full")
    parallel.apply_fsdp2(model, parallel.build_meshes(where.type).data)
    materialize(model)
    del weights, materialize
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, weight_decay=0, fused=True)

    for step in range(1, args.steps + 1):
        batch = device.to_device(corpus.batch(step, args.batch_size, seed=0), where)
        micro_batches = accumulate.split_batch(batch, args.micro_batch_size)
        result = accumulate.train_step(
            model, optimizer, micro_batches, lambda micro: summed_loss(model, micro), max_norm=1.0
        )
        if device.is_main():
            print(f"step {step}  loss {result.loss:.6f}  grad norm {result.grad_norm:.3f}")
        if device.is_main() and args.check and step == 1:
            plain = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(where)
            whole = torch.cat([batch["inputs"], batch["labels"][:, -1:]], dim=1)
            with torch.no_grad():
                print(f"plain transformers  loss {plain(whole, labels=whole).loss:.6f}")
            del plain

    checkpoint.export(args.out / "pytorch_model.bin", model)
    if device.is_main():
        config.use_cache = True  # recompute turned it off
        config.save_pretrained(args.out)
        tokenizer.save_pretrained(args.out)
        print(f"from_pretrained can now open {args.out}")


def main() -> None:
    parser = argparse.ArgumentParser(formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--data", help="a text file or a folder of them; None is Python's own help text")
    add("--out", type=Path, required=True, help="an empty folder for the result")
    add("--steps", type=int, default=10, help="optimizer steps")
    add("--batch-size", type=int, default=4, help="sequences in a step, over all ranks")
    add("--micro-batch-size", type=int, default=2, help="sequences in one forward")
    add("--seq-len", type=int, default=128, help="tokens in a sequence")
    add("--lr", type=float, default=5e-5, help="learning rate")
    add("--check", action="store_true", help="also print a whole, plain model's first loss")
    args, where = parser.parse_args(), device.pick_device()
    try:
        with device.process_group(where):
            finetune(args, where)
    except (ValueError, OSError, checkpoint.CheckpointError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
