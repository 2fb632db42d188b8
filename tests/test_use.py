"""scripts/use.py, and the way from a text to a Hugging Face model that docs/data.md shows."""

import json
import math
import re
import runpy
import shlex

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import POINTER, main
from launch import ROOT, launch, run_script
from tokenizers.pre_tokenizers import ByteLevel

import checkpoint
from model import ModelConfig, Transformer

SHAPE = {"dim": 32, "heads": 4, "kv_heads": 4, "layers": 2, "seq_len": 8}
TEXT = "The café is open. " * 30


def use(*argv, ok=True, cwd=ROOT):
    codes, out = run_script(1, ROOT / "scripts" / "use.py", *argv, cwd=cwd)
    assert codes == [0 if ok else 1] and "Traceback" not in out, out
    return out


def exported(path, **shape):
    """A model whose weights are large enough for any mistake to show in its logits."""
    torch.manual_seed(0)
    config = ModelConfig(**SHAPE | shape)
    model = Transformer(config).requires_grad_(False).eval()
    for name, weight in model.named_parameters():
        if not name.startswith("embed"):  # small inputs make the norms' eps matter
            weight.add_(0.2 * torch.randn_like(weight))
    checkpoint.export(path, model, settings=vars(config))
    return model


def saved_tokenizer(folder):
    """It has 258 tokens: the bytes, "he", and the end of a text."""
    letters = [*sorted(ByteLevel.alphabet()), "he"]
    vocabulary = {letter: index for index, letter in enumerate(letters)}
    tokenizer = transformers.GPT2Tokenizer(vocab=vocabulary, merges=[("h", "e")])
    tokenizer.save_pretrained(folder)
    return tokenizer


def test_a_run_and_its_export_continue_a_prompt_without_their_data(tmp_path):
    (file := tmp_path / "a.txt").write_text(TEXT)
    argv = f"--data {file} --steps 60 --lr 0.02 --batch-size 16 --dropout 0.1 --vocab-size 300"
    launch(2, main, f"{argv} --out {tmp_path}/run --export {tmp_path}/a.pt")
    file.unlink()
    for model in ("a.pt", "run", "run/step-00000060"):
        out = use("prompt", tmp_path / model, "The caf", "--temperature", 0, "--tokens", 19)
        assert out == "The café is open. The caf\n"
    hot = ("prompt", tmp_path / "a.pt", "The", "--temperature", 5, "--seed")
    assert use(*hot, 1) == use(*hot, 1) != use(*hot, 2)
    assert "\x1b" not in use("prompt", tmp_path / "a.pt", "\x1b[2J")


def test_a_prompt_ends_at_the_tokenizers_end_and_draws_no_padding(tmp_path):
    tokenizer, model = saved_tokenizer(tmp_path), exported(tmp_path / "a.pt", vocab_size=300)
    for weight in model.parameters():
        weight.fill_(1)
    model.head.weight[tokenizer.eos_token_id], model.head.weight[299] = 1.01, 2
    checkpoint.export(tmp_path / "a.pt", model, settings=vars(ModelConfig(300, **SHAPE)))
    argv = ("prompt", tmp_path / "a.pt", "Hi", "--tokenizer", tmp_path, "--tokens", 10**9)
    assert use(*argv, "--temperature", 0) == "Hi\n"


@pytest.mark.parametrize("kind", ["bytes", "tokenizer", "tokens"])
def test_a_score_covers_every_token_once(tmp_path, kind):
    text = TEXT * 9 + "Tail"  # more than one batch, and a last window that is short
    (file := tmp_path / "a.txt").write_text(text, newline="\r\n")
    model = exported(tmp_path / "a.pt", vocab_size=256 if kind == "bytes" else 300)
    ids, flags = list(text.encode()), ()
    if kind != "bytes":
        ids = saved_tokenizer(tmp_path / "words").encode(text)
    if kind == "tokenizer":
        flags = ("--tokenizer", tmp_path / "words")
    if kind == "tokens":
        np.save(file := tmp_path / "a.npy", np.array(ids, np.uint16))
    total = 0
    for start in range(0, len(ids) - 1, 8):
        window = torch.tensor(ids[start : start + 9])
        total += F.cross_entropy(model(window[None, :-1])[0][0], window[1:], reduction="sum").item()

    loss = total / (len(ids) - 1)
    expected = [len(ids) - 1, loss, math.exp(loss)]
    if kind != "tokens":
        expected.append(total / math.log(2) / (len(text.encode()) - 1))
    out = use("score", tmp_path / "a.pt", file, *flags).replace(",", "")
    assert [float(one) for one in re.findall(r"[\d.]+", out)] == pytest.approx(expected, rel=3e-5)


@pytest.mark.parametrize(
    "shape",
    [
        {},
        {"tie_embeddings": True},
        {"kv_heads": 2},
        {"kv_heads": 1, "tie_embeddings": True, "dropout": 0.5},
        {"experts": 4},
        {"experts": 3, "top_k": 1, "kv_heads": 2, "tie_embeddings": True},
    ],
    ids=str,
)
def test_hugging_face_computes_the_same_logits(tmp_path, shape):
    model = exported(tmp_path / "a.pt", **shape)
    use("to-hf", tmp_path / "a.pt", tmp_path / "hf")
    theirs, info = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "hf", output_loading_info=True
    )
    assert not any(info.values()), info
    tokens = torch.randint(256, (3, 8))
    torch.testing.assert_close(theirs(tokens).logits, model(tokens)[0])
    is_tied = theirs.lm_head.weight is theirs.model.embed_tokens.weight
    assert is_tied == ("tie_embeddings" in shape) and theirs.generation_config.eos_token_id is None
    written = json.loads((tmp_path / "hf" / "config.json").read_text())
    assert (written["rms_norm_eps"], written["rope_theta"]) == (1e-5, 10_000)


def test_bad_requests_get_one_sentence(tmp_path):
    exported(tmp_path / "bytes.pt")
    exported(tmp_path / "few.pt", vocab_size=65)
    torch.save(dict(torch.load(tmp_path / "bytes.pt")), tmp_path / "early.pt")
    saved_tokenizer(tmp_path / "words")
    (tmp_path / "pointer.pt").write_bytes(POINTER)
    (tmp_path / "one.txt").write_text("a")
    np.save(tmp_path / "a.npy", np.arange(99))
    for argv, cause in [
        ("prompt absent.pt Hi", "No such file"),
        ("prompt words Hi", "manifest.json cannot be read"),
        ("prompt pointer.pt Hi", "Git LFS pointer"),
        ("prompt early.pt Hi", "--init-from"),
        ("prompt bytes.pt ''", "the prompt is empty"),
        ("prompt bytes.pt Hi --temperature -1", "at least 0"),
        ("prompt bytes.pt Hi --tokenizer words", "drop --tokenizer"),
        ("prompt few.pt Hi", "give their --tokenizer"),
        ("prompt few.pt Hi --tokenizer words", "has 258 tokens"),
        ("score bytes.pt one.txt", "nothing to predict"),
        ("score bytes.pt a.npy", "so score text"),
        ("score few.pt a.npy", "outside a vocabulary of 65"),
        ("to-hf bytes.pt words", "not an empty folder"),
    ]:
        out = use(*shlex.split(argv), ok=False, cwd=tmp_path)
        assert cause in out and out.count("\n") == 1, (argv, out)


def test_the_docs_go_from_a_text_to_a_hugging_face_sample(tmp_path, monkeypatch, capsys):
    """A folder stands in for the hub's tokenizer, and the model is made tiny."""
    page = (ROOT / "docs" / "data.md").read_text()
    saved_tokenizer(tmp_path / "openai-community" / "gpt2")
    (tmp_path / "book.txt").write_text(TEXT)
    (tmp_path / "chapter.txt").write_text(TEXT[9:99])
    for name, code in re.findall(r"```python\n# (\w+\.py)\n(.*?)```", page, re.S):
        (tmp_path / name).write_text(code)
    monkeypatch.chdir(tmp_path)
    printed = {}
    for line in "".join(re.findall(r"```sh\n(.*?)```", page, re.S)).splitlines():
        words = shlex.split(line)
        if words[0] == "torchrun":
            tiny = ["--dim", 16, "--layers", 1, "--batch-size", 4, "--steps", 60, "--lr", 0.03]
            argv = [*words[4:], *tiny, "--vocab-size", 264, "--device", "cpu"]
            codes, out = run_script(int(words[2]), ROOT / words[3], *argv, cwd=tmp_path)
            assert set(codes) == {0}, out
        elif words[1] == "scripts/use.py":
            printed[words[2]] = use(*words[2:], cwd=tmp_path)
        else:
            script = runpy.run_path(words[1])
    assert "bits per byte" in printed["score"] and printed["prompt"].startswith("The")
    assert capsys.readouterr().out.startswith("The")

    # With no random draws, use.py and transformers must say the same.
    tokens = script["model"].generate(**script["prompt"], max_new_tokens=40)
    theirs = script["tokenizer"].decode(tokens[0])
    greedy = ("--tokenizer", "book-model", "--temperature", 0, "--tokens", 40)
    assert use("prompt", "runs/book", "The", *greedy, cwd=tmp_path) == f"{theirs}\n"
    assert theirs.startswith("The café is open.")
