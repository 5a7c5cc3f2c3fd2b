"""`oscar-kv plan`."""

import json

import pytest
import torch
from transformers import AutoConfig, DynamicCache
from typer.testing import CliRunner

from oscar_kv import OscarError, calibrate
from oscar_kv.cli import build_app
from oscar_kv.serving import native
from oscar_kv.serving.plan import make_plan, weight_bytes
from tests.serving.configs import gpt_oss_120b, qwen3_5_9b, qwen3_8b
from tests.tiny_models import tiny_config, tiny_model, tiny_tokenizer

GIB = 2**30


@pytest.fixture
def plan(tmp_path):
    qwen3_8b().save_pretrained(tmp_path)

    def run(*flags, as_json=True):
        arguments = ["plan", str(tmp_path), *map(str, flags), *["--json"] * as_json]
        printed = CliRunner().invoke(build_app(), arguments, catch_exceptions=False).stdout
        return json.loads(printed) if as_json else printed

    return run


def test_plan_for_qwen3_8b(plan):
    result = plan()
    bf16, fp8, ours = result["caches"]
    assert result["weight_gib"] == pytest.approx(2 * 8.19e9 / GIB, rel=1e-3)
    assert (result["mem_fraction_static"], result["chunked_prefill_size"]) == (0.812, 8192)
    assert bf16["tokens"] == int(result["cache_gib"] * GIB) // (36 * 8 * 128 * 2 * 2) == fp8["tokens"] // 2
    assert ours["bits_per_element"] == 2.25
    assert ours["tokens"] >= 6.8 * bf16["tokens"] and ours["requests"] == 74
    table = plan("--context", 2048, as_json=False)
    assert f"{ours['tokens']:,}" in table and "With --max-running-requests 771," in table  # fewer graphs than for 1,024
    assert "With --max-running-requests 77," in plan("--max-running-requests", 8, as_json=False)


def test_short_requests_do_not_lose(plan):
    bf16, fp8, ours = (cache["requests"] for cache in plan("--context", 2048)["caches"])
    assert ours >= 3 * bf16 and ours > fp8


@pytest.mark.parametrize("longest", [2**18, 1_010_000])
def test_a_long_contexts_tables_do_not_cap_short_requests(longest):
    usual, result = (make_plan(qwen3_8b(max_position_embeddings=n), gpu_gib=80, context=1024) for n in (40960, longest))
    _, fp8, ours = result.caches
    assert ours.requests >= 0.99 * result.most_requests > fp8.requests and ours.tokens > 0.9 * usual.caches[2].tokens


def test_16_bit_windows_fit_fewer_requests(plan):
    """A request of 2,048 tokens takes 32 blocks, and its windows 20 or 40."""
    flags = "--engine", "vllm", "--context", 2048
    narrow, wide = (plan(*flags, *more)["caches"][2]["requests"] for more in ((), ("--window-bits", 16)))
    assert wide / narrow == pytest.approx(52 / 72, rel=0.005)


def test_a_small_card_gets_sglangs_fraction_unless_one_is_given(plan):
    own, given = plan("--gpu-memory", 24), plan("--gpu-memory", 24, "--mem-fraction-static", 0.83)
    assert (own["mem_fraction_static"], own["chunked_prefill_size"]) == (0.697, 4096)
    assert own["caches"][2]["tokens"] == pytest.approx(55_000, rel=0.02)
    assert given["cache_gib"] + given["weight_gib"] == pytest.approx(0.83 * 24)


@pytest.mark.parametrize(("gib", "context"), [(80, 512), (80, 32768), (24, 2048), (24, 40960)])
def test_the_advised_cap_on_requests_is_the_largest_that_fits(gib, context):
    def plan_with(cap):
        return make_plan(qwen3_8b(), gpu_gib=gib, context=context, max_requests=cap)

    most = (default := plan_with(None)).most_requests
    reached = max(default.caches[2].requests, plan_with(most).caches[2].requests)
    assert reached == most >= plan_with(most + 1).caches[2].requests


def test_the_host_tier_and_a_transfer(plan):
    token, sink = 36 * 8 * 256 * 9 // 32, 4 * 64 * 36 * 8 * 256 * 9 // 32
    result = plan("--host-memory", 512, "--tp", 2)
    bf16, fp8, ours = ((cache["host_prefixes"], cache["transfer_bytes"]) for cache in result["caches"])
    assert result["host_flags"].endswith("--hicache-size 244")  # with an eighth more for sinks, on each of two ranks
    assert (bf16, fp8) == ((113, 4.5 * GIB), (227, 2.25 * GIB))
    assert ours == (2 * 244 * 10**9 // (32768 * token), (512 + 20) * 64 * token)  # the windows take 20 pages
    short = plan("--host-memory", 512, "--context", 1024)["caches"][2]
    assert short["host_prefixes"] == 488 * 10**9 // 8 // sink  # its sinks run out first
    in_vllm = plan("--host-memory", 512, "--engine", "vllm")["caches"][2]
    assert (in_vllm["host_prefixes"], in_vllm["transfer_bytes"]) == (802, (512 + 4) * 64 * token)
    assert "--kv-offloading-size 512" in plan("--host-memory", 512, "--engine", "vllm", as_json=False)
    assert plan()["caches"][2]["host_prefixes"] is None and plan()["caches"][2]["transfer_bytes"] == ours[1]
    with pytest.raises(OscarError, match="full attention in every layer is offloaded"):
        make_plan(qwen3_5_9b(), gpu_gib=80, host_gib=64)


def test_bits_and_windows_cost_memory(plan):
    def ours(*flags):
        return plan("--context", 2048, *flags)["caches"][2]

    usual, wide, ring = ours(), ours("--bits", 4.125), ours("--recent", 512)
    assert wide["bits_per_element"] == 4.125
    assert wide["tokens"] * 4.125 == pytest.approx(usual["tokens"] * usual["bits_per_element"], rel=1e-3)
    # In pages, 2,048 tokens take 32, and windows of 320 and 576 tokens take 20 and 36.
    assert ring["requests"] == pytest.approx(usual["requests"] * (32 + 20) / (32 + 36), rel=0.01)
    assert ours("--sink", 0)["requests"] > usual["requests"]


@pytest.mark.parametrize(
    ("head_dim", "layers", "bits"), [(128, 8, None), (32, 2, 3.5), (48, 2, 3.1), (32, 2, None), (64, 2, 1.5)]
)
def test_plan_counts_what_a_calibrated_profile_takes(head_dim, layers, bits):
    model = tiny_model(head_dim=head_dim, num_hidden_layers=layers, architectures=["LlamaForCausalLM"])
    profile = calibrate(model, tiny_tokenizer(), tokens=512, bits=bits)
    for ranks in (1, 2):
        planned = make_plan(model.config, gpu_gib=24, tp_size=ranks, bits=bits).caches[2].bits_per_element
        assert planned == pytest.approx(profile.bits_per_element)


@pytest.mark.parametrize("family", ["gemma4", "mimo_v2_flash", "qwen3_5", "deepseek_v3"])
def test_plan_counts_only_the_packed_layers_in_their_own_shapes(family):
    model = tiny_model(family)
    for bits in (None, 5):
        planned = make_plan(model.config, gpu_gib=24, bits=bits).caches[2].bits_per_element
        assert planned == pytest.approx(calibrate(model, tiny_tokenizer(), tokens=512, bits=bits).bits_per_element)


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "gpt_oss", "mimo_v2_flash"])
def test_sliding_layers_cost_what_their_stock_cache_holds(family):
    model = tiny_model(family)
    with torch.no_grad():
        model(torch.tensor([[5]]), past_key_values=(cache := DynamicCache(config=model.config)))
    elements = sum(
        layer.keys.numel() + layer.values.numel() for layer in cache.layers if hasattr(layer, "sliding_window")
    )
    assert native.of_model(model, 1, 4096, 512) == native.sliding(2 * elements, 16, 512)


def test_stock_states_leave_the_gain():
    linear, sliding = make_plan(qwen3_5_9b(), gpu_gib=80), make_plan(gpt_oss_120b(), gpu_gib=80, tp_size=2)
    # 24 layers with 32 matrices of 128 by 128 and 3 inputs of 8,192 channels; five of them a request, and one more.
    slot = 24 * (4 * 32 * 128 * 128 + 2 * 3 * 8192)
    assert make_plan(qwen3_5_9b(), gpu_gib=80, max_requests=10).stock_gib * GIB == 51 * slot
    assert linear.caches[2].requests > 0.95 * linear.most_requests
    assert linear.mem_fraction_static < 0.79 and linear.weight_gib > weight_bytes(qwen3_5_9b().text_config) / GIB + 0.5
    assert sliding.stock_gib < 0.2 * sliding.cache_gib
    for result, gain in ((linear, 3), (sliding, 5)):
        assert result.caches[2].requests > gain * result.caches[0].requests
    assert make_plan(tiny_config(), gpu_gib=24).stock_gib == 0


@pytest.mark.parametrize(
    ("quantization", "gigabytes"), [({"quant_method": "fp8"}, 9.44), ({"quant_method": "awq", "bits": 4}, 6.18)]
)
def test_plan_counts_quantized_weights(quantization, gigabytes):
    assert weight_bytes(qwen3_8b(quantization_config=quantization)) == pytest.approx(gigabytes * 1e9, rel=0.01)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--gpu-memory 16", "Raise --tp"),
        ("--gpu-memory 1", "of the 0.0 GiB"),
        ("--gpu-memory nan", "above 0"),
        ("--gpu-memory 1e300", "below 1,000,000"),
        ("--mem-fraction-static 0", "above 0"),
        ("--host-memory nan", "above 0"),
        ("--host-memory 1", "at least 1 GB"),
        ("--context 0", "no length"),
        ("--context 32KB", "no length"),
        ("--tp 3", "cannot be divided"),
        ("--bits 1.4", "too small"),
        ("--bits inf", "not a number of bits"),
        ("--recent 100000000", "out of range"),
        ("--max-running-requests 2000000 --mem-fraction-static 0.8", "Lower --max-running-requests"),
    ],
)
def test_plan_refusals(plan, flags, words):
    with pytest.raises(OscarError, match=words):
        plan(*flags.split())


def test_plan_takes_the_other_commands_spellings(plan):
    assert plan("--context", "8k", "--tensor-parallel-size", 2) == plan("--context", 8192, "--tp", 2)


_ATTENTION, _MLP = 36 * 4096 * (2 * 4096 + 2 * 1024), 36 * 3 * 4096 * 12288
_BY_LAYER = {
    f"model.layers.{index}.{part}": {"quant_algo": algorithm}
    for index in range(36)
    for part, algorithm in (("self_attn", "FP8"), ("mlp", "NVFP4"))
}
_GROUPS = {
    "wide": {"targets": ["Linear"], "weights": {"num_bits": 8}},
    "narrow": {"targets": ["re:.*mlp.*"], "weights": {"num_bits": 4, "group_size": 128}},
}


@pytest.mark.parametrize(
    ("in_config", "in_file", "attention_bits", "mlp_bits"),
    [
        (None, {"quant_algo": "FP8", "exclude_modules": ["lm_head"]}, 8, 8),
        (None, {"quant_algo": "NVFP4", "exclude_modules": ["model.layers.*.self_attn*"]}, 16, 4.5),
        (None, {"quant_algo": None, "kv_cache_quant_algo": "FP8"}, 16, 16),
        ({"quant_method": "modelopt"}, {"quant_algo": "MIXED_PRECISION", "quantized_layers": _BY_LAYER}, 8, 4.5),
        ({"quant_method": "compressed-tensors", "config_groups": _GROUPS}, None, 8, 4.25),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"+:.*attn.*": {"bits": 8}}}, None, 8, 4.25),
        ({"quant_method": "fp8", "modules_to_not_convert": ["self_attn"]}, None, 16, 8),
    ],
)
def test_each_module_counts_at_its_own_width(tmp_path, in_config, in_file, attention_bits, mlp_bits):
    if in_file:
        (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": in_file}))
    config = qwen3_8b(quantization_config=in_config, name_or_path=str(tmp_path))
    saved = (_ATTENTION * (16 - attention_bits) + _MLP * (16 - mlp_bits)) / 8
    assert weight_bytes(config) == weight_bytes(qwen3_8b()) - saved


def test_vllms_windows_come_from_its_blocks(plan):
    def fit(*flags):
        result = plan("--engine", "vllm", *flags)
        return [cache["requests"] for cache in result["caches"][1:]], result["most_requests"]

    for context, gain in (("1K", 1.5), ("2K", 2.1), ("4K", 2.6)):
        (fp8, _), most = fit("--context", context)
        assert most > gain * fp8
    assert fit("--context", "1K")[0][1] == 1024  # vLLM's own cap
    assert fit("--max-num-seqs", 8) == ([fit()[0][0], 8], fit()[1])
    with pytest.raises(OscarError, match="full attention in every layer"):
        make_plan(qwen3_5_9b(), gpu_gib=80, for_vllm=True)


def test_a_context_of_millions_does_not_cap_the_requests():
    scout = AutoConfig.for_model("llama4", text_config={"max_position_embeddings": 10 * 2**20})
    result = make_plan(scout, gpu_gib=80, tp_size=8)
    bf16, _, ours = (cache.requests for cache in result.caches)
    assert bf16 == 77 and ours >= 0.95 * result.most_requests > bf16
