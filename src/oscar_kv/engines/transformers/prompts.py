"""A prompt's tokens: by itself, or after those of a saved cache."""

from typing import Any

import torch
from jinja2 import TemplateError
from torch import Tensor

from oscar_kv.cache.snapshot import Snapshot
from oscar_kv.errors import OscarError
from oscar_kv.texts.prompts import tokenize

Prompt = str | list[dict[str, Any]]

_TELLING = 32  # tokens that two different texts are unlikely to start with
_DRIFT = 16  # tokens by which a template's opening may grow from one day to the next
_ANSWER = "<the saved answer>"


def encode_prompt(tokenizer: Any, config: Any, prompt: Prompt, *, raw: bool = False) -> Tensor:
    """Token ids [1, n] of a text or of chat messages, through the model's chat template if it has one."""
    plain = _is_plain(tokenizer, prompt, raw)
    text = str(prompt) if plain else _templated(tokenizer, _messages(prompt))
    return torch.tensor([tokenize(tokenizer, text, special=plain, context=context_limit(config))])


def encode_after(saved: Snapshot, tokenizer: Any, config: Any, prompt: Prompt, *, raw: bool) -> tuple[Tensor, bool]:
    """All the ids [1, n], and whether the prompt repeats the saved text. If it does not, it follows that text."""
    if len(saved.ids) > 1 or saved.sequences[0].gaps or saved.ids.min() < 0:
        raise OscarError(f"{saved.source} holds a batch, padding or embeddings. Load it with OscarCache.load instead.")
    held, ids = saved.ids[0].tolist(), encode_prompt(tokenizer, config, prompt, raw=raw)[0].tolist()
    # Every prompt starts with the template's opening. Some hold the date, so the saved opening replaces today's.
    opening = min(_shared(ids, encode_prompt(tokenizer, config, text, raw=raw)[0].tolist()) for text in ("A", "1"))
    telling, places = ids[opening : opening + _TELLING], (opening, *range(opening + _DRIFT))
    start = next((at for at in places if len(telling) == _TELLING and held[at : at + _TELLING] == telling), None)
    if ids[: len(held)] == held:
        start = opening
    elif start is not None:
        ids = held[:start] + ids[opening:]
    elif _is_plain(tokenizer, prompt, raw):
        ids = held + tokenize(tokenizer, str(prompt), special=False)
    else:
        earlier = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _ANSWER}]
        _, found, turn = _templated(tokenizer, earlier + _messages(prompt)).partition(_ANSWER)
        if not found:
            raise OscarError("The model's chat template drops earlier answers, so no turn can follow. Use --raw.")
        new = tokenize(tokenizer, turn, special=False)
        ids = held + new[held[-1] == new[0] and new[0] in tokenizer.all_special_ids :]  # a turn ends only once
    if len(ids) >= (limit := context_limit(config) or len(ids) + 1):
        raise OscarError(
            f"With {saved.source}, the prompt has {len(ids):,} tokens and the model's context is {limit:,}. Shorten it."
        )
    return torch.tensor([ids]), start is not None


def context_limit(config: Any) -> int | None:
    text = config.get_text_config(decoder=True)
    limit, rope = getattr(text, "max_position_embeddings", None), getattr(text, "rope_parameters", None) or {}
    if limit and rope.get("factor"):  # users add scaled RoPE to a config without raising its limit
        return max(limit, int(rope["factor"] * (rope.get("original_max_position_embeddings") or limit)))
    return limit


def _is_plain(tokenizer: Any, prompt: Prompt, raw: bool) -> bool:
    plain = raw or not tokenizer.chat_template
    if plain and not isinstance(prompt, str):
        raise OscarError("The prompt is a chat, and no chat template applies. Give plain text.")
    return plain


def _messages(prompt: Prompt) -> list[dict[str, Any]]:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def _templated(tokenizer: Any, messages: list[dict[str, Any]]) -> str:
    try:
        return str(tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))
    except TemplateError as error:
        raise OscarError(f"The model's chat template refuses the prompt: {error}. Change the messages.") from error


def _shared(first: list[int], second: list[int]) -> int:
    return next(
        (at for at, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1]),
        min(len(first), len(second)),
    )
