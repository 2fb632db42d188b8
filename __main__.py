"""Runs train.py or explain.py from an installed copy.

    torchrun --nproc-per-node 2 -m shardbook [flags]       train.py
    python -m shardbook explain plan [flags]               explain.py

Those two import the other files by their plain names, as in `import model`. So we put their folder
first on the path, where it comes before any model.py of the user's own.
"""

import runpy
import sys
from pathlib import Path

folder, program = Path(__file__).resolve().parent, "train.py"
if sys.argv[1:2] == ["explain"]:
    program = "explain.py"
    del sys.argv[1]
sys.path.insert(0, str(folder))
runpy.run_path(str(folder / program), run_name="__main__")
