"""The flags of train.py, and the combinations of them that are refused.

Each field of `Config` is one flag. A flag that only some strategies can honour names them, and
changing it under any other is refused, not ignored in silence. Nothing here needs torch.

    from flags import parse

    config = parse(["--strategy", "fsdp2", "--replicas", "2"])
    assert config.sync == "replicas-last"
"""

import argparse
import difflib
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NoReturn, get_args

__all__ = ["Config", "Parser", "add_flags", "from_namespace", "parse"]

STRATEGIES = ("single", "ddp", "zero1", "zero2", "zero3", "fsdp1", "fsdp2")
SHARDS_WEIGHTS = ("zero3", "fsdp1", "fsdp2")
DTYPES = ("float32", "bfloat16", "float16")
RECOMPUTE = ("none", "full", "selective", "reentrant")
DDP, FSDP1, FSDP2, FSDP = ("ddp",), ("fsdp1",), ("fsdp2",), ("fsdp1", "fsdp2")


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
        "text or JSONL, plain or gzipped, or a folder of those (up to 1 GiB); or tokens as .npy or "
        ".bin (default: Python's own help text)",
        path=True,
        title="training",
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
    compile: bool = flag(False, "torch.compile each block")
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
    reshard_after_forward: bool = flag(True, "free full weights until backward", only=FSDP2)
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
        "a checkpoint, a run's folder, or with no value --out; it supplies the model's flags "
        "(default: start afresh)",
    )
    export: str | None = flag(None, "file for the final weights (default: none)", path=True)
    init_from: str | None = flag(
        None, "start from exported weights (default: from --seed)", path=True
    )
    eval_every: int = flag(0, "steps between validations; one always runs at the end", least=0)
    eval_batches: int = flag(4, "batches in a validation; 0 turns it off", least=0)
    sample_tokens: int = flag(160, "length of the sample at the end", least=0)
    profile: bool = flag(False, "write a profile of one step, for Perfetto", needs="out")

    device: str | None = flag(
        None, "(default: the best there is)", choices=("cpu", "cuda", "npu"), title="process group"
    )
    backend: str | None = flag(None, "(default: gloo, nccl or hccl, to suit the device)")
    init_method: str | None = flag(None, "a tcp:// or file:// address (default: torchrun's)")
    timeout: float = flag(600.0, "seconds to wait for a collective", least=1, most=10**9)

    prompt: str | None = flag(
        None,
        "starts the sample; for a token file, numbers and spaces (default: 'The ', or 0)",
        title="using a saved run",
    )

    @property
    def sync(self) -> str:
        """--grad-sync, or else the mode that defers most without holding more gradient memory."""
        if self.grad_sync:
            return self.grad_sync
        if self.strategy == "fsdp2" and self.replicas > 1:
            return "replicas-last"
        if self.strategy == "fsdp1" and self.offload:  # "every" would lose gradients
            return "last"
        if self.shards_weights or self.strategy == "zero2":  # no full gradient to accumulate in
            return "every"
        return "last"

    @property
    def shards_weights(self) -> bool:
        is_no_shard = (self.fsdp1_sharding or "").upper() == "NO_SHARD"
        return self.strategy in SHARDS_WEIGHTS and not is_no_shard

    # What is refused

    def __post_init__(self) -> None:
        self._check_each_flag()
        self._check_combinations()

    def _check_each_flag(self) -> None:
        defaults = {one.name: one.default for one in fields(self)}
        for one in fields(self):
            name, value, rules = _spelling(one.name), getattr(self, one.name), one.metadata
            if value == one.default:
                continue
            if "least" in rules and not rules["least"] <= value < math.inf:
                raise ValueError(
                    f"{name} must be finite and at least {rules['least']}, not {value}"
                )
            if "most" in rules and value > rules["most"]:
                raise ValueError(f"{name} must be at most {rules['most']:,}, not {value:,}")
            if "path" in rules:
                _check_path(name, str(value))
            if "only" in rules and self.strategy not in rules["only"]:
                given = name if isinstance(value, bool) else f"{name} {value}"
                raise ValueError(
                    f"{given} does not apply to {self.strategy}, "
                    f"so drop it or use --strategy {' or '.join(rules['only'])}"
                )
            needs = rules.get("needs")
            if needs and getattr(self, needs) == defaults[needs]:
                raise ValueError(f"{name} does nothing without {_spelling(needs)}, so add that")

    def _check_combinations(self) -> None:
        if self.strategy not in STRATEGIES:
            raise ValueError(f"there is no strategy {self.strategy}, so take one of {STRATEGIES}")
        if self.dropout >= 1:
            raise ValueError(f"--dropout must be below 1, not {self.dropout}")
        if self.eval_every and not self.eval_batches:
            raise ValueError("--eval-every needs --eval-batches above 0")
        if self.resume == "" and not self.out:
            raise ValueError("--resume needs a checkpoint's path, or --out")
        if self.resume:
            _check_path("--resume", str(self.resume))
        if self.prompt is not None and not (self.prompt and self.sample_tokens):
            raise ValueError("--prompt needs some text, and --sample-tokens above 0")
        if self.grad_sync == "replicas-last" and self.strategy != "fsdp2":
            raise ValueError(
                f"{self.strategy} has no --grad-sync replicas-last, so use every or last, or fsdp2"
            )
        if self.strategy == "fsdp1" and self.offload and self.grad_sync == "every":
            raise ValueError(
                "with --offload, FSDP1 keeps only its latest reduction, so use --grad-sync last"
            )
        if not self.use_orig_params and self.weight_decay:
            raise ValueError(
                "--no-use-orig-params would decay the norms too, so add --weight-decay 0"
            )
        if self.find_unused and self.recompute == "reentrant":
            raise ValueError(
                "--find-unused can't see into --recompute reentrant, so use --recompute full"
            )
        if self.compile_mode != "default" and self.compile_backend != "inductor":
            raise ValueError("--compile-mode is for inductor, so drop it or drop --compile-backend")
        has_expert_units = self.experts and (self.tp > 1 or self.ep > 1)
        if (self.force_sum or self.expert_divide_factor) and not has_expert_units:
            raise ValueError(
                "--force-sum and --expert-divide-factor need --experts with --ep or --tp"
            )


def _check_path(name: str, path: str) -> None:
    if not path.strip():
        raise ValueError(f"{name} is empty, so give it a path (is a variable unset?)")
    if re.match(r"[a-z][a-z\d+.-]+://", path, re.IGNORECASE):
        raise ValueError(f"{name} {path} is a URL, so give a path on a mounted file system")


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


def add_flags(parser: argparse.ArgumentParser) -> None:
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
        section.add_argument(_spelling(one.name), default=argparse.SUPPRESS, help=text, **options)


def _strategy(name: str) -> str:
    if name.lower() == "hsdp":
        raise argparse.ArgumentTypeError("HSDP is FSDP with replicas, so use --replicas 2 instead")
    return name


def from_namespace(args: argparse.Namespace) -> Config:
    return Config(**{f.name: getattr(args, f.name) for f in fields(Config) if f.name in args})


def parse(argv: Sequence[str] | None = None) -> Config:
    return from_namespace(parse_given(argv))


def parse_given(argv: Sequence[str] | None) -> argparse.Namespace:
    """Only the flags that `argv` gives, with no defaults."""
    parser = Parser(
        usage="torchrun --nproc-per-node N train.py [flags]",
        description="Trains a small transformer in any layout.",
        allow_abbrev=False,
    )
    add_flags(parser)
    return parser.parse_args(argv)


def _spelling(name: str) -> str:
    return "--" + name.replace("_", "-")
