"""The settings of train.py, and all the checks of them.

Each field of `Config` is one flag. A flag that only some strategies can honour names them, and
changing it under any other is refused, not ignored in silence. A check raises ValueError, with one
sentence that gives the cause and the fix.
"""

import argparse
import difflib
import math
import os
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NoReturn, get_args

import torch

from data import Corpus
from model import ModelConfig

STRATEGIES = ("single", "ddp", "zero1", "zero2", "zero3", "fsdp1", "fsdp2")
SHARDS_WEIGHTS = ("zero3", "fsdp1", "fsdp2")
DTYPES = ("float32", "bfloat16", "float16")
RECOMPUTE = ("none", "full", "selective", "reentrant")
DDP, FSDP1, FSDP2, FSDP = ("ddp",), ("fsdp1",), ("fsdp2",), ("fsdp1", "fsdp2")
LESS_MEMORY = (
    "so lower --micro-batch-size, add --recompute full, shard over more ranks with "
    "--strategy fsdp2, or make the model or --batch-size smaller"
)


def flag(default: Any, help: str, **rules: Any) -> Any:
    """Declares a flag. These `rules` are optional:

    choices   the values that it may have
    least     its smallest value
    most      its largest, which is far above any real use
    path      whether it names a file or a folder
    only      the strategies that can honour it
    needs     another flag, without which it would do nothing
    title     starts a new section of --help
    """
    return field(default=default, metadata={"help": help, **rules})


@dataclass(frozen=True)
class Config:
    strategy: str = flag(
        "fsdp2",
        "how ranks share the model; for HSDP, add --replicas",
        choices=STRATEGIES,
        title="layout",
    )
    replicas: int = flag(1, "copies of the sharded model, for HSDP", least=1, only=FSDP)
    tp: int = flag(1, "tensor parallel degree", least=1, only=FSDP2)
    sequence_parallel: bool = flag(False, "also split the sequence over tp", needs="tp")
    ep: int = flag(1, "expert parallel degree", least=1, only=FSDP2, needs="experts")
    grad_sync: str | None = flag(
        None,
        "reduce gradients in every micro-batch, or only in the last; replicas-last defers only "
        "HSDP's all-reduce (default: defer as much as costs no memory)",
        choices=("every", "replicas-last", "last"),
    )

    vocab_size: int | None = flag(
        None,
        "needed for a token file (default: 256, for bytes)",
        least=1,
        most=2**24,
        title="model",
    )
    dim: int = flag(128, "width of the residual stream", least=1, most=2**17)
    layers: int = flag(4, "transformer blocks", least=1, most=2**12)
    heads: int = flag(4, "query heads", least=1)
    kv_heads: int = flag(0, "key-value heads; 0 is half of --heads if 4 divides it", least=0)
    hidden: int = flag(0, "width of the MLP or of one expert; 0 follows --dim", least=0, most=2**20)
    seq_len: int = flag(64, "tokens in a sequence", least=1, most=2**24)
    experts: int = flag(0, "experts in each block; 0 is a dense model", least=0, most=2**16)
    top_k: int = flag(2, "experts that each token visits", least=1, needs="experts")
    balance: float = flag(0.01, "weight of the balance loss", least=0, needs="experts")
    tie_embeddings: bool = flag(False, "share the embedding with the head")
    dropout: float = flag(0.0, "on each residual branch", least=0)

    data: str | None = flag(
        None,
        "a file or a folder of text or JSON records, plain or gzipped (up to 1 GiB), or of tokens "
        "as .npy or .bin (default: Python's own help text)",
        path=True,
        title="training",
    )
    validation_data: str | None = flag(
        None,
        "a file or a folder to validate on (default: the files in --data with val, valid or "
        "validation in their names, or else its last twentieth)",
        path=True,
    )
    steps: int = flag(200, "optimizer steps", least=1)
    batch_size: int = flag(16, "sequences in a step, over all ranks", least=1, most=2**24)
    micro_batch_size: int | None = flag(
        None, "sequences in one forward on one rank (default: all of its share)", least=1
    )
    lr: float = flag(3e-3, "peak learning rate; it decays by cosine to a tenth", least=0)
    warmup: int = flag(20, "steps of linear warm-up", least=0)
    weight_decay: float = flag(0.1, "on matrices, not on norms", least=0)
    clip: float = flag(1.0, "limit on the gradient norm; 0 is no limit", least=0)
    seed: int = flag(0, "for weights, batches and dropout", least=0, most=2**64 - 1)

    dtype: str | None = flag(
        None,
        "to compute in (default: bfloat16 on an accelerator that has it, else float32)",
        choices=DTYPES,
        title="memory and speed",
    )
    recompute: str = flag("none", "activation checkpointing", choices=RECOMPUTE)
    compile: bool = flag(False, "torch.compile each block, and the loss")
    compile_mode: str = flag(
        "default",
        "torch.compile's mode",
        choices=("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"),
        needs="compile",
    )
    compile_backend: str = flag("inductor", "aot_eager needs no C++ compiler", needs="compile")

    find_unused: bool = flag(False, "allow for unused parameters", only=DDP, title="wrappers")
    sync_buffers: bool = flag(False, "copy rank 0's buffers before each forward", only=DDP)
    reduce_dtype: str = flag("float32", "to reduce gradients in", choices=DTYPES, only=FSDP)
    offload: bool = flag(False, "keep shards and the optimizer on the CPU", only=FSDP)
    fsdp1_sharding: str | None = flag(
        None,
        "FULL_SHARD, SHARD_GRAD_OP, NO_SHARD, HYBRID_SHARD or _HYBRID_SHARD_ZERO2 "
        "(default: FULL_SHARD, or HYBRID_SHARD with --replicas)",
        only=FSDP1,
    )
    fsdp1_prefetch: str = flag(
        "pre",
        "when backward prefetches the next block",
        choices=("pre", "post", "none"),
        only=FSDP1,
    )
    limit_all_gathers: bool = flag(True, "keep the CPU from running far ahead", only=FSDP1)
    use_orig_params: bool = flag(True, "optimize the model's own parameters", only=FSDP1)
    reshard_after_forward: bool = flag(
        True, "free full weights until backward", only=("zero3", "fsdp2")
    )
    forward_prefetch: int = flag(
        0, "blocks to all-gather ahead; 0 is FSDP2's own way", least=0, only=FSDP2
    )
    backward_prefetch: int = flag(0, "the same, in backward", least=0, only=FSDP2)
    expert_divide_factor: float | None = flag(
        None, "divides summed expert gradients (default: what gives the mean)", least=1e-9
    )
    force_sum: bool = flag(False, "reduce expert gradients by SUM, with no PREMUL_SUM patch")

    out: str | None = flag(
        None,
        "folder for metrics and checkpoints (default: write nothing)",
        path=True,
        title="output",
    )
    save_every: int = flag(0, "steps between saves; the last is always saved", least=0, needs="out")
    keep: int | None = flag(None, "checkpoints to keep (default: all)", least=1, needs="out")
    save_form: str = flag(
        "sharded", "a file for each rank, or one in all", choices=("sharded", "full"), needs="out"
    )
    resume: str | None = flag(
        None,
        "a checkpoint, a run's folder, or with no value --out; it supplies the flags for the "
        "model, the training, saving and validation (default: start afresh)",
    )
    export: str | None = flag(None, "file for the final weights (default: none)", path=True)
    init_from: str | None = flag(
        None, "start from exported weights (default: from --seed)", path=True
    )
    eval_every: int = flag(0, "steps between validations; one always runs at the end", least=0)
    eval_batches: int = flag(4, "batches in a validation; 0 turns it off", least=0)
    sample_tokens: int = flag(160, "length of the sample at the end", least=0)
    prompt: str | None = flag(
        None, "starts that sample; for a token file, numbers and spaces (default: 'The ', or 0)"
    )
    profile: bool = flag(False, "write a profile of one step, for Perfetto", needs="out")
    peak_tflops: float | None = flag(
        None, "of one device, for the MFU (default: known for an A100, H100 or H200)", least=1e-3
    )

    device: str | None = flag(
        None, "(default: the best there is)", choices=("cpu", "cuda", "npu"), title="process group"
    )
    backend: str | None = flag(None, "(default: gloo, nccl or hccl, to suit the device)")
    init_method: str | None = flag(None, "a tcp:// or file:// address (default: torchrun's)")
    timeout: float = flag(600.0, "seconds to wait for a collective", least=1, most=10**9)

    def __post_init__(self) -> None:
        _check_each_flag(self)
        _check_combinations(self)

    # What follows from the flags

    @property
    def shape(self) -> ModelConfig:
        sizes = {size.name: getattr(self, size.name) for size in fields(ModelConfig)}
        sizes["vocab_size"] = self.vocab_size or 256
        return ModelConfig(**sizes)

    @property
    def shards_weights(self) -> bool:
        is_no_shard = (self.fsdp1_sharding or "").upper() == "NO_SHARD"
        return self.strategy in SHARDS_WEIGHTS and not is_no_shard

    def dtype_on(self, device_type: str) -> str:
        """--dtype, or else bf16 on an accelerator that has it in hardware, or else fp32."""
        if self.dtype or device_type == "cpu":
            return self.dtype or "float32"
        native_only = {"including_emulation": False} if device_type == "cuda" else {}
        has_bf16 = torch.get_device_module(device_type).is_bf16_supported(**native_only)
        return "bfloat16" if has_bf16 else "float32"

    def is_due(self, step: int, every: int) -> bool:
        """For --save-every and --eval-every. The last step is always due."""
        return step == self.steps or (every > 0 and step % every == 0)

    def micro_batches(self, ranks: int) -> tuple[int, int]:
        """How many the busiest rank runs in a step, and the sequences in a full one."""
        sequences = math.ceil(self.batch_size * self.tp / ranks)
        size = min(self.micro_batch_size or sequences, sequences)
        return math.ceil(sequences / size), size

    def validation_batches(self, corpus: Corpus) -> Iterator[dict[str, torch.Tensor]]:
        for number in range(1, self.eval_batches + 1):
            yield corpus.batch(number, self.batch_size, self.seed, validation=True)

    def prompt_tokens(self, corpus: Corpus) -> list[int]:
        if self.prompt is None:
            return list(b"The ") if corpus.is_text and corpus.vocab_size > 127 else [0]
        if corpus.is_text:
            return list(os.fsencode(self.prompt))
        return [int(word) if word.isdecimal() else -1 for word in self.prompt.split()]


# Checks of the flags alone


def _check_each_flag(config: Config) -> None:
    defaults = {one.name: one.default for one in fields(config)}
    for one in fields(config):
        name, value, rules = spelling(one.name), getattr(config, one.name), one.metadata
        if value == one.default:
            continue
        if "least" in rules and not rules["least"] <= value < math.inf:
            raise ValueError(f"{name} must be finite and at least {rules['least']}, not {value}")
        if "most" in rules and value > rules["most"]:
            raise ValueError(f"{name} must be at most {rules['most']:,}, not {value:,}")
        if "path" in rules:
            _check_path(name, str(value))
        if "only" in rules and config.strategy not in rules["only"]:
            given = name if isinstance(value, bool) else f"{name} {value}"
            raise ValueError(
                f"{given} does not apply to {config.strategy}, "
                f"so drop it or use --strategy {' or '.join(rules['only'])}"
            )
        needs = rules.get("needs")
        if needs and getattr(config, needs) == defaults[needs]:
            raise ValueError(f"{name} does nothing without {spelling(needs)}, so add that")


def _check_combinations(config: Config) -> None:
    if config.dropout >= 1:
        raise ValueError(f"--dropout must be below 1, not {config.dropout}")
    if config.eval_every and not config.eval_batches:
        raise ValueError("--eval-every needs --eval-batches above 0")
    if config.resume == "" and not config.out:
        raise ValueError("--resume needs a checkpoint's path, or --out")
    if config.resume:
        _check_path("--resume", str(config.resume))
    if config.prompt is not None and not (config.prompt and config.sample_tokens):
        raise ValueError("--prompt needs some text, and --sample-tokens above 0")
    if config.grad_sync == "replicas-last" and config.strategy != "fsdp2":
        raise ValueError(
            f"{config.strategy} has no --grad-sync replicas-last, so use every or last, or fsdp2"
        )
    if config.strategy == "fsdp1" and config.offload and config.grad_sync == "every":
        raise ValueError(
            "with --offload, FSDP1 keeps only its latest reduction, so use --grad-sync last"
        )
    if not config.use_orig_params and config.weight_decay:
        raise ValueError("--no-use-orig-params would decay the norms too, so add --weight-decay 0")
    if config.find_unused and config.recompute == "reentrant":
        raise ValueError(
            "--find-unused can't see into --recompute reentrant, so use --recompute full"
        )
    if config.compile_mode != "default" and config.compile_backend != "inductor":
        raise ValueError("--compile-mode is for inductor, so drop it or drop --compile-backend")
    has_expert_units = config.experts and (config.tp > 1 or config.ep > 1)
    if (config.force_sum or config.expert_divide_factor) and not has_expert_units:
        raise ValueError("--force-sum and --expert-divide-factor need --experts with --ep or --tp")


def _check_path(name: str, path: str) -> None:
    if not path.strip():
        raise ValueError(f"{name} is empty, so give it a path (is a variable unset?)")
    if re.match(r"[a-z][a-z\d+.-]+://", path, re.IGNORECASE):
        raise ValueError(f"{name} {path} is a URL, so give a path on a mounted file system")


# Checks against the data


def check_data(path: str | None, out: str | Path | None) -> None:
    """Call this before reading: a rank that opens a pipe may wait for ever."""
    if path is None or not os.path.exists(path):
        return
    is_stream = not os.path.isfile(path) and not os.path.isdir(path)
    if is_stream and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise ValueError(f"{path} is a pipe, which the ranks can't all read, so save it as a file")
    if out and Path(out).resolve() == Path(path).resolve():
        raise ValueError(f"a resumed run would read its own files in {path}, so take another --out")


def check_corpus(config: Config, corpus: Corpus) -> None:
    """Refuses now what would otherwise fail only once the training is done."""
    prompt = config.prompt_tokens(corpus)
    if not prompt or not all(0 <= token < corpus.vocab_size for token in prompt):
        kind = "bytes" if corpus.is_text else "numbers, with spaces between them,"
        raise ValueError(f"for {corpus.name}, --prompt must be {kind} below {corpus.vocab_size}")
    for _ in config.validation_batches(corpus):  # drawing a batch checks its tokens
        pass


# Checks against the ranks and their devices


def check_layout(config: Config, ranks: int, device_type: str) -> None:
    if config.strategy == "single" and ranks > 1:
        raise ValueError(f"--strategy single is for one process, not {ranks}, so use ddp")
    shape = config.shape
    split_by_tp = {"heads": shape.heads, "key-value heads": shape.kv_heads}
    if not config.experts:
        split_by_tp["hidden features"] = shape.hidden
    if config.sequence_parallel:
        split_by_tp["tokens of a sequence"] = shape.seq_len
    for what, count in split_by_tp.items():
        if count % config.tp != 0:
            most = math.gcd(ranks // config.replicas, *split_by_tp.values())
            raise ValueError(f"--tp {config.tp} does not divide {count} {what}, so try --tp {most}")
    if device_type == "cuda" and config.compile_mode in ("reduce-overhead", "max-autotune"):
        _check_cuda_graphs(config, ranks)
    uses_gloo = config.backend == "gloo" or "cuda:gloo" in (config.backend or "")
    if device_type == "cuda" and uses_gloo and ranks > 1:
        _check_gloo_on_cuda(config)


def _check_cuda_graphs(config: Config, ranks: int) -> None:
    """A CUDA graph reuses the memory of its outputs, and expects each run to free the same ones."""
    start = f"--compile-mode {config.compile_mode} uses CUDA graphs, which can't"
    instead = "or use max-autotune-no-cudagraphs"
    count, _ = config.micro_batches(ranks)
    if count > 1:
        raise ValueError(f"{start} accumulate gradients, so drop --micro-batch-size {instead}")
    if config.recompute in ("full", "reentrant"):
        raise ValueError(f"{start} be recomputed, so take --recompute selective {instead}")


def _check_gloo_on_cuda(config: Config) -> None:
    """The all-gather that DTensors use crashes the process there."""
    has_dtensors = config.shards_weights or config.strategy in ("zero1", "zero2")
    gathers = {
        "--export": config.export and config.shards_weights,
        "--save-form full": config.save_form == "full" and has_dtensors,
        "--resume": config.resume is not None and config.strategy == "fsdp1" and has_dtensors,
        "--sequence-parallel": config.sequence_parallel,
    }
    for name, does in gathers.items():
        if does:
            raise ValueError(f"gloo can't gather on a GPU, as {name} must, so drop --backend")


def check_memory(config: Config, parameters: int, ranks: int, where: torch.device) -> None:
    """Refuses an absurd size. These are only bounds that no layout beats: cost.py has estimates."""
    _, sequences = config.micro_batches(ranks)
    for_a_token = 2 * (config.layers * config.dim + config.shape.vocab_size) / config.tp
    host = torch.device("cpu")
    for needed, place in [
        (16 * parameters / ranks, host if config.offload else where),  # the model state
        (sequences * config.seq_len * for_a_token, where),  # the blocks' inputs, and the logits
        (16 * config.batch_size * config.seq_len, host),  # every rank makes the global batch
    ]:
        if needed > (there_is := _memory_of_a_rank(place)):
            raise ValueError(
                f"a rank needs at least {needed / 1e9:,.1f} GB of {place.type} memory, and has "
                f"{there_is / 1e9:,.1f} GB, {LESS_MEMORY}"
            )


def _memory_of_a_rank(where: torch.device) -> float:
    if where.type != "cpu":
        return torch.get_device_module(where).mem_get_info(where)[1]
    if sys.platform != "linux":
        return math.inf
    sizes = re.findall(r"(?:Mem|Swap)Total: +(\d+) kB", Path("/proc/meminfo").read_text())
    return 1024 * sum(map(int, sizes)) / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


# From the command line to a Config


class Parser(argparse.ArgumentParser):
    """Raises ValueError with one line where argparse would print its usage and exit."""

    def error(self, message: str) -> NoReturn:
        raise ValueError(message)

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        """For a mistyped flag, names the nearest real one."""
        known, unknown = self.parse_known_args(args, namespace)
        for word in unknown:
            typed = word.partition("=")[0]
            nearest = difflib.get_close_matches(typed, self._option_string_actions, n=1, cutoff=0.7)
            if typed.startswith("-") and nearest:
                self.error(f"there is no flag {typed}; did you mean {nearest[0]}?")
        if unknown:
            self.error(f"{' '.join(unknown)} is not understood, so see --help")
        return known


def add_flags(parser: argparse.ArgumentParser) -> dict[str, argparse.Action]:
    """Adds a flag for each field of `Config`, and returns them by the fields' names."""
    added = {}
    for one in fields(Config):
        rules = one.metadata
        if "title" in rules:
            section = parser.add_argument_group(rules["title"])
        text = rules["help"]
        if "only" in rules:
            text = f"{', '.join(rules['only'])}: {text}"
        if "most" in rules:
            text += f" (at most {rules['most']:,})"
        if one.default is not None:
            text += f" (default: {one.default})"
        kind: Any = (get_args(one.type) or [one.type])[0]  # the int of `int | None`
        options: dict[str, Any]
        if kind is bool:
            options = {"action": argparse.BooleanOptionalAction}
        elif one.name == "strategy":
            options = {"choices": rules["choices"], "type": _strategy}
        elif "choices" in rules:
            options = {"choices": rules["choices"]}
        elif one.name == "resume":
            options = {"nargs": "?", "const": "", "metavar": "PATH"}
        else:
            options = {"type": kind, "metavar": {int: "N", float: "X"}.get(kind)}
        added[one.name] = section.add_argument(
            spelling(one.name), default=argparse.SUPPRESS, help=text, **options
        )
    return added


def _strategy(name: str) -> str:
    if name.lower() == "hsdp":
        raise argparse.ArgumentTypeError("HSDP is FSDP with replicas, so use --replicas 2 instead")
    return name


def parse_given(argv: Sequence[str] | None) -> dict[str, Any]:
    """Only the flags that `argv` gives, with no defaults."""
    parser = Parser(
        usage="torchrun --nproc-per-node N train.py [flags]",
        description="Trains a small transformer in any layout.",
        allow_abbrev=False,
    )
    add_flags(parser)
    return vars(parser.parse_args(argv))


def spelling(name: str) -> str:
    return "--" + name.replace("_", "-")
