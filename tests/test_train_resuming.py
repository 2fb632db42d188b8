"""train.py keeps its held-out data apart, and a resume loses neither its work nor its place."""

import re

import numpy as np
import pytest
from helpers import POINTER, flip, losses, main, metrics, reseal
from launch import launch

import checkpoint
import data
import train

NEWER_SETTINGS = ("sequences_seen", "sequences_in_epoch", "validation_data", "is_text")


def alone(argv):
    return launch(1, main, argv)[0]


def as_an_earlier_release_saved_it(path, without=(), **changes):
    settings = checkpoint.read_manifest(path)["settings"] | changes
    for name in (*NEWER_SETTINGS, *without):
        settings.pop(name, None)
    reseal(path, settings=settings)


def texts(folder, *names):
    folder.mkdir(exist_ok=True)
    for name in names:
        (folder / name).write_text(f"words of {name} " * 9)
    return folder


# Held-out data


def test_the_run_says_which_files_went_where(tmp_path):
    for name in ["val", *(f"train_{number}" for number in range(9))]:
        np.full(40, 1, np.uint16).tofile(tmp_path / f"{name}.bin")
    (tmp_path / "prepare.py").touch()
    out = alone(f"--steps 1 --data {tmp_path} --vocab-size 9")
    assert "9 files, 360 tokens" in out
    assert re.search(r"trains on train_0.bin, .*train_5.bin and 3 more\n", out)
    assert "validates on val.bin\n" in out and "leaves out prepare.py\n" in out


def test_a_resume_remembers_the_validation_data(tmp_path):
    texts(tmp_path, "a.txt", "b.txt", "c.txt")
    argv = f"--lr 0 --resume --out {tmp_path}/run --steps"
    alone(f"{argv} 1 --data {tmp_path}/a.txt --validation-data {tmp_path}/b.txt")
    assert f"validates on {tmp_path}/b.txt" in alone(f"{argv} 2")
    out = alone(f"{argv} 3 --validation-data {tmp_path}/c.txt")
    assert "validation data was" in out and "order" not in out
    first, second, third = (row["validation_loss"] for row in metrics(tmp_path / "run"))
    assert first == second != third


def test_an_earlier_run_on_a_folder_with_held_out_files_resumes(tmp_path):
    folder = texts(tmp_path / "text", "a.txt", "b.txt", "c.txt")
    alone(f"--steps 1 --data {folder} --out {tmp_path}/run")  # it takes all three as one corpus
    as_an_earlier_release_saved_it(tmp_path / "run" / "step-00000001")
    (folder / "b.txt").rename(folder / "b_test.txt")
    (folder / "c.txt").rename(folder / "val.txt")
    argv = f"--resume {tmp_path}/run --steps 2"
    for out in launch(2, main, argv)[0], alone(f"{argv} --data {folder}"):
        assert out.count("text is now split otherwise") == 1 and "step 2" in out, out

    (folder / "a.txt").write_text("other words " * 9)
    assert "is not the data that the checkpoint was trained on" in alone(argv)


# Losing no work


def test_a_checkpoint_that_does_not_record_its_data_asks_for_it(tmp_path):
    texts(tmp_path, "a.txt")
    for name, flag in [("own", f"--data {tmp_path}/a.txt"), ("built-in", "")]:
        alone(f"--steps 1 --keep 1 --out {tmp_path}/{name} {flag}")
        as_an_earlier_release_saved_it(tmp_path / name / "step-00000001", without=["data_path"])
    argv = f"--steps 2 --resume --out {tmp_path}"
    assert alone(f"{argv}/own").endswith("so give its --data\n")
    assert (tmp_path / "own" / "step-00000001").exists()
    for out in alone(f"{argv}/own --data {tmp_path}/a.txt"), alone(f"{argv}/built-in"):
        assert "step 2" in out and "data was" not in out


def test_a_finished_run_with_no_data_does_not_go_back_and_train(tmp_path):
    texts(tmp_path, "a.txt")
    alone(f"--steps 2 --save-every 1 --data {tmp_path}/a.txt --out {tmp_path}/run")
    (tmp_path / "a.txt").unlink()
    flip(tmp_path / "run" / "step-00000002" / "state.pt")
    out = alone(f"--resume --eval-batches 0 --out {tmp_path}/run --export {tmp_path}/a.pt")
    assert out.endswith("so give --data\n") and not (tmp_path / "a.pt").exists(), out


def test_a_resume_that_finds_nothing_replaces_no_export(tmp_path):
    argv = f"--steps 1 --export {tmp_path}/a.pt --out {tmp_path}"
    assert "exported" in alone(f"{argv}/run --resume --seed 1")
    good = (tmp_path / "a.pt").read_bytes()
    for _ in range(2):
        assert re.fullmatch(r"error: .*rnu has no checkpoint.*\n", alone(f"{argv}/rnu --resume"))
    assert (tmp_path / "a.pt").read_bytes() == good
    assert "exported" in alone(f"{argv}/other")  # a run that is meant to be new may replace it


def test_weights_that_are_lfs_pointers_are_named(tmp_path):
    alone(f"--steps 1 --out {tmp_path}")
    for file in (tmp_path / "a.pt", tmp_path / "step-00000001" / "state.pt"):
        file.write_bytes(POINTER)
    for argv in ("--init-from {}/a.pt", "--resume {}", "--resume {}/step-00000001"):
        assert ".pt is a Git LFS pointer" in alone(argv.format(tmp_path))


@pytest.mark.parametrize(
    ("argv", "advice"),
    [
        ("", "so start anew with a lower --lr"),
        ("--dtype bfloat16", "so start anew with a lower --lr or with --dtype float32"),
        (
            "--save-every 1 --keep 1",
            "ruined too, so start anew in another --out, with a lower --lr",
        ),
        ("--save-every 1", "ruined too, so --resume an earlier checkpoint, .* with a lower --lr"),
    ],
)
def test_a_run_that_has_diverged_gets_advice_that_works(tmp_path, argv, advice):
    argv = f"{argv} --resume --out {tmp_path}"
    if "--save-every" in argv:
        alone(f"{argv} --steps 1")
    assert re.search(f"non-finite since .*{advice}\n$", alone(f"{argv} --steps 20 --lr 1e30"))
    if "earlier" in advice:
        assert "non-finite" in alone(f"{argv} --lr 1e-3")
        assert "error" not in alone(
            f"{argv} --lr 1e-3 --steps 20 --resume {tmp_path}/step-00000001"
        )
        assert np.isfinite(losses(tmp_path)).all()


# Keeping the place in the data


def first_tokens_and_output(argv):
    """The first token of each sequence that a run trains on."""
    real, seen = train.Job.step, []

    def step(job, number, batch):
        seen.extend(batch["inputs"][:, 0].tolist())
        return real(job, number, batch)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(train.Job, "step", step)
        return seen, main(argv)


@pytest.mark.parametrize("is_earlier", [False, True])
def test_other_batch_sizes_go_on_through_the_same_epoch(tmp_path, is_earlier):
    np.save(file := tmp_path / "a.npy", np.arange(400))
    argv, seen = f"--data {file} --vocab-size 400 --resume --out {tmp_path}/run", []
    for steps, size in [(2, 4), (4, 7), (5, 1), (7, 12)]:
        command = f"{argv} --steps {steps} --batch-size {size}"
        tokens, out = launch(2, first_tokens_and_output, command)[0]
        seen += tokens
        assert "order" not in out
        if is_earlier and steps == 2:
            as_an_earlier_release_saved_it(tmp_path / "run" / "step-00000002")
    assert seen == data.load_corpus(file, 8, 400).batch(1, 47, seed=0)["inputs"][:, 0].tolist()
    assert sorted(seen) == list(range(0, 376, 8)) and metrics(tmp_path / "run")[-1]["epoch"] == 1


def test_another_length_keeps_the_share_of_the_epoch(tmp_path):
    alone(f"--steps 3 --out {tmp_path}")
    out = alone(f"--steps 4 --seq-len 32 --batch-size 1 --resume --out {tmp_path}")
    assert "the order of the data is new" in out
    epochs = [row["epoch"] for row in metrics(tmp_path)]  # every step has had 32 tokens
    assert epochs == pytest.approx([epochs[0] * step for step in (1, 2, 3, 4)], rel=1e-3)
