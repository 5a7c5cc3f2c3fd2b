"""A prompt's tokens: by itself, or after those of a saved cache."""

from typing import Any

import torch
from torch import Tensor

from oscar_kv.cache.snapshot import Snapshot
from oscar_kv.errors import OscarError
from oscar_kv.texts.chat import Chat, Document, as_messages, fields_of, render
from oscar_kv.texts.prompts import tokenize

_ANSWER = "<the saved answer>"


def encode_prompt(tokenizer: Any, config: Any, prompt: Document, *, raw: bool = False) -> Tensor:
    """Token ids [1, n] of a text or of chat messages, through the model's chat template if it has one."""
    plain = _is_plain(tokenizer, prompt, raw)
    text = str(prompt) if plain else render(tokenizer, prompt, reply=True)
    return torch.tensor([tokenize(tokenizer, text, special=plain, context=context_limit(config))])


def encode_after(saved: Snapshot, tokenizer: Any, config: Any, prompt: Document, *, raw: bool) -> Tensor:
    """Token ids [1, n] of the saved text and then the prompt. A prompt that begins with all that text stays as is."""
    held, whole = saved.ids[0].tolist(), encode_prompt(tokenizer, config, prompt, raw=raw)
    if whole[0, : len(held)].tolist() == held:
        return whole
    if _is_plain(tokenizer, prompt, raw):
        ids = held + tokenize(tokenizer, str(prompt), special=False)
    else:
        new = tokenize(tokenizer, _next_turn(tokenizer, prompt), special=False)
        ids = held + new[held[-1] == new[0] and new[0] in tokenizer.all_special_ids :]  # a turn ends only once
    if len(ids) >= (limit := context_limit(config) or len(ids) + 1):
        raise OscarError(
            f"With {saved.source}, the prompt has {len(ids):,} tokens and the model's context is {limit:,}. Shorten it."
        )
    return torch.tensor([ids])


def context_limit(config: Any) -> int | None:
    text = config.get_text_config(decoder=True)
    limit, rope = getattr(text, "max_position_embeddings", None), getattr(text, "rope_parameters", None) or {}
    if limit and rope.get("factor"):  # users add scaled RoPE to a config without raising its limit
        return max(limit, int(rope["factor"] * (rope.get("original_max_position_embeddings") or limit)))
    return limit


def _is_plain(tokenizer: Any, prompt: Document, raw: bool) -> bool:
    plain = raw or not tokenizer.chat_template
    if plain and not isinstance(prompt, str):
        raise OscarError("The prompt is a chat, and no chat template applies. Give plain text.")
    return plain


def _next_turn(tokenizer: Any, prompt: Document) -> str:
    """What the chat template writes after an earlier answer."""
    earlier = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _ANSWER}]
    messages, fields = as_messages(prompt), fields_of(prompt)
    if fields.keys() & {"tools", "documents"} or any(each["role"] in ("system", "developer") for each in messages):
        raise OscarError(
            "A system prompt, tools or documents open a conversation, so they cannot follow the saved one. "
            "Leave them out, or give the whole conversation with --whole-prompt."
        )
    _, found, turn = render(tokenizer, Chat(earlier + messages, fields), reply=True).partition(_ANSWER)
    if not found:
        raise OscarError("The model's chat template drops earlier answers, so no turn can follow. Use --raw.")
    return turn
