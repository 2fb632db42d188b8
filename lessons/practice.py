"""Homework that marks itself: exercises and bug hunts, made from the lessons.

    python lessons/practice.py list                    every exercise, with its kind and its lesson
    python lessons/practice.py start zero1 homework    writes homework/zero1.py, with its task
    python lessons/practice.py check homework/zero1.py
    python lessons/practice.py hint zero1

`check` runs your file on real ranks, and marks its gradients, its memory and its traffic together.
Memory means weights, gradients and optimizer state, and not a buffer that your function frees.
This is honest marking for self-study, and no defence against cheats: the answers are in the
lessons, and `start --solution` writes them out.
"""

import argparse
import ast
import json
import re
import shlex
import sys
import textwrap
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from exercises import marking

FOLDER = Path(__file__).resolve().parent
COMMAND = f"python {shlex.quote((FOLDER / 'practice.py').as_posix())}"
BUG, WORK = "find the bug", "work it out"  # the third kind is "write it"
BUG_HUNT = (
    "One fault has been planted in the code below. Find it and mend it, without looking at the "
    "lesson's own file. The checks are right, so leave them as they are. A user reports:"
)


@dataclass(frozen=True)
class Exercise:
    """An entry of exercises.toml, whose opening comment explains the last three fields."""

    name: str
    kind: str
    lesson: int
    difficulty: str
    summary: str
    hint: str
    task: str = "Write the function below. Your formula is marked on several inputs, to within 1%."
    functions: list[str] = field(default_factory=list)
    fault: list[dict[str, str]] = field(default_factory=list)
    allowance: list[dict[str, str]] = field(default_factory=list)

    def lesson_file(self) -> Path:
        return next(FOLDER.glob(f"{self.lesson:02}_*.py"))


_ENTRIES = tomllib.loads((FOLDER / "exercises" / "exercises.toml").read_text(encoding="utf-8"))
EXERCISES = {name: Exercise(name, **entry) for name, entry in _ENTRIES.items()}

# Making an exercise


def text_of(exercise: Exercise, solved: bool) -> str:
    if exercise.kind == WORK:
        problems = (FOLDER / "exercises" / "problems.py").read_text(encoding="utf-8")
        function = ast.get_source_segment(problems, _find(problems, exercise.name))
        code = f'"""\n\nimport math\n\n\n{function}\n'
        to_empty = [exercise.name]
    else:
        lesson = exercise.lesson_file().read_text(encoding="utf-8")
        lesson = lesson.partition("\n# The real version")[0]  # its "Try" could give a fault away
        lesson = re.sub(r"\n\n    torchrun .*(\n    diff .*)?", "", lesson, count=1)
        code = "\n" + _replace(lesson.removeprefix('"""'), exercise.allowance)
        to_empty = exercise.functions

    text = f'"""{_heading(exercise)}{code}'
    if not solved:
        text = _replace(text, exercise.fault)
        for name in to_empty:
            text = _empty(text, name)
    return text


def _heading(exercise: Exercise) -> str:
    task = exercise.task.strip()
    if exercise.kind == BUG:
        task = (
            f"{textwrap.fill(BUG_HUNT, 100)}\n\n{textwrap.indent(textwrap.fill(task, 96), '    ')}"
        )
    return (
        f"Exercise {exercise.name}: {exercise.kind}. It belongs to lesson {exercise.lesson}.\n\n"
        f"{task}\n\n"
        f"    {COMMAND} check {exercise.name}.py\n    {COMMAND} hint {exercise.name}\n"
    )


def _replace(text: str, edits: list[dict[str, str]]) -> str:
    for edit in edits:
        if text.count(edit["old"]) != 1:
            raise ValueError(f"the lesson has been changed, so restore its {edit['old']!r}")
        text = text.replace(edit["old"], edit["new"])
    return text


def _find(text: str, name: str) -> ast.FunctionDef:
    """A function, or a method such as "f.forward"."""
    node: ast.AST = ast.parse(text)
    for part in name.split("."):
        named = {getattr(child, "name", None): child for child in ast.iter_child_nodes(node)}
        if part not in named:
            raise ValueError(f"the lesson has been changed, so restore its {name}")
        node = named[part]
    assert isinstance(node, ast.FunctionDef)
    return node


def _empty(text: str, name: str) -> str:
    """Keeps the function's first line, or all up to the end of its docstring."""
    function, lines = _find(text, name), text.splitlines(keepends=True)
    kept = function.body[0].end_lineno if ast.get_docstring(function) else function.lineno
    stub = " " * (function.col_offset + 4) + 'raise NotImplementedError("yours to write")\n'
    return "".join([*lines[:kept], stub, *lines[function.end_lineno :]])


# The commands


def show_list(as_json: bool) -> None:
    keys = ("name", "kind", "lesson", "difficulty", "summary")
    rows = [{key: getattr(one, key) for key in keys} for one in EXERCISES.values()]
    if as_json:
        print(json.dumps(rows))
        return
    for row in [{key: key for key in keys}, *rows]:
        print("{name:18}{kind:14}{lesson!s:8}{difficulty:12}{summary}".format(**row))


def start(name: str, folder: Path, solved: bool = False) -> Path:
    text, path = text_of(_look_up(name), solved), folder / f"{name}.py"
    if path.exists():
        raise ValueError(f"{path} exists already, and may hold your work, so take another folder")
    folder.mkdir(parents=True, exist_ok=True)
    with open(path, "x", encoding="utf-8") as file:
        file.write(text)
    print(f"Wrote {path}. The task is at its top.")
    return path


def check(path: Path) -> bool:
    """Prints what the file printed, and then the verdict."""
    exercise = _look_up(path.stem)  # the file's name says which exercise it is
    if exercise.kind == WORK:
        faults = marking.mark_formula(path)
    else:
        command = re.search(r"--nproc-per-node (\d+)", exercise.lesson_file().read_text("utf-8"))
        assert command
        faults = marking.mark_lesson(path, text_of(exercise, solved=True), ranks=int(command[1]))
    if not faults:
        print(f"\nRIGHT: {exercise.name} is solved.")
        return True
    print("\nNOT YET.", *faults, sep="\n\n")
    print(f"\nFor a hint: {COMMAND} hint {exercise.name}")
    return False


def _look_up(name: str) -> Exercise:
    if name not in EXERCISES:
        raise ValueError(f"there is no exercise {name}, so take a name that `list` gives")
    return EXERCISES[name]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("list").add_argument("--json", action="store_true")
    starting = commands.add_parser("start")
    starting.add_argument("name")
    starting.add_argument("folder", type=Path)
    starting.add_argument("--solution", action="store_true", help="write the answer too")
    commands.add_parser("check").add_argument("file", type=Path)
    commands.add_parser("hint").add_argument("name")
    args = parser.parse_args(argv)
    marking.preload_torch()
    try:
        if args.command == "list":
            show_list(args.json)
        elif args.command == "start":
            start(args.name, args.folder, args.solution)
        elif args.command == "hint":
            print(_look_up(args.name).hint.strip())
        elif not check(args.file):
            sys.exit(1)
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
