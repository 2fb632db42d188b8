import codecs
import gzip
import json
import os
import random
import resource
import tracemalloc

import numpy as np
import pytest
import torch
from helpers import POINTER

import data
from data import DataError, load_corpus

TEXT = "".join(f"línea {n}: 文字 and words\n" for n in range(60))


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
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


def write_tokens(path, tokens, form):
    """In one of four forms. Returns the file, whose suffix says which."""
    if form == 0:
        return write(path.with_suffix(".npy"), tokens.astype(np.int32))
    start, dtype = [
        (b"", "<u8"),
        (header(20240520, 1, len(tokens)), "<u2"),
        (header(20240801, 7, len(tokens)), "<u4"),
    ][form - 1]
    return write(path.with_suffix(".bin"), start + tokens.astype(dtype).tobytes())


@pytest.mark.parametrize("files", [1, 5])
def test_each_epoch_has_every_token_once_and_validation_is_held_out(tmp_path, files):
    generator = random.Random(0)
    for case in range(40):
        seq_len, size = generator.randint(1, 9), generator.randint(1, 7)
        count = 2 * seq_len + 2 + generator.choice([0, 1, 30, 300])
        cuts = sorted(generator.choices(range(count + 1), k=files - 1))  # a file may be empty
        for index, part in enumerate(np.split(np.arange(1, count + 1), cuts)):
            path = write_tokens(tmp_path / str(case) / str(index), part, generator.randrange(4))
        corpus = load_corpus(path if files == 1 else path.parent, seq_len, count + 1)
        assert everything(corpus).tolist() == list(range(1, count + 1))

        end = len(corpus.train)
        assert end > min(0.95 * count, count - seq_len - 1) - seq_len
        batches = [corpus.batch(step, size, seed=case) for step in range(1, 3 * end)]
        inputs, labels = (torch.cat([one[key] for one in batches]) for key in ("inputs", "labels"))
        assert torch.equal(inputs + 1, labels)
        for epoch in labels.flatten().split(end - 1)[:2]:  # a step may span two of them
            assert sorted(epoch.tolist()) == list(range(2, end + 1))
        assert corpus.batch(1, 400, 0, validation=True)["inputs"].min() == end + 1


def test_each_epoch_is_well_shuffled_in_an_order_of_its_own(tmp_path):
    corpus = load_corpus(write(tmp_path / "a.npy", np.arange(5000)), 1, 5000)
    count = len(corpus.train) - 1
    first, second = (corpus.batch(step, count, 0)["inputs"].flatten().numpy() for step in (1, 2))
    series = [np.arange(count), first, second, np.roll(first, 1)]
    assert abs(np.corrcoef(series) - np.eye(4)).max() < 0.05
    assert len(set(np.diff(first) % count)) > 0.6 * count  # 1 - 1/e of them, and so no fixed stride


def test_a_batch_of_a_trillion_tokens_takes_no_memory():
    tokens = np.broadcast_to(np.uint8(7), 10**12)
    corpus = data.Corpus("", tokens, tokens, 8, 256, False, "")
    tracemalloc.start()
    batch = corpus.batch(10**10, 64, 0)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert batch["labels"].eq(7).all() and peak < 100_000


def test_a_folder_may_have_more_token_files_than_can_be_open(tmp_path):
    tokens = np.random.default_rng(0).integers(50257, size=30_000)
    for index, part in enumerate(np.split(tokens, 3000)):
        write_tokens(tmp_path / "shards" / f"{index:06}", part, form=2)
    write(tmp_path / "shards" / "README.md", b"About these files")
    joined = load_corpus(write_tokens(tmp_path / "joined", tokens, form=2), 64, 50257)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        corpus = load_corpus(tmp_path / "shards", 64, 50257)
        torch.testing.assert_close(corpus.batch(1, 500, 0), joined.batch(1, 500, 0))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert (corpus.files, corpus.fingerprint) == (3000, joined.fingerprint)
    assert isinstance(joined.train, np.memmap)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        *(
            (name, b"words", "is among token files, and may be data")
            for name in ("b.txt", "b.json", "b.bin.gz", "a.npz", "b.pkl", "b.parquet")
        ),
        ("b.npy", np.arange(90), "has the 64-bit token 89, outside"),
        ("b.bin", np.array([20240520, 1, 9, *[0] * 254], "<i4").tobytes(), "has 1,028 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_among_token_files_is_named(tmp_path, name, content, cause):
    write(tmp_path / "a.npy", np.arange(50))
    write(tmp_path / name, content)
    with pytest.raises(DataError, match=f"{name} {cause}"):
        load_corpus(tmp_path, 8, 50)


def test_the_fingerprint_looks_into_every_file(tmp_path, monkeypatch):
    monkeypatch.setattr(data, "MAX_SCANNED_TOKENS", 10)
    write(tmp_path / "a.npy", np.arange(50))
    fingerprints = {
        load_corpus(write(tmp_path / "b.npy", np.full(50, token)).parent, 8, 50).fingerprint
        for token in (1, 2)
    }
    assert len(fingerprints) == 2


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
        ("a.txt", TEXT.encode("utf-32"), "has NUL bytes, .* save it as UTF-8"),
        ("a.txt", TEXT.encode("utf-16")[:-1], "not in the encoding UTF-16"),
        ("a.txt", b"", "is empty"),
        ("a.txt", codecs.BOM_UTF8, "is empty"),
        ("a.txt", b"brief", "too short"),
        ("a.png", b"\x89PNG\r\n\x1a\n" + bytes(50), "not in the encoding UTF-8"),
        ("a.json", b'\n[{"text": "a"},\n{"text": "cut', "not a JSON array .*line 3"),
        ("a.json", b'[{"text": "a"}]\n[{"text": "b"}]', "not a JSON array .Extra data"),
        ("a.json", b'["a", "b"]', "is not a JSON object"),
        ("a.json", b"[]", "is empty"),
        ("a.json.gz", gzip.compress(b' [{"instruction": "Hi"}]'), "its keys are"),
        *((name, POINTER, "Git LFS pointer") for name in ("a.txt", "a.jsonl.gz", "a.bin", "a.npy")),
        ("a.json", b'{"content": "a"}\n{"content": "b"}', "its keys are"),
        ("a.json", json.dumps({"data": [{"text": TEXT}]}).encode(), "its keys are"),
        ("a.JSON", json.dumps({"data": [{"text": TEXT}]}, indent=1).encode(), "line of its own"),
        ("a.json", (2 * json.dumps({"text": TEXT}, indent=1)).encode(), "line of its own"),
        ("a.gz", gzip.compress(TEXT.encode())[:-9], "damaged gzip"),
        ("a.bin.gz", gzip.compress(bytes(200)), "NUL bytes"),
        ("a.txt", b"." * 2**21 + b"\xe9.", "see byte 2097152"),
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


def everything(corpus):
    return np.concatenate([corpus.train, corpus.validation])


def header(magic, version, count):
    return np.array([magic, version, count, *[0] * 253], "<i4").tobytes()


@pytest.mark.parametrize("vocab_size", [4, 65, 256, 50257, 2**16, 128256, 2**20])
def test_every_form_of_bin_gives_its_tokens(tmp_path, vocab_size):
    tokens = np.random.default_rng(0).integers(vocab_size, size=4001)
    forms = [(b"", "<u4"), (b"", "<i8"), (header(20240801, 7, 4001), "<u4")]
    if vocab_size <= 2**16:
        forms += [(b"", "<u2"), (header(20240520, 1, 4001), "<u2")]
    for index, (start, dtype) in enumerate(forms):
        path = write(tmp_path / f"{index}.bin", start + tokens.astype(dtype).tobytes())
        for declared in (vocab_size, vocab_size * (1 if vocab_size == 2**16 else 2)):
            assert np.array_equal(everything(load_corpus(path, 8, declared)), tokens), dtype


def test_padded_rows_and_records_are_still_16_bit_tokens(tmp_path):
    records = np.random.default_rng(0).integers([2, 50000, 300, 5], size=(500, 4))
    for index, tokens in enumerate([records, np.pad(records, [(0, 0), (0, 124)])]):
        path = write(tmp_path / f"{index}.bin", tokens.astype("<u2").tobytes())
        assert np.array_equal(everything(load_corpus(path, 8, 50257)), tokens.flatten())


@pytest.mark.parametrize(
    ("low", "high", "vocab_size"),
    [(12_000, 20_191, 50257), (0, 2**16, 2**16 + 1), (0x2020, 0x2080, 9000)],
)
def test_tokens_that_resemble_floats_or_text_are_still_tokens(tmp_path, low, high, vocab_size):
    tokens = np.random.default_rng(0).integers(low, high, size=4000).astype("<u2")
    path = write(tmp_path / "a.bin", tokens.tobytes())
    assert np.array_equal(everything(load_corpus(path, 8, vocab_size)), tokens)


def test_two_joined_npy_files_are_refused(tmp_path):
    one = write(tmp_path / "a.npy", np.arange(50)).read_bytes()
    with pytest.raises(DataError, match=rf"both\.npy has {len(one)} bytes after its array"):
        load_corpus(write(tmp_path / "both.npy", one + one), 8, 50)


WIDE = np.random.default_rng(0).integers(128256, size=4000)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (WIDE.astype("<u4").tobytes(), "32-bit token .* outside a vocabulary"),
        (WIDE.astype("<u2").tobytes(), "16-bit token .* outside a vocabulary"),  # cut short
        ((WIDE % 1000).astype("<u4").tobytes()[:-2], "a part of a token"),
        ((WIDE % 1000).astype(">u4").tobytes(), "outside a vocabulary"),
        ((WIDE / 1000).astype("<f4").tobytes(), "outside a vocabulary"),
        ((WIDE % 1000 - 100).astype("<i4").tobytes(), "outside a vocabulary"),
        (header(20240520, 1, 4000) + bytes(7000), "header counts"),
    ],
    ids=range(7),
)
def test_other_binary_content_is_refused(tmp_path, content, cause):
    with pytest.raises(DataError, match=rf"a\.bin.*{cause}"):
        load_corpus(write(tmp_path / "a.bin", content), 8, 50257)


@pytest.mark.parametrize(
    "name", ["a.jsonl", "a.JSONL.gz", "a.json.gz", "a.ndjson", "a.jl", "a.txt.gz"]
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_jsonl_and_gzip_give_the_text(tmp_path, name, encoding):
    texts = ["línea\n😀", "", "a\u2028b", "the end"]
    rows = [json.dumps({"id": 1, "text": text}, ensure_ascii=False) for text in texts]
    raw = ("\n".join(texts) if ".txt" in name else "\r\n\r\n".join(["", *rows])).encode(encoding)
    path = write(tmp_path / name, gzip.compress(raw) if name.endswith(".gz") else raw)
    assert everything(load_corpus(path, 2)).tobytes() == "\n".join(texts).encode()


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ('{"text": "cut', "is not a JSON object .Unterminated string"),
        ('["text"]', "is not a JSON object"),
        ('{"content": "x"}', "its keys are .'content'"),
        ('{"text": null}', "no string"),
        (r'{"text": "\ud83d"}', "surrogate"),
    ],
)
def test_a_bad_row_is_named_by_its_line(tmp_path, row, cause):
    with pytest.raises(DataError, match=rf"line 3 of .*a\.jsonl .*{cause}"):
        load_corpus(write(tmp_path / "a.jsonl", f'{{"text": "ok"}}\n\n{row}\n'.encode()), 2)


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_json_array_gives_the_text(tmp_path, indent, encoding):
    texts = ["línea\n😀", "", "the end"]
    array = json.dumps([{"text": text} for text in texts], indent=indent, ensure_ascii=False)
    path = write(tmp_path / "a.json", f"\r\n {array}\n".encode(encoding))
    assert everything(load_corpus(path, 2)).tobytes() == "\n".join(texts).encode()


def test_a_folder_gives_each_regular_file_once(tmp_path):
    write(tmp_path / "a.txt", b"first")
    write(tmp_path / "b" / "c.cfg", b'{"not": "rows"}')
    for name in ("Thumbs.db", "desktop.ini", "__MACOSX/a.txt", "$RECYCLE.BIN/x"):
        write(tmp_path / name, b"\xff\0")
    os.link(tmp_path / "a.txt", tmp_path / "hard.txt")
    os.mkfifo(tmp_path / "pipe")
    for name, target in [("soft.txt", "a.txt"), ("b/loop", ".."), ("c", "b"), ("broken", "none")]:
        (tmp_path / name).symlink_to(target)
    corpus = load_corpus(tmp_path, 2)
    assert (everything(corpus).tobytes(), corpus.files) == (b'first\n{"not": "rows"}', 2)


def test_reading_text_takes_less_than_twice_its_size(tmp_path):
    path = write(tmp_path / "a.txt", "😀".encode() + b"some words\r\n" * 2**22)
    tracemalloc.start()
    load_corpus(path, 8)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1.5 * path.stat().st_size


def test_other_bad_requests(tmp_path):
    with pytest.raises(DataError, match="No such file"):
        load_corpus(tmp_path / "absent.txt", 8)
    with pytest.raises(DataError, match="vocabulary size"):
        load_corpus(write(tmp_path / "a.bin", bytes(100)), 8)
    with pytest.raises(DataError, match="vocabulary size"):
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


def test_a_batch_follows_the_sequences_seen_whatever_their_batches_were():
    corpus = load_corpus(None, 8)
    expected = corpus.batch(1, 12, seed=0)["inputs"][5:]
    assert torch.equal(corpus.batch_after(5, 7, seed=0)["inputs"], expected)


# Which files go where

ROLES = {
    "training": ["a_train_01", "interval", "latest", "tests/valley", "évalué"],
    "validation": ["Valid/a", "c4-validation.00000", "fineweb_val_000000", "myValSet", "val2"],
    "unused": ["b/TEST/a", "val/test", "wiki.test"],
}


def kinds_in(tokens):
    """Each file below repeats one token, and text has a newline between its files."""
    return set(np.array(tokens).tolist()) - {ord("\n")}


def filled(path, token):
    return write(path, np.full(40, token) if path.suffix == ".npy" else bytes([token]) * 40)


@pytest.mark.parametrize("suffix", [".txt", ".npy"])
def test_a_folders_held_out_files_are_never_trained_on(tmp_path, suffix):
    folder = tmp_path / "test"  # only the names below the folder count
    for token, names in zip(b"TVU", ROLES.values(), strict=True):
        for name in names:
            filled(folder / f"{name}{suffix}", token)
    corpus = load_corpus(folder, 8, 256)
    for role, names in ROLES.items():
        assert getattr(corpus.sources, role) == [folder / f"{name}{suffix}" for name in names]
    assert (kinds_in(corpus.train), kinds_in(corpus.validation)) == ({*b"T"}, {*b"V"})
    assert len(corpus.train) == len(corpus.validation) >= 200  # so no 5% was taken too
    assert kinds_in(load_corpus(folder, 8, 256, split_by_name=False).train) == {*b"TVU"}

    # A named set takes the place of the folder's own, and is not trained on if it lies inside.
    def kinds_with(validation):
        corpus = load_corpus(folder, 8, 256, validation=validation)
        return kinds_in(corpus.train), kinds_in(corpus.validation)

    outside = filled(tmp_path / "elsewhere" / f"dev{suffix}", ord("D"))
    assert kinds_with(outside) == kinds_with(outside.parent) == ({*b"T"}, {*b"D"})
    assert kinds_with(filled(folder / f"dev{suffix}", ord("D"))) == ({*b"T"}, {*b"D"})


def test_with_a_test_set_alone_the_end_of_the_rest_validates(tmp_path):
    write(tmp_path / "a.txt", TEXT.encode())
    write(tmp_path / "test.txt", b"\xff is never read")
    assert everything(load_corpus(tmp_path, 8)).tobytes() == TEXT.encode()


@pytest.mark.parametrize(
    ("real", "link", "target"),
    [
        ("b/b.txt", "val.txt", "b/b.txt"),
        ("b/b.txt", "val", "b"),
        ("val/b.txt", "b.txt", "val/b.txt"),
        ("val/b.txt", "b", "val"),
    ],
)
def test_a_link_does_not_bring_a_held_out_file_back(tmp_path, real, link, target):
    filled(tmp_path / "a.txt", ord("T"))
    filled(tmp_path / real, ord("V"))
    (tmp_path / link).symlink_to(target)
    corpus = load_corpus(tmp_path, 8)
    assert (corpus.train.tobytes(), corpus.validation.tobytes()) == (b"T" * 40, b"V" * 40)


def test_a_split_that_cannot_work_says_why(tmp_path):
    text, tokens = filled(tmp_path / "a" / "val.txt", 65), filled(tmp_path / "b.npy", 65)
    (tmp_path / "empty").mkdir()
    for path, validation, cause in [
        (text.parent, None, "a has nothing to train on .*val.txt"),
        (text, text, "nothing to train on"),
        (text, tokens, "is text, so validate on text"),
        (tokens, text, "is tokens, so validate on tokens"),
        (text, tmp_path / "empty", "validation data .* is empty"),
        (text, write(tmp_path / "short.txt", b"brief"), "validation data .*short.* too short"),
        (text, tmp_path / "absent.txt", "cannot read .*absent.txt"),
    ]:
        with pytest.raises(DataError, match=cause):
            load_corpus(path, 8, 256, validation=validation)
    assert kinds_in(load_corpus(text, 8).train) == {65}  # a file that is named is trained on


@pytest.mark.parametrize(
    "beside",
    [
        ["input.txt", "meta.pkl", "prepare.py", "readme.md"],  # nanoGPT's
        ["gpt2-merges.txt", "gpt2-vocab.json", "train.idx", "train.jsonl", "val.idx"],  # Megatron's
    ],
)
def test_what_lies_beside_token_files_is_skipped(tmp_path, beside):
    for name, token in [("train.bin", 1), ("val.bin", 2)]:
        np.full(40, token, np.uint16).tofile(tmp_path / name)
    files = [write(tmp_path / name, b"\xff") for name in beside]
    corpus = load_corpus(tmp_path, 8, 65)
    assert (corpus.train.tolist(), corpus.validation.tolist()) == ([1] * 40, [2] * 40)
    assert corpus.sources.unused == files
