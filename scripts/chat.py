"""Conversations as batches in which only the assistant's tokens have a loss.

Each line of the file is {"messages": [{"role": "user", "content": "Hi"}, ...]}. The model's chat
template turns a conversation into one text. The model is to learn the answers and not the prompts,
so every other token gets the label -100:

    text      <user> Hi <end> <assistant> Hello ! <end> <user> ...
    learnt    -      -  -     -           yes   yes yes -      -

Rows then differ widely in how many tokens count, which is what accumulate.py's weighting is for.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jinja2 import TemplateError
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import data
from accumulate import IGNORE

ROW = """A chat row is {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant",
"content": "Hello!"}]}. Only the assistant's tokens are trained on."""
Example = tuple[Tensor, Tensor]  # tokens, and the same with IGNORE for all but the assistant's


def examples_of(messages: list[dict[str, Any]], tokenizer: Any) -> Iterator[Example]:
    """An answer is what the template adds to the prompt for it, closing token included."""

    def render(count: int, **options: Any) -> str:
        return tokenizer.apply_chat_template(messages[:count], tokenize=False, **options)

    whole = render(len(messages))
    answers = defaultdict(list)  # for each text, where the answers in it start and end
    for index, message in enumerate(messages):
        if message["role"] == "assistant" and index > 0:
            prompt, answered = render(index, add_generation_prompt=True), render(index + 1)
            if not answered.startswith(prompt):
                raise ValueError("the chat template changes a prompt once it has been answered")
            # Some templates rewrite an answer when the talk goes on: Qwen3's drops the reasoning.
            # Such an answer becomes an example of its own.
            text = whole if whole.startswith(answered) else answered
            answers[text].append((len(prompt), len(answered)))

    for text, spans in answers.items():
        encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        is_answer = [
            any(start < token_end <= end for start, end in spans)
            for _, token_end in encoded.offset_mapping
        ]
        tokens = torch.tensor(encoded.input_ids)
        yield tokens, torch.where(torch.tensor(is_answer), tokens, IGNORE)


def batch(examples: list[Example], step: int, size: int) -> dict[str, Tensor]:
    """The global batch of a step. Each pass over the examples has an order of its own."""
    chosen = []
    for position in range((step - 1) * size, step * size):
        epoch, index = divmod(position, len(examples))
        chosen.append(examples[order(epoch, len(examples))[index]])
    # Attention is causal, so no real token sees the padding at the end, and we need no mask.
    tokens = pad_sequence([one for one, _ in chosen], batch_first=True)
    labels = pad_sequence([one for _, one in chosen], batch_first=True, padding_value=IGNORE)
    return {"inputs": tokens[:, :-1], "labels": labels[:, 1:]}


@functools.lru_cache(maxsize=1)
def order(epoch: int, count: int) -> np.ndarray:
    return np.random.RandomState(epoch).permutation(count)


def is_chat(path: str | None) -> bool:
    if path is None or not path.lower().removesuffix(".gz").endswith((".jsonl", ".ndjson")):
        return False
    _, first_row = next(data.read_jsonl(Path(path)), (0, {}))
    return "messages" in first_row


def read(path: str, tokenizer: Any, seq_len: int, say: Callable[[str], None]) -> list[Example]:
    """The file's examples, cut to `seq_len` inputs. Those left with no answer are dropped."""
    if not tokenizer.chat_template:
        raise ValueError(f"{path} holds conversations, so choose a model with a chat template")
    examples: list[Example] = []
    for number, row in data.read_jsonl(Path(path)):
        try:
            examples += examples_of(row["messages"], tokenizer)
        except KeyError as error:
            raise ValueError(f"line {number} of {path} lacks {error}") from None
        except (ValueError, TypeError, IndexError, TemplateError) as error:
            raise ValueError(f"line {number} of {path} is not a conversation: {error}") from None

    too_long = sum(len(tokens) > seq_len + 1 for tokens, _ in examples)
    cut = [(tokens[: seq_len + 1], labels[: seq_len + 1]) for tokens, labels in examples]
    kept = [(tokens, labels) for tokens, labels in cut if (labels != IGNORE).any()]
    if not kept:
        raise ValueError(f"{path} has no assistant's answer within --seq-len {seq_len} tokens")
    dropped = len(cut) - len(kept)
    say(f"{len(cut)} examples; --seq-len cuts {too_long}, and leaves {dropped} with no answer")
    return kept
