"""Holds cost.py's estimates against published runs that it was not fitted to.

    python scripts/score_cost.py

The runs are MosaicML's. They are in fsdp_runs.csv, whose first lines give their source. Their
kernels kept fewer activations than model.py does, so they test the speed and not the memory.
"""

import argparse
import csv
import sys
from dataclasses import replace
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import cost

Run = dict[str, str]
MPT_VOCABULARY = 50368
# Their A100 nodes had 1,600 Gbit/s of network, of which we take two thirds, as for any cluster.
# Their tables name no network for the H100s.
A100 = replace(cost.CLUSTERS["a100"], network_bandwidth=133e9)
CLUSTERS = {
    "h100_80gb": cost.CLUSTERS["h100"],
    "a100_80gb": A100,
    "a100_40gb": replace(A100, memory=40e9, memory_bandwidth=1.555e12),
}


def error_of(run: Run) -> float:
    """How far the estimate of tokens a second is above the measured figure: 0.1 is 10%."""
    shape = cost.Shape(
        layers=int(run["layers"]),
        dim=int(run["dim"]),
        hidden=int(run["hidden"]),
        heads=int(run["heads"]),
        kv_heads=int(run["heads"]),
        vocab_size=MPT_VOCABULARY,
        seq_len=int(run["seq_len"]),
        tie_embeddings=True,
    )
    layout = cost.Layout(
        ranks=int(run["ranks"]),
        batch_size=int(run["batch_size"]),
        zero_stage=3,
        micro_batch_size=int(run["micro_batch_size"]),
        recompute=run["recompute"],
        reshard_after_forward=run["reshard"] == "1",
        reduce_dtype=run["reduce_dtype"],
    )
    estimate = cost.estimate(shape, layout, CLUSTERS[run["gpu"]])
    return estimate.tokens_per_second / float(run["tokens_per_s_gpu"]) - 1


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    lines = Path(__file__).with_name("fsdp_runs.csv").read_text().splitlines()
    runs = list(csv.DictReader(line for line in lines if not line.startswith("#")))
    on_h100s = [run for run in runs if run["gpu"] == "h100_80gb"]
    groups = {
        "all": runs,
        "with full recompute": [run for run in runs if run["recompute"] == "full"],
        "H100s, sequences from 16,384": [run for run in on_h100s if int(run["seq_len"]) >= 16384],
    }
    print(f"{'':28}  runs  median error  lowest  highest")
    for name, group in groups.items():
        errors = [error_of(run) for run in group]
        typical = median(abs(error) for error in errors)
        print(
            f"{name:28}  {len(group):4}  {typical:12.0%}  {min(errors):+6.0%}  {max(errors):+7.0%}"
        )


if __name__ == "__main__":
    main()
