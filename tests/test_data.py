import codecs
import random

import numpy as np
import pytest
import torch

import data
from data import DataError, load_corpus

TEXT = "".join(f"línea {n}: 文字 and words\n" for n in range(60))


def write(path, content):
    path.parent.mkdir(exist_ok=True)
    np.save(path, content) if isinstance(content, np.ndarray) else path.write_bytes(content)
    return path


def test_a_batch_depends_on_the_seed_and_step_alone():
    first, second = load_corpus(None, 16), load_corpus(None, 16)
    second.batch(1, 4, seed=0)
    batch = first.batch(2, 4, seed=0)
    torch.testing.assert_close(second.batch(2, 4, seed=0), batch)
    assert torch.equal(batch["inputs"][:, 1:], batch["labels"][:, :-1])
    assert not torch.equal(batch["inputs"], first.batch(3, 4, seed=0)["inputs"])
    assert not torch.equal(batch["inputs"], first.batch(2, 4, seed=1)["inputs"])


@pytest.mark.parametrize("suffix", [".npy", ".bin"])
def test_windows_are_contiguous_and_validation_is_held_out(tmp_path, suffix):
    generator = random.Random(0)
    for case in range(20):
        seq_len = generator.randint(1, 9)
        count = 2 * seq_len + 2 + generator.choice([0, 1, 300])
        tokens = np.arange(count, dtype=np.uint16)
        content = tokens if suffix == ".npy" else tokens.tobytes()
        corpus = load_corpus(write(tmp_path / f"{case}{suffix}", content), seq_len, count)
        assert isinstance(corpus.train, np.memmap)
        train, held = (corpus.batch(1, 5000, 0, validation=v) for v in (False, True))
        assert torch.equal(train["inputs"] + 1, train["labels"])
        assert (train["inputs"].min(), held["labels"].max()) == (0, count - 1)
        assert train["labels"].max() + 1 == held["inputs"].min()


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
    ],
)
def test_other_spellings_of_a_text_give_the_same_batches(tmp_path, newline, mark, encoding):
    clean = load_corpus(write(tmp_path / "clean.txt", TEXT.encode()), 8)
    raw = mark + TEXT.replace("\n", newline).encode(encoding)
    other = load_corpus(write(tmp_path / "other.txt", raw), 8)
    torch.testing.assert_close(other.batch(1, 8, 0), clean.batch(1, 8, 0))
    assert other.fingerprint == clean.fingerprint


def test_a_folder_is_its_visible_files_in_order(tmp_path):
    files = {"b/c.md": b"third", "a.txt": b"first", "b/a": b"second", "e": b"", ".junk": b"\xff"}
    for name, content in files.items():
        write(tmp_path / name, content)
    corpus = load_corpus(tmp_path, 2)
    assert corpus.train.tobytes() + corpus.validation.tobytes() == b"first\nsecond\nthird"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", "café ".encode("latin-1") * 20, "not in the encoding UTF-8"),
        ("a.txt", "plain words ".encode("utf-16-le") * 20, "NUL bytes"),
        ("a.txt", TEXT.encode("utf-32"), "UTF-32"),
        ("a.txt", TEXT.encode("utf-16")[:-1], "not in the encoding UTF-16"),
        ("a.txt", b"", "is empty"),
        ("a.txt", codecs.BOM_UTF8, "is empty"),
        ("a.txt", b"brief", "too short"),
        ("a.bin", b"", "is empty"),
        ("a.bin", bytes(101), "odd number"),
        ("a.npy", b"not an array", "not a whole .npy"),
        ("a.npy", np.zeros(50), "float64"),
        ("a.npy", np.zeros((50, 2), int), "shape"),
        ("a.npy", np.arange(301), "token 300, outside"),
        ("a.npy", np.arange(-1, 50), "token -1, outside"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_named_with_the_cause(tmp_path, name, content, cause):
    with pytest.raises(DataError, match=f"{name}.*{cause}"):
        load_corpus(write(tmp_path / name, content), 8, vocab_size=300)


def test_other_bad_requests(tmp_path):
    with pytest.raises(DataError, match="No such file"):
        load_corpus(tmp_path / "absent.txt", 8)
    with pytest.raises(DataError, match="vocabulary size"):
        load_corpus(write(tmp_path / "a.bin", bytes(100)), 8)
    with pytest.raises(DataError, match="token file in a folder"):
        load_corpus(tmp_path, 8)
    with open(tmp_path / "huge.txt", "wb") as file:
        file.truncate(2**30 + 1)
    with pytest.raises(DataError, match="over the limit"):
        load_corpus(tmp_path / "huge.txt", 8)


def test_tokens_beyond_the_first_scan_are_checked_when_drawn(tmp_path, monkeypatch):
    monkeypatch.setattr(data, "MAX_SCANNED_TOKENS", 10)
    corpus = load_corpus(write(tmp_path / "a.npy", np.arange(100)), 8, vocab_size=50)
    with pytest.raises(DataError, match="outside a vocabulary of 50"):
        corpus.batch(1, 64, 0)
