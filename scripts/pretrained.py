"""Reads a Hugging Face model for finetune_hf.py, and writes a tuned copy that has lost nothing.

`name` is a hub name or a folder. transformers does all the fetching, so that only the files that it
needs are downloaded.
"""

import json
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.modeling_utils import load_state_dict
from transformers.utils import cached_file

from chores import reading
from chores.report import say

WEIGHTS = ["model.safetensors", "pytorch_model.bin"]  # in the order that transformers looks
PROCESSORS = ["processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"]
# Older files also store tables that a model now computes: causal masks, and positions.
NOT_A_WEIGHT = re.compile(r"\b(attn|attention)\.(masked_)?bias$|inv_freq$|position_ids$")


def read_tokenizer(name: str) -> Any:
    with _blaming_lfs_pointers(name):
        return AutoTokenizer.from_pretrained(name)


def read_model(name: str) -> Any:
    """Refuses a model that we could not write back whole."""
    with _blaming_lfs_pointers(name):
        config = AutoConfig.from_pretrained(name)
    if any(getattr(one, "quantization_config", None) for one in (config, config.get_text_config())):
        raise ValueError(f"{name} has quantized weights, so choose the unquantized model")
    with _blaming_lfs_pointers(name):
        model, info = AutoModelForCausalLM.from_pretrained(
            name, output_loading_info=True, ignore_mismatched_sizes=True
        )
    if absent := [*info["missing_keys"], *(key for key, *_ in info["mismatched_keys"])]:
        raise ValueError(f"the weights in {name} lack a {min(absent)} that fits its config.json")
    if info["unexpected_keys"] or type(model.config) is not type(config):
        lost = min(info["unexpected_keys"], default="what is not for text")
        raise ValueError(f"a tuned copy of {name} would lose {lost}, so choose a text-only model")
    if not _weight_files(name):  # `write_model` will need them, and that is too late to find out
        raise ValueError(f"{name} has no {' or '.join(WEIGHTS)}, so save it with save_pretrained")
    return model


def write_model(out: Path, weights: dict[str, Tensor], name: str, stops: list[int]) -> None:
    """Writes the model `name` to `out`, with these weights and these stop tokens."""
    model = read_model(name)
    model.load_state_dict(weights)  # which casts each to the dtype that it came in
    # save_pretrained refuses some published generation settings, so we write those ourselves.
    generation, model.generation_config = model.generation_config, GenerationConfig()
    model.save_pretrained(out)
    generation.eos_token_id = stops or None
    generation.to_json_file(out / "generation_config.json")
    for file_name in PROCESSORS:  # for a model that also takes images
        if file := _find(name, file_name):
            shutil.copyfile(file, out / file_name)
    if ignored := _ignored_weights(model, name, out):
        _add_weights(out, ignored)
        _check_opens_as(model, out)
        say(f"carried over {len(ignored)} weights unchanged, such as {min(ignored)}")


def _ignored_weights(model: Any, name: str, out: Path) -> dict[str, Tensor]:
    """The weights that are in the files of `name`, and that the model did not write to `out`.

    Some files have weights that only other programs use, such as the `mtp.*` layers that predict
    several tokens ahead. transformers passes over them, and leaves them out of its report too.
    """
    # A key can also be absent because it was written under another name. To add its untuned weight
    # would be wrong, so we take only the keys that the model's class says that it passes over.
    patterns = model._keys_to_ignore_on_load_unexpected
    if not patterns:  # as for most models, whose files we then need not read again
        return {}
    kept = set(model.state_dict())
    for file in _weight_files(str(out)):
        kept.update(load_state_dict(file, map_location="meta"))

    def is_ignored(key: str) -> bool:
        is_passed_over = any(re.search(pattern, key) for pattern in patterns)
        is_kept = key in kept or f"{model.base_model_prefix}.{key}" in kept  # as GPT-2's keys are
        return is_passed_over and not is_kept and not NOT_A_WEIGHT.search(key)

    ignored = {}
    for file in _weight_files(name):
        for key, weight in load_state_dict(file).items():
            if is_ignored(key):
                ignored[key] = weight.contiguous().clone()  # safetensors takes no shared memory
    return ignored


def _add_weights(folder: Path, weights: dict[str, Tensor]) -> None:
    """Adds them to the last file of weights, and to the index if the model has several files."""
    last, scratch = _weight_files(str(folder))[-1], folder / ".weights.partial"
    save_file(load_file(last) | weights, scratch, {"format": "pt"})
    scratch.replace(last)
    index_file = folder / "model.safetensors.index.json"
    if index_file.exists():
        index = json.loads(index_file.read_bytes())
        index["weight_map"] |= dict.fromkeys(weights, last.name)
        index["metadata"]["total_size"] += sum(weight.nbytes for weight in weights.values())
        index_file.write_text(json.dumps(index, indent=2) + "\n")


def _check_opens_as(model: Any, out: Path) -> None:
    """Opens `out` as a user would, and checks that it gives the tuned weights.

    We expect transformers to pass over the weights that we added. If it loaded one after all, that
    untuned weight would take a tuned one's place, with no error.
    """
    opened = AutoModelForCausalLM.from_pretrained(out).state_dict()
    for key, weight in model.state_dict().items():
        if not weight.equal(opened[key]):
            for file in _weight_files(str(out)):
                file.unlink()
            raise ValueError(f"{key} can't be written back, so the weights stay in the checkpoint")


def _weight_files(name: str) -> list[Path]:
    """The files from which `from_pretrained` reads the weights: one, or those of an index."""
    for file_name in WEIGHTS:
        if file := _find(name, file_name):
            return [file]
        if index := _find(name, f"{file_name}.index.json"):
            shards = set(json.loads(index.read_bytes())["weight_map"].values())
            return [index.parent / shard for shard in sorted(shards)]
    return []


def _find(name: str, file_name: str) -> Path | None:
    """One of the model's files, which is fetched if need be. None if the model has no such file."""
    try:
        return Path(cached_file(name, file_name))
    except OSError:
        return None


@contextmanager
def _blaming_lfs_pointers(name: str) -> Iterator[None]:
    """We look only after a failure, since a clone may well have pointers for files not needed."""
    try:
        yield
    except Exception:
        reading.check_no_lfs_pointer_in(Path(name))
        raise
