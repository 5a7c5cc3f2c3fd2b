"""The speed benchmarks' plumbing. No test here asserts a time."""

import json

import pytest
import torch
from typer.testing import CliRunner

from oscar_eval.speed import attention, attention_cpu, baselines, extend, plot
from oscar_kv import OscarError
from oscar_kv.attention import Windows
from oscar_kv.cli import build_app
from tests.released.interface import require_fields


def bench(*arguments):
    return CliRunner().invoke(build_app(), ["bench", *map(str, arguments)], catch_exceptions=False)


def test_the_bytes_that_a_step_must_read():
    case = attention.Case("", (1000, 100))
    assert case.bytes_read(case.codecs("refined"), Windows(bits=8)) == 8 * (680 * 72 + 420 * 256)
    assert case.bytes_read(case.codecs("paper"), Windows()) == 8 * (680 * 72 + 420 * 512)
    latent = attention.Case("", (1000, 100), 16, 1, 64, other_value_dim=512)
    assert latent.bytes_read(latent.codecs("refined"), Windows()) == 680 * 162 + 420 * 1152 and latent.query_dim == 576


def test_a_sparse_step_reads_the_windows_and_other_chosen_tokens():
    case = attention.Case("", (1000, 700), 4, 1, 64, other_value_dim=512, chosen=400)
    codecs = case.codecs("refined")
    assert case.bytes_read(codecs, Windows()) == 2 * (80 * 162 + 320 * 1152)
    for row, length in zip(attention.chosen_positions(case, "cpu").tolist(), case.lengths, strict=True):
        assert len(set(row)) == 400 and {*range(64), *range(length - 256, length)} < set(row) < set(range(length))
    output = attention.oscar_steps(case, codecs, Windows(), "cpu", 1)[0]()
    assert output.shape == (2, 4, 512) and output.isfinite().all()


def test_the_plain_baseline_is_attention():
    queries, keys, values = torch.randn(2, 8, 1, 48), torch.randn(2, 2, 33, 48), torch.randn(2, 2, 33, 32)
    expected = torch.nn.functional.scaled_dot_product_attention(queries, keys, values, enable_gqa=True)
    found = baselines.decode_kernels(48, 32)["matrix products"](queries, keys, values)()
    torch.testing.assert_close(found.view_as(expected), expected)


@pytest.mark.parametrize("command", ["attention --device cuda", "extend", "prefill"])
@pytest.mark.parametrize(
    ("flags", "cause"),
    [([], "need an NVIDIA GPU"), (["--method", "x"], "no method 'x'"), (["--plot", "a.txt"], ".png")],
)
def test_refusals(monkeypatch, command, flags, cause):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(OscarError, match=cause):
        bench(*command.split(), *flags)


def test_attention_on_a_cpu(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(attention_cpu, "CASES", [attention.Case("small", (400, 400), 8, 4, 32)])
    monkeypatch.setattr(attention_cpu, "COLD_BYTES", 2**20)
    with pytest.raises(OscarError, match="no device 'mps'"):
        bench("attention", "--device", "mps")
    assert "Against attention alone" in bench("attention", "--plot", tmp_path / "plot.svg").stdout
    assert "the stock cache" in (tmp_path / "plot.svg").read_text()
    (row,) = json.loads(bench("attention", "--device", "cpu", "--json").stdout)
    assert (row["batch"], row["context"], row["bits_per_element"]) == (2, 400, 2.625)
    assert row["speedup"] == min(row["stock_dtypes"].values()) / row["microseconds"]


def test_the_plot_shows_each_row(tmp_path):
    row = {"case": "3 × 7K", "speedup": 4.56, "gb_per_second": 1234, "ceiling_gb_per_second": 3000, "card": "A card"}
    plot.save([row], "Title", tmp_path / "plot.svg")
    assert all(text in (tmp_path / "plot.svg").read_text() for text in ("3 × 7K", "4.56×", "1234", "A card"))


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "error"), [("flash3", 0.01), ("fp8", 0.06)])
def test_the_flash3_baselines_are_causal_attention(name, error):
    if not baselines.has_flash3():
        pytest.skip("FlashAttention 3 needs vLLM and a Hopper GPU")
    shapes = (2, 5, 8, 128), (2, 33, 2, 128), (2, 33, 2, 128)
    inputs = [torch.randn(shape, device="cuda").to(baselines.FLASH3_DTYPES[name]) for shape in shapes]
    mask = torch.ones(5, 33, dtype=torch.bool, device="cuda").tril(28)
    exact = (own.double().transpose(1, 2) for own in inputs)
    expected = torch.nn.functional.scaled_dot_product_attention(*exact, mask, enable_gqa=True).transpose(1, 2)
    assert (baselines.flash3(*inputs)().view_as(expected) - expected).norm() < error * expected.norm()


@pytest.mark.gpu
def test_the_rows_fields(monkeypatch):
    monkeypatch.setattr(attention, "CASES", [attention.Case("small", (32768,) * 4)])
    monkeypatch.setattr(extend, "PROMPTS", [extend.Case("prompt", 1, 0, 8192, chunks=2, layers=1)])
    (decoded,), (filled,) = (json.loads(bench(command, "--json").stdout) for command in ("attention", "prefill"))
    assert (decoded["batch"], decoded["context"], decoded["kv_heads"], filled["context"]) == (4, 32768, 8, 16384)
    require_fields("bench attention", [decoded])
    require_fields("bench prefill", [filled])
    monkeypatch.setattr(extend, "CASES", [extend.Case("draft", 2, 4096, 4), extend.Case("turn", 2, 4096, 100)])
    extended = json.loads(bench("extend", "--json").stdout)
    assert [(row["batch"], row["context"], row["new_tokens"]) for row in extended] == [(2, 4096, 4), (2, 4096, 100)]
    for row in (decoded, filled, *extended):
        assert row["speedup"] == row["bf16_microseconds"] / row["microseconds"]
        assert ("flash3" in row["bf16_backends"]) == bool(row["fp8_microseconds"]) == baselines.has_flash3()
    assert "small" in bench("attention").stdout
    monkeypatch.setattr(extend, "CASES", [extend.Case("latent", 1, 8192, 8192, layers=1, is_latent=True)])
    assert "latent" in bench("extend").stdout
