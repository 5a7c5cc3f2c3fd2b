"""Stores and tensors of random content. Zeros would flatter a GPU, which spends less power on them."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from oscar_kv import defaults, methods
from oscar_kv.attention import PAGE, BlockTable, LayerSpec, Store, Windows, open_store
from oscar_kv.codec import Codec, LayerCodec
from oscar_kv.codec.synthetic import random_codec
from oscar_kv.models import attention_layers
from oscar_kv.profile import ModelIdentity, Profile

# Speed depends on how the widths fall, so they follow every third layer of SmolLM3-3B, and average 2.25 bits
# as it does: the keys of its four KV heads, then their values.
_WIDTHS: tuple[str, ...] = ("1222 1111", "1122 2222", "1212 1211", "2242 1122", "1442 1441", "4244 4444")
_WIDTHS += ("2444 1442", "2212 2112", "2212 2112", "4224 4424", "2221 1111", "1222 1122")
_LATENT_WIDTHS = ("4 2", "2 2")  # of the rotary key and the latent: 162 bytes a token, the most that a default takes


def layer_codecs(
    method: str, head_dim: int, kv_heads: int, group_size: int = defaults.GROUP_SIZE, value_dim: int | None = None
) -> list[LayerCodec]:
    """Random matrices in a method's layout, for as many layers as it takes to be typical of a model."""
    traits, sizes = methods.traits(method), (head_dim, value_dim or head_dim)

    @functools.cache
    def side(seed: int, digits: str) -> Codec:
        bits = tuple(int(digits[head % len(digits)]) for head in range(kv_heads)) if digits else 2
        return random_codec(sizes[seed], kv_heads, traits.rounding, bits=bits, group_size=group_size, seed=seed)

    if not traits.by_head or sizes[0] % 32 or sizes[1] % 32:
        return [LayerCodec(side(0, ""), side(1, ""))]
    layers = _LATENT_WIDTHS if sizes[1] > sizes[0] else _WIDTHS
    return [LayerCodec(side(0, keys), side(1, values)) for keys, values in map(str.split, layers)]


def synthetic_profile(config: Any) -> Profile:
    """Random matrices in the default method's layout, for a model's config. Speed does not depend on their values."""
    identity = ModelIdentity.from_config(config)
    shapes = {index: identity.shape(index)[1:] for index in attention_layers(config)}
    codecs = {
        (heads, keys, values): itertools.cycle(layer_codecs("refined", keys, heads, value_dim=values))
        for heads, keys, values in set(shapes.values())
    }
    return Profile("refined", identity, {index: next(codecs[shape]) for index, shape in shapes.items()})


def normal(*shape: int, device: str = "cuda") -> Tensor:
    return torch.randn(*shape, dtype=torch.bfloat16, device=device)


def server_windows(method: str, spare: int = 0) -> Windows:
    """As a server has them: in the largest pages that fit one of 2-bit codes."""
    bits = methods.traits(method).window_bits
    return Windows(spare=spare, bits=bits, page_size=2 * PAGE // bits)


def filled_store(
    codec: LayerCodec, kv_heads: int, lengths: list[int], windows: Windows, device: str = "cuda"
) -> tuple[Store, BlockTable]:
    """A store of random codes with plausible scales, for requests of these lengths. Their pages are shuffled."""
    pages, entries = (
        [-(-length // PAGE) for length in lengths],
        len(lengths) * (windows.pages if windows.page_size else 1),
    )
    # A layer of its own, so that its matrices are as cold as its pages.
    spec = LayerSpec(LayerCodec(codec.key, codec.value), kv_heads, windows, torch.bfloat16)
    store = open_store(spec, *spec.allocate(sum(pages), entries, device))
    store.pool.random_(0, 256)
    for section in itertools.chain(*store.sections):
        section.scales.uniform_(2 / 2**section.bits, 6 / 2**section.bits)
        if codec.key.has_centre:
            section.scales[..., 1::2].normal_(0, 0.1)
    for side in store.window_sides:
        if side.scales is None:
            side.vectors.normal_()
        else:
            side.vectors.random_(1, 256)
            side.scales.uniform_(0.01, 0.02)
    first_slots = (torch.randperm(sum(pages), dtype=torch.int32) * PAGE).split(pages)
    table = torch.nn.utils.rnn.pad_sequence(list(first_slots), batch_first=True).to(device)
    window_pages = torch.randperm(entries, dtype=torch.int32).view(len(lengths), -1).to(device)
    return store, BlockTable(table, PAGE, window_pages if windows.page_size else None)
