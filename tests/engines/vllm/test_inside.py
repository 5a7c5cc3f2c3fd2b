"""`LLM(..., kv_cache_dtype="int2")` against `OscarCache`. Each test is relayed to vLLM's interpreter."""

import base64
import collections
import copy
import dataclasses
import functools
import gc
import io
import itertools
import json
import os
import random
import sys
import time
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from oscar_kv import OscarCache, OscarError
from oscar_kv.serving import profiles
from oscar_kv.serving.expanded import Expanded
from tests.engines.latent_models import LONG_ROPE, save_latent
from tests.engines.sglang import patience, vision
from tests.engines.sglang.drafting import forced, save_eagle3, save_with_mtp
from tests.engines.sglang.families import FAMILIES, save
from tests.engines.sglang.servers import last_logprobs, random_tokens
from tests.engines.sglang.test_soak import TOLERANCE, decode_errors
from tests.engines.vllm.relay import INSIDE
from tests.engines.vllm.servers import long
from tests.tiny_models import for_any_weights, random_profile, save_adapter, save_tiny_model, tiny_config, tiny_model

if INSIDE:
    from vllm import SamplingParams
    from vllm.engine.arg_utils import EngineArgs
    from vllm.lora.request import LoRARequest

    from oscar_kv.engines.vllm import folding, launch, patches
    from tests.engines.vllm.engine import GRAPHS, OPTIONS, Tiny, engine, imitate_graphs
    from tests.engines.vllm.on_cpu import stand_ins

pytestmark = [pytest.mark.vllm, pytest.mark.usefixtures("relay")]


def outside_ci(*values):
    return [pytest.param(value, marks=long) for value in values]


FIRST = random_tokens(700, seed=1)
SECOND = FIRST[:400] + random_tokens(280, seed=2)
NGRAM = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}


@pytest.fixture
def tiny(tmp_path, monkeypatch):
    if not INSIDE:
        return None
    monkeypatch.setattr(gc, "collect", lambda *_: 0)  # half of an engine's start
    monkeypatch.setattr("vllm.model_executor.models.registry._run_in_subprocess", lambda inspect: inspect())
    monkeypatch.setattr("transformers.DeepseekV3Config.model_type", "deepseek_v3")  # vLLM renames it for Kimi
    stand_ins.install(monkeypatch)
    return functools.partial(Tiny, tmp_path, monkeypatch)


def check_cold_and_hits(tiny, vllm, first=FIRST, second=SECOND, cached=384, **options):
    cold, same_step = vllm.generate([first, second], 4)
    (later,) = vllm.generate([second], 4)
    assert (cold.cached, same_step.cached, later.cached) == (0, cached, cached)
    tiny.expect(first, cold, **options)
    for hit in (same_step, later):
        tiny.expect(second, hit, earlier=first, **options)


def check_short(tiny, vllm, **options):
    """For small windows. Stock attention is slow in Triton's interpreter."""
    check_cold_and_hits(tiny, vllm, FIRST[:70], FIRST[:64] + SECOND[-20:], 64, **options)


def test_layers_of_different_widths_waste_nothing(tiny):
    tiny = tiny("qwen2")  # it has biases, which folding must turn too
    narrow, wide = (random_profile(tiny.model, bits=bits).layers[0] for bits in ((1, 2), (4, 2)))
    tiny.use(dataclasses.replace(tiny.profile, layers={0: narrow, 1: wide}))
    with engine(tiny.name) as vllm:
        assert vllm.cache.spec.folded and vllm.scheduler.scheduler_config.async_scheduling
        assert (vllm.cache.spec.windows.bits, vllm.cache.spec.windows.pages) == (8, 20)
        assert vllm.pool.num_gpu_blocks == OPTIONS["kv_cache_memory_bytes"] // vllm.cache.spec.page_bytes
        check_cold_and_hits(tiny, vllm)

        prompts = [random_tokens(length, length) for length in (1, 63, 64, 65, 319, 320)]
        for prompt, answer in zip(prompts, vllm.generate(prompts, 4), strict=True):
            tiny.expect(prompt, answer)
        assert [vllm.generate([FIRST], 1, salt=salt)[0].cached for salt in "abab"] == [0, 0, 384, 384]

        prompt = random_tokens(318, seed=5)  # its sink is shared from a decode step
        longer = prompt + vllm.generate([prompt], 4)[0].tokens + random_tokens(100, seed=6)
        (hit,) = vllm.generate([longer], 2)
        assert hit.cached == 128
        tiny.expect(longer, hit, earlier=prompt)

        sink = next(block for block in vllm.pool.blocks if block.block_hash and block.block_hash[-1] == 1)
        assert sink.block_hash_num_tokens == 64
        vllm.pool.evict_blocks({block.block_id for block in vllm.pool.blocks if block.block_hash == sink.block_hash})
        (miss,) = vllm.generate([FIRST], 2)
        assert miss.cached == 0 and vllm.generate([FIRST], 1)[0].cached == 384
        tiny.expect(FIRST, miss)
        assert vllm.pool.get_num_free_blocks() == vllm.pool.num_gpu_blocks - 1

        with pytest.raises(OscarError, match="Restart with the new ones"):
            vllm.llm.collective_rpc("reload_weights")
        for export in ("save_sharded_state", "save_tensorized_model"):
            with pytest.raises(OscarError, match="no longer the checkpoint's"):
                vllm.llm.collective_rpc(export, args=(None,))


@pytest.mark.parametrize("bits", [8, 16])
def test_a_lone_longest_request_fits_and_a_hit_shares_the_sink(tiny, bits):
    tiny = tiny("llama", num_hidden_layers=1)
    if bits == 16:
        tiny.keep_16_bits()
    sink, ring = (4, 16) if bits == 8 else (16, 64)  # in blocks; the model is in float32
    with engine(tiny.name, max_model_len=704, num_gpu_blocks_override=1 + 11 + sink + ring) as vllm:
        tiny.expect(FIRST, vllm.generate([FIRST], 4)[0])
    with engine(tiny.name) as vllm:
        vllm.submit([FIRST, SECOND], 4)
        vllm.llm.llm_engine.step()
        held = vllm.pool.num_gpu_blocks - 1 - vllm.pool.get_num_free_blocks()
        assert held == 11 + (11 - 384 // 64) + sink + 2 * ring
        tiny.expect(SECOND, vllm.finish()[1], earlier=FIRST)


def test_a_hit_on_a_sink_that_is_half_written(tiny):
    """The first request's sink begins in one step, and ends in the one that admits the second."""
    tiny = tiny("llama", num_hidden_layers=1)
    with engine(tiny.name, max_num_batched_tokens=1024) as vllm:
        _, cold, hit = vllm.generate([random_tokens(1000, seed=3), FIRST, SECOND], 3)
    assert hit.cached == 384
    tiny.expect(FIRST, cold, chunks=[24])
    tiny.expect(SECOND, hit, earlier=FIRST)


@pytest.mark.parametrize("family", ["mistral", "qwen3_moe", "phi3", "smollm3", "olmo"])
def test_families(tiny, family, tmp_path):
    """vLLM runs SmolLM3 through its transformers backend. This OLMo clamps its values."""
    tiny = tiny(family, **{"olmo": {"clip_qkv": 8.0}, "smollm3": {"no_rope_layer_interval": 2}}.get(family, {}))
    with engine(tiny.name) as vllm:
        assert vllm.cache.spec.folded == (family != "olmo")
        if not vllm.cache.spec.folded:
            vllm.llm.collective_rpc("save_sharded_state", args=(str(tmp_path),))
            assert any(tmp_path.glob("model-rank-0-*"))
        check_cold_and_hits(tiny, vllm)


class Block(torch.nn.Module):
    """An attention block, which does `what` to its values or its result."""

    def __init__(self, what):
        super().__init__()
        self.v_proj, self.o_proj, self.what = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8), what
        self.attn = torch.nn.Module()
        self.attn.num_heads, self.attn.num_kv_heads, self.attn.head_size_v = 2, 2, 4

    def forward(self, positions, hidden_states):
        values = self.v_proj(hidden_states)
        mixed = self.attn(values, values, values.tanh() if self.what == "bends" else values)
        if self.what == "attends twice":
            mixed = self.attn(values, values, values)
        result = self.o_proj(mixed * hidden_states.sigmoid() if self.what == "gates" else mixed)
        if self.what == "fails":
            raise RuntimeError("no step")
        return {"adds": result + values, "hands on": (result, values)}.get(self.what, result)


@pytest.mark.parametrize("what", ["nothing", "bends", "attends twice", "gates", "adds", "hands on", "fails"])
def test_only_values_that_go_straight_through_are_folded(tiny, what):
    config = EngineArgs(tiny("llama", hidden_size=8).name, **OPTIONS).create_engine_config()
    reason = folding.why_not_foldable(config, {0: Block("nothing"), 3: Block(what)}, torch.device("cpu"))
    assert reason is None if what == "nothing" else reason.startswith("layer 3")


@pytest.mark.parametrize(
    "family",
    [
        "deepseek_v2",
        "kimi_k2",
        "minicpm3",
        "mistral4",
        *outside_ci("deepseek_v3", "glm4_moe_lite", "kimi_k25", "longcat_flash"),
    ],
)
def test_latent_attention(tiny, family, monkeypatch):
    if family == "kimi_k25":  # vLLM expects this of the remote code that reads its images
        monkeypatch.setattr("transformers.Kimi_K25ImageProcessor.media_tokens_calculator", None, raising=False)
    more = {"longcat_flash": {"zero_expert_type": "identity"}, "minicpm3": {"rope_parameters": LONG_ROPE}}
    tiny = tiny(family, save=save_latent, **more.get(family, {}))
    tiny.keep_16_bits()
    is_mistral = family == "mistral4"
    with engine(tiny.name, language_model_only=True, model_impl="transformers" if is_mistral else "auto") as vllm:
        assert vllm.cache.spec.elements == 2 * (256 + 64 if is_mistral else 64 + 32)
        check_inside_the_windows(tiny, vllm)
        check_cold_and_hits(tiny, vllm)
        monkeypatch.setattr(Expanded, "pays", pays := mock.Mock(return_value=True))
        check_cold_and_hits(tiny, vllm, [7, *FIRST], [7, *SECOND])
        assert pays.called


def check_inside_the_windows(tiny, vllm):
    """Against transformers' own cache."""
    (inside,) = vllm.generate([FIRST[:250]], 8)
    exact = forced(tiny.model, None, FIRST[:250], inside.tokens)
    torch.testing.assert_close(inside.logprobs, exact[range(8), inside.tokens], atol=2e-4, rtol=0)


def test_latent_attention_between_linear_layers(tiny, monkeypatch):
    tiny = tiny("kimi_linear", save=save_latent)
    tiny.keep_16_bits()
    stand_ins.install_for_kimi_linear(monkeypatch)
    with engine(tiny.name) as vllm:
        assert list(vllm.cache.stores) == [1, 3] and vllm.cache.spec.elements == 2 * (128 + 32)
        check_recurrent(tiny, vllm, FIRST[:400], 128, cuts_last=False)
        check_inside_the_windows(tiny, vllm)
    assert "Kimi-K3's gated" in refusal(tiny.name, hf_overrides={"mla_use_output_gate": True})


@long
def test_latent_attention_with_drafts_in_graphs(tiny, monkeypatch):
    tiny, replays = tiny("deepseek_v3", save=save_latent, num_hidden_layers=1), imitate_graphs(monkeypatch)
    tiny.keep_16_bits()
    drafts = dict(NGRAM)
    prompts = [FIRST, SECOND, random_tokens(310, seed=4)]
    with engine(tiny.name, speculative_config=drafts, **GRAPHS) as vllm:
        vllm.warm_up()
        answers = vllm.generate(prompts, 30)
        assert vllm.counted("spec_decode_num_accepted_tokens") > 0 and (4, 4) in replays
    for prompt, answer in zip(prompts, answers, strict=True):
        assert decode_errors(tiny.model, tiny.profile, prompt, answer, 4).max() < TOLERANCE


@pytest.mark.parametrize("family", ["deepseek_v3", *outside_ci("glm4_moe_lite")])
def test_latent_attention_beside_its_own_draft_layer(tiny, family):
    tiny = tiny(family, save=save_latent, mtp=True)
    tiny.set_windows(4, 16)
    # An accepted draft is read with a longer window, and GLM's has some. The first two tokens never follow one.
    compared = 2 if family == "glm4_moe_lite" else None
    with engine(tiny.name, speculative_config={"method": "mtp", "num_speculative_tokens": 2}) as vllm:
        check_cold_and_hits(tiny, vllm, FIRST[:70], FIRST[:65] + SECOND[-20:], 64, compared=compared)
        assert vllm.counted("spec_decode_num_draft_tokens") > 0


@pytest.mark.parametrize("family", ["gemma3", *outside_ci("gemma2", "gpt_oss")])
def test_sliding_layers_keep_their_stock_cache(tiny, family):
    tiny = tiny(family)
    tiny.set_windows(4, 16)
    with engine(tiny.name) as vllm:
        assert list(vllm.cache.stores) == [1] and vllm.cache.spec.folded
        check_short(tiny, vllm)


def test_layers_that_read_an_earlier_ones_keys(tiny):
    """The last step has a decode and a prefill, so each reader runs two batches."""
    tiny = tiny("gemma4")
    tiny.set_windows(4, 16)
    with engine(tiny.name) as vllm:
        assert vllm.cache.spec.shared == {*vllm.cache.stores} == {1} and not vllm.cache.spec.folded
        vllm.submit([FIRST[:70]], 4)
        vllm.llm.llm_engine.step()
        vllm.submit([FIRST[:64] + SECOND[-20:]], 2)
        cold, hit = vllm.finish()
    assert hit.cached == 64
    tiny.expect(FIRST[:70], cold)
    tiny.expect(FIRST[:64] + SECOND[-20:], hit, earlier=FIRST)


@long
def test_chunked_layers_keep_their_stock_cache(tiny):
    """vLLM's loader also reorders the channels of Llama 4's queries and keys."""
    tiny = tiny("llama4_text", **FAMILIES["llama4"].config | {"attention_chunk_size": 64})
    tiny.set_windows(4, 16)
    tiny.keep_16_bits()
    with engine(tiny.name) as vllm:
        assert list(vllm.cache.stores) == [3] and vllm.cache.layers[3].convention.splits_pairs
        check_short(tiny, vllm)


def test_images(tiny, tmp_path):
    """The image is in the sink, so another one must not hit."""
    from PIL import Image

    model = save(FAMILIES["qwen3_vl"], tmp_path / "model")
    tiny = tiny("qwen3_vl", save=lambda folder, _: str(folder))
    tiny.keep_16_bits()
    with engine(tiny.name, limit_mm_per_prompt={"image": 1, "video": 0}) as vllm:
        for seed, cached in ((0, 0), (1, 0), (1, 384)):
            tokens, fields, inputs = vision.picture("qwen3_vl", seed)
            image = Image.open(io.BytesIO(base64.b64decode(fields["image_data"].partition(",")[2])))
            sampling = SamplingParams(temperature=0, max_tokens=3, logprobs=0, ignore_eos=True)
            vllm.llm.enqueue([{"prompt": fields["text"], "multi_modal_data": {"image": image}}], sampling)
            (answer,) = vllm.finish()
            assert answer.cached == cached
            cache, ids = OscarCache(model, tiny.profile), torch.tensor([tokens])
            with torch.no_grad():
                steps = [model(ids, past_key_values=cache, **inputs(ids)).logits[0, -1].log_softmax(-1)]
            if cached:
                cache.crop(cached - len(tokens))
                steps = [last_logprobs(model, cache, tokens[cached:])]
            steps += [last_logprobs(model, cache, [token]) for token in answer.tokens[:-1]]
            torch.testing.assert_close(answer.logprobs, torch.stack(steps)[range(3), answer.tokens], atol=0.01, rtol=0)


def test_new_weights_under_the_same_profile(tiny, tmp_path, monkeypatch):
    tiny = tiny("qwen3")
    monkeypatch.setattr("on_cpu.platform.Platform.is_sleep_mode_available", lambda _: True)
    with engine(tiny.name, enable_sleep_mode=True) as vllm:
        (before,) = vllm.generate([FIRST], 2)
        with torch.no_grad():
            for weight in tiny.model.parameters():
                weight *= 1.01
        tiny.model.save_pretrained(tmp_path / "trained")
        vllm.llm.collective_rpc("reload_weights", kwargs={"weights_path": str(tmp_path / "trained")})
        assert vllm.llm.reset_prefix_cache()
        tiny.profile = for_any_weights(tiny.profile)
        check_cold_and_hits(tiny, vllm)
        assert not torch.allclose(before.logprobs, vllm.generate([FIRST], 2, salt="cold")[0].logprobs, atol=1e-3)


@pytest.mark.parametrize("strategy", ["tensor", "attn_head"])
def test_a_checkpoints_fp8_kv_scales_leave_sliding_layers_in_16_bits(tiny, tmp_path, strategy):
    tiny = tiny("gemma3")
    tiny.set_windows(4, 16)
    scheme = {"type": "float", "num_bits": 8, "strategy": strategy, "symmetric": True, "dynamic": False}
    settings = {"quant_method": "compressed-tensors", "format": "dense", "config_groups": {}, "kv_cache_scheme": scheme}
    config, weights = tmp_path / "model/config.json", tmp_path / "model/model.safetensors"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": settings}))
    names = [f"model.layers.{layer}.self_attn.{side}_scale" for layer in (0, 1) for side in "kv"]
    scales = {name: torch.full((1,) if strategy == "tensor" else (2, 1, 1), 0.05) for name in names}
    save_file({name: weight.clone() for name, weight in load_file(weights).items()} | scales, weights, {"format": "pt"})
    with engine(tiny.name) as vllm:
        sliding = vllm.runner.model.model.layers[0].self_attn.attn
        assert (sliding.kv_cache.dtype, sliding._k_scale_float, sliding._v_scale.max()) == (torch.float32, 1, 1)
        tiny.expect(FIRST[:40], vllm.generate([FIRST[:40]], 3)[0])


@pytest.mark.parametrize("hits", [False, *outside_ci(True)])
def test_values_of_another_size_than_the_keys(tiny, hits):
    family = FAMILIES["mimo_v2"]
    tiny = tiny(family.kind, **family.config)
    tiny.set_windows(4, 16)
    window = {"sliding_window_size": tiny.model.config.sliding_window}  # transformers adds the query to this field
    with engine(tiny.name, kv_cache_memory_bytes=2**26, hf_overrides=window) as vllm:
        assert list(vllm.cache.stores) == [1, 3]
        if hits:
            check_short(tiny, vllm)
        else:
            tiny.expect(FIRST[:24], vllm.generate([FIRST[:24]], 3)[0])


def check_recurrent(tiny, vllm, prompt, cached, cuts_last=True):
    """vLLM ends a chunk where it wants to keep a state: at the last block, and where a hit could have ended.

    Kimi-Linear's kernel keeps the last block's state without that.
    """
    last = [len(prompt) // vllm.scheduler.block_size * vllm.scheduler.block_size] * cuts_last
    answers = [vllm.generate([prompt], 4)[0] for _ in range(3)]
    assert [answer.cached for answer in answers] == [0, 0, cached]
    for answer, chunks in zip(answers, (last, [cached, *last], last), strict=True):
        tiny.expect(prompt, answer, earlier=prompt, chunks=chunks)


def test_convolution_layers_keep_their_stock_state(tiny):
    sizes = dict.fromkeys(["hidden_size", "conv_dim", "block_dim"], 128) | {"block_ff_dim": 64, "num_hidden_layers": 3}
    tiny = tiny("lfm2", layer_types=["conv", "full_attention", "conv"], block_auto_adjust_ff_dim=False, **sizes)
    with engine(tiny.name) as vllm:
        check_recurrent(tiny, vllm, FIRST[:400], 128)


def save_qwen3_5_with_mtp(folder, family, **config):
    name = save_tiny_model(folder, family, mtp_num_hidden_layers=1, **config)
    weights = load_file(folder / "model.safetensors")
    own = {f"mtp.layers.0.{key.split('layers.1.')[1]}": weights[key].clone() for key in weights if "layers.1." in key}
    own |= {f"mtp.{norm}.weight": torch.zeros(64) for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    save_file(
        weights | own | {"mtp.fc.weight": torch.eye(64).repeat(1, 2)}, folder / "model.safetensors", {"format": "pt"}
    )
    return name


@pytest.mark.parametrize("method", [None, *outside_ci("mtp", "ngram")])
def test_linear_layers_keep_their_stock_state(tiny, method):
    """A state is larger than a page, so a block has several. Without a draft model, two states share a block."""
    drafts = method and {"method": method, "num_speculative_tokens": 2}
    layers = {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
    tiny = tiny("qwen3_5", save=save_qwen3_5_with_mtp, **layers)
    tiny.set_windows(4, 16)
    with engine(tiny.name, speculative_config=drafts) as vllm:
        assert not vllm.cache.spec.folded  # a gate follows the attention
        groups = [group.layer_names for group in vllm.scheduler.kv_cache_config.kv_cache_groups]
        assert [len(names) for names in groups if "linear" in names[0]] == ([1, 1] if method == "mtp" else [2])
        size = vllm.scheduler.block_size
        prompt = FIRST[: size + 20]
        cold, hit = (vllm.generate([prompt], 4)[0] for _ in range(2))
    assert size == hit.cached > 64
    for answer in (cold, hit):
        tiny.expect(prompt, answer, earlier=prompt, chunks=[size] * (not answer.cached))


def test_a_replay_prepares_linear_groups_only_when_their_blocks_change(tiny, monkeypatch):
    from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadataBuilder as Builder

    tiny = tiny("qwen3_5", num_hidden_layers=5, layer_types=[*["linear_attention"] * 4, "full_attention"])
    tiny.set_windows(4, 16)
    replays, updates, update = imitate_graphs(monkeypatch), [], Builder.update_block_table
    monkeypatch.setattr(Builder, "update_block_table", lambda *given: updates.append(1) or update(*given))
    prompts = [FIRST[:30], SECOND[-20:]]
    with engine(tiny.name, enable_prefix_caching=False, **GRAPHS) as vllm:
        for group in itertools.chain(*vllm.runner.attn_groups):
            if isinstance(builder := group.get_metadata_builder(0), Builder):
                builder.supports_update_block_table = True  # as on a GPU
        vllm.warm_up()
        del replays[:], updates[:]
        answers = vllm.generate(prompts, [4, 9])
    assert len(replays) == 8 and len(updates) == 3  # the prefill, and the first replay of each batch
    for prompt, answer in zip(prompts, answers, strict=True):
        tiny.expect(prompt, answer)


def test_a_longer_block_holds_more_linear_states(tiny):
    tiny = tiny("qwen3_5", num_hidden_layers=5, layer_types=[*["linear_attention"] * 4, "full_attention"])
    tiny.set_windows(4, 16)
    prompt = FIRST[:340]
    with engine(tiny.name, block_size=320) as vllm:
        groups = [group.layer_names for group in vllm.scheduler.kv_cache_config.kv_cache_groups]
        assert [len(names) for names in groups if "linear" in names[0]] == [4]
        cold, hit = (vllm.generate([prompt], 4)[0] for _ in range(2))
    assert hit.cached == 320
    tiny.expect(prompt, cold, chunks=[320])
    tiny.expect(prompt, hit, earlier=prompt)


@pytest.mark.parametrize(("sink", "recent"), [(0, 0), (100, 40)])
def test_other_windows_and_blocks_of_several_pages(tiny, sink, recent):
    tiny = tiny("qwen3")
    tiny.set_windows(sink, recent)
    with engine(tiny.name, block_size=192) as vllm:
        check_cold_and_hits(tiny, vllm, second=SECOND[:500])


def test_a_16_bit_model(tiny):
    tiny = tiny("qwen3")
    with engine(tiny.name, dtype="bfloat16") as vllm:
        check_cold_and_hits(tiny, vllm, atol=0.15)  # the reference is in float32


def test_without_a_prefix_cache_a_preempted_request_starts_again(tiny):
    tiny = tiny("qwen3")
    with engine(tiny.name, enable_prefix_caching=False, num_gpu_blocks_override=15 + 2 * 20, max_model_len=512) as vllm:
        prompts = [random_tokens(440, seed=1), random_tokens(446, seed=2)]
        first, second = vllm.generate(prompts, 6)
        assert vllm.counted("num_preemptions") == 1
    tiny.expect(prompts[0], first)
    again = dataclasses.replace(second, tokens=second.tokens[3:], logprobs=second.logprobs[3:])
    tiny.expect(prompts[1] + second.tokens[:3], again)


@pytest.mark.parametrize(
    ("options", "lost"), [({}, 1), ({"speculative_config": dict(NGRAM)}, 4), ({"async_scheduling_depth": 4}, 3)]
)
def test_streamed_input_goes_on_in_its_own_windows(tiny, options, lost):
    """vLLM adds such a request again with each part. The steps that it drops at a stop cost the ring `lost` tokens."""
    tiny = tiny("llama", num_hidden_layers=1)
    tiny.keep_16_bits()
    with engine(tiny.name, **options) as vllm:
        core, inputs = vllm.llm.llm_engine.engine_core, vllm.llm.llm_engine.input_processor

        def send(name, part, **sampling):
            sampling = SamplingParams(temperature=0, logprobs=0, ignore_eos=True, **sampling)
            prompt, outputs, scored = {"type": "token", "prompt_token_ids": list(part)}, [], None
            core.add_request(inputs.process_inputs(name, prompt, sampling, ("generate",), resumable=True))
            while not (outputs and outputs[-1].finish_reason is not None) or core.engine_core.batch_queue:
                outputs += (step := core.get_output()).outputs
                scored = step if step.outputs else scored
            scores = getattr(scored, "packed_logprobs", None) or outputs[-1].new_logprobs  # vLLM 0.36, or 0.35
            return [token for output in outputs for token in output.new_token_ids], scores.logprobs

        for seed in range(4):
            first = random_tokens(580, seed) + [5] * 20
            if "speculative_config" in options:  # every draft is accepted, and the stop falls on each in turn
                stop = {"max_tokens": 8 + seed, "logit_bias": {5: 100}}
            else:
                stop = {"max_tokens": 50, "stop_token_ids": vllm.generate([first], 4, salt="other")[0].tokens[-1:]}
            first += send(str(seed), first, **stop)[0][:-1]
            (token,), scores = send(str(seed), [7, 8, 9], max_tokens=1)
            cache = OscarCache(tiny.model, tiny.profile)
            last_logprobs(tiny.model, cache, first)
            sequences = cache._packed.layout.sequences
            sequences[0] = dataclasses.replace(sequences[0], exact_from=len(first) - 256 + lost)
            assert abs(scores[0, 0] - last_logprobs(tiny.model, cache, [7, 8, 9])[token]) < 1e-4
            core.abort_requests([str(seed)])


def test_a_repository_that_also_has_mistrals_own_layout(tiny, tmp_path):
    tiny = tiny("mistral")
    (tmp_path / "model/params.json").write_text("{}")
    save_file({}, tmp_path / "model/consolidated.safetensors")
    assert "--config-format hf" in refusal(tiny.name, config_format="mistral")
    with engine(tiny.name) as vllm:
        assert vllm.cache.spec.folded
        tiny.expect(FIRST, vllm.generate([FIRST], 2)[0])


def test_calibration_takes_only_the_servers_cards(tiny, monkeypatch):
    tiny, seen = tiny("qwen3"), []
    monkeypatch.setattr(launch.start, "prepare", lambda *_, **__: seen.append(os.environ["CUDA_VISIBLE_DEVICES"]))
    EngineArgs(tiny.name, **OPTIONS, device_ids=[3]).create_engine_config()
    assert (seen, os.environ["CUDA_VISIBLE_DEVICES"]) == (["3"], "")


def test_a_lone_worker_gets_its_own_process(tiny, monkeypatch):
    def executor(**options):
        parallel = types.SimpleNamespace(distributed_executor_backend="uni")  # vLLM's choice on a GPU
        launch.choose_executor(EngineArgs(name, **options), parallel)
        return parallel.distributed_executor_backend

    name = tiny("qwen3").name
    assert executor() == "uni"  # this process is the engine
    monkeypatch.setattr("vllm.envs.VLLM_ENABLE_V1_MULTIPROCESSING", True)
    assert (executor(), executor(distributed_executor_backend="uni")) == ("mp", "uni")


@pytest.mark.parametrize(("free", "size"), [(2**26, 24), (2**30, 240)])
def test_its_queues_fit_dockers_shared_memory(free, size, monkeypatch):
    from vllm.distributed.device_communicators.shm_broadcast import MessageQueue

    patches.install()
    monkeypatch.setattr("shutil.disk_usage", lambda _: types.SimpleNamespace(free=free))
    writer = MessageQueue(1, 1)
    reader = MessageQueue.create_from_handle(writer.export_handle(), 0)
    with ThreadPoolExecutor() as threads:
        list(threads.map(MessageQueue.wait_until_ready, (writer, reader)))
    assert writer.buffer.total_bytes_of_buffer // 2**20 == size
    for message in ([1], bytes(2**24), [2]):
        writer.enqueue(message)
        assert reader.dequeue(10) == message


def test_the_cap_on_requests_is_vllms_own_unless_steps_are_too_small(tiny, monkeypatch):
    def cap(**options):
        arguments = EngineArgs(tiny.name, **OPTIONS | GRAPHS | {"max_num_seqs": None} | options)
        return arguments.create_engine_config().scheduler_config.max_num_seqs

    tiny, _ = tiny("qwen3"), imitate_graphs(monkeypatch)
    assert cap() == cap(kv_cache_dtype="auto") > 64
    assert cap(max_num_batched_tokens=64) == 63
    assert "at least 65" in refusal(tiny.name, **GRAPHS, max_num_batched_tokens=64, max_num_seqs=64)


def test_calibration_and_the_worker_get_the_hf_token(tiny, monkeypatch):
    tiny, seen, find = tiny("qwen3"), [], profiles.request_of
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.setattr(profiles, "request_of", lambda *given: seen.append(os.getenv("HF_TOKEN")) or find(*given))
    with engine(tiny.name, hf_token="made-up"):
        assert seen == ["made-up"] * 2 and "HF_TOKEN" not in os.environ


def imitate_gpus(monkeypatch, *gpus):
    """Each is a physical index and a compute capability, in the order of CUDA_VISIBLE_DEVICES."""
    platform = types.SimpleNamespace(
        is_cuda=lambda: True,
        is_cpu=lambda: False,
        device_count=lambda: len(gpus),
        visible_device_id_to_physical_device_id=lambda gpu: gpus[gpu][0],
        has_device_capability=lambda least, gpu=0: gpus[gpu][1] >= least,
        get_device_name=lambda gpu=0: f"SM{gpus[gpu][1]}",
    )
    monkeypatch.setattr(launch, "current_platform", platform)


def test_the_launcher_asks_only_about_the_gpus_that_it_will_use(tiny, monkeypatch):
    tiny = tiny("qwen3")
    monkeypatch.setattr(launch.start, "prepare", lambda *_, **__: None)
    imitate_gpus(monkeypatch, (5, 75), (2, 90), (7, 90))
    assert "GPU 0 is SM75" in refusal(tiny.name)
    assert "GPU 0 is SM75" in refusal(tiny.name, device_ids=[7, 5], tensor_parallel_size=2)
    assert "GPU 0 is SM75" in refusal(tiny.name, device_ids=[7, 5], data_parallel_size=2)
    assert "no GPU to use" in refusal(tiny.name, device_ids=[0])
    EngineArgs(tiny.name, **OPTIONS, device_ids=[7, 2], data_parallel_size=2).create_engine_config()


def test_decode_graphs_hold_buffers_that_never_move(tiny, monkeypatch):
    tiny, replays = tiny("qwen3"), imitate_graphs(monkeypatch)
    with engine(tiny.name, **GRAPHS) as vllm:
        vllm.cache.drift = mock.Mock()
        vllm.warm_up()
        assert not vllm.cache.drift.before_step.called, "made-up tokens would start the drift's figures"
        prompts = [FIRST, SECOND, random_tokens(5, seed=3)]
        vllm.submit(prompts, [8, 3, 5])
        for _ in range(3):
            vllm.llm.llm_engine.step()
            before = vllm.cache.pool.clone()
            vllm.runner._dummy_run(6, uniform_decode=True)  # as an idle data-parallel rank does
            assert torch.equal(vllm.cache.pool, before)
        for prompt, answer in zip(prompts, vllm.finish(), strict=True):
            tiny.expect(prompt, answer, earlier=FIRST)
    assert {(1, 1), (2, 1), (4, 1), (6, 1)} <= set(replays)


def test_a_decode_step_sends_its_rows_and_pages_only_when_they_change(tiny):
    tiny = tiny("qwen3")
    with engine(tiny.name, enable_prefix_caching=False) as vllm:
        vllm.cache.to_device = mock.Mock(wraps=vllm.cache.to_device)
        (answer,) = vllm.generate([FIRST[:380]], 12)
        assert vllm.cache.to_device.call_count == 3  # the prompt's pages, the first decode's slot, and the page at 384
    tiny.expect(FIRST[:380], answer)


@pytest.mark.parametrize("options", [{}, *outside_ci({"speculative_config": NGRAM}, {"enable_prefix_caching": False})])
def test_the_scheduler_skips_only_calls_that_would_do_nothing(tiny, monkeypatch, options):
    """vLLM makes each skipped call after all. Requests begin and fill blocks, and come to share their sinks."""
    tiny, calls = tiny("llama", num_hidden_layers=1), collections.Counter()
    tiny.set_windows(4, 100)
    with engine(tiny.name, num_gpu_blocks_override=44, **copy.deepcopy(options)) as vllm:
        manager = vllm.scheduler.kv_cache_manager
        assert vllm.scheduler.needs_kv_cache_zeroing == ("speculative_config" in options)

        def state():
            return [(block.ref_cnt, block.block_hash) for block in vllm.pool.blocks]

        def checked(name):
            ours, stock = getattr(manager, name), getattr(type(manager).__base__, name)

            def call(*arguments, **keywords):
                with mock.patch.object(type(manager).__base__, name, autospec=True, side_effect=stock) as asked:
                    result, after = ours(*arguments, **keywords), state()
                if not asked.called:
                    assert stock(manager, *arguments, **keywords) is result and state() == after
                calls[name, asked.called] += 1
                return result

            monkeypatch.setattr(manager, name, call)

        checked("allocate_slots"), checked("cache_blocks")
        vllm.generate([FIRST[:length] for length in (60, 100, 120, 250)] + [SECOND[-185:]], 16)
        (hit,) = vllm.generate([FIRST[:250] + SECOND[-130:]], 8)
    assert hit.cached == 192 * options.get("enable_prefix_caching", True)
    assert min(calls["allocate_slots", asked] for asked in (False, True)) > 10


@pytest.mark.parametrize("latent", [False, *outside_ci(True)])
def test_torch_compile(tiny, monkeypatch, tmp_path, latent):
    """vLLM's own splitting of the model around attention. Inductor would compile only what lies between."""
    tiny = tiny("deepseek_v3", save=save_latent, first_k_dense_replace=2) if latent else tiny("qwen3")
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "0")
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    from vllm.compilation.counter import compilation_counter

    compiled = {"mode": 3, "backend": "eager", "compile_sizes": []}
    before = compilation_counter.num_piecewise_graphs_seen
    with (
        torch._dynamo.config.patch(disable=False),
        engine(tiny.name, **GRAPHS | {"compilation_config": compiled}) as vllm,
    ):
        assert compilation_counter.num_piecewise_graphs_seen - before == 5
        check_cold_and_hits(tiny, vllm)


def test_lora_adapters_share_no_prefix(tiny, tmp_path):
    tiny = tiny("qwen3")
    merged = save_adapter(adapter := tmp_path / "adapter", tiny.model)
    with engine(tiny.name, enable_lora=True, max_lora_rank=8) as vllm:
        assert not vllm.cache.spec.folded
        (plain,) = vllm.generate([FIRST], 3)
        cold, hit = vllm.generate([FIRST, SECOND], 3, lora_request=LoRARequest("adapter", 1, str(adapter)))
    assert (cold.cached, hit.cached) == (0, 384)
    tiny.expect(FIRST, plain)
    tiny.model, tiny.profile = merged, for_any_weights(tiny.profile)
    tiny.expect(FIRST, cold)
    tiny.expect(SECOND, hit, earlier=FIRST)


@pytest.mark.parametrize(("method", "graphs"), [("ngram", True), pytest.param("ngram_gpu", False, marks=long)])
def test_ngram_speculation(tiny, monkeypatch, method, graphs):
    """With one layer, each token has one right answer for each place in a chain."""
    tiny, replays = tiny("llama", num_hidden_layers=1), imitate_graphs(monkeypatch) if graphs else []
    tiny.keep_16_bits()
    drafts = {"method": method, "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 3}
    prompts = [FIRST, SECOND, random_tokens(50, seed=3), random_tokens(310, seed=4)]
    options = GRAPHS if graphs else {"max_num_batched_tokens": 190}
    with engine(tiny.name, speculative_config=drafts, **options) as vllm:
        if graphs:
            vllm.warm_up()
        answers = vllm.generate(prompts, [30, 20, 24, 28])
        prompts.append(prompts[3] + answers[3].tokens + random_tokens(256, seed=5))
        answers += vllm.generate(prompts[4:], 3)
        accepted, drafted = (vllm.counted(f"spec_decode_num_{kind}_tokens") for kind in ("accepted", "draft"))
    assert 5 < accepted < drafted - 5 and answers[4].cached == 320 and ((4, 4) in replays) == graphs
    for prompt, answer in zip(prompts, answers, strict=True):
        assert decode_errors(tiny.model, tiny.profile, prompt, answer, 4).max() < TOLERANCE


def save_eagle(folder):
    name = save_tiny_model(folder, "llama", num_hidden_layers=1)
    weights = load_file(folder / "model.safetensors")
    own = {key.removeprefix("model."): weights[key] for key in weights if "layers" in key and "input_layer" not in key}
    save_file(own | {"fc.weight": torch.eye(64).repeat(1, 2)}, folder / "model.safetensors", {"format": "pt"})
    return name


@pytest.mark.parametrize("method", ["mtp", *outside_ci("eagle", "eagle3")])
def test_a_draft_model_keeps_a_stock_cache_in_the_same_blocks(tiny, tmp_path, method):
    """Its weights are random, so its drafts are rejected, and must leave no trace."""
    drafts = {"method": method, "num_speculative_tokens": 2}
    if method == "mtp":
        tiny = tiny("glm4_moe", save=lambda folder, _: save_with_mtp(folder))
    elif method == "eagle":
        tiny, drafts["model"] = tiny("qwen3"), save_eagle(tmp_path / "draft")
    else:
        tiny = tiny("qwen3", num_hidden_layers=8)
        config = tiny_config("llama", num_hidden_layers=8, architectures=["LlamaForCausalLM"])
        drafts["model"] = str(save_eagle3(tmp_path / "draft", config))
    tiny.set_windows(4, 16)
    with engine(tiny.name, speculative_config=drafts) as vllm:
        history, windows = vllm.runner.kv_cache_config.kv_cache_groups
        assert (len(history.layer_names), len(windows.layer_names)) == (2, 1)
        check_cold_and_hits(tiny, vllm, FIRST[:70], FIRST[:65] + SECOND[-20:], 64)  # a block's hash has the next token
        assert vllm.counted("spec_decode_num_draft_tokens") > 0


def save_dflash(folder):
    name = save_tiny_model(folder, "qwen3", num_hidden_layers=1)
    weights, config = load_file(path := folder / "model.safetensors"), folder / "config.json"
    own = {key.removeprefix("model."): weights[key] for key in weights if "layers" in key or key == "model.norm.weight"}
    save_file(own | {"fc.weight": torch.eye(64), "hidden_norm.weight": torch.ones(64)}, path, {"format": "pt"})
    drafting = {"architectures": ["DFlashDraftModel"], "dflash_config": {"mask_token_id": 2, "target_layer_ids": [0]}}
    config.write_text(json.dumps(json.loads(config.read_text()) | drafting))
    return name


@pytest.mark.parametrize("method", ["suffix", *outside_ci("draft_model", "dflash")])
def test_other_drafters(tiny, tmp_path, method):
    """With one layer, each token has one right answer for each place in a chain. A draft model is the model itself."""
    tiny = tiny("qwen3", num_hidden_layers=1)
    tiny.keep_16_bits()
    drafts = {"method": method, "num_speculative_tokens": 3}
    if method != "suffix":
        drafts["model"] = tiny.name if method == "draft_model" else save_dflash(tmp_path / "draft")
    prompt = FIRST[:330]
    with engine(tiny.name, speculative_config=drafts) as vllm:
        answers = [vllm.generate([prompt], 12)[0] for _ in range(2)]
        accepted, drafted = (vllm.counted(f"spec_decode_num_{kind}_tokens") for kind in ("accepted", "draft"))
    assert drafted and (accepted or method == "dflash") and answers[1].cached == 64
    for answer in answers:
        assert decode_errors(tiny.model, tiny.profile, prompt, answer, 4).max() < TOLERANCE


def evict(vllm, *groups, after=0):
    """From the device: these groups' blocks beyond a number of tokens."""
    blocks = [block for block in vllm.pool.blocks if block.block_hash and block.block_hash[-1] in groups]
    vllm.pool.evict_blocks({block.block_id for block in blocks if block.block_hash_num_tokens > after})
    vllm.spoil(block for block in blocks if block.block_hash is None)


@pytest.mark.parametrize("case", ["plain", "other windows", *outside_ci("no sink", "latent", "drafts")])
def test_offloaded_prefixes_come_back_with_their_sinks(tiny, case):
    tiny = tiny("deepseek_v3", save=save_latent) if case == "latent" else tiny("qwen3")
    options = {"kv_offloading_size": 2**-6}
    if case == "drafts":
        options["speculative_config"] = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 5}
    elif case in ("other windows", "no sink"):
        tiny.set_windows(100 if case == "other windows" else 0, 280)
    with engine(tiny.name, **options) as vllm:
        vllm.generate([FIRST], 1)
        (ordinary,) = vllm.generate([SECOND], 4)
        tiny.expect(SECOND, ordinary, earlier=FIRST)
        for groups, after, loaded in (((0, 1), 0, 384), ((0,), 128, 256), ((1,), 0, 384 * (case != "no sink"))):
            evict(vllm, *groups, after=after)
            before = vllm.counted("external_prefix_cache_hits")
            for answer in vllm.generate([SECOND] * 2, 4):  # the second waits for what the first is loading
                assert answer.cached == 384 and answer.tokens == ordinary.tokens
                torch.testing.assert_close(answer.logprobs, ordinary.logprobs, atol=1e-5, rtol=0)
            assert vllm.counted("external_prefix_cache_hits") - before == loaded
        assert vllm.generate([SECOND], 1, salt="another")[0].cached == 0
        assert vllm.pool.get_num_free_blocks() == vllm.pool.num_gpu_blocks - 1


@long
def test_a_draft_layers_cache_is_offloaded_too(tiny):
    tiny, drafts = tiny("deepseek_v3", save=save_latent, mtp=True), {"method": "mtp", "num_speculative_tokens": 2}
    with engine(tiny.name, kv_offloading_size=2**-6, speculative_config=drafts) as vllm:
        vllm.generate([FIRST], 1)
        evict(vllm, 0, 1)
        (hit,) = vllm.generate([SECOND], 4)
        assert hit.cached == vllm.counted("external_prefix_cache_hits") == 384
    tiny.expect(SECOND, hit, earlier=FIRST)


def test_offloaded_history_without_its_sink_is_a_miss(tiny):
    tiny = tiny("qwen3")
    with engine(tiny.name, kv_offloading_size=2**-6) as vllm:
        vllm.generate([FIRST], 2)
        host = vllm.scheduler.connector.scheduler.manager._policy
        host.remove(next(key for key in host.chunks if len(key) == 32 + 4 + 4))  # a hash, a sink's block and a group
        evict(vllm, 0, 1)
        (miss,) = vllm.generate([FIRST], 2)
        evict(vllm, 0, 1)
        assert (miss.cached, vllm.generate([FIRST], 1)[0].cached) == (0, 384)
    tiny.expect(FIRST, miss)


def connector(name, **extra):
    return {"kv_transfer_config": {"kv_connector": name, "kv_role": "kv_both", "kv_connector_extra_config": extra}}


def on_disk(folder):
    tiers = [{"type": "fs", "root_dir": str(folder), "n_read_threads": 1, "n_write_threads": 1}]
    return connector(
        "OffloadingConnector", spec_name="TieringOffloadingSpec", cpu_bytes_to_use=2**22, secondary_tiers=tiers
    )


def test_a_hit_from_disk_after_a_restart(tiny, tmp_path, monkeypatch):
    def cached(prompt=SECOND, **options):
        with engine(tiny.name, **on_disk(folder) | options) as vllm:
            return vllm.generate([prompt], 1, salt="tenant")[0].cached

    tiny, folder = tiny("qwen3"), tmp_path / "blocks"
    with engine(tiny.name, max_num_batched_tokens=40, **on_disk(folder)) as vllm:  # a sink takes two steps
        vllm.generate([FIRST], 2, salt="tenant")
        (ordinary,) = vllm.generate([SECOND[:640]], 4, salt="tenant")
        assert patience.wait_for(lambda: time.sleep(0.05) or len([*folder.rglob("*.bin")]) >= 4 + 6, os.getpid())
    with engine(tiny.name, max_num_batched_tokens=40, **on_disk(folder)) as vllm:
        assert vllm.generate([SECOND], 1, salt="another")[0].cached == 0
        (hit,) = vllm.generate([SECOND[:640]], 4, salt="tenant")
        assert hit.cached == vllm.counted("external_prefix_cache_hits") == 384
    assert hit.tokens == ordinary.tokens and torch.equal(hit.logprobs, ordinary.logprobs)
    assert [entry.stat().st_mode & 0o777 for entry in folder.iterdir()] == [0o700]

    own = tiny.profile
    tiny.use(random_profile(tiny.model, seed=1))
    assert cached() == 0
    tiny.use(own)
    with monkeypatch.context() as changed:
        changed.setenv("OSCAR_KV_SINK", "32")
        assert cached() == 0
    weights = load_file(path := tmp_path / "model/model.safetensors")
    tuned = {name: weight * (1.01 if "down_proj" in name else 1) for name, weight in weights.items()}
    save_file(tuned, path, {"format": "pt"})  # which the profile still takes for its own
    assert cached() == 0


def test_a_truncated_file_is_a_miss(tiny, tmp_path):
    """Each in turn, be it the sink's or the history's."""
    tiny, folder = tiny("qwen3"), tmp_path / "blocks"
    with engine(tiny.name, **on_disk(folder)) as vllm:
        vllm.generate([FIRST[:400]], 4)
        assert patience.wait_for(lambda: time.sleep(0.05) or len([*folder.rglob("*.bin")]) == 4 + 6, os.getpid())
    whole, cached = {path: path.read_bytes() for path in folder.rglob("*.bin")}, []
    for damaged in whole:
        for path, contents in whole.items():
            path.write_bytes(contents[: len(contents) // 2] if path == damaged else contents)
        with engine(tiny.name, **on_disk(folder)) as vllm:
            (later,) = vllm.generate([FIRST[:400]], 4)
        tiny.expect(FIRST[:400], later, earlier=FIRST)
        cached.append(later.cached)
    assert sorted(cached) == [0] * (4 + 1) + [64] + [128] * 4  # a hit needs the sink's four, and ends after two more


def test_priority_scheduling_offers_no_blocks_of_a_step_that_it_takes_back(tiny):
    """The urgent request needs a block in the very step that would have written the other's tokens 192 to 384."""
    tiny, blocks = tiny("llama", num_hidden_layers=1), 1 + 2 * 20 + 6 + 1
    options = {"long_prefill_token_threshold": 192, "scheduler_reserve_full_isl": False, "async_scheduling": False}
    with engine(
        tiny.name, scheduling_policy="priority", num_gpu_blocks_override=blocks, max_model_len=704, **options
    ) as vllm:
        vllm.spoil(vllm.pool.blocks[1:])
        vllm.submit([FIRST[:640]], 3, priority=[9])
        vllm.submit([SECOND[-64:]], 3, priority=[9])
        vllm.llm.llm_engine.step()
        vllm.scheduler.running[1].priority = 0
        late, urgent = vllm.finish()
        assert vllm.counted("num_preemptions") >= 1
    tiny.expect(SECOND[-64:], urgent)
    tiny.expect(FIRST[:640], dataclasses.replace(late, cached=192), earlier=FIRST)


def test_a_subscriber_to_the_events_predicts_every_hit(tiny, tmp_path):
    """It knows only what routers do: chains of blocks, stored and removed. A hit ends 256 tokens early."""
    import msgspec
    import zmq
    from vllm.config import KVEventsConfig
    from vllm.distributed.kv_events import BlockStored, KVEventBatch

    tiny, draw, address = tiny("llama", num_hidden_layers=1), random.Random(0), f"ipc://{tmp_path}/events"
    events = KVEventsConfig(enable_kv_cache_events=True, endpoint=address)
    prefixes, held, hits = {None: ()}, collections.Counter(), []
    with (
        engine(tiny.name, kv_events_config=events, num_gpu_blocks_override=80, max_model_len=1024) as vllm,
        zmq.Context() as context,
        context.socket(zmq.SUB) as subscriber,
    ):
        subscriber.connect(address)
        subscriber.subscribe(b"")
        publisher = vllm.scheduler.kv_event_publisher

        def follow():
            """Up to an empty batch, which vLLM itself never sends."""
            publisher.publish(KVEventBatch(ts=0, events=[]))
            while batch := msgspec.msgpack.decode(subscriber.recv_multipart()[-1], type=KVEventBatch).events:
                for event in batch:
                    if isinstance(event, BlockStored):
                        prefix, tokens = prefixes[event.parent_block_hash], iter(event.token_ids)
                        for name in event.block_hashes:
                            prefix = prefixes[name] = (*prefix, *itertools.islice(tokens, event.block_size))
                    for name in event.block_hashes:
                        held[prefixes[name]] += 1 if isinstance(event, BlockStored) else -1

        while not subscriber.poll(100):  # until it has joined
            publisher.publish(KVEventBatch(ts=0, events=[]))
        while subscriber.poll(200):
            subscriber.recv_multipart()
        for seed in range(40):
            shared = random_tokens(700, draw.randrange(100, 106))[: draw.randrange(60, 700)]
            prompt = shared + random_tokens(draw.choice([1, 100, 300]), seed)
            ends = range(64, len(prompt) - 256 + 1, 64)
            predicted = max(itertools.takewhile(lambda end, own=prompt: held[tuple(own[:end])], ends), default=0)
            hits.append(vllm.generate([prompt], 1)[0].cached)
            assert hits[-1] == predicted
            follow()
    assert sum(map(bool, hits)) > 10 and hits.count(0) > 10 and 0 in held.values()


def test_without_the_flag_vllm_is_stock_even_beside_a_packed_engine(tiny):
    tiny = tiny("qwen3")
    patches.install()
    with engine(tiny.name, kv_cache_dtype="auto") as vllm:
        assert vllm.cache is None
        (answer,) = vllm.generate([FIRST[:40]], 3)
    tiny.expect(FIRST[:40], answer)


REFUSED = {
    "microbatches": {"enable_dbo": True},
    "MooncakeConnector would not move": connector("MultiConnector", connectors=[{"kv_connector": "MooncakeConnector"}]),
    "Install LMCache": {"kv_offloading_size": 1, "kv_offloading_backend": "lmcache"},
    "with this transfer_mode": connector("NixlConnector", transfer_mode="push"),
    "with this bidirectional_kv_xfer": connector("NixlConnector", bidirectional_kv_xfer=True),
    "with this canonical_layout": connector("OffloadingConnector", canonical_layout=True),
    "with this p2p tier": connector("OffloadingConnector", secondary_tiers=[{"type": "p2p"}]),
    "could outlive its weights": on_disk("unused") | {"enable_lora": True},
    "only with prefix caching": {"kv_offloading_size": 1, "enable_prefix_caching": False},
    "without --disable-sliding-window": {"disable_sliding_window": True},
    "a multiple of 64": {"block_size": 16},
    "only models that generate": {"runner": "pooling"},
    "at most 7 speculative tokens": {"speculative_config": {"method": "ngram", "num_speculative_tokens": 8}},
}


def refusal(name, **options):
    with pytest.raises(OscarError) as caught:
        EngineArgs(name, **OPTIONS | options).create_engine_config()
    assert "\n" not in str(caught.value)
    return str(caught.value)


def test_refusals(tiny, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "lmcache", None)
    tiny = tiny("qwen3")
    for cause, options in REFUSED.items():
        assert cause in refusal(tiny.name, **options)
    save(FAMILIES["gemma3_vl"], tmp_path / "gemma3")
    assert "attend to later ones" in refusal(str(tmp_path / "gemma3"))
    latent = save_latent(tmp_path / "latent", "deepseek_v3")
    assert "no LoRA for MLA" in refusal(latent, enable_lora=True)
    assert "own MLA layers" in refusal(latent, model_impl="transformers")
    monkeypatch.setenv("VLLM_MLA_DISABLE", "1")
    assert "own MLA layers" in refusal(save_latent(tmp_path / "minicpm3", "minicpm3"))
    assert "with --model-impl transformers" in refusal(
        save_latent(tmp_path / "mistral4", "mistral4"), model_impl="transformers"
    )
    tiny.use(random_profile(tiny_model("qwen3", num_key_value_heads=1)))
    assert "kv_heads is 1 in the profile" in refusal(tiny.name)
    tiny.use(random_profile(tiny_model("qwen3", seed=1)))
    with pytest.raises(OscarError, match="the weights differ"), engine(tiny.name):
        pass


CONNECTOR = "vllm.distributed.kv_transfer.kv_connector.v1.base.KVConnectorBase_V1"
CHANGES = {  # what another vLLM might have (None: nothing), and the refusal's words
    "version": ("vllm.__version__", "0.34.1", "pip install 'vllm>=0.35.0'"),
    "import": ("vllm.v1.core.single_type_kv_cache_manager.CircularBufferManager", None, "CircularBufferManager"),
    "call": ("vllm.v1.core.block_pool.BlockPool._insert_block_hash", None, "_insert_block_hash: it is missing"),
    "hook": ("vllm.v1.worker.gpu.model_states.resolve_model_state_cls", lambda model, vllm_config: 0, "`vllm_config`"),
    "override": (f"{CONNECTOR}.get_num_new_matched_tokens", lambda self, request, hit: 0, "(self, request, hit)"),
    "added": (f"{CONNECTOR}.on_new_request", lambda self, request, new=0: 0, "`new`"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_vllm_is_refused_in_one_line(tiny, monkeypatch, change):
    tiny, (target, value, words) = tiny("qwen3"), CHANGES[change]
    patches.install()
    monkeypatch.setattr(patches, "install", patches.install.__wrapped__)
    for module in ("upstream", "sink_first", "offload"):  # each checks vLLM as it is imported
        monkeypatch.delitem(sys.modules, f"oscar_kv.engines.vllm.{module}")
        monkeypatch.delattr(f"oscar_kv.engines.vllm.{module}")
    monkeypatch.delattr(target) if value is None else monkeypatch.setattr(target, value)
    assert words in refusal(tiny.name)


FAULTS = {  # what a newer vLLM might do differently behind the same signatures
    "none": None,
    "blocks": ("oscar_kv.engines.vllm.state.State.add_blocks", lambda *_: None),
    "sink": (
        "oscar_kv.engines.vllm.managers.WindowManager.find_longest_cache_hit",
        lambda max_length, **_: (([],), max_length),
    ),
    "steps": ("oscar_kv.engines.vllm.steps.Steps.begin_step", lambda *_: []),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_newer_vllm_starts_only_if_it_passes_the_self_test(tiny, monkeypatch, fault):
    tiny = tiny("qwen3")
    monkeypatch.setattr("vllm.__version__", "0.99.0")
    if FAULTS[fault] is None:
        with engine(tiny.name, max_num_batched_tokens=200, speculative_config=dict(NGRAM)) as vllm:
            assert vllm.llm.llm_engine.engine_core.engine_core.oscar_kv_tested and "run" not in vars(vllm.cache)
            assert vllm.pool.get_num_free_blocks() == vllm.pool.num_gpu_blocks - 1
            assert len(vllm.generate([FIRST], 2)[0].tokens) == 2
        return
    patches.install()
    monkeypatch.setattr(*FAULTS[fault])
    with pytest.raises(OscarError, match="failed its self-test: layer"), engine(tiny.name):
        pass
