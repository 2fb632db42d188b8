"""scripts/finetune_hf.py, on tiny models that are saved as the published ones are."""

import json
import re
import shutil
import sys

import pytest
import torch
import transformers
from helpers import POINTER, reseal
from launch import ROOT, run_script
from safetensors.torch import load_file, save_file
from tokenizers.pre_tokenizers import ByteLevel

sys.path.append(str(ROOT / "scripts"))
import chat
import pretrained

import checkpoint

SIZES = {"vocab_size": 260, "num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 16}
SIZES |= {"initializer_range": 0.5, "bos_token_id": 1, "eos_token_id": 1}
LLAMA = SIZES | {"intermediate_size": 24, "num_key_value_heads": 2}
CONFIGS = {
    "llama": transformers.LlamaConfig(**LLAMA, tie_word_embeddings=True, attention_dropout=0.2),
    "gpt2": transformers.GPT2Config(**SIZES),
    "mixtral": transformers.MixtralConfig(**LLAMA, num_local_experts=4),
    "qwen3-moe": transformers.Qwen3MoeConfig(
        **LLAMA, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=8
    ),
}
TEMPLATE = (
    "{% for m in messages %}<{{ m.role[0] }}>{{ m.content }}.{% endfor %}"
    "{% if add_generation_prompt %}<a>{% endif %}"
)


def tokenizer(template=TEMPLATE):
    vocabulary = {letter: i for i, letter in enumerate(sorted(ByteLevel.alphabet()))}
    made = transformers.GPT2Tokenizer(vocab=vocabulary, merges=[], chat_template=template)
    made.add_tokens(["."], special_tokens=True)
    return made


END_OF_TURN = tokenizer().convert_tokens_to_ids(".")


def talk(*texts):
    roles = ["user", "assistant"] * len(texts)
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def publish(folder, name):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS[name], dtype=torch.bfloat16)
    model.generation_config.eos_token_id = [1, 7]
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    if name == "gpt2":
        file = folder / "model.safetensors"
        weights = {k.removeprefix("transformer."): v.clone() for k, v in load_file(file).items()}
        save_file(weights | {"h.0.attn.bias": torch.ones(1, 1, 4, 4)}, file, {"format": "pt"})
    rows = [talk(*["hi" * (1 + i), "yes" * (1 + i % 3)] * (1 + i % 2)) for i in range(7)]
    (folder / "chat.jsonl").write_text("\n".join(json.dumps({"messages": m}) for m in rows))
    return folder


def finetune(base, out, *flags, ranks=2, ok=True):
    argv = ["--model", base, "--out", out, "--device", "cpu", *flags]
    codes, printed = run_script(ranks, ROOT / "scripts" / "finetune_hf.py", *argv)
    assert codes == [0 if ok else 1] * ranks, printed
    return printed


@pytest.mark.parametrize("name", CONFIGS)
def test_published_weights_train_on_chat_data_and_open_again(tmp_path, name):
    base, tuned = publish(tmp_path / "base", name), tmp_path / "tuned"
    published = (file := base / "model.safetensors").read_bytes()
    for stray in ("ema.safetensors", "model.ema.safetensors", "z.safetensors"):
        save_file({key: 0 * value for key, value in load_file(file).items()}, base / stray)
    flags = ("--data", base / "chat.jsonl", "--steps", 2, "--lr", 0.01, "--check")
    out = finetune(base, tuned, *flags)
    ours, plain = map(float, re.findall(r"loss ([\d.]+)", out)[:2])
    assert ours == pytest.approx(plain, rel=1e-5) and "the check passed" in out
    assert file.read_bytes() == published

    before, after = (transformers.AutoModelForCausalLM.from_pretrained(f) for f in (base, tuned))
    for key, weight in before.named_parameters():
        assert 0 < (after.get_parameter(key) - weight).abs().max() < 0.04, key
    stored = load_file(tuned / "model.safetensors").values()
    assert sum(weight.numel() for weight in stored) == after.num_parameters()
    assert {weight.dtype for weight in stored} == {after.dtype} == {torch.bfloat16}
    assert after.generation_config.eos_token_id == [1, 7, END_OF_TURN]


@pytest.mark.parametrize("row", [{"messages": talk("hi", "yes")}, {"text": "<a>yes"}])
def test_a_tuned_base_model_stops(tmp_path, row):
    base, tuned = publish(tmp_path / "base", "llama"), tmp_path / "tuned"
    (file := tmp_path / "a.jsonl").write_text(f"{json.dumps(row)}\n" * 20)
    finetune(base, tuned, "--data", file, "--steps", 80, "--lr", 0.02, "--seq-len", 16, ranks=1)
    model, words = transformers.AutoModelForCausalLM.from_pretrained(tuned), tokenizer()
    prompt, end = ("<a>", words.eos_token) if "text" in row else ("<u>hi.<a>", ".")
    said = model.generate(torch.tensor([words.encode(prompt)]), max_new_tokens=9, pad_token_id=0)
    assert words.decode(said[0]) == f"{prompt}yes{end}"


def test_a_model_with_a_vision_tower_keeps_it_or_is_refused(tmp_path):
    text = LLAMA | {"head_dim": 8}
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    configs = {
        "gemma": transformers.Gemma3Config(
            text_config=text, vision_config=vision, mm_tokens_per_image=4
        ),
        "llama": transformers.Llama4Config(
            text_config=text | {"intermediate_size_mlp": 8, "num_local_experts": 2},
            vision_config=vision,
        ),
    }
    for name, config in configs.items():
        transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(
            tmp_path / name
        )
        tokenizer().save_pretrained(tmp_path / name)
    assert "would lose" in finetune(tmp_path / "llama", tmp_path / "a", ranks=1, ok=False)
    finetune(tmp_path / "gemma", tmp_path / "b", "--steps", 1, "--seq-len", 8)
    before, after = (load_file(tmp_path / name / "model.safetensors") for name in ("gemma", "b"))
    assert before.keys() == after.keys()
    for key, weight in before.items():
        assert torch.equal(weight, after[key]) != ("language_model" in key), key


def test_a_resumed_run_ends_like_an_unbroken_one(tmp_path):
    base, a, b = publish(tmp_path / "base", "llama"), tmp_path / "a", tmp_path / "b"
    flags = ("--dtype", "float16", "--seq-len", 16, "--lr", 0.01, "--save-every", 4, "--resume")
    assert "starting afresh" in finetune(base, a, *flags, "--steps", 6)
    finetune(base, b, *flags, "--steps", 3)
    for steps in (("--steps", 6), ()):  # all the other flags are the checkpoint's
        argv = ("--out", b, "--device", "cpu", "--resume", *steps)
        codes, out = run_script(2, ROOT / "scripts" / "finetune_hf.py", *argv)
        assert codes == [0, 0] and re.findall(r"step (\d)", out) == (list("456") if steps else [])
    saved = tmp_path / "b-checkpoints" / "step-00000006"
    assert checkpoint.read_manifest(saved)["settings"]["save_every"] == 4
    start, *ends = (load_file(folder / "model.safetensors") for folder in (base, a, b))
    torch.testing.assert_close(*ends, rtol=0, atol=0)
    assert not torch.equal(start["model.norm.weight"].float(), ends[0]["model.norm.weight"])

    assert not [path for path in b.iterdir() if path.is_dir() or path.name.startswith(".")]
    shutil.rmtree(saved)  # what is left is a model, and must not be overwritten
    assert "is not empty" in finetune(base, b, *flags, ranks=1, ok=False)


def losses_in(printed):
    return [float(loss) for loss in re.findall(r"step \d+  loss ([\d.]+)", printed)]


def test_a_run_of_an_earlier_release_resumes(tmp_path):
    base, out, text = publish(tmp_path / "base", "llama"), tmp_path / "a", tmp_path / "text"
    text.mkdir()
    for name in ("train.txt", "val.txt"):
        (text / name).write_text(f"some words for {name} " * 9)
    flags = ("--data", text, "--seq-len", 8, "--resume", "--steps")
    unbroken = finetune(base, tmp_path / "unbroken", *flags, 3, ranks=1)
    finetune(base, out, *flags, 2, ranks=1)
    saved = (tmp_path / "a-checkpoints" / "step-00000002").rename(out / "step-00000002")
    settings = checkpoint.read_manifest(saved)["settings"]
    del settings["sequences_seen"], settings["validation_data"]
    reseal(saved, settings=settings)
    resumed = finetune(base, out, "--resume", "--steps", 3, ranks=1)
    assert losses_in(resumed) == losses_in(unbroken)[2:] and "split otherwise" in resumed
    assert not list(out.glob("step-*"))


def test_a_resume_with_another_batch_size_keeps_its_place_and_can_be_checked(tmp_path):
    base = publish(tmp_path / "base", "mixtral")  # it has no dropout
    flags = ("--data", base / "chat.jsonl", "--lr", 0, "--resume", "--batch-size")
    unbroken = finetune(base, tmp_path / "a", *flags, 1, "--steps", 5, ranks=1)
    finetune(base, tmp_path / "b", *flags, 4, "--steps", 1, ranks=1)
    resumed = finetune(base, tmp_path / "b", *flags, 1, "--steps", 2, "--lr", 0.1, ranks=1)
    assert losses_in(resumed) == losses_in(unbroken)[4:]
    assert "check passed" in finetune(base, tmp_path / "b", "--resume", "--steps", 3, "--check")


def test_a_run_that_diverges_keeps_its_checkpoint_and_fails(tmp_path):
    base, out = publish(tmp_path / "base", "llama"), tmp_path / "a"
    finetune(base, out, "--steps", 2, "--seq-len", 8)
    good = (out / "model.safetensors").read_bytes()
    printed = finetune(base, out, "--resume", "--steps", 9, "--lr", 1e30, ok=False)
    assert "non-finite since step" in printed and "can now open" not in printed
    assert [path.name for path in tmp_path.glob("*/step-*")] == ["step-00000002"]
    assert (out / "model.safetensors").read_bytes() == good


def finetune_after(patch, tmp_path, *flags):
    """Runs the script on two ranks, after some code that changes it."""
    (tmp_path / "patched.py").write_text(
        f"import sys\nsys.path.insert(0, {str(ROOT / 'scripts')!r})\n"
        f"import finetune_hf as script\n{patch}\nscript.main()\n"
    )
    base = publish(tmp_path / "base", "llama")
    argv = ["--model", base, "--out", tmp_path / "a", "--device", "cpu", "--seq-len", 8, *flags]
    return run_script(2, tmp_path / "patched.py", *argv)


def test_a_check_that_fails_ends_the_run(tmp_path):
    patch = "loss = script.summed_cross_entropy\n"
    patch += "script.summed_cross_entropy = lambda *args, **more: 1.001 * loss(*args, **more)"
    codes, printed = finetune_after(patch, tmp_path, "--check")
    assert codes == [1, 1] and "error: the check failed" in printed, printed
    assert not list(tmp_path.glob("a*/[!.]*"))


def test_a_signal_saves_the_step_and_writes_no_model(tmp_path):
    patch = "import signal\nscript.give_verdict = lambda *_: signal.raise_signal(signal.SIGTERM)"
    codes, printed = finetune_after(patch, tmp_path, "--check")
    assert codes == [0, 0], printed
    assert list(tmp_path.glob("a*/[!.]*")) == [tmp_path / "a-checkpoints" / "step-00000001"]


@pytest.mark.parametrize("kind", ["text", "folder", "chat"])
def test_the_validation_loss_is_a_plain_models_over_the_whole_set(tmp_path, kind):
    base, words = publish(tmp_path / "base", "llama"), tokenizer()
    if kind == "chat":
        rows = [talk("q" * (1 + i), "a" * (5 - i)) for i in range(5)]
        held_out = tmp_path / "held-out.jsonl"
        held_out.write_text("\n".join(json.dumps({"messages": row}) for row in rows))
        flags = ("--data", base / "chat.jsonl", "--validation-data", held_out)
        examples = [one for row in rows for one in chat.examples_of(row, words)]
    else:
        (folder := tmp_path / "text").mkdir()
        (folder / "a.txt").write_text("some words " * 9)
        held_out = folder / ("val.txt" if kind == "folder" else "dev.txt")
        held_out.write_text("a text that does not fill its last window!!")
        flags = ("--data", folder, "--seq-len", 8)
        flags += ("--validation-data", held_out) if kind == "text" else ()
        ids = torch.tensor(words.encode(held_out.read_text()))
        examples = [(ids[at : at + 9],) * 2 for at in range(0, len(ids) - 1, 8)]

    printed = finetune(base, tmp_path / "a", *flags, "--steps", 2, "--lr", 0.01)
    before, after = map(float, re.findall(r"validation  loss ([\d.]+)", printed))
    model = transformers.AutoModelForCausalLM.from_pretrained(base).float()
    counts = [int((labels[1:] >= 0).sum()) for _, labels in examples]
    means = [model(tokens[None], labels=labels[None]).loss.item() for tokens, labels in examples]
    expected = sum(mean * count for mean, count in zip(means, counts, strict=True)) / sum(counts)
    assert before == pytest.approx(expected, rel=1e-5) and after != before


@pytest.mark.parametrize("form", ["model.safetensors", "pytorch_model.bin"])
def test_weights_that_transformers_ignores_are_carried_over(tmp_path, form):
    config = transformers.Qwen3NextConfig(
        **LLAMA | {"head_dim": 8, "layer_types": ["full_attention"], "num_experts": 4},
        num_experts_per_tok=2,
        moe_intermediate_size=8,
        shared_expert_intermediate_size=8,
    )
    base, tuned = tmp_path / "base", tmp_path / "tuned"
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(base)
    tokenizer().save_pretrained(base)
    before = {key: one.clone() for key, one in load_file(base / "model.safetensors").items()}
    for key in ("mtp.fc.weight", "mtp.layers.0.mlp.experts.0.up_proj.weight"):
        before[key] = torch.randn(8, 16)
    (base / "model.safetensors").unlink()
    (torch.save if form.endswith(".bin") else save_file)(before, base / form)

    assert "carried over 2" in finetune(base, tuned, "--steps", 1, "--seq-len", 32, "--lr", 0.01)
    after = load_file(tuned / "model.safetensors")
    assert before.keys() == after.keys()
    assert {key for key in before if before[key].equal(after[key])} == {*list(before)[-2:]}


def test_carried_weights_join_the_index_and_may_hide_no_tuned_weight(tmp_path):
    model = transformers.AutoModelForCausalLM.from_config(CONFIGS["gpt2"])
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    pretrained._add_weights(tmp_path, {"mtp.weight": torch.ones(2)})
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert load_file(tmp_path / index["mtp.weight"])["mtp.weight"].tolist() == [1, 1]
    pretrained._check_opens_as(model, tmp_path)

    pretrained._add_weights(tmp_path, {"h.0.attn.c_attn.bias": torch.ones(48)})
    with pytest.raises(ValueError, match=r"c_attn\.bias can't be written back"):
        pretrained._check_opens_as(model, tmp_path)
    assert not list(tmp_path.glob("*.safetensors"))


def learnt(messages, template=TEMPLATE, tools=None):
    """Each example's text, with "_" for every token that has no loss."""
    words = tokenizer(template)
    return [
        "".join("_" if label < 0 else words.decode(label) for label in labels.tolist())
        for _, labels in chat.examples_of(messages, words, tools)
    ]


def test_only_the_assistants_tokens_are_learnt():
    assert learnt(talk("no", "no", "?", "ok", "bye")) == ["_________no.________ok._______"]
    thinks_last = TEMPLATE.replace("}}>", "}}>{{ 'hm' if loop.last and m.role[0] == 'a' else '' }}")
    assert learnt(talk("a", "b", "c", "d"), thinks_last) == ["________hmb.", "_" * 18 + "hmd."]


def labels_and_stops(tmp_path, template, seq_len=None, messages=None, stops=()):
    messages = messages or talk("a", "b" * 200, "c", "d")
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": messages}))
    words = tokenizer(template)
    examples = chat.read(str(tmp_path / "a.jsonl"), words, seq_len, print)
    stops = chat.end_at_stops(examples, words, stops)
    return [words.decode(labels[labels >= 0]) for _, labels in examples], stops


def test_answers_are_learnt_whole_and_end_at_a_stop(tmp_path):
    template, first = TEMPLATE.replace("}}.", "}}. "), "b" * 200 + "."
    assert labels_and_stops(tmp_path, template) == ([first + "d."], [END_OF_TURN])
    assert labels_and_stops(tmp_path, template, 218) == ([first], [END_OF_TURN])
    also_eos = TEMPLATE.replace("}}.", "}}.{{ eos_token }}")
    assert labels_and_stops(tmp_path, also_eos, stops=[END_OF_TURN])[0] == [first + "d."]


NO_THINKING = TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]")  # as DeepSeek's


@pytest.mark.parametrize(
    ("template", "changes", "fault"),
    [
        (TEMPLATE.replace("}}.", "}}"), {}, "ends an answer with no special token"),  # as GLM's
        (NO_THINKING, {"content": "<think>hm</think>b"}, "leaves out .* content"),
        (TEMPLATE, {"reasoning_content": "hm"}, "leaves out .* reasoning_content"),
        (
            TEMPLATE.replace("}}.", "}}{{ (m.tool_calls or [''])[0] }}."),
            {"tool_calls": [{"name": "f"}, {"name": "g"}]},
            "leaves out .* tool_calls",
        ),
        (TEMPLATE.replace("<a>", "<a><think>"), {}, "changes a prompt"),
        ("{{ raise_exception('no') }}", {}, 'says "no"'),
    ],
)
def test_a_template_that_breaks_the_rule_gets_the_blame(tmp_path, template, changes, fault):
    ask, answer = talk("a", "b")
    with pytest.raises(ValueError, match=f"^the model's chat template {fault}"):
        labels_and_stops(tmp_path, template, messages=[ask, answer | changes])


def test_turns_in_other_spellings_are_learnt_alike():
    [ask, answer], expected = talk("a", "bc"), learnt(talk("a", "bc"))
    parts = [{"type": "text", "text": "b"}, {"type": "text", "text": "c"}]
    only_strings = TEMPLATE.replace("m.content", "m.content if m.content is string else ''")
    for change in ({"role": "Assistant"}, {"role": "gpt"}, {"content": parts}, {"weight": 1}):
        for template in (TEMPLATE, only_strings):
            assert learnt([ask, answer | change], template) == expected, change
    only_parts = TEMPLATE.replace("m.content", "m.content | map(attribute='text') | join")
    in_parts = [ask | {"content": [{"text": "a"}]}, answer | {"content": parts}]
    assert learnt(in_parts, only_parts) == expected
    assert learnt([ask, answer | {"weight": 0}, *talk("d", "e")]) == ["_" * 19 + "e."]


def calling(arguments):
    call = {"type": "function", "function": {"name": "f", "arguments": arguments}}
    return [*talk("a"), {"role": "assistant", "content": None, "tool_calls": [call]}]


@pytest.mark.parametrize("tools", [[{"name": "f"}], '[{"name": "f"}]'])
@pytest.mark.parametrize(
    ("arguments", "printed"),
    [({"x": 1}, "| tojson"), ('{"x": 1}', "| tojson"), ('{"x": 1}', "+ ''")],
)
def test_tools_are_in_the_prompt_and_their_calls_are_learnt(tools, arguments, printed):
    calls = "{% for c in m.tool_calls or [] %}{{ c.function.arguments PRINTED }}{% endfor %}"
    turn = "{{ m.content or '' }}" + calls.replace("PRINTED", printed)
    template = "{{ tools[0].name }}" + TEMPLATE.replace("{{ m.content }}", turn)
    assert learnt(calling(arguments), template, tools) == ["_" * len("f<u>a.<a>") + '{"x": 1}.']


def test_conversations_may_be_a_json_array(tmp_path):
    (array := tmp_path / "chat.json").write_text(json.dumps([{"messages": talk("a", "b")}] * 9))
    assert chat.is_chat(array) and len(chat.read(array, tokenizer(), None, print)) == 9


def test_an_lfs_pointer_and_a_quantized_model_are_refused(tmp_path):
    base = publish(tmp_path / "base", "llama")
    (base / "model.safetensors").write_bytes(POINTER)
    assert "safetensors is a Git LFS pointer" in finetune(base, tmp_path / "a", ranks=1, ok=False)
    config = json.loads((base / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8"}
    (base / "config.json").write_text(json.dumps(config))
    assert "has quantized weights" in finetune(base, tmp_path / "b", ranks=1, ok=False)


def test_an_epoch_has_each_example_once():
    examples = [(torch.full((2 + i,), i), torch.full((2 + i,), i)) for i in range(6)]
    firsts = [chat.batch_after(examples, seen, 4)["inputs"][:, 0].tolist() for seen in (0, 4, 8)]
    seen = [row for rows in firsts for row in rows]
    assert sorted(seen[:6]) == sorted(seen[6:]) == list(range(6)) and seen[:6] != seen[6:]


def second_turn(**changes):
    ask, answer = talk("a", "b")
    return json.dumps({"messages": [ask, answer | changes]})


@pytest.mark.parametrize(
    ("row", "template", "cause"),
    [
        ("{", TEMPLATE, "line 2"),
        ('{"text": "hi"}', TEMPLATE, "line 2 .* lacks 'messages'"),
        ('{"messages": ["hi"]}', TEMPLATE, "line 2 .* not a conversation"),
        (json.dumps({"messages": calling({})}), TEMPLATE, "tool_calls .in line 2"),
        (json.dumps({"messages": talk("a", "b")[1:]}), TEMPLATE, "line 2 .* with no prompt"),
        (second_turn(role="asistant"), TEMPLATE, "line 2 .* the role 'asistant'"),
        (second_turn(weight=0.5), TEMPLATE, "line 2 .* weight must be 0 or 1"),
        (second_turn(content=[{"type": "image"}]), TEMPLATE, "line 2 .* text parts"),
        ("", TEMPLATE, "no assistant's answer"),
        ("", None, "chat template"),
    ],
)
def test_bad_chat_data_is_named(tmp_path, row, template, cause):
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": talk("long" * 9, "ok")}) + f"\n{row}")
    with pytest.raises(ValueError, match=cause):
        chat.read(str(tmp_path / "a.jsonl"), tokenizer(template), 16, print)
