"""A batch of prompts in a transformers model, read in chunks and then continued a token at a time."""

import contextlib
import copy
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from oscar_kv.errors import OscarError
from oscar_kv.models import cache_argument, explained

BATCH = 16
BATCH_TOKENS = 32768  # of prompts, padding included; a longer prompt runs alone
PREFILL_CHUNK = 2048

_Request = TypeVar("_Request")


def batches(prompts: Iterable[tuple[_Request, list[int]]], size: int) -> Iterator[list[tuple[_Request, list[int]]]]:
    """Prompts of like length go together, the shortest first."""
    batch: list[tuple[_Request, list[int]]] = []
    for request, ids in sorted(prompts, key=lambda pair: len(pair[1])):
        if batch and (
            len(batch) == size
            or (len(batch) + 1) * len(ids) > BATCH_TOKENS
            or len(ids) - len(batch[0][1]) > PREFILL_CHUNK // 2  # padding costs as much as text
        ):
            yield batch
            batch = []
        batch.append((request, ids))
    if batch:
        yield batch


def context_length(config: Any) -> int:
    return getattr(config.get_text_config(decoder=True), "max_position_embeddings", None) or 2**31


def end_tokens(model: Any, tokenizer: Any) -> set[int]:
    ends = model.generation_config.eos_token_id
    return {*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id}


@contextlib.contextmanager
def generating(model: str) -> Iterator[None]:
    """Without gradients, and with failures that name their fix."""
    with explained(model), torch.no_grad():
        try:
            yield
        except torch.OutOfMemoryError as error:
            raise OscarError("Out of memory. Lower --concurrency, or use --engine vllm or sglang.") from error


class Decoder:
    """`logits` [rows, vocab] predict the next token of each row."""

    def __init__(
        self, model: Any, cache: Any, prompts: Sequence[list[int]], last: int = PREFILL_CHUNK, prefilled: int = 0
    ) -> None:
        """The `last` tokens get a chunk of their own. The cache already holds the first `prefilled`."""
        self._model, self._cache, width = model, cache, max(map(len, prompts))
        ids = torch.tensor([[0] * (width - len(row)) + row for row in prompts], device=model.device)
        mask = torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in prompts], device=model.device)
        # Chunks are counted from the end, where the rows line up: each row is then cut as it would be alone.
        cuts = [prefilled, *reversed(range(width - last, prefilled, -PREFILL_CHUNK)), width]
        for start, end in itertools.pairwise(cuts):
            self._forward(ids[:, start:end], mask[:, :end])

    def step(self, tokens: dict[int, int]) -> None:
        """Give these rows a token each, and drop the others. The rows are then numbered anew."""
        mask = self._mask
        if len(tokens) < len(mask):
            kept = torch.tensor(list(tokens), device=mask.device)
            self._cache.reorder_cache(kept)
            mask = mask[kept]
        self._forward(mask.new_tensor(list(tokens.values()))[:, None], torch.nn.functional.pad(mask, (0, 1), value=1))

    def fork(self) -> "Decoder":
        other = copy.copy(self)
        other._cache = copy.deepcopy(self._cache)
        return other

    def _forward(self, ids: torch.Tensor, mask: torch.Tensor) -> None:
        """`ids` is [rows, new], and `mask` [rows, cached + new]."""
        positions = (mask.cumsum(1)[:, -ids.shape[1] :] - 1).clamp(min=0)
        arguments = {"attention_mask": mask, "position_ids": positions, **cache_argument(self._model, self._cache)}
        self._mask, self.logits = mask, self._model(ids, **arguments, use_cache=True, logits_to_keep=1).logits[:, -1]
