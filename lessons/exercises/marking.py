"""Runs a learner's file for practice.py, and turns whatever goes wrong into a few sentences.

A lesson marks itself already, by the checks in common.py and meters.py. Here we start its ranks,
see that those checks did run, and add likely causes. No technique is in here.
"""

import ast
import faulthandler
import inspect
import math
import multiprocessing
import os
import re
import runpy
import signal
import subprocess
import sys
import tempfile
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.connection import wait
from numbers import Real
from pathlib import Path
from typing import Any

from exercises import problems

ROOT = Path(__file__).resolve().parents[2]
CAN_FORK = "forkserver" in multiprocessing.get_all_start_methods()
PATIENCE = 12  # seconds that a rank waits for the others in a collective
SILENCE = 18  # seconds of the CPU that it may use without reaching a check, in an endless loop say
SILENCE_BY_THE_CLOCK = 180  # far more, as the machine may be busy
CHECKS = (
    r"common\.(check|must_raise|finish)|meters\.(expect\w*|measuring)|meter\.steps|\w+\.check_\w+"
)
# What torch's C++ code prints, and a line that repeats an earlier one.
NOISE = r"\[Gloo\]|(\[rank\d+\]:)?\[[WE]\d|Exception raised|frame #|<omitting|FAILED, as a claim"
EXPLAINED = "DIFFERENT from|BUT EXPECTED|usually means"  # how a lesson says why it has failed
CAUSES = {  # of a claim that has failed. The first that fits counts.
    "no such call|calls of": "this exercise doesn't allow that collective, or not in that group",
    "other tensors": "something still refers to a tensor that is no longer needed, or to a view",
    "held in forward": "chunks are kept after their hop, so the memory grows with the ranks",
    "huge scores": "exp overflows, as it is taken before a large enough number is subtracted",
    "the norm, ": "a square is counted more than once, or not at all",
    "in flight at each": "an all-gather starts earlier or later than the task says",
    "bytes sent": "something is sent too often or too seldom, or in the wrong number of bits",
    "held.*after backward": "a full tensor outlives backward. Look for the term that is too large",
    "from -1000|far larger": "not every token subtracts its own largest logit, over all ranks",
    "at the peak": "a full tensor is made too early, or is freed too late",
    "overlap a matmul": "an all-reduce starts too late, or is waited for before backward goes on",
    "not waited for": "a handle is lost, so the update may read a gradient that is on its way",
    "FLOPs": "a rank repeats work, or does another rank's",
    "ideal ms": "a collective starts later or earlier than in the picture, or is waited for sooner",
}

# In the learner's file


def prepare(ranks: int) -> None:
    """Starts the ranks, if the file was run by plain `python`. Eases the checks for an exercise."""
    if "RANK" not in os.environ:
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        env = {"OMP_NUM_THREADS": "1"} | os.environ
        sys.exit(subprocess.call([*torchrun, f"--nproc-per-node={ranks}", *sys.argv], env=env))
    sys.path.append(str(ROOT))  # for the library files
    from support import meters

    def expect(what: str, *claim: Any) -> None:
        """An answer may need less than the lesson, but not skip an unshard or use fewer bits."""
        is_fixed = re.search("reduce-scatter|all-gather", what)
        may_be_less = re.match("(ideal )?bytes", what) and not is_fixed
        (meters.expect_at_most if may_be_less else strict_expect)(what, *claim)

    strict_expect = meters.expect
    vars(meters).update(expect=expect)


# In practice.py's process


def mark_lesson(path: Path, solution: str, ranks: int) -> list[str]:
    """Returns what is wrong with the file, which is nothing if it is right."""
    output, faults, lines = _run(path, _as_lesson, ranks)
    faults += re.findall(r".*DIFFERENT from one process(?s:.*)", "\n".join(output))
    faults += [_with_cause(line) for line in output if "BUT EXPECTED" in line][:3]
    faults += [line for line in output if re.search("usually means|can't run on N", line)]
    if not lines and faults:  # it stopped before its first check, or can't be parsed
        return faults
    # A check that was changed may itself cause a fault. A fault in turn keeps checks from running.
    found = _checks_in(path.read_bytes(), only_on=None if faults else lines)
    if missing := _checks_in(solution.encode()) - found:
        return [
            f"This check is gone, was changed or didn't run, so restore it:\n    {min(missing)}"
        ]
    return faults


def preload_torch() -> None:
    """Has the ranks' fork server import torch, which then takes its seconds only once."""
    if CAN_FORK:
        multiprocessing.set_forkserver_preload(["torch._dynamo", "torch.distributed.fsdp"])


def mark_formula(path: Path) -> list[str]:
    return _run(path, _as_formula, ranks=1)[1]


def _checks_in(source: bytes, only_on: set[int] | None = None) -> Counter[str]:
    """The calls that check something. `only_on` leaves out those that are on none of its lines."""
    found: Counter[str] = Counter()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Call) and re.fullmatch(CHECKS, ast.unparse(node.func)):
            lines = range(node.lineno, (node.end_lineno or node.lineno) + 1)
            if only_on is None or only_on.intersection(lines):
                found[ast.unparse(node)] += 1
    return found


def _with_cause(claim: str) -> str:
    cause = next((cause for words, cause in CAUSES.items() if re.search(words, claim)), None)
    return f"{claim}\nLikely cause: {cause}." if cause else claim


def _with_hint(fault: str) -> str:
    """Takes a line of the learner's with torch's error, and explains three such errors."""
    if "storage of size 0" in fault:
        return f"{fault}\nLikely cause: a weight was used while its memory was freed."
    if "out of bounds for storage" in fault:
        return f"{fault}\nThe storage is too small. Mind that `resize_` takes bytes, not elements."
    if "AVG" in fault and "can't be cast to the desired output type" in fault:
        return f"{fault}\nAVG can't take integers, since their mean may be a fraction. SUM can."
    return fault


def _run(path: Path, body: Callable, ranks: int) -> tuple[list[str], list[str], set[int]]:
    """Returns the ranks' output, the faults that they reported, and the lines whose checks ran."""
    try:
        compile(path.read_bytes(), str(path), "exec")
    except SyntaxError as error:
        return [], [_at(path, error.lineno, f"SyntaxError: {error.msg}")], set()

    needs_torch = body is _as_lesson
    context: Any = multiprocessing.get_context(
        "forkserver" if needs_torch and CAN_FORK else "spawn"
    )
    env = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1"}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        arguments = [(body, path.resolve(), folder, env | {"RANK": str(r)}) for r in range(ranks)]
        workers = [context.Process(target=_rank, args=one, daemon=True) for one in arguments]
        codes = _start_and_wait(workers)

        def read(pattern: str) -> str:
            files = sorted(folder.glob(pattern))
            return "".join(file.read_text("utf-8", errors="replace") for file in files)

        output = [line for line in read("output").splitlines() if not re.match(NOISE, line)]
        faults = [read("fault")] if read("fault") else _crash_or_loop(path, read("stack *"))
        lines = set(map(int, read("lines 0").split()))
    for line in output:
        print(line)
    if any(codes) and not faults and not re.search(EXPLAINED, "".join(output)):
        faults = [f"A rank ended early, with the exit status {next(filter(None, codes))}."]
    return output, faults, lines


def _start_and_wait(workers: list[Any]) -> list[int]:
    """Until all have ended, or one has failed. Returns the exit codes, in the order of ending."""
    codes: list[int] = []
    running = {}
    try:
        for worker in workers:
            worker.start()
            running[worker.sentinel] = worker
        # After a failure, the others get a second to finish what they are printing.
        while running and (ended := wait(running, 1 if any(codes) else None)):
            for worker in map(running.pop, ended):
                worker.join()
                codes.append(worker.exitcode)
    finally:
        for worker in running.values():
            worker.kill()
            worker.join()
    return codes


def _crash_or_loop(path: Path, stacks: str) -> list[str]:
    """From what faulthandler has written, in which the innermost call comes first."""
    if not stacks:
        return []
    found = re.search(rf'{re.escape(path.name)}", line (\d+)', stacks)
    why = "A rank crashed here. Likely cause: it used a tensor whose storage was freed."
    if not stacks.startswith("Fatal"):
        why = "A rank was here after far too long. Likely cause: a loop that never ends."
    return [_at(path, int(found[1]) if found else None, why)]


def _at(path: Path, line: int | None, what: str) -> str:
    lines = path.read_text("utf-8", errors="replace").split("\n")
    if not line or line > len(lines):
        return f"In {path.name}:\n{what}"
    return f"Line {line} of {path.name}:\n    {lines[line - 1].strip()}\n{what}"


# In each rank


def _rank(body: Callable, path: Path, folder: Path, env: dict[str, str]) -> None:
    os.environ.update(env, PYTHONBREAKPOINT="0")  # these ranks have no keyboard
    sys.argv = [str(path)]
    tempfile.tempdir = str(folder)  # so that a lesson's files go, even if we kill it
    with open(folder / "output", "a") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    sys.stdout = sys.stderr = open(1, "w", 1, "utf-8", closefd=False)  # noqa: SIM115

    def report(fault: str) -> None:
        """Only the first rank's counts, since the others' are the same, or follow from it."""
        try:
            with open(folder / "fault", "x", encoding="utf-8") as file:
                file.write(fault)
        except FileExistsError:
            pass

    with (
        open(folder / f"stack {env['RANK']}", "w") as stack,
        open(folder / f"lines {env['RANK']}", "w", buffering=1) as lines,
    ):

        def progress() -> None:
            faulthandler.dump_traceback_later(SILENCE_BY_THE_CLOCK, exit=True, file=stack)
            if sys.platform != "win32":
                faulthandler.register(signal.SIGPROF, stack, all_threads=False, chain=True)
                signal.setitimer(signal.ITIMER_PROF, SILENCE)
            frame = inspect.currentframe()
            while frame and frame.f_code.co_filename != str(path):
                frame = frame.f_back
            if frame:
                print(frame.f_lineno, file=lines)

        faulthandler.enable(stack)
        try:
            body(path, progress, report)
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            own = [frame.lineno for frame in frames if frame.filename == str(path)]
            what = f"{type(error).__name__}: {error}".strip().partition("\n")[0]
            report(_with_hint(_at(path, own[-1] if own else None, what)))
            os._exit(1)  # a clean exit would wait for the other ranks
        finally:
            faulthandler.cancel_dump_traceback_later()


def _as_lesson(path: Path, progress: Callable[[], None], report: Callable[[str], None]) -> None:
    import torch
    from support import common, meters, watchdog

    def noting_progress(function: Callable) -> Callable:
        def call(*args: Any, **kwargs: Any) -> Any:
            progress()
            return function(*args, **kwargs)

        return call

    for name in ("gather", "say", "finish"):  # every check calls one of these
        vars(common)[name] = noting_progress(vars(common)[name])
    meters.Meter.start = noting_progress(meters.Meter.start)  # type: ignore[method-assign]
    watchdog.PATIENCE = PATIENCE
    torch.set_num_threads(1)
    progress()
    with _store_as_under_torchrun():
        runpy.run_path(str(path), run_name="__main__")


@contextmanager
def _store_as_under_torchrun() -> Iterator[None]:
    """Runs the store through which the ranks find one another, and tells them its port.

    The store is a small server. Each rank leaves its address there, and reads those of the others.
    torchrun runs it in the parent process, but our parent does not import torch, so rank 0 runs it.

    If we chose a free port beforehand, another program might take it before the store did. So rank
    0 starts the store on any free port, and the other ranks then read the number from a file.
    """
    import torch.distributed as dist

    # `_rank` has made the temporary folder one that only the ranks of this run share.
    file = dist.FileStore(str(Path(tempfile.gettempdir(), "port")))
    if os.environ["RANK"] == "0":
        store = dist.TCPStore(os.environ["MASTER_ADDR"], 0, is_master=True)
        file.set("port", str(store.port))
    os.environ["MASTER_PORT"] = file.get("port").decode()  # waits until rank 0 has set it
    os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"  # so torch starts no store of its own
    yield  # the store runs for as long as `store` refers to it, which is until the lesson ends


def _as_formula(path: Path, progress: Callable[[], None], report: Callable[[str], None]) -> None:
    sys.path.append(str(ROOT))
    import cost

    cases, name = problems.cases(path.stem, cost), path.stem
    progress()
    function = runpy.run_path(str(path)).get(name)
    if not callable(function):
        return report(f"{path.name} must have a function called {name}.")
    answers = [function(*arguments) for arguments, _ in cases]
    results = [(*case, got) for case, got in zip(cases, answers, strict=True)]
    tolerance = 0 if name == "does_it_fit" else 0.01
    wrong = [one for one in results if not _is_close(one[2], one[1], tolerance)]
    print(f"{len(cases) - len(wrong)} of {len(cases)} answers are right")
    rows = [
        f"{name}({', '.join(map(_readable, arguments))})\n"
        f"    expected  {_readable(expected)}\n    got       {_readable(got)}"
        for arguments, expected, got in wrong[:3]
    ]
    if wrong and all(isinstance(one, int | float) and one for case in wrong for one in case[1:]):
        factors = [got / expected for _, expected, got in wrong]
        if len(wrong) > 1 and all(math.isclose(one, factors[0], rel_tol=0.02) for one in factors):
            rows.append(f"Each is {factors[0]:.3g} times the right one, so look for a constant.")
    if wrong:
        report("\n".join(rows))


def _is_close(got: Any, expected: Any, tolerance: float) -> bool:
    if isinstance(expected, tuple):
        is_as_long = isinstance(got, Sequence) and len(got) == len(expected)
        return is_as_long and all(map(_is_close, got, expected, [tolerance] * len(got)))
    if expected is None or not isinstance(got, Real):
        return got is expected
    return math.isclose(got, expected, rel_tol=tolerance)


def _readable(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_readable, value))})"
    if not isinstance(value, int | float):
        return repr(value)
    return f"{value:.0f}" if 1000 <= abs(value) < 10**6 else f"{value:.4g}"
