"""Fine-tunes a Hugging Face model on text or conversations, with FSDP2 and this project's files.

    torchrun --nproc-per-node 2 scripts/finetune_hf.py --out runs/tuned --data chat.jsonl --check

No rank holds the whole model while it trains. `from_pretrained` memory-maps the weights, and each
rank copies its own rows into a model that was sharded on the meta device. (Weights that it has to
convert, such as Mixtral's, do fill each rank's RAM for a while.) At the end, rank 0 gathers them,
and writes the same kind of model in the same dtype. There is no balance loss for experts.

chat.py turns conversations into batches, and pretrained.py reads and writes the model's files.
"""

import argparse
import dataclasses
import math
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import chat
import pretrained

import accumulate
import checkpoint
import data
import device
import parallel
from chores import errors, flags, output, report, resuming, stopping
from chores.report import say
from model_parallel import summed_cross_entropy

# What a checkpoint records, and --resume takes as its defaults
SAVED = ["model", "data", "validation_data", "steps", "batch_size", "micro_batch_size"]
SAVED += ["seq_len", "lr", "dtype", "save_every"]
TEXT_SEQ_LEN = 128  # without --seq-len
# For --check: how far our loss may be from a plain model's in fp32, as a share of that loss
TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}


@dataclasses.dataclass
class Dataset:
    batch_after: Callable[[int], dict[str, Tensor]]  # from the sequences seen to the global batch
    validation: list[chat.Example]
    stops: list[int]  # the tokens at which the tuned model is to stop generating
    corpus: data.Corpus | None = None  # for text, but not for conversations


def finetune(args: argparse.Namespace, where: torch.device) -> None:
    latest = find_checkpoint(args)
    tokenizer = pretrained.read_tokenizer(args.model)
    model, stops = build_model(args.model, where, getattr(torch, args.dtype))
    dataset = open_data(args, tokenizer, stops)
    stop_words = " or ".join(map(tokenizer.decode, dataset.stops))
    say(f"the tuned model will stop at {stop_words or 'no token'}")
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, weight_decay=0, fused=True)
    scale = accumulate.LossScale() if args.dtype == "float16" else None

    done, seen = 0, 0  # the steps that are done, and the sequences that they have trained on
    if latest:
        loaded = checkpoint.load(latest, model, optimizer)
        say(f"resumed {latest}")
        done, seen = loaded.step, resume_data(args, loaded, dataset)
        optimizer.param_groups[0]["lr"] = args.lr
        if scale and loaded.extra:
            scale = accumulate.LossScale(**loaded.extra)

    def summed_loss(micro: accumulate.Batch) -> Tensor:
        # The model gets no labels: it would shift them again, and take a mean in place of the sum.
        logits = model(input_ids=micro["inputs"]).logits
        return summed_cross_entropy(logits, micro["labels"], overwrite=True)

    def validate(step: int) -> None:
        if dataset.validation:
            model.eval()
            loss = validation_loss(args, dataset.validation, summed_loss, where)
            say(f"validation  loss {loss:.6f} at step {step}")

    validate(done)
    divergence = stopping.Divergence(args.steps, args.dtype, scale, args.checkpoints)
    with stopping.on_signals(where) as vote_to_stop:
        for step in range(done + 1, args.steps + 1):
            batch = device.to_device(dataset.batch_after(seen), where)
            seen += args.batch_size
            is_checked = args.check and step == done + 1
            if is_checked:
                expected = plain_loss(args.model, model if latest else None, batch, where)
            model.train(not is_checked)  # with dropout, the two losses could not be compared
            torch.manual_seed(step * device.world_size() + device.rank())

            micro_batches = accumulate.split_batch(batch, args.micro_batch_size)
            result = accumulate.train_step(
                model, optimizer, micro_batches, summed_loss, max_norm=1.0, loss_scale=scale
            )
            say(f"step {step}  loss {result.loss:.6f}  grad norm {result.grad_norm:.3f}")
            if is_checked:
                give_verdict(result.loss, expected, TOLERANCES[args.dtype])

            is_finite = divergence.check(step, result.loss, result.skipped)
            must_stop = vote_to_stop()
            is_due = step % args.save_every == 0 or step == args.steps
            if is_finite and (is_due or must_stop):
                settings = {name: vars(args)[name] for name in SAVED} | {"sequences_seen": seen}
                extra = dataclasses.asdict(scale) if scale else None
                path = checkpoint.save(
                    args.checkpoints, step, model, optimizer, keep=1, settings=settings, extra=extra
                )
                say(f"saved {path}")
            if must_stop:
                say(f"stopped by a signal after step {step}, so go on with --resume")
                return
            if is_due:
                validate(step)

    weights = checkpoint.gather_state(model)["model"]
    if device.is_main():
        pretrained.write_model(args.out, weights, args.model, dataset.stops)
        tokenizer.save_pretrained(args.out)
        say(f"from_pretrained can now open {args.out}")


def build_model(name: str, where: torch.device, dtype: torch.dtype) -> tuple[Any, list[int]]:
    """The sharded model, and the tokens at which it stops generating."""
    whole = pretrained.read_model(name)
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


@torch.no_grad()
def validation_loss(
    args: argparse.Namespace,
    examples: list[chat.Example],
    summed_loss: Callable[[accumulate.Batch], Tensor],
    where: torch.device,
) -> float:
    """The mean loss of a token, over all the examples."""
    total, tokens = 0.0, 0
    for start in range(0, len(examples), args.batch_size):
        batch = device.to_device(chat.as_batch(examples[start : start + args.batch_size]), where)
        tokens += int((batch["labels"] != accumulate.IGNORE).sum())
        for micro in accumulate.split_batch(batch, args.micro_batch_size):
            total += summed_loss(micro).item()
    return device.all_reduce(total).item() / tokens  # each rank has summed its own sequences


# --check


@torch.no_grad()
def plain_loss(name: str, resumed: Any, batch: dict[str, Tensor], where: torch.device) -> float:
    """The loss of an unsharded model, on rank 0. Its weights are the files', or `resumed`'s."""
    weights = checkpoint.gather_state(resumed)["model"] if resumed is not None else None
    loss = None
    if device.is_main():
        plain = pretrained.read_model(name).float().to(where)
        plain.config.output_router_logits = False  # or it would add a balance loss for its experts
        if weights:
            plain.load_state_dict(weights)
        # transformers wants each label in line with its token, and shifts them itself.
        tokens, labels = F.pad(batch["inputs"], (0, 1)), F.pad(batch["labels"], (1, 0))
        loss = plain(tokens, labels=labels).loss.item()
    return device.broadcast(loss)


def give_verdict(ours: float, plain: float, tolerance: float) -> None:
    say(f"plain transformers  loss {plain:.6f}")
    # A loss near 0 is the difference of two logits, so its rounding error doesn't shrink with it.
    if not math.isclose(ours, plain, rel_tol=tolerance, abs_tol=tolerance):
        raise errors.Refusal(
            f"the check failed: our loss is {ours:.6f} and a plain model's is {plain:.6f}, so this "
            "model can't be trusted to this script with these flags"
        )
    say(f"the check passed: the two agree to within {tolerance:g}")


# The data


def open_data(args: argparse.Namespace, tokenizer: Any, stops: list[int]) -> Dataset:
    flags.check_data(args.data, args.out)
    flags.check_data(args.validation_data, args.out)
    if chat.is_chat(args.data):
        return open_conversations(args, tokenizer, stops)
    return open_text(args, tokenizer, stops)


def open_conversations(args: argparse.Namespace, tokenizer: Any, stops: list[int]) -> Dataset:
    examples, held_out = chat.read(args.data, tokenizer, args.seq_len, say), []
    stops = chat.end_at_stops(examples, tokenizer, stops)
    if args.validation_data:
        if os.path.samefile(args.data, args.validation_data):
            raise ValueError("--validation-data is the training data, so name another file")
        held_out = chat.read(args.validation_data, tokenizer, args.seq_len, say)
        chat.end_at_stops(held_out, tokenizer, stops)
    return Dataset(lambda seen: chat.batch_after(examples, seen, args.batch_size), held_out, stops)


def open_text(args: argparse.Namespace, tokenizer: Any, stops: list[int]) -> Dataset:
    seq_len, end = args.seq_len or TEXT_SEQ_LEN, tokenizer.eos_token
    if end is None:
        raise ValueError("the tokenizer has no eos_token to end a text with, so give it one")
    # data.py reads the text as bytes. We cut it into sequences only once it is tokenized.
    own = [args.out, args.checkpoints]
    text = data.load_corpus(args.data, 1, validation=args.validation_data, skip=own, end_of_row=end)
    report.describe_sources(text)
    words, held_out_words = np.asarray(text.train).tobytes(), np.asarray(text.validation).tobytes()
    if not text.sources.validation:  # a set for fine-tuning is small, so we hold none of it back
        words, held_out_words = words + held_out_words, b""

    tokens = np.array(tokenizer(words.decode(), verbose=False).input_ids)
    if len(tokens) <= seq_len:
        raise ValueError(f"{text.name} has only {len(tokens)} tokens, so lower --seq-len")
    if end.encode() in words and tokenizer.eos_token_id not in stops:
        stops = [*stops, tokenizer.eos_token_id]
    # The last window is filled up from the start, so that an epoch leaves no token out.
    tokens = np.resize(tokens, math.ceil((len(tokens) - 1) / seq_len) * seq_len + 1)
    corpus = dataclasses.replace(text, train=tokens, seq_len=seq_len, vocab_size=len(tokenizer))

    held_out = []
    if held_out_words:
        ids = torch.tensor(tokenizer(held_out_words.decode(), verbose=False).input_ids)
        if len(ids) < 2:
            raise ValueError("the validation data has only one token, so give a longer text")
        for start in range(0, len(ids) - 1, seq_len):
            window = ids[start : start + seq_len + 1]
            held_out.append((window, window))  # every token has a loss
    return Dataset(
        lambda seen: corpus.batch_after(seen, args.batch_size, 0), held_out, stops, corpus
    )


# Resuming


def find_checkpoint(args: argparse.Namespace) -> Path | None:
    """The checkpoint to resume, if any. Refuses to write over another run's work."""
    checkpoint.check_writable(args.out)
    if args.resume:
        context = f"cannot move the checkpoint from {args.out} to {args.checkpoints}"
        checkpoint.run_on_rank_0_and_broadcast(
            context, lambda: move_earlier_checkpoints(args.out, args.checkpoints)
        )
    latest = resuming.find_latest(args.checkpoints) if args.resume else None
    for folder in (args.out, args.checkpoints):
        if not latest and any(folder.glob("[!.]*")):
            raise ValueError(
                f"{folder} is not empty, so choose another --out, or --resume its run, whose "
                "checkpoint must be in --checkpoints"
            )
    if args.resume and not latest:
        say(f"{args.checkpoints} has no checkpoint, so starting afresh")
    return latest


def move_earlier_checkpoints(out: Path, checkpoints: Path) -> None:
    """Earlier releases saved them beside the model."""
    for path in checkpoint.list_checkpoints(out):
        path.rename(checkpoints / path.name)
        say(f"moved {path} to {checkpoints}")


def resume_data(args: argparse.Namespace, loaded: checkpoint.Loaded, dataset: Dataset) -> int:
    """Says which flags have changed, and returns how many sequences the run has seen."""
    before = vars(args) | loaded.settings
    for name in SAVED:
        if before[name] != vars(args)[name]:
            say(f"warning: {flags.spelling(name)} was {before[name]} and is now {vars(args)[name]}")
    if dataset.corpus is None:  # a conversation is one sequence, whatever --seq-len is
        return resuming.sequences_seen(loaded.step, before | {"seq_len": 1}, seq_len=1)

    sources, seq_len = dataset.corpus.sources, dataset.corpus.seq_len
    is_from_earlier_release = "sequences_seen" not in loaded.settings  # it held no file out
    is_held_out_by_name = sources.unused or (sources.validation and not args.validation_data)
    if is_from_earlier_release and is_held_out_by_name:
        say(f"warning: {args.data} {resuming.SPLIT_OTHERWISE}")
    before["seq_len"] = before["seq_len"] or TEXT_SEQ_LEN
    if before["seq_len"] != seq_len:
        say(f"warning: {resuming.NEW_ORDER}")
    return resuming.sequences_seen(loaded.step, before, seq_len)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        epilog=chat.ROW, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--data", help="text, or JSON records with `messages`; None is Python's own help text")
    add("--validation-data", help="of the same kind; None is a folder's validation files, if any")
    add("--out", type=Path, required=True, help="an empty folder for the tuned model")
    add("--checkpoints", type=Path, help="a folder to save in; None is OUT-checkpoints")
    add("--steps", type=int, default=10, help="optimizer steps")
    add("--batch-size", type=int, default=4, help="sequences in a step, over all ranks")
    add("--micro-batch-size", type=int, default=2, help="sequences in one forward")
    add("--seq-len", type=int, help="tokens in a sequence; None is 128, or a whole conversation")
    add("--lr", type=float, default=5e-5, help="learning rate")
    add("--dtype", choices=("float32", "bfloat16", "float16"), default="float32", help="to compute")
    add("--device", choices=("cpu", "cuda", "npu"), help="None is the best there is")
    add("--save-every", type=int, default=100, help="steps between saves; the last is saved too")
    add("--resume", action="store_true", help="go on from the run's checkpoint, with its flags")
    add("--check", action="store_true", help="fail unless the first loss is a plain model's")
    args = parser.parse_args()

    # A checkpoint is five times the size of a bf16 model, and is no part of what one publishes.
    out = args.out.resolve()
    checkpoints = args.checkpoints or Path(f"{out}-checkpoints")
    if checkpoints.resolve().is_relative_to(out):
        parser.error("--checkpoints must be outside --out")
    if args.resume and (
        manifest := resuming.newest_manifest(checkpoints) or resuming.newest_manifest(out)
    ):
        saved = manifest["settings"]
        parser.set_defaults(**{name: saved[name] for name in SAVED if name in saved})
        args = parser.parse_args()
    args.checkpoints = checkpoints

    for name in ("model", "data", "validation_data"):  # so that it can resume from another folder
        if vars(args)[name] and os.path.exists(vars(args)[name]):
            vars(args)[name] = os.path.abspath(vars(args)[name])
    sizes = [args.batch_size, args.seq_len, args.save_every]
    if any(size is not None and size < 1 for size in sizes):
        parser.error("--batch-size, --seq-len and --save-every must be at least 1")
    return args


def main() -> None:
    args = parse()
    with errors.error_exits(), errors.checking_input():
        where = device.pick_device(args.device)
        with device.process_group(where), output.lock_folder(args.checkpoints):
            finetune(args, where)


if __name__ == "__main__":
    main()
