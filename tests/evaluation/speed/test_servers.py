"""The arithmetic and the command lines of `bench model` and `bench serve`. Real servers: `tests/engines/sglang`."""

import pytest
from transformers import AutoConfig

from oscar_eval.speed import serve
from oscar_eval.speed.inputs import synthetic_profile
from oscar_eval.speed.model import compare
from oscar_eval.speed.traffic import ANSWER, Load, Row
from oscar_kv import OscarError
from oscar_kv.engines.servers import SGLANG, VLLM


def test_bench_compares_with_the_fastest_stock_setting_of_each_case():
    def run(tokens, one, batch, full):
        timings = [("batch 1", 9, 1, one), ("full", 9, batch, full)]
        timings = [dict(zip(("case", "context", "batch", "milliseconds"), row, strict=True)) for row in timings]
        return {"tokens": tokens, "timings": timings}

    runs = {"2-bit": run(70, 10, 14, 20), "few": run(10, 30, 2, 20), "many": run(10, 20, 2, 40)}
    rows = compare(runs | {"FP8": run(20, 12, 4, 16)}, "CPU").rows
    assert [(row.bf16_setting, row.speedup) for row in rows] == [("many", 2), ("few", pytest.approx(7))]
    assert [row.best_fp8_speedup for row in rows] == pytest.approx([1.2, 2.8])


@pytest.mark.parametrize(("kind", "sizes"), [("deepseek_v3", (64, 512)), ("mimo_v2_flash", (192, 128))])
def test_random_weights_get_a_profile_of_their_shapes(kind, sizes):
    layers = synthetic_profile(AutoConfig.for_model(kind)).layers
    assert {(codec.key.head_dim, codec.value.head_dim) for codec in layers.values()} == {sizes}


def test_only_the_server_with_drafts_gets_their_flags():
    flags = ["--speculative-algorithm", "EAGLE3", "--tp-size", "2", "--speculative-num-steps=2"]
    lines = {cache: " ".join(serve.command(SGLANG, cache, "m", "p", flags)) for cache in serve.caches_of(SGLANG)}
    assert (
        lines["2-bit"] == "oscar_kv serve m --engine sglang --profile p --enable-cache-report --enable-metrics "
        "--batch-notify-size=65536 --tp-size 2"
    )
    assert lines["FP8"].startswith("sglang.launch_server --model-path m --kv-cache-dtype fp8_e4m3 ")
    assert "NGRAM" in lines["drafts"] and " ".join(flags) in lines["drafts"] and "EAGLE3" not in lines["FP8"]
    with pytest.raises(OscarError, match="no cache 'int4'"):
        serve.bench_serve(serve.Setup(SGLANG, "m"), ["int4"], Load(1, 1, 1, 9), [ANSWER])


def test_the_gain_of_speculation():
    rows = [Row(ANSWER, "2-bit", 1, 9, 100, *[0] * 8, None), Row(ANSWER, "drafts", 1, 5, 200, *[0] * 8, 2.5)]
    assert serve.speculation(rows, 4) == serve.Speculation(2, 2.5, 0.5, 1.25)
    assert serve.speculation(rows[:1], None) is None


def test_vllm_is_also_measured_beside_turboquant():
    lines = {cache: " ".join(serve.command(VLLM, cache, "m", None, ["-tp", "2"])) for cache in serve.caches_of(VLLM)}
    assert lines["TurboQuant"].startswith("vllm.entrypoints.cli.main serve m --kv-cache-dtype turboquant_3bit_nc ")
    assert lines["2-bit"].startswith("oscar_kv serve m --engine vllm ") and '"method":"ngram"' in lines["drafts"]
    assert all("-tp 2" in line for line in lines.values())
