"""What the engine's tests share: the two paths, and a reference built on the native cache."""

import copy
from dataclasses import dataclass

import pytest
import torch
from transformers import DynamicCache

from oscar_kv.attention import PAGE
from oscar_kv.attention.spec import gather
from oscar_kv.cache.file import CACHE_FILE
from oscar_kv.models import cache_argument, is_latent
from tests.tiny_models import tiny_model

# Each head shape costs a kernel compile, so the GPU tests use Qwen3-8B's wherever they can.
QWEN3_8B_HEADS = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}


@dataclass(frozen=True)
class Path:
    name: str
    device: str
    dtype: torch.dtype
    tolerance: float  # relative error of logits

    def model(self, family="llama", **config):
        shape = QWEN3_8B_HEADS if self.name == "fused" else {}
        return tiny_model(family, dtype=self.dtype, **shape | config).to(self.device)


CPU = Path("cpu", "cpu", torch.float32, 1e-4)
GPU = Path("fused", "cuda", torch.bfloat16, 5e-2)
both_paths = pytest.mark.parametrize(
    "path", [pytest.param(CPU, id="cpu"), pytest.param(GPU, id="gpu", marks=pytest.mark.gpu)]
)


def tokens(*shape, seed=0):
    return torch.randint(3, 259, shape, generator=torch.Generator().manual_seed(seed))


def error(found, expected):
    return float((found.float() - expected.float()).norm() / expected.float().norm())


@torch.no_grad()
def forward(model, cache, ids, mask=None):
    """The logits of `ids`. `mask` covers the cached tokens too."""
    inputs = {"input_ids": ids.to(model.device)}
    if mask is not None:
        inputs["attention_mask"] = mask = mask.to(model.device)
        inputs["position_ids"] = (mask.cumsum(1) - 1).clamp_min(0)[:, -ids.shape[1] :]
    return model(**inputs, **cache_argument(model, cache)).logits


def generate(model, cache, ids, count, **settings):
    settings = {"attention_mask": torch.ones_like(ids), "do_sample": False, "eos_token_id": None} | settings
    settings["attention_mask"] = settings["attention_mask"].to(model.device)
    settings |= {} if cache is None else cache_argument(model, cache)
    return model.generate(ids.to(model.device), max_new_tokens=count, return_dict_in_generate=True, **settings)


def rewrite_as_version_1(path):
    header, tensors = CACHE_FILE.read(path)
    header.pop("digests", None)
    CACHE_FILE.write(path, header | {"version": 1}, tensors)


class Reference:
    """One sequence on the native cache and native attention, with old tokens replaced by what their codes stand for.

    It reads the codes from the cache under test, because rounding them again would turn the last bit of a key into
    another code. It checks instead that each is about as near to its own token as the codec gets, and in float32
    that its scales are the codec's.
    """

    def __init__(self, model, profile, sink=64, recent=256):
        self.model, self.profile, self.sink, self.ring = model, profile, sink, max(recent, 1)
        self.native, self.exact = DynamicCache(config=model.config), {}
        self.length, self.overwritten = 0, set()
        self.order = slice(None, None, -1 if is_latent(model.config) else 1)  # native keeps a latent as its keys

    def fork(self):
        return copy.deepcopy(self, {id(self.model): self.model, id(self.profile): self.profile})

    def crop(self, count):
        self.length -= count
        self.exact = {index: [side[:, :, : self.length] for side in exact] for index, exact in self.exact.items()}
        self.overwritten = {position for position in self.overwritten if position < self.length}

    def forward(self, ids, cache, row=0):
        """The logits [n, vocabulary] of `ids` [n], which `row` of `cache` has just taken."""
        packed = sorted(self.overwritten | set(range(self.sink, self.length + 1 - self.ring)))
        for index, exact in self.exact.items():
            seen = [side.clone() for side in exact]
            for side, restored in zip(seen, self._restored(cache, index, row, packed) if packed else (), strict=False):
                side[0, :, packed] = restored.to(side.dtype)
            self.native.layers[index].keys, self.native.layers[index].values = seen[self.order]
        logits = forward(self.model, self.native, ids[None])[0]
        for index in self.profile.layers:
            layer = self.native.layers[index]
            new = [side[:, :, -len(ids) :] for side in (layer.keys, layer.values)[self.order]]
            old = self.exact.get(index, [side[:, :, :0] for side in new])
            self.exact[index] = [torch.cat(pair, 2) for pair in zip(old, new, strict=True)]
        self.length += len(ids)
        self.overwritten |= set(range(self.sink, self.length - self.ring))
        return logits

    def _restored(self, cache, index, row, positions):
        layer, exact = cache.layers[index], [side[0, :, positions].float() for side in self.exact[index]]
        pages, device = layer.cache.layout.sequences[row].pages, exact[0].device
        slots = torch.tensor([pages[at // PAGE] * PAGE + at % PAGE for at in positions], device=device)
        restored, codec = layer.store.read_packed(slots), self.profile.layers[index].to(device)
        ideal = []
        for side, vectors, sections in zip((codec.key, codec.value), exact, layer.store.sections, strict=True):
            codes, scales = side.encode(vectors)
            ideal.append(side.decode(codes, scales))
            if self.model.dtype == torch.float32:
                assert error(gather(sections, slots)[1], scales) < 2**-7, "the scales are not the codec's"
        found, best = (
            (torch.cat(list(sides), 2) - torch.cat(exact, 2)).square().sum((0, 2)).sqrt() for sides in (restored, ideal)
        )
        assert (found < 1.5 * best).all(), "a slot holds another token's codes"
        return restored


def assert_follows_reference(path, model, cache, reference, chunks):
    for chunk in chunks:
        assert error(forward(model, cache, chunk[None])[0], reference.forward(chunk, cache)) < path.tolerance
    assert {cache.layers[index].store.path for index in reference.profile.layers} == {path.name}
