"""Building and choosing kernels. NVRTC needs no GPU."""

import ctypes
import itertools
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from oscar_kv import OscarError
from oscar_kv.attention import LayerSpec, Scoring, Windows, open_store
from oscar_kv.attention.cuda import compiler
from oscar_kv.attention.cuda.schedule import Prefill
from oscar_kv.attention.cuda.variant import Card, Decode, Format, Shape, WideDecode
from oscar_kv.cache.packed import PackedCache
from oscar_kv.codec.synthetic import random_layer_codec
from tests.attention.reference import Sequences

needs_nvrtc = pytest.mark.skipif(sys.platform != "linux", reason="the test extra brings NVRTC on Linux only")
CARDS = [Card(80, 108, 166912), Card(89, 128, 101376), Card(90, 132, 232448), Card(100, 148, 232448)]
CARDS += [Card(120, 170, 101376)]
SMALLEST = Format(Shape(16, 16, 2), Shape(16, 16, 2), "absmax", True)


@needs_nvrtc
@pytest.mark.parametrize(
    ("card", "format", "queries"),
    [
        (CARDS[0], Format(Shape(128, 128, 2), Shape(128, 128, 2), "feedback", True, 8), 4),
        (CARDS[1], Format(Shape(256, 128, 4), Shape(256, 128, 4), "feedback", False), 16),
        (CARDS[2], Format(Shape(128, 64, 2), Shape(128, 64, 4), "minmax", True), 12),
        (CARDS[2], Format(Shape(128, 128, 0), Shape(128, 128, 0), "feedback", True), 4),
        (CARDS[2], Format(Shape(64, 64, 0), Shape(64, 64, 0), "feedback", True, 8), 4),
        (CARDS[4], Format(Shape(128, 128, 0), Shape(128, 128, 0), "feedback", True, 8), 4),
        (CARDS[3], Format(Shape(80, 80, 2), Shape(80, 80, 2), "feedback", True), 1),
    ],
)
def test_kernels_compile_for_each_generation(card, format, queries):
    decode, prefill = Decode.choose(format, queries, True, 1, card), Prefill.choose(format, queries, True, card)
    builds = [(build.source, build.defines, build.kernels[0]) for build in (decode, prefill)]
    for source, defines, name in (*builds, ("write.cu", format.defines, "write_tokens")):
        image = compiler.build(source, defines, card.architecture)
        assert name.encode() in image and b"__cuda_syscall" not in image  # a call into the driver reserves gigabytes


@needs_nvrtc
@pytest.mark.parametrize("card", [CARDS[2], CARDS[4]], ids=lambda card: str(card.architecture))
def test_the_kernels_for_latents_compile(card):
    format = Format(Shape(64, 64, 4), Shape(128, 128, 2), "feedback", True)
    for build in (WideDecode.choose(format, 8, False, 1, card), Prefill.choose(format, 8, False, card)):
        image = compiler.build(build.source, build.defines, card.architecture)
        assert all(name.encode() in image for name in build.kernels) and b"__cuda_syscall" not in image


@needs_nvrtc
@pytest.mark.parametrize("card", [CARDS[0], CARDS[4]], ids=lambda card: str(card.architecture))
def test_a_latents_prefill_on_mma_fits_its_registers(card):
    """CUDA 13.5 keeps 10 of a job's numbers on the stack. With two consumers, the mainloop would spill as well."""
    build = Prefill.choose(Format(Shape(64, 64, 4), Shape(512, 128, 2), "feedback", True, 8), 16, False, card)
    image = compiler.build(build.source, build.defines, card.architecture)
    frames = re.findall(rb"(?s)\x04\x11\x08\0.\0\0\0(....)", image)  # EIATTR_FRAME_SIZE: a symbol, its stack's bytes
    assert max(int.from_bytes(frame, "little") for frame in frames) <= 64


@needs_nvrtc
@pytest.mark.parametrize(("architecture", "nearest"), [(103, 100), (121, 120), (130, 120)])
def test_a_card_that_nvrtc_does_not_know_gets_ptx(monkeypatch, architecture, nearest):
    monkeypatch.setattr(compiler._nvrtc(), "nvrtcGetSupportedArchs", lambda: (0, [80, 86, 89, 90, 100, 120]))
    image = compiler.build("write.cu", SMALLEST.defines, architecture)
    assert f".target sm_{nearest}\n".encode() in image and b".entry write_tokens" in image and image.endswith(b"\0")


@pytest.mark.parametrize(
    ("size", "group_size", "rounding", "architecture", "int8"),
    [
        (128, 128, "feedback", 90, True),
        (128, 128, "absmax", 80, True),
        (64, 64, "feedback", 90, False),
        (128, 64, "feedback", 90, False),
        (128, 128, "minmax", 90, False),
        (128, 128, "feedback", 103, False),
    ],
)
def test_which_prefills_use_int8(size, group_size, rounding, architecture, int8):
    format = Format(Shape(size, group_size, 2), Shape(size, group_size, 2), rounding, True)
    assert Prefill.choose(format, 4, False, Card(architecture, 100, 166912)).int8 == int8


@needs_nvrtc
def test_decode_stays_short():
    """Each 16 KiB of code costs a step about 1 µs."""
    build = Decode.choose(Format(Shape(128, 128, 0), Shape(128, 128, 0), "feedback", True, 8), 4, False, 1, CARDS[2])
    assert len(compiler.build(build.source, build.defines, 90)) < 155 * 1024


def test_every_shape_fits_every_card():
    sizes = [(64, 64), (128, 128), (256, 256), (192, 128), (512, 512), (64, 512), (32, 128)]
    for card, (key, value), bits, queries in itertools.product(CARDS, sizes, (0, 2, 4), (1, 16)):
        group_size = 64 if key == 512 else 32  # smaller ones are refused on a card with 99 KiB
        format = Format(Shape(key, group_size, bits), Shape(value, group_size, bits), "minmax", True)
        assert Prefill.choose(format, queries, False, card).shared_bytes <= card.shared_bytes
        if WideDecode.serves(format, 8 * queries):
            build = WideDecode.choose(format, queries, False, 8, card)
            blocks_per_sm, shared = build.occupancy([(bits or 4, bits or 4)], card)
            assert blocks_per_sm == (card.shared_bytes + 1024) // (shared + 1024) >= 1
        else:
            build = Decode.choose(format, queries, False, 8, card)
            assert build.shared_bytes <= card.shared_bytes and build.tma == (card.architecture >= 90)


@needs_nvrtc
def test_the_disk_cache_survives_races_and_damage(tmp_path, monkeypatch):
    monkeypatch.setenv("OSCAR_KV_CACHE", str(tmp_path))
    with ThreadPoolExecutor(3) as ranks:
        (image,) = set(ranks.map(lambda _: compiler.build("write.cu", SMALLEST.defines, 80), range(3)))
    (file,) = (tmp_path / "kernels").iterdir()
    with mock.patch.object(compiler, "_compile", side_effect=compiler._compile) as compile:
        assert (compiler.build("write.cu", SMALLEST.defines, 80), compile.call_count) == (image, 0)
        file.write_bytes(file.read_bytes()[:-100])
        assert (compiler.build("write.cu", SMALLEST.defines, 80), compile.call_count) == (image, 1)


@needs_nvrtc
def test_an_unwritable_cache_is_reported(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("OSCAR_KV_CACHE", str(tmp_path / "file"))
    with pytest.warns(UserWarning, match="OSCAR_KV_CACHE"):
        assert b"write_tokens" in compiler.build("write.cu", SMALLEST.defines, 80)


def test_the_fused_path_never_falls_back():
    spec = LayerSpec(random_layer_codec(64, 1), 1, Windows(), torch.bfloat16)
    with pytest.raises(OscarError, match="needs an NVIDIA GPU"):
        open_store(spec, *spec.allocate(1, 1, "cpu"), "fused")
    with pytest.raises(OscarError, match="no attention path 'fast'"):
        open_store(spec, *spec.allocate(1, 1, "cpu"), "fast")


@pytest.mark.parametrize(
    ("codec", "settings", "cause"),
    [
        ({}, {"dtype": torch.float32}, "bfloat16 or float16"),
        ({"rounding": "lloyd", "bits": (3, 3)}, {}, "no 'lloyd' rounding"),
        ({}, {"page_size": 16}, "pages of 16 tokens"),
    ],
)
def test_what_the_kernels_lack_is_refused(emulated, codec, settings, cause):
    with pytest.raises(OscarError, match=cause):
        Sequences(random_layer_codec(64, 2, **codec), path="fused", device="cpu", **settings).decode([0])


def test_a_card_that_drops_subnormals_is_refused(emulated, monkeypatch):
    monkeypatch.setattr(emulated, "launch", lambda *call: ctypes.memset(call[-1].sums, 0, 8))
    with pytest.raises(OscarError, match="drop subnormal"):
        Sequences(random_layer_codec(64, 2), path="fused", device="cpu")


def test_warming_up_compiles_side_by_side_and_once_for_like_layers(emulated, monkeypatch):
    layer = LayerSpec(random_layer_codec(64, 1), 1, Windows(spare=3), torch.bfloat16)
    cache = PackedCache(SimpleNamespace(layers=[layer, layer]), "fused")
    for index in (0, 1):
        cache.bind_layer(index, *layer.allocate(1, 1, "cpu"))
    compiled, together = [], threading.Barrier(5, timeout=60)  # prefill, and decode of 1 to 4 tokens

    def kernel(source, defines, name):
        if name.endswith("attend"):
            compiled.append((source, defines))
            together.wait()

    monkeypatch.setattr(emulated, "kernel", kernel)
    cache.warm_up(dict.fromkeys((0, 1), (4, Scoring(1.0))))
    assert len(compiled) == len(set(compiled)) == 5
