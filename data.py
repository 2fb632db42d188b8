"""Text or token files, turned into batches that are the same on any number of ranks.

This file assumes no lesson. All the data is one long row of tokens, which we cut into sequences. An
epoch takes every sequence once, in a new random order, and a batch is the next few of them.

That order depends only on the seed and the epoch. So there is no sampler whose state a checkpoint
must save: the number of sequences seen so far tells us where to go on. It also means that every
rank can make the same "global batch", which is all ranks' sequences for one step. Each rank then
keeps its own rows of it, as accumulate.py's `split_batch` does.

Some tokens are held out from training, to validate on. They are a folder's validation files, such
as val.bin, or else the last 5% of the data.

    from data import load_corpus

    corpus = load_corpus(None, seq_len=64)  # or text, JSONL, .npy, .bin, or a folder
    batch = corpus.batch(step=1, size=8, seed=0)
    assert batch["inputs"].shape == batch["labels"].shape == (8, 64)
"""

import gzip
import io
import json
import math
import re
import zlib
from bisect import bisect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from hashlib import blake2b
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch

__all__ = ["Corpus", "DataError", "load_corpus"]

MAX_TEXT_BYTES = 2**30  # every rank holds all the text in memory. Token files stay on the disk.
# At the start, we check that this many tokens are in the vocabulary. To check them all could take
# hours, so any others are checked only when a batch has them.
MAX_SCANNED_TOKENS = 2**28
VALIDATION_SHARE = 0.05  # held out from the end, if there are no validation files
TOKEN_SUFFIXES = (".npy", ".bin")


class DataError(ValueError):
    """The data can't be trained on. The message names the file and the cause."""


@dataclass(frozen=True)
class Sources:
    """Which files went where."""

    training: Sequence[Path] = ()
    validation: Sequence[Path] = ()
    unused: Sequence[Path] = ()  # such as a test set, or the script that made the tokens


@dataclass(frozen=True)
class Corpus:
    name: str
    train: "np.ndarray | _Shards"
    validation: "np.ndarray | _Shards"
    seq_len: int
    vocab_size: int
    is_text: bool  # the tokens are the bytes of UTF-8 text
    fingerprint: str  # a checksum of the tokens, by which a resumed run can tell if they changed
    files: int = 1  # how many training files were read
    validation_fingerprint: str | None = None  # None if there are no validation files
    sources: Sources = Sources()

    @property
    def sequences_in_epoch(self) -> int:
        return (len(self.train) - 1) // self.seq_len

    def batch(
        self, step: int, size: int, seed: int, *, validation: bool = False
    ) -> dict[str, torch.Tensor]:
        """The batch of a step, if every step before it had the same size. Steps count from 1."""
        return self.batch_after((step - 1) * size, size, seed, validation=validation)

    def batch_after(
        self, seen: int, size: int, seed: int, *, validation: bool = False
    ) -> dict[str, torch.Tensor]:
        """The global batch that follows the first `seen` sequences.

        It has [size, seq_len] inputs, and as labels each input's next token. So a sequence needs
        a window of seq_len + 1 tokens, and two neighbouring windows share one. With seq_len 3:

            tokens      a b c d e f g
            window 0    a b c d            inputs a b c, labels b c d
            window 1          d e f g      inputs d e f, labels e f g
        """
        tokens = self.validation if validation else self.train
        count = (len(tokens) - 1) // self.seq_len  # the windows in an epoch
        windows = []
        for position in range(seen, seen + size):
            epoch, index = divmod(position, count)
            start = self.seq_len * _shuffled(index, count, key=f"{seed} {epoch}")
            windows.append(np.array(tokens[start : start + self.seq_len + 1]))
        _check_vocabulary(self.name, np.array(windows), self.vocab_size)
        rows = torch.from_numpy(np.array(windows, np.int64))
        return {"inputs": rows[:, :-1].clone(), "labels": rows[:, 1:].clone()}


def _shuffled(index: int, count: int, key: str) -> int:
    """Item `index` of a random permutation of range(count), which `key` chooses.

    A large corpus has billions of windows, and a list of them would take gigabytes on every rank.
    So we compute just the one item, with a Feistel network. Think of the numbers as the cells of a
    square. In each round, we slide every row along by a random amount, wrapping round at its end,
    and then transpose the square. Neither move ever puts two cells in one place.

    The square has a few more cells than `count`, so a number may land on a spare cell. We then
    shuffle it again, until it lands on a real one. It must in the end, because repeating a
    permutation leads back to where it began. And no other number can get that same result, because
    every cell is reached from exactly one cell.
    """
    side = math.isqrt(count) + 1
    row, column = divmod(index, side)
    for number in range(4):
        slide = int.from_bytes(blake2b(f"{key} {number} {row}".encode()).digest())
        row, column = (column + slide) % side, row
    index = row * side + column
    if index >= count:  # a spare cell
        return _shuffled(index, count, key)
    return index


def load_corpus(
    path: str | Path | None,
    seq_len: int,
    vocab_size: int | None = None,
    *,
    validation: str | Path | None = None,
    split_by_name: bool = True,
    skip: Iterable[str | Path] = (),
    end_of_row: str = "",
) -> Corpus:
    """Opens a file of text or tokens, a folder of either or, for None, Python's own help text.

    Text is read as bytes, so its vocabulary is 256. It may be gzipped. Of JSON records, we read
    each one's "text", followed by `end_of_row`. Tokens need `vocab_size`.

    In a folder, a file with the word val, valid or validation in its name or its subfolder's is for
    validation, and a file with the word test is not used. `split_by_name=False` trains on those
    files too. `validation` names a file or a folder to validate on instead. `skip` names what to
    leave out of a folder, such as the run's own output.
    """
    if "" in (path, validation):
        raise DataError("the path of the data is empty")
    name = "the built-in text" if path is None else str(path)
    with _as_data_errors(name):
        sources = _find_sources(path, validation, split_by_name, skip)
    is_text = not any(map(holds_tokens, sources.training))
    _check_same_kind(sources.validation, is_text)
    if vocab_size is None and not is_text:
        raise DataError(f"{name} holds tokens, so give their vocabulary size (--vocab-size)")
    vocab_size = vocab_size or 256

    if path is None:
        tokens, fingerprint = _text_as_tokens(name, BUILT_IN.encode(), vocab_size)
    else:
        tokens, fingerprint = read_files(name, sources.training, vocab_size, end_of_row)

    window = seq_len + 1  # the inputs, and one more token for the last label
    if sources.validation:
        label = f"the validation data ({validation or sources.validation[0]})"
        held_out, val_fingerprint = read_files(label, sources.validation, vocab_size, end_of_row)
        _check_length(name, tokens, window, seq_len)
        _check_length(label, held_out, window, seq_len)
    else:
        _check_length(name, tokens, 2 * window, seq_len)  # one to train on, one to validate on
        split = len(tokens) - max(window, int(len(tokens) * VALIDATION_SHARE))
        # n windows take n x seq_len + 1 tokens. We round the training part down to such a length.
        split -= (split - 1) % seq_len
        tokens, held_out, val_fingerprint = tokens[:split], tokens[split:], None
    return Corpus(
        name,
        tokens,
        held_out,
        seq_len,
        vocab_size,
        is_text,
        fingerprint,
        files=len(sources.training) or 1,  # the built-in text counts as one
        validation_fingerprint=val_fingerprint,
        sources=sources,
    )


def read_files(
    name: str, files: Sequence[Path], vocab_size: int, end_of_row: str = ""
) -> "tuple[np.ndarray | _Shards, str]":
    """All the tokens of some files, and their fingerprint. Errors call the files `name`."""
    with _as_data_errors(name):
        if any(map(holds_tokens, files)):
            return _open_tokens(files, vocab_size)
        return _text_as_tokens(name, _read_text(name, files, end_of_row), vocab_size)


def holds_tokens(file: Path) -> bool:
    return file.suffix.lower() in TOKEN_SUFFIXES


def _fingerprint(count: int, crc: int) -> str:
    return f"{count} tokens, crc32 {crc:08x}"


@contextmanager
def _as_data_errors(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(f"cannot read {error.filename or name}: {error.strerror}") from error


def _check_length(name: str, tokens: "np.ndarray | _Shards", needed: int, seq_len: int) -> None:
    if len(tokens) == 0:
        raise DataError(f"{name} is empty")
    if len(tokens) < needed:
        cause = f"it has {len(tokens)} tokens, and sequences of {seq_len} need {needed}"
        raise DataError(f"{name} is too short: {cause}")


def _check_vocabulary(name: str | Path, tokens: np.ndarray, vocab_size: int) -> None:
    for token in (int(tokens.min(initial=0)), int(tokens.max(initial=0))):
        if not 0 <= token < vocab_size:
            which = f"{8 * tokens.itemsize}-bit token {token}"
            raise DataError(f"{name} has the {which}, outside a vocabulary of {vocab_size}")


def check_not_lfs_pointer(file: Path) -> None:
    """Without Git LFS, a clone has three lines of text in place of each large file."""
    if not file.is_file():  # what we took from a pipe would be lost
        return
    with open(file, "rb") as opened:
        if opened.read(64).startswith(b"version https://git-lfs.github.com/spec/"):
            raise DataError(f"{file} is a Git LFS pointer, so fetch the file with `git lfs pull`")


# Which files go where

LEFT_BY_THE_SYSTEM = re.compile(
    r"(?i)\..*|(eh)?thumbs\.db|desktop\.ini|__macosx|icon\r|lost\+found|\$recycle\.bin"
    r"|system volume information|.*:zone\.identifier"
)
# What may lie beside token files and is no data of its own
ABOUT_THE_TOKENS = re.compile(
    r"""(?ix)
      (readme|licen[cs]e)(\.md|\.txt|\.rst)?
    | .*\.(py|pyc|ipynb|sh|log|yaml|yml|toml)  # what made the tokens
    | .*\.idx                                  # Megatron's list of where each document starts
    | input\.txt                               # nanoGPT's text, from which it made the tokens
    | (.*[-_.])?(meta|metadata|info|index|config|stats|manifest)\.(json|pkl)
    | (.*[-_.])?(tokenizer|vocab|merges|added_tokens|special_tokens_map)\.(json|txt|model)
    """
)


def _find_sources(
    path: str | Path | None,
    validation: str | Path | None,
    split_by_name: bool,
    skip: Iterable[str | Path],
) -> Sources:
    skipped = {_identity(Path(one)) for one in skip if Path(one).exists()}
    by_role: dict[str, list[Path]] = {"validation": [], "unused": [], "training": []}
    if path is not None:
        for file, role in _list_files(Path(path), split_by_name, skipped):
            if role == "validation" and validation is not None:
                role = "unused"  # it is replaced by the set that the caller named
            by_role[role].append(file)
    if validation is not None:
        for file, role in _list_files(Path(validation), split_by_name=False, skipped=skipped):
            by_role["unused" if role == "unused" else "validation"].append(file)
        if not by_role["validation"]:
            raise DataError(f"the validation data ({validation}) is empty")

    # Through links, one file can have several names, and so several roles. It keeps only the first
    # role in `by_role`. Training comes last there, so a held-out file is never trained on.
    taken = set()
    for role, files in by_role.items():
        by_role[role] = []
        for file in files:
            if _identity(file) not in taken:
                taken.add(_identity(file))
                by_role[role].append(file)

    held_out = by_role["validation"] + by_role["unused"]
    if path is not None and held_out and not by_role["training"]:
        raise DataError(
            f"{path} has nothing to train on once the validation and test files, such as "
            f"{held_out[0]}, are held out, so name a training file, or rename one"
        )
    return Sources(**by_role)


def _list_files(root: Path, split_by_name: bool, skipped: set[Any]) -> list[tuple[Path, str]]:
    """The regular files under `root`, in the same order on every machine.

    Each comes with its role, which is "training", "validation" or "unused".
    """
    if not root.is_dir():
        return [(root, "training")]
    roles: dict[Path, str] = {}
    # A link may lead back to a folder that we have visited. We enter the folder again only if the
    # link's name gives it another role, as a link named "val" does.
    visited = set()

    def visit(path: Path) -> None:
        role = _role_by_name(path.relative_to(root)) if split_by_name else "training"
        if path.is_file():
            roles[path] = role
        elif (_identity(path), role) not in visited:
            visited.add((_identity(path), role))
            for child in sorted(path.iterdir(), key=str):
                is_regular = child.is_dir() or child.is_file()  # and so no pipe or broken link
                is_junk = LEFT_BY_THE_SYSTEM.fullmatch(child.name)
                if is_regular and not is_junk and _identity(child) not in skipped:
                    visit(child)

    visit(root)
    if any(map(holds_tokens, roles)):
        for file in roles:
            if not holds_tokens(file):
                _check_is_about_the_tokens(file)
                roles[file] = "unused"
    return list(roles.items())


def _role_by_name(path: Path) -> str:
    """A word ends at anything but a letter, or before a capital, as in val_01 and myValSet."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(path))
    words = set(re.findall(r"[^\W\d_]+", spaced.lower()))
    if "test" in words:
        return "unused"
    if words & {"val", "valid", "validation"}:
        return "validation"
    return "training"


def _check_is_about_the_tokens(file: Path) -> None:
    """Any other file among token files may be more data, which we must not skip in silence."""
    has_tokens = any(file.with_suffix(suffix).is_file() for suffix in TOKEN_SUFFIXES)
    is_their_text = has_tokens and file.suffix in (".txt", ".jsonl", ".json")  # a.txt for a.bin
    if not is_their_text and not ABOUT_THE_TOKENS.fullmatch(file.name):
        raise DataError(
            f"{file} is among token files, and may be data that would be left out, so turn it into "
            ".npy or .bin tokens, or name a token file, or a folder of links to the token files"
        )


def _check_same_kind(validation: Sequence[Path], is_text: bool) -> None:
    for file in validation:
        if holds_tokens(file) == is_text:
            kind = "text" if is_text else "tokens"
            raise DataError(f"the training data is {kind}, so validate on {kind}, not on {file}")


def _identity(path: Path) -> Any:
    """The same for every name of a file."""
    status = path.stat()
    return (status.st_dev, status.st_ino) if status.st_ino else path.resolve()


# Reading text

BUILT_IN = "\n".join(dict.fromkeys(topics.values()))  # with no repeats, to keep validation unseen
GZIP = b"\x1f\x8b"  # how such a file begins
SAVE_AS = "so if it is text, save it as UTF-8, or as UTF-16 with a byte-order mark"


def _text_as_tokens(
    name: str, text: bytes | bytearray, vocab_size: int
) -> "tuple[np.ndarray | _Shards, str]":
    tokens = np.frombuffer(text, np.uint8)
    _check_vocabulary(name, tokens, vocab_size)
    return tokens, _fingerprint(len(tokens), zlib.crc32(text))


def _read_text(name: str, files: Sequence[Path], end_of_row: str) -> bytearray:
    """The files as UTF-8, with a newline between them.

    We read a piece at a time, so as not to hold the text twice. Only a JSON array is read whole.
    """
    too_large = f"{name} is over the limit of 1 GiB of text, so turn it into .npy or .bin tokens"
    if sum(file.stat().st_size for file in files) > MAX_TEXT_BYTES:
        raise DataError(too_large)
    text = bytearray()
    for file in files:
        if holds_records(file):
            pieces = _texts_of_records(file, end_of_row)
        else:
            pieces = map(str.encode, _decode(file))
        for index, piece in enumerate(pieces):
            if text and index == 0:
                text += b"\n"
            text += piece
            if len(text) > MAX_TEXT_BYTES:  # a gzipped file grows
                raise DataError(too_large)
    return text


def _texts_of_records(file: Path, end_of_row: str) -> Iterator[bytes]:
    separator = b""
    for place, record in read_records(file):
        if not isinstance(record.get("text"), str):
            raise DataError(f'{place} has no string in "text": its keys are {list(record)}')
        try:
            yield separator + (record["text"] + end_of_row).encode()
        except UnicodeEncodeError:
            raise DataError(f"{place} has half of a surrogate pair") from None
        separator = b"" if end_of_row else b"\n"


def read_records(file: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """The JSON objects of a file that has one on each line, or has one array of them.

    Each comes with its place, such as "line 3 of a.jsonl", for an error to name.
    """
    lines, is_first = _decode(file, by_line=True), True
    for number, line in enumerate(lines, start=1):
        line = line.removeprefix("\ufeff")  # each of several joined files may have a mark
        if not line.strip():
            continue
        if is_first and line.lstrip().startswith("["):
            blank_lines = "\n" * (number - 1)  # so that an error gives the true line
            yield from _records_in_array(file, blank_lines + line + "".join(lines))
            return
        is_first, place = False, f"line {number} of {file}"
        try:
            if not line.lstrip().startswith("{"):
                raise ValueError(f"it starts {line.strip()[:9]!r}")
            yield place, json.loads(line.strip())
        except (ValueError, RecursionError) as error:
            raise DataError(
                f"{place} is not a JSON object ({getattr(error, 'msg', error)}), "
                "so put each record on a line of its own, as `jq -c` does"
            ) from None


def _records_in_array(file: Path, text: str) -> Iterator[tuple[str, dict[str, Any]]]:
    try:
        records = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{file} is not a JSON array ({error})") from None
    for number, record in enumerate(records, start=1):
        place = f"record {number} of {file}"
        if not isinstance(record, dict):
            raise DataError(f'{place} is not a JSON object, such as {{"text": "Hi"}}')
        yield place, record


def holds_records(file: Path) -> bool:
    name = file.name.lower().removesuffix(".gz")
    if name.endswith((".jsonl", ".ndjson", ".json")):  # C4, for one, calls it .json
        return True
    if name.endswith(".txt") or not file.is_file():  # a pipe can't be read twice
        return False
    head = next(_decode(file), "").lstrip()
    try:
        return head.startswith("{") and "text" in json.loads(head.partition("\n")[0])
    except (ValueError, RecursionError):
        return False


def _decode(file: Path, by_line: bool = False) -> Iterator[str]:
    """Unzips, decodes, drops a byte-order mark, and ends every line with "\\n"."""
    check_not_lfs_pointer(file)
    with open(file, "rb") as on_disk:
        raw: Any = gzip.GzipFile(fileobj=on_disk) if on_disk.peek().startswith(GZIP) else on_disk
        try:
            is_16 = raw.peek(2).startswith((b"\xff\xfe", b"\xfe\xff"))
            stream = io.TextIOWrapper(raw, "utf-16" if is_16 else "utf-8-sig")
            while piece := stream.readline() if by_line else stream.read(2**22):
                if "\0" in piece:  # unmarked UTF-16 is often valid UTF-8, with a NUL by each letter
                    raise DataError(f"{file} has NUL bytes, {SAVE_AS}")
                yield piece
        except UnicodeDecodeError as error:
            cause = f"is not in the encoding {'UTF-16' if is_16 else 'UTF-8'}"
            if on_disk.seekable():
                cause += f" (see byte {raw.tell() - len(error.object) + error.start})"
            raise DataError(f"{file} {cause}, {SAVE_AS}") from None
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise DataError(f"{file} is a damaged gzip file: {error}") from None


# Reading tokens

LLM_C_WIDTHS = {20240520: 2, 20240801: 4}  # bytes in a token, by the header's first number


@dataclass(frozen=True)
class _Shards:
    """Token files as one array. A slice of it reads nothing until it is given to `np.array`."""

    tokens_of: Callable[[int], np.ndarray]  # a file, by its index
    starts: list[int]  # of each file, among all the tokens
    span: range  # the tokens that are in this slice
    itemsize: int

    def __len__(self) -> int:
        return len(self.span)

    def __getitem__(self, part: slice) -> "_Shards":
        return replace(self, span=self.span[part])

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        pieces, at = [], self.span.start
        while at < self.span.stop:
            index = bisect(self.starts, at) - 1
            rest_of_file = self.tokens_of(index)[at - self.starts[index] :]
            pieces.append(np.array(rest_of_file[: self.span.stop - at]))
            at += len(pieces[-1])
        return np.concatenate(pieces)


def _open_tokens(files: Sequence[Path], vocab_size: int) -> tuple[np.ndarray | _Shards, str]:
    """The files as one array, and a fingerprint of the first tokens of each."""
    mappers, starts, crc = [_mapper(file) for file in files], [0], 0
    tokens_of = lru_cache(128)(lambda index: mappers[index]())  # each map keeps a file open
    for index, file in enumerate(files):
        scanned = tokens_of(index)[: MAX_SCANNED_TOKENS // len(files)]
        _check_vocabulary(file, scanned, vocab_size)
        crc = zlib.crc32(scanned.data, crc)
        starts.append(starts[-1] + len(tokens_of(index)))
    shards = _Shards(tokens_of, starts, range(starts[-1]), tokens_of(0).itemsize)
    return shards if len(files) > 1 else tokens_of(0), _fingerprint(starts[-1], crc)


def _mapper(path: Path) -> Callable[[], np.ndarray]:
    """Reads the file's header once, and gives a function that maps its tokens."""
    check_not_lfs_pointer(path)
    suffix, size = path.suffix.lower(), path.stat().st_size
    if size == 0:
        return partial(np.empty, 0, np.uint16)
    dtype, offset = _bin_format(path, size) if suffix == ".bin" else _npy_format(path, size)
    return partial(np.memmap, str(path), dtype, "r", offset)


def _npy_format(path: Path, size: int) -> tuple[str, int]:
    try:
        array = np.lib.format.open_memmap(path, mode="r")
    except ValueError as error:
        raise DataError(f"{path} is not a whole .npy array of tokens: {error}") from None
    if array.ndim != 1 or array.dtype.kind not in "iu":
        raise DataError(f"{path} is {array.dtype} of shape {array.shape}, not one row of integers")
    if extra := size - array.offset - array.nbytes:
        raise DataError(f"{path} has {extra:,} bytes after its array, so keep joined files apart")
    return array.dtype.str, array.offset


def _bin_format(path: Path, size: int) -> tuple[str, int]:
    """llm.c's form, which has a header of 256 int32s, or bare integers, as nanoGPT writes."""
    head = np.memmap(path, mode="r")[: 2**20]
    magic, _version, count = np.frombuffer(bytes(head[:12]).ljust(12), "<i4").tolist()
    if width := LLM_C_WIDTHS.get(magic):
        if size != 1024 + count * width:
            raise DataError(f"{path} has {size:,} bytes, but its header counts {count:,} tokens")
        return f"<u{width}", 1024
    width = _token_width(head)
    if size % width != 0:
        cause = "an odd number of bytes" if size % 2 else "a part of a token at its end"
        raise DataError(f"{path} has {cause}, so it is not {8 * width}-bit tokens")
    return f"<u{width}", 0


def _token_width(head: np.ndarray) -> int:
    """Nothing in a bare file says how wide a token is, but its numbers do.

    Read as 16-bit, 32-bit tokens alternate between a low half and a high half, which is tiny:

        tokens 464, 3290, 128000    ->    464 0  3290 0  62464 1
    """
    for width in (2, 4):
        numbers = np.frombuffer(head, f"<u{width}", len(head) // width)
        if len(numbers) < 2 or 256 * int(numbers[1::2].max()) >= int(numbers[::2].max()):
            return width
    return 8
