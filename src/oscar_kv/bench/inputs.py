"""Stores and tensors of random content. Zeros would flatter a GPU, which spends less power on them."""

import torch
from torch import Tensor

from oscar_kv.attention import PAGE, PageTable, Store, Windows, create_store, pool
from oscar_kv.codec import LayerCodec
from oscar_kv.errors import OscarError

ROUNDINGS = {"refined": "feedback", "paper": "minmax"}


def rounding_of(method: str) -> str:
    if method not in ROUNDINGS:
        raise OscarError(f"The speed benchmarks have no method {method!r}. Use refined or paper.")
    return ROUNDINGS[method]


def normal(*shape: int) -> Tensor:
    return torch.randn(*shape, dtype=torch.bfloat16, device="cuda")


def fill(store: Store) -> None:
    """Give every slot random codes with plausible scales, and every window random rows."""
    store.pool.random_(0, 256)
    for codec, (_, scales) in zip(
        (store.codec.key, store.codec.value), pool.sections(store.pool, store.codec), strict=True
    ):
        scales.uniform_(2 / 2**codec.bits, 6 / 2**codec.bits)
        if codec.has_centre:
            scales[..., 1::2].normal_(0, 0.1)
    store.exact.normal_()


def filled_store(codec: LayerCodec, kv_heads: int, lengths: list[int]) -> tuple[Store, PageTable]:
    """A full store with a row for each length. The rows share no page, and the pages are shuffled."""
    pages = [-(-length // PAGE) for length in lengths]
    store = create_store(
        LayerCodec(codec.key, codec.value),  # a layer of its own, so that its matrices are as cold as its pages
        kv_heads=kv_heads,
        windows=Windows(),
        dtype=torch.bfloat16,
        device="cuda",
        slots=sum(pages) * PAGE,
        rows=len(lengths),
    )
    fill(store)
    first_slots = (torch.randperm(sum(pages), dtype=torch.int32) * PAGE).split(pages)
    return store, PageTable(torch.nn.utils.rnn.pad_sequence(list(first_slots), batch_first=True).cuda(), PAGE)
