"""Conversations as batches in which only the assistant's tokens have a loss.

Each record of the file is {"messages": [{"role": "user", "content": "Hi"}, ...]}. The model's chat
template turns a conversation into one text. The model is to learn the answers and not the prompts,
so every other token gets the label -100:

    text      <user> Hi <end> <assistant> Hello ! <end> <user> ...
    learnt    -      -  -     -           yes   yes yes -      -

Rows then differ widely in how many tokens count, which is what accumulate.py's weighting is for.

We hold the labels to one rule: all that the assistant says is in them, and each answer ends in a
token at which the model stops. A template that can't give that is refused.
"""

import copy
import functools
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jinja2 import TemplateError
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import data
from accumulate import IGNORE

ROW = """A chat row is {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant",
"content": "Hello!"}]}. Only the assistant's tokens are trained on, and not those of a turn with
"weight": 0. A row may have "tools", and a turn "tool_calls"."""
ANOTHER = "choose another model, or put another template in its chat_template.jinja"
Example = tuple[Tensor, Tensor]  # tokens, and the same with IGNORE for all but the assistant's


class TemplateFault(ValueError):
    """The row is in order, but this model's chat template can't teach it."""


def examples_of(
    messages: list[dict[str, Any]], tokenizer: Any, tools: Any = None
) -> Iterator[Example]:
    """An answer is what the template adds to the prompt for it, closing token included."""
    tools = json.loads(tools) if tools and isinstance(tools, str) else tools

    def template(turns: list[dict], **options: Any) -> str:
        try:
            return tokenizer.apply_chat_template(turns, tools or None, tokenize=False, **options)
        except (TypeError, TemplateError) as error:
            raise TemplateFault(f'says "{error}"') from None

    messages = [_with_standard_role(message, tokenizer) for message in messages]
    messages = _as_the_template_needs(messages, template)

    whole = template(messages)
    answers = defaultdict(list)  # for each text, where the answers in it start and end
    for index, message in enumerate(messages):
        if message["role"] != "assistant" or message.get("weight") == 0:
            continue
        if index == 0:
            raise ValueError('the assistant speaks with no prompt, so give that turn "weight": 0')
        prompt = template(messages[:index], add_generation_prompt=True)
        answered = template(messages[: index + 1])
        if not answered.startswith(prompt):
            raise TemplateFault("changes a prompt once it has been answered")
        _check_nothing_is_left_out(messages[: index + 1], answered[len(prompt) :], template)
        # Some templates rewrite an answer when the talk goes on: Qwen3's drops the reasoning. Such
        # an answer becomes an example of its own.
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


def end_at_stops(examples: list[Example], tokenizer: Any, stops: list[int]) -> list[int]:
    """Ends each answer's labels at its stop token, in place. Returns the stop tokens it needs.

    Those are `stops`, and perhaps one more: a base model doesn't yet stop at the end of a turn.
    """
    stops, added = list(stops), tokenizer.added_tokens_decoder

    def is_markup(token: int) -> bool:
        return token in added or token in stops or not tokenizer.decode([token]).strip()

    for tokens, labels in examples:
        ids = tokens.tolist()
        for start, end in _answers_in(labels):
            tail = end  # where the assistant's own words end
            while tail > start and is_markup(ids[tail - 1]):
                tail -= 1
            if not set(ids[tail:end]) & set(stops):
                special = [one for one in ids[tail:end] if one in added and added[one].special]
                if not special:
                    raise ValueError(
                        "the model's chat template ends an answer with no special token, so the "
                        f"model would never learn to stop; {ANOTHER}"
                    )
                stops.append(special[-1])
            stop = next(at for at in range(tail, end) if ids[at] in stops)
            labels[stop + 1 : end] = IGNORE
    return stops


def _answers_in(labels: Tensor) -> list[list[int]]:
    """Where each run of learnt tokens starts and ends."""
    edges = F.pad(labels != IGNORE, (1, 1)).diff().nonzero()
    return edges.view(-1, 2).tolist()


def batch_after(examples: list[Example], seen: int, size: int) -> dict[str, Tensor]:
    """The global batch that follows the first `seen` examples. Each epoch has its own order."""
    chosen = []
    for position in range(seen, seen + size):
        epoch, index = divmod(position, len(examples))
        chosen.append(examples[order(epoch, len(examples))[index]])
    return as_batch(chosen)


def as_batch(chosen: list[Example]) -> dict[str, Tensor]:
    # Attention is causal, so no real token sees the padding at the end, and we need no mask.
    tokens = pad_sequence([one for one, _ in chosen], batch_first=True)
    labels = pad_sequence([one for _, one in chosen], batch_first=True, padding_value=IGNORE)
    return {"inputs": tokens[:, :-1], "labels": labels[:, 1:]}


@functools.lru_cache(maxsize=1)
def order(epoch: int, count: int) -> np.ndarray:
    return np.random.RandomState(epoch).permutation(count)


def is_chat(path: str | None) -> bool:
    if path is None or not data.holds_records(Path(path)):
        return False
    _, first_row = next(data.read_records(Path(path)), ("", {}))
    return "messages" in first_row


def read(path: str, tokenizer: Any, seq_len: int | None, say: Callable) -> list[Example]:
    """The file's examples. With a `seq_len`, only the answers that end within it are learnt."""
    if not tokenizer.chat_template:
        raise ValueError(f"{path} holds conversations, so choose a model with a chat template")
    examples: list[Example] = []
    for place, row in data.read_records(Path(path)):
        try:
            examples += examples_of(row["messages"], tokenizer, row.get("tools"))
        except TemplateFault as fault:
            raise ValueError(f"the model's chat template {fault} (in {place}); {ANOTHER}") from None
        except KeyError as error:
            raise ValueError(f"{place} lacks {error}") from None
        except (ValueError, TypeError, IndexError, AttributeError) as error:
            raise ValueError(f"{place} is not a conversation to learn: {error}") from None

    kept, answers, too_late = [], 0, 0
    for tokens, labels in examples:
        ends = [end for _, end in _answers_in(labels)]
        fitting = [end for end in ends if seq_len is None or end <= seq_len + 1]
        answers += len(ends)
        too_late += len(ends) - len(fitting)
        if fitting:
            kept.append((tokens[: fitting[-1]], labels[: fitting[-1]]))
    counts = f"{answers} in all, of which --seq-len leaves out {too_late}"
    if not kept:
        raise ValueError(f"{path} has no assistant's answer to learn: {counts}")
    say(f"answers in {path}: {counts}")
    return kept


# Conversations as people write them. A template prints whatever it is given, with no complaint.

_ROLES = {"system", "developer", "user", "assistant", "tool", "function", "ipython", "observation"}
_SYNONYMS = {"human": "user"} | dict.fromkeys(("gpt", "model", "bot", "ai"), "assistant")


def _with_standard_role(message: dict[str, Any], tokenizer: Any) -> dict[str, Any]:
    """An answer under another name would never be trained on."""
    role = str(message["role"]).strip().lower()
    role = _SYNONYMS.get(role, role)
    if role not in _ROLES:
        role = message["role"]
        if not any(f"{quote}{role}{quote}" in str(tokenizer.chat_template) for quote in "'\""):
            raise ValueError(f"the chat template doesn't know the role {role!r}")
    if message.get("weight") not in (None, 0, 1):
        raise ValueError(f"a turn's weight must be 0 or 1, not {message['weight']!r}")
    return message | {"role": role}


def _as_the_template_needs(messages: list[dict], template: Callable[..., str]) -> list[dict]:
    """Templates differ in the forms that they take, so we try the given one, and then the plain."""
    try:
        text = template(messages)
        fits = all(_is_printed_rightly(message, text) for message in messages)
    except TemplateFault:
        fits = False
    return messages if fits else [_plain(message) for message in messages]


def _check_nothing_is_left_out(messages: list[dict], answer: str, template: Callable) -> None:
    """`answer` is how the template prints the last message. It may change the spacing."""
    *before, message = messages
    for key in ("content", "reasoning_content", "reasoning", "thinking"):
        said = message.get(key)
        for text in [said] if isinstance(said, str) else _texts_of(said):
            for part in re.split("</?think>", text):  # the prompt may have the opening tag
                if "".join(part.split()) not in "".join(answer.split()):
                    raise TemplateFault(f"leaves out some of an answer's {key}")
    for key in ("tool_calls", "function_call"):
        if calls := message.get(key):
            fewer = {name: message[name] for name in message if name != key}
            if isinstance(calls, list) and len(calls) > 1:
                fewer[key] = calls[:-1]
            if _prints_the_same(template, messages, [*before, fewer]):
                raise TemplateFault(f"leaves out an answer's {key}")


def _is_printed_rightly(message: dict[str, Any], text: str) -> bool:
    content = message.get("content", "")
    if not isinstance(content, str):
        is_all_there = all(part.strip() in text for part in _texts_of(content))
        if repr(content) in text or not is_all_there:
            return False
    for call in message.get("tool_calls") or []:
        arguments = call.get("function", call).get("arguments")
        if isinstance(arguments, str):  # JSON already, which the template may have quoted again
            quoted = json.dumps(arguments, ensure_ascii=False)
            if quoted in text or arguments not in text:
                return False
    return True


def _plain(message: dict[str, Any]) -> dict[str, Any]:
    """With its content as one string, and each call's arguments as a dict."""
    message = copy.deepcopy(message)
    if not isinstance(message.get("content", ""), str):
        message["content"] = "".join(_texts_of(message["content"]))
    for call in message.get("tool_calls") or []:
        function = call.get("function", call)
        if isinstance(function.get("arguments"), str):
            function["arguments"] = json.loads(function["arguments"] or "{}")
    return message


def _texts_of(content: Any) -> list[str]:
    """Of content that is None, or a list of parts such as {"type": "text", "text": "Hi"}."""
    parts = [] if content is None else content
    if not isinstance(parts, list) or not all(isinstance(p, dict) and "text" in p for p in parts):
        raise ValueError("a turn's content is neither a string nor a list of text parts")
    return [part["text"] for part in parts]


def _prints_the_same(template: Callable[..., str], these: list[dict], those: list[dict]) -> bool:
    try:
        return template(these) == template(those)
    except TemplateFault:  # so it does look at the difference
        return False
