"""Has Ctrl-C end train.py with no traceback, even in the seconds that torch takes to load.

Importing this file does that, so train.py imports it first. Once the loop runs, Ctrl-C saves the
step before it stops. A program that only imports train.py keeps its own handling of Ctrl-C.
"""

import os
import signal
import sys

_program = getattr(sys.modules["__main__"], "__file__", "")
if os.path.basename(_program) == "train.py":
    signal.signal(signal.SIGINT, signal.SIG_DFL)
