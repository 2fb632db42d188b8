"""`torchrun -m shardbook` is `torchrun train.py`, for an installed copy."""

import runpy

runpy.run_module(f"{__package__}.train" if __package__ else "train", run_name="__main__")
