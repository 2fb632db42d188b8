"""Holds cost.py's estimate of peak memory against dry runs of train.py's step.

    python scripts/score_memory.py

A dry run follows every tensor of the step, on tensors that have no memory. So this needs no GPU.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import explain

MODELS = {  # the shapes of Llama 3, which all have 8 key-value heads and 128,256 tokens
    "1B": "--dim 2048 --layers 16 --heads 32 --hidden 8192 --tie-embeddings",
    "8B": "--dim 4096 --layers 32 --heads 32 --hidden 14336",
    "70B": "--dim 8192 --layers 80 --heads 64 --hidden 28672",
}
COLUMNS = ["ranks", "replicas", "tp", "seq-len", "batch-size", "micro-batch-size", "recompute"]
JOBS = [  # a model, and a value for each of those flags
    ("1B", 8, 1, 1, 4096, 16, 2, "none"),
    ("1B", 8, 1, 1, 4096, 32, 4, "selective"),
    ("1B", 64, 8, 1, 2048, 256, 2, "none"),
    ("1B", 512, 1, 1, 8192, 2048, 4, "full"),
    ("8B", 8, 1, 1, 8192, 8, 1, "none"),
    ("8B", 64, 8, 1, 8192, 128, 1, "selective"),
    ("8B", 64, 1, 2, 8192, 64, 2, "none"),
    ("8B", 512, 1, 1, 8192, 1024, 2, "full"),
    ("70B", 64, 1, 1, 4096, 128, 2, "full"),
    ("70B", 128, 1, 4, 8192, 32, 1, "selective"),
    ("70B", 256, 1, 1, 8192, 256, 1, "full"),
    ("70B", 512, 2, 8, 8192, 512, 8, "full"),
]


def peaks(model: str, settings: dict[str, object]) -> tuple[float, float]:
    """The estimate and the dry run's peak, in bytes."""
    argv = ["dry-run", *MODELS[model].split(), "--kv-heads", "8", "--vocab-size", "128256"]
    for name, value in settings.items():
        argv += [f"--{name}", str(value)]
    if settings["tp"] != 1:
        argv.append("--sequence-parallel")
    report, _ = explain.answer(explain.parse(argv))
    return report["estimate"], report["peak"]["total"]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    rows = []
    for model, *values in JOBS:
        estimate, dry_run = peaks(model, dict(zip(COLUMNS, values, strict=True)))
        sizes = [explain.readable(estimate), explain.readable(dry_run)]
        rows.append([model, *values, *sizes, f"{estimate / dry_run - 1:+.0%}"])
    print(explain.table(["", *COLUMNS, "estimate", "dry run", "error"], rows))


if __name__ == "__main__":
    main()
