"""Each library file works alone, and the whole works as an installed package."""

import ast
import shutil
import subprocess
import sys
import textwrap
import zipfile

import pytest
from launch import ROOT, run, run_script

MODULES = {path.stem for path in ROOT.glob("*.py")}
PROGRAMS = {"train", "explain", "__main__", "test_parallel"}
LIBRARY = sorted(MODULES - PROGRAMS)


@pytest.mark.parametrize("name", LIBRARY)
def test_a_file_copied_alone_runs_the_example_in_its_docstring(tmp_path, name):
    tree = ast.parse((ROOT / f"{name}.py").read_text())
    imports = [a.name for n in ast.walk(tree) if isinstance(n, ast.Import) for a in n.names]
    imports += [node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    assert {one.split(".")[0] for one in imports} <= {
        "torch",
        "numpy",
        "tqdm",
        *sys.stdlib_module_names,
    }

    lines = ast.get_docstring(tree).splitlines()
    first = next(i for i, line in enumerate(lines) if line.startswith(("    import", "    from")))
    example = textwrap.dedent("\n".join(x for x in lines[first:] if x[:1] in ("", " ")))
    shutil.copy(ROOT / f"{name}.py", tmp_path)
    (tmp_path / "example.py").write_text(example)
    if name == "zero":  # one of them also has to get through a real interpreter's exit
        run("torchrun", "--nproc-per-node", 2, "example.py", cwd=tmp_path, env={"PYTHONPATH": ""})
    else:
        ranks = 2 if "process_group" in example else 1
        codes, out = run_script(ranks, tmp_path / "example.py", cwd=tmp_path)
        assert codes == [0] * ranks, out


def pip(*args):
    subprocess.run([sys.executable, "-m", "pip", "-q", *map(str, args)], check=True, timeout=300)


def test_the_wheel_has_every_module_but_no_test_and_trains(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    source.mkdir()
    for path in (
        *ROOT.glob("*.py"),
        *(ROOT / n for n in ("pyproject.toml", "README.md", "LICENSE")),
    ):
        shutil.copy(path, source)
    shutil.copytree(ROOT / "chores", source / "chores")
    pip("wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", tmp_path, source)
    (wheel,) = tmp_path.glob("*.whl")
    files = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    modules = MODULES - {"test_parallel"} | {f"chores/{p.stem}" for p in ROOT.glob("chores/*.py")}
    assert files == {f"shardbook/{name}.py" for name in modules}

    pip("install", "--no-deps", "--target", site, wheel)
    (tmp_path / "model.py").write_text("raise ImportError('this is the user\\'s own model.py')")
    options = {"cwd": tmp_path, "env": {"PYTHONPATH": str(site)}}
    short = ("--steps", 2, "--sample-tokens", 1)
    assert (
        "step 2" in run("torchrun", "--nproc-per-node", 2, "-m", "shardbook", *short, **options)[0]
    )

    plan = ("plan", "--params", 1e9, "--ranks", 2)
    git = "git init -q && git add . && git -c user.name=t -c user.email=t@example.com commit -qm t"
    shutil.rmtree(site)
    shutil.rmtree(source / "build")
    subprocess.run(git, shell=True, cwd=source, check=True)
    pip("install", "--no-deps", "--no-build-isolation", "--target", site, f"git+{source.as_uri()}")
    assert "ddp" in run("python", "-m", "shardbook", "explain", *plan, **options)[0]
    assert "step 2" in run("python", "-m", "shardbook", *short, **options)[0]
    run("python", "-c", f"from shardbook import {', '.join(LIBRARY)}", **options)
