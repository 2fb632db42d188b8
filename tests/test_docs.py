"""The docs' commands run, and the flags, names, tests and files that they mention exist."""

import argparse
import contextlib
import functools
import importlib
import io
import os
import re
import runpy
import shlex
import shutil
import sys

import pytest
from helpers import parse
from launch import ROOT, launch, run, run_script
from torch.distributed.run import get_args_parser

import explain
import train
from chores import flags

PAGES = [ROOT / "README.md", ROOT / "tests" / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODULES = "|".join(path.stem for path in ROOT.glob("*.py"))
SHORT = ["--layers", "1", "--seq-len", "8", "--steps", "1", "--sample-tokens", "1"]


def name_of(page):
    return str(page.relative_to(ROOT)).removeprefix("docs/")


def commands(page):
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text().replace("\\\n", ""), re.S)
    lines = [line.rpartition("&& ")[2] for block in blocks for line in block.splitlines()]
    return [shlex.split(line, comments=True) for line in lines]


class Parsed(Exception):
    pass


def parse_only(script, argv):
    """Runs a script as far as the reading of its arguments."""

    def parse_and_stop(parser, *args, parse=argparse.ArgumentParser.parse_args):
        raise Parsed(parse(parser, *args))

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Parsed):
        patch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
        patch.setattr(flags.Parser, "parse_args", parse_and_stop)
        patch.setattr(sys, "argv", [script, *argv])
        patch.syspath_prepend((ROOT / script).parent)
        runpy.run_path(str(ROOT / script), run_name="__main__")


def call(folder, module, argv):
    os.chdir(folder)
    with contextlib.redirect_stdout(io.StringIO()) as out:
        {"train.py": train, "explain.py": explain}[module].main(argv)
    os.chdir(ROOT)
    return out.getvalue()


# test_use.py runs the commands of data.md, which need files and a tokenizer.
WITH_COMMANDS = [page for page in PAGES if commands(page) and page.name != "data.md"]


@pytest.mark.parametrize("page", WITH_COMMANDS, ids=name_of)
def test_the_commands_run(page, tmp_path):
    """Each runs on a tiny model. One that is slow, and has a test of its own, must still parse."""
    shutil.copy(ROOT / "LICENSE", tmp_path)  # the README trains on it
    for program, *words in commands(page):
        ranks = 1
        if program == "pytest":  # it exits with an error if it selects no test
            if words:  # with none, it is this very run
                run("python", "-m", "pytest", "--collect-only", *words)
            continue
        if program == "torchrun":
            args = get_args_parser().parse_args([re.sub(r"^\$\w+", "0", word) for word in words])
            ranks = int(args.nproc_per_node) if args.nnodes == "1:1" else 0
            words = [args.training_script, *args.training_script_args]
        script, *argv = words
        if re.match(r"lessons/\d", script):
            own_command = f"torchrun --nproc-per-node {ranks} {script}\n"  # test_lessons runs it
            assert own_command in (ROOT / script).read_text() and not argv
        elif script not in ("train.py", "explain.py"):
            launch(1, parse_only, script, argv)
        elif ranks == 0:  # several machines
            parse(argv)
        elif script == "explain.py" and explain.parse(argv).command == "compare":
            continue  # it has parsed, and test_explain.py runs it
        elif "dry-run" in argv:  # it makes its own process group
            assert "total" in run_script(1, ROOT / script, *argv, *SHORT)[1]
        else:
            assert launch(ranks, call, tmp_path, script, argv + SHORT * ("plan" not in argv))[0]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_what_a_page_names_exists(page):
    text = page.read_text()
    sources = [ROOT / "explain.py", *(ROOT / "scripts").glob("*.py")]
    known = set(re.findall(r'"(--[\w-]+)"', "".join(path.read_text() for path in sources)))
    known |= {"--nodes", "--ntasks-per-node", "--gpus-per-node", "--cpus-per-task"}  # Slurm's
    known.add("--signal")
    known.add("--shutdown-timeout")  # torchrun's, after 2.11
    flags.add_flags(parser := flags.Parser())
    known |= {*parser._option_string_actions, *get_args_parser()._option_string_actions}
    assert set(re.findall(r"(?<![\w-])--[a-z][\w-]*", text)) <= known

    for module, path in re.findall(rf"`({MODULES})\.(?!py\b)([\w.]+)", text):
        functools.reduce(getattr, path.split("."), importlib.import_module(module))
    tests = "".join(
        path.read_text() for path in [*ROOT.glob("test_*.py"), *ROOT.glob("tests/*.py")]
    )
    for name in re.findall(r"`(test_\w+)`", text):
        assert f"def {name}(" in tests
    for link in re.findall(r"\]\((?!https:)([^)#]+)", text):
        assert (page.parent / link).exists(), link
    for name in re.findall(r"(?<!homework/)\b(?:chores/|scripts/|lessons/|tests/)?\w+\.py\b", text):
        is_on_the_page = f"```python\n# {name}\n" in text
        folders = (ROOT, ROOT / "lessons", ROOT / "scripts", page.parent)
        assert is_on_the_page or any((folder / name).exists() for folder in folders), name


def test_each_of_the_readmes_five_topics_has_a_command_that_runs(tmp_path):
    rows = re.findall(r"^\| \*\*(?!\d).*\| `(.+?)`[^|]*\|$", PAGES[0].read_text(), re.M)
    assert len(rows) == 5
    for script, *argv in map(str.split, rows):
        if script.startswith("lessons/"):  # test_lessons runs it
            assert f"torchrun --nproc-per-node 4 {script}\n" in (ROOT / script).read_text()
        else:
            assert launch(4, call, tmp_path, script, argv + SHORT)[0]


def test_every_picture_is_on_a_page_and_can_be_drawn_again():
    shown = set(re.findall(r"(\w+)\.svg\)", "".join(page.read_text() for page in PAGES)))
    assert shown == {path.stem for path in ROOT.glob("docs/*.svg")}
    assert shown <= set(re.findall(r"def (\w+)\(\)", (ROOT / "scripts/figures.py").read_text()))


def test_the_excerpts_of_traces_are_real_output(tmp_path):
    page = (ROOT / "docs" / "reading-path.md").read_text()
    pattern = r"```sh\ntorchrun --nproc-per-node (\d) explain.py (.*)\n```\n\n```text\n([^`]*)```"
    excerpts = re.findall(pattern, page)
    assert len(excerpts) == page.count("```text") == 4
    for ranks, argv, excerpt in excerpts:
        out = launch(int(ranks), call, tmp_path, "explain.py", argv.split())[0]
        stretches = re.sub(r" +<- .*", "", excerpt).split("...\n")
        assert re.search(".*".join(map(re.escape, stretches)), out, re.S), out


def test_the_readme_gives_the_true_size_of_each_file():
    tree = re.search(r"```text\n(\. .*?)```", PAGES[0].read_text(), re.S)[1]
    assert set(re.findall(r"\w+\.py", tree)) == {path.name for path in ROOT.glob("[!_]*.py")}
    for name, size in re.findall(r"── (\S+)[ *]+(\d+)", tree):
        files = ROOT.glob("lessons/[0-9]*.py" if name == "lessons/" else name)
        lines = sum(file.read_text().count("\n") for file in files)
        assert lines == pytest.approx(int(size), rel=0.05), name


def test_each_lesson_that_is_named_exists_and_each_link_names_the_right_one():
    lessons = sorted((ROOT / "lessons").glob("[0-9]*.py"))
    for number, path in enumerate(lessons, start=1):
        assert path.name.startswith(f"{number:02}_")
        assert path.read_text().startswith(f'"""Lesson {number}. ')
    for page in ("README.md", "docs/reading-path.md"):  # each has them all, in order
        listed = re.findall(
            r"(?:\[\d+ |### \d+\. \[).*?lessons/(\w+\.py)", (ROOT / page).read_text()
        )
        assert listed == [path.name for path in lessons]

    code = [
        path for top in ("chores", "lessons", "scripts") for path in ROOT.glob(f"{top}/**/*.py")
    ]
    for path in [*PAGES, *ROOT.glob("*.py"), *code, ROOT / "lessons/exercises/exercises.toml"]:
        text = re.sub(r"\n *(# )?", " ", path.read_text())
        for numbers in re.findall(r"\b[Ll]essons? (?:= )?(\d+(?:(?:,| and| to) \d+)*)", text):
            assert all(1 <= int(n) <= len(lessons) for n in re.findall(r"\d+", numbers)), path
        for name in re.findall(r"lessons/(\d\w+\.py)", text):
            assert (ROOT / "lessons" / name).exists(), (path, name)
        link = r"(?:### (\d+)\. \[|\[(?:[Ll]esson )?(\d+))[^\]]*\]\([./]*lessons/(\d+)"
        for in_heading, in_link, in_name in re.findall(link, text):
            assert int(in_heading or in_link) == int(in_name), path
