"""SGLang's argument handling and model runner, without a server around them."""

import itertools
import json

import pytest
import torch

from oscar_kv.models import load_model
from oscar_kv.serving import cards
from oscar_kv.serving.self_test import MOST_TOKENS
from tests.engines.sglang import families, patience
from tests.engines.sglang.servers import (
    CPU,
    NO_WATCHDOG,
    Answer,
    environment,
    random_tokens,
    replay,
    server_cache,
    sglang_python,
)
from tests.released.interface import require_fields
from tests.tiny_models import random_profile, save_tiny_model, tiny_config, tiny_model

pytestmark = pytest.mark.sglang

FAMILIES = ["llama", "mistral", "qwen3", "qwen3_moe", "glm4_moe", "minimax_m2"]
# What the released checkpoint's config spells out, and transformers takes for granted.
MINIMAX = {"scoring_func": "sigmoid", "use_routing_bias": True, "use_qk_norm": True, "rotary_dim": 16}
PROMPT = random_tokens(500, seed=0)
CROWD = [random_tokens(MOST_TOKENS + 100, seed=1), PROMPT]
UNFOLDED = ["unfolded", "quantized", "lora"]
ROOMY = ["--max-total-tokens", "4096"]  # for several requests' windows
INT2 = ["--kv-cache-dtype", "int2"]
DEFAULTS = {"attention_backend": "oscar", "page_size": 64, "batch_notify_size": 65536}
REFUSED_FLAGS = {
    "--speculative-algorithm NGRAM": "speculative decoding needs a GPU",
    "--speculative-algorithm DFLASH": "does not support DFLASH",
    "--disaggregation-mode prefill --disaggregation-transfer-backend nixl": "cannot be sent through nixl",
    "--disaggregation-mode decode --enable-hierarchical-cache": "the hierarchical cache with a decode server",
    "--disaggregation-mode decode --disaggregation-decode-enable-radix-cache": "a decode server's own prefix cache",
    "--disaggregation-mode prefill --pp-size 2": "disaggregation with pipeline parallelism",
    "--disaggregation-mode decode --disaggregation-decode-host-receive-threshold 0": "on the device only",
    "--enable-hierarchical-cache --enable-lora": "the hierarchical cache with LoRA adapters",
    "--enable-hierarchical-cache --dp-size 2": "the hierarchical cache with --dp-size",
    "--pp-size 2 --moe-a2a-backend deepep": "all-to-all expert backends",
    "--tp-size 2 --attn-dp-size 2": "data-parallel attention needs GPUs",
    "--enable-hierarchical-cache --hicache-storage-backend sim": "Use --hicache-storage-backend file",
    "--enable-hierarchical-cache --hicache-host-memory-mode buffer_only": "host memory as a mere buffer",
    "--enable-hierarchical-cache --speculative-algorithm EAGLE": "the hierarchical cache with a draft model",
    "--tp-size 2 --dwdp-size 2": "Start without --dwdp-size",
    "--tp-size 2 --dense-dwdp-size 2": "Start without --dense-dwdp-size",
    "--tp-size 2 --enable-layernorm-sp": "sequence parallelism",
    "--disaggregation-mode prefill --offload-group-size 2": "offloaded layers with pages in files or transfers",
    "--enable-paged-experts": "Give --paged-experts-num-resident a number",
    "--pp-size 2 --enable-hierarchical-cache": "pipeline parallelism with the hierarchical cache",
    "--tp-size 2 --attn-dp-size 2 --speculative-algorithm NGRAM": "data-parallel attention with speculation",
    "--page-size 16": "power of two from 64",
    "--page-size 192": "power of two from 64",
    "--chunked-prefill-size 100": "a multiple of 64",
    "--device cuda:0": "sees no GPU",
    "--cuda-graph-backend-prefill full": "plans each prefill on the host",
}
REFUSED = {
    "mla": "only in Mistral's own layout",
    "drafts beside windows": "speculation beside recurrent or sliding layers",
    "one pool": "Leave out --disable-hybrid-swa-memory",
    "states on a CPU": "recurrent layers need a GPU",
    "dropped cap": "transformers backend would drop this model's `softcap`",
    "window": "SGLang gives layer 1 a window that the model's config does not",
    "unknown argument": "The attention of layer 1 takes `alibi`",
    "skipped layer": "layers 1 do not attend exactly once",
    "bidirectional": "The attention of layer 1 is not causal",
    "other shapes": "kv_heads is 1 in the profile and 2 in the model",
    "other weights": "the weights differ",
    "newer and faulty": "failed its self-test: layer 0 got 0 of 500 tokens",
    "newer, crowded and faulty": f"failed its self-test: layer 0 got 0 of {MOST_TOKENS} tokens",
    "other rope": "RoPE's rope_theta",
    "no hook": "could not hook into sglang.srt.managers.req",
    "no guard on weights": "weight_updater._unsupported_derived_weight_cache_error",
    "other arguments": "_compute_max_prefix_len: it takes (self, renamed)",
    "no hash": "sampler.murmur_hash32",
    "no memory": "Lower --max-running-requests",
    "backend alone": "Add --kv-cache-dtype int2",
    "T4": "GPU 0 is Tesla T4. Use another, or serve slowly on the CPU with `oscar-kv serve MODEL --device cpu`",
    "ROCm": "GPU 0 is MI300X",
    "chunks across pages": "attention chunks of 96 tokens to be whole pages of 64",
    "ranks without a GPU": "leave out --tp-size",
}
UPDATER, GUARD = "model_executor.model_runner_components.weight_updater", "_unsupported_derived_weight_cache_error"
WIDTHS = (1, 4)
CARDS = [*itertools.product((16, 20, 24, 48, 60, 64, 80, 141, 160), (1, 4), [None]), (24, 2, 900), (80, 1, 8)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for family in FAMILIES:
        save_tiny_model(folder / family, family, **(MINIMAX if family == "minimax_m2" else {}))
        random_profile(tiny_model(family)).save(folder / f"{family}.profile")
    random_profile(tiny_model(num_key_value_heads=1)).save(folder / "shapes.profile")
    random_profile(tiny_model(rope_theta=7.0)).save(folder / "rope.profile")
    random_profile(tiny_model(), bits=WIDTHS).save(folder / "widths.profile")
    random_profile(tiny_model(seed=1)).save(folder / "weights.profile")
    tiny_config("mistral4", architectures=["Mistral4ForCausalLM"]).save_pretrained(folder / "mla")
    random_profile(families.save(families.FAMILIES["phi"], folder / "phi")).save(folder / "phi.profile")
    families.save(families.FAMILIES["llama4"], folder / "chunked")
    for family, config in (("gemma2", {}), ("qwen3_next", {"full_attention_interval": 2})):
        save_tiny_model(folder / family, family, **config)
        random_profile(tiny_model(family, **config)).save(folder / f"{family}.profile")
    return folder


@pytest.fixture(scope="module")
def jobs(folder):
    def job(run, *flags, model="llama", profile=None, variables=(), **more):
        return {
            "run": run,
            "flags": ["--model-path", str(folder / model), *CPU, "--max-total-tokens", "2048", *flags],
            "variables": {"OSCAR_KV_PROFILE": str(folder / f"{profile or model}.profile"), **dict(variables)},
            **more,
        }

    yarn = json.dumps({"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "rope_theta": 1e4}})
    crowded = "--max-total-tokens", "8192", "--context-length", "4096"
    jobs = {flags: job("resolve", *INT2, *flags.split()) for flags in REFUSED_FLAGS}
    jobs |= {family: job("generate", *INT2, model=family, prompt=PROMPT) for family in FAMILIES}
    jobs |= {
        name: job("start_with", *INT2, fault=name)
        for name in ("unknown argument", "skipped layer", "bidirectional", "window")
    }
    jobs |= {
        "mla": job("resolve", *INT2, model="mla"),
        "drafts beside windows": job("resolve_with_drafts", *INT2, "--speculative-algorithm", "NGRAM", model="gemma2"),
        "one pool": job("resolve", *INT2, "--disable-hybrid-swa-memory", model="gemma2"),
        "states on a CPU": job("resolve", *INT2, model="qwen3_next"),
        "dropped cap": job("generate", *INT2, "--model-impl", "transformers", model="gemma2", prompt=PROMPT),
        "other shapes": job("resolve", *INT2, profile="shapes"),
        "other weights": job("generate", *INT2, profile="weights", prompt=PROMPT),
        "newer": job("generate_as_newer", *INT2, prompt=PROMPT),
        "newer and faulty": job("first_step_as_newer", *INT2, prompts=[PROMPT], is_faulty=True),
        "newer and crowded": job("first_step_as_newer", *INT2, *crowded, prompts=CROWD, is_faulty=False),
        "newer, crowded and faulty": job("first_step_as_newer", *INT2, *crowded, prompts=CROWD, is_faulty=True),
        "own notify size": job("resolve", "--batch-notify-size", "16", *INT2),
        "stock notify size": job("resolve"),
        "backlog": job("steps_a_turn", *INT2, steps=100),
        "a baseline's backlog": job("steps_a_turn", "--batch-notify-size", "65536", steps=100),
        "stock backlog": job("steps_a_turn", steps=100),
        "no hook": job("resolve_without", *INT2, owner="managers.req:Req", name="_compute_max_prefix_len"),
        "no guard on weights": job("resolve_without", *INT2, owner=UPDATER, name=GUARD),
        "other arguments": job(
            "resolve_with_other_arguments", *INT2, owner="managers.req:Req", name="_compute_max_prefix_len"
        ),
        "no hash": job("resolve_without", *INT2, owner="layers.sampler", name="murmur_hash32"),
        "no memory": job("generate", *INT2, "--max-running-requests", "100000000", prompt=PROMPT),
        "backend alone": job("resolve", "--attention-backend", "oscar"),
        "phi": job("prefill_graphs", *INT2, "--cuda-graph-backend-prefill", "breakable", model="phi"),
        "yarn": job("resolve", *INT2, "--json-model-override-args", yarn),
        "one pool's flags": job("resolve", *INT2, "--enable-dynamic-chunking", "--moe-a2a-backend", "deepep"),
        "stock": job("generate", "--attention-backend", "torch_native", prompt=PROMPT),
        "unfolded": job("generate", *INT2, variables={"SGLANG_OSCAR_ABSORB_V_ROTATION": "0"}, prompt=PROMPT),
        "lora": job("generate_with_lora", *INT2, prompt=PROMPT),
        "quantized": job("generate_quantized", *INT2, prompt=PROMPT),
        "no prefix cache": job("generate", *INT2, "--disable-radix-cache", prompt=PROMPT),
        "no windows": job("generate", *INT2, variables={"SGLANG_ENABLE_MIXED_KV_WINDOWS": "0"}, prompt=PROMPT),
        "other rope": job("resolve", *INT2, "--json-model-override-args", yarn, profile="rope"),
        "large pages": job("generate", *INT2, "--page-size", "128", prompt=PROMPT),
        "graph": job("graph_replay", *INT2, *ROOMY, prompts=[PROMPT[:447], PROMPT[100:163], PROMPT[150:]]),
    }
    # With no profile, so that a refusal that came late would calibrate first.
    bare = ["--model-path", str(folder / "llama")]
    chunked = ["--model-path", str(folder / "chunked"), *INT2, "--device", "cuda"]
    sliding, override = ["--model-path", str(folder / "gemma2"), *chunked[2:]], "--json-model-override-args"
    stock = [*bare, "--device", "cuda", "--attention-backend", "triton", "--cuda-graph-backend-prefill=breakable"]
    return jobs | {
        "widths": job("generate", *INT2, profile="widths", prompt=PROMPT),
        "padded": job(
            "padded_step", *INT2, *ROOMY, "--max-running-requests", "2", prompts=[PROMPT, PROMPT[:70]], size=8
        ),
        "T4": {"run": "resolve_on_cards", "flags": [*bare, *INT2], "cards": [("Tesla T4", 7, 5)]},
        "ROCm": {"run": "resolve_on_cards", "flags": [*bare, *INT2], "cards": [("MI300X", 9, 4)], "cuda": None},
        "chunks across pages": {"run": "resolve_on_cards", "flags": chunked, "cards": [("H100", 9, 0)]},
        "chunks": {
            "run": "local_kernels",
            "flags": [*chunked, override, '{"text_config": {"attention_chunk_size": 128}}'],
        },
        "unused chunk size": {"run": "local_kernels", "flags": [*sliding, override, '{"attention_chunk_size": 96}']},
        "ranks without a GPU": {"run": "resolve", "flags": [*bare, *INT2, "--tp-size", "2"]},
        "cards": {"run": "memory_settings", "flags": stock, "cases": CARDS},
    }


@pytest.fixture(scope="module")
def results(folder, jobs):
    (folder / "jobs.json").write_text(json.dumps(jobs))
    command = [sglang_python(), "-m", "tests.engines.sglang.inside", folder / "jobs.json", folder / "results.json"]
    ended = patience.run(command, env=environment())
    assert ended.returncode == 0, ended.stderr
    return json.loads((folder / "results.json").read_text())


@pytest.mark.parametrize(("case", "words"), (REFUSED_FLAGS | REFUSED).items())
def test_refusal(results, case, words):
    assert words in results[case].get("refused", ""), results[case]


@pytest.mark.parametrize("case", [*FAMILIES, *UNFOLDED, "large pages", "no prefix cache", "no windows", "widths"])
def test_agrees_with_oscar_cache(results, folder, case):
    result, family = results[case], case if case in FAMILIES else "llama"
    assert result.get("folded") == (case not in UNFOLDED), result
    model, _ = load_model(str(folder / family), dtype="float32", device="cpu")
    answer = Answer(result["tokens"], torch.tensor(result["logprobs"]), 0, 0)
    profile = random_profile(model, bits=WIDTHS if case == "widths" else 2)
    cache = server_cache(model, profile, **({"sink": 0, "recent": 0} if case == "no windows" else {}))
    expected = replay(model, None, PROMPT, answer, cache=cache, chunk=len(PROMPT))
    torch.testing.assert_close(answer.logprobs, expected, atol=0.02, rtol=0)


def test_without_the_flag_sglang_is_unchanged(results):
    result = results["stock"]
    assert result.get("patched") is False and results["llama"]["patched"], result
    with torch.no_grad():
        logits = tiny_model()(torch.tensor([PROMPT + result["tokens"][:-1]])).logits[0, -6:]
    torch.testing.assert_close(torch.tensor(result["logprobs"]), logits.log_softmax(-1).amax(-1), atol=1e-4, rtol=0)


def test_a_newer_sglang_that_passes_the_self_test_answers_as_ever(results):
    assert results["newer"] == results["llama"] | {"passed": True}


def test_the_verdict_comes_before_the_first_token_even_of_several_long_prompts(results):
    assert results["newer and crowded"] == {"passed": True}


def test_only_this_caches_default_notify_size_is_raised(results):
    assert results["own notify size"]["batch_notify_size"] == results["stock notify size"]["batch_notify_size"] == 16


@pytest.mark.parametrize(("case", "most"), [("backlog", 16), ("a baseline's backlog", 16), ("stock backlog", 1)])
def test_a_late_api_server_reads_many_steps_before_it_streams(results, case, most):
    turns = results[case]
    assert list(itertools.chain(*turns)) == list(range(101)), turns
    assert max(map(len, turns)) == most and len(turns) <= 100 // most + 2


def test_only_chunked_layers_need_flash_attention(results):
    assert (results["chunks"], results["unused chunk size"]) == ("fa3", "triton")


def test_phi_gets_no_prefill_graphs(results):
    assert results["phi"] == "disabled"


def test_yarn_keeps_the_profile(results):
    assert results["yarn"] == DEFAULTS


def test_an_undistributed_cache_takes_all_to_all_backends_and_dynamic_chunks(results):
    assert results["one pool's flags"] == DEFAULTS


def test_a_padded_graph_replay_equals_the_eager_step(results):
    assert results["graph"] == 0


def test_an_eager_step_may_be_padded_past_the_last_request_slot(results):
    assert results["padded"] == 0


def test_plan_knows_sglangs_choices_for_each_card(results):
    assert results["cards"] == [[cards.static_fraction(*case), cards.prefill_chunk(case[0])] for case in CARDS]


def test_a_refusal_ends_the_command_with_one_line(folder):
    command = [sglang_python(), "-m", "oscar_kv", "serve", folder / "llama", *CPU, "--enable-memory-saver"]
    ended = patience.run(command, env=environment())
    assert ended.returncode == 1 and "Traceback" not in ended.stderr
    assert ended.stderr.splitlines()[-1].startswith(
        "oscar-kv: The 2-bit cache does not support releasing the cache's memory."
    )


@pytest.mark.slow
def test_bench_model(folder):
    command = [sglang_python(), "-m", "oscar_kv", "bench", "model", folder / "llama", "--json", *CPU]
    command += ["--context", "100", "--context", "600", "--steps", "12", "--max-total-tokens", "4096"]
    command += ["--attention-backend", "torch_native", "--grammar-backend", "none", *NO_WATCHDOG]
    ended = patience.run(command, env=environment())
    assert ended.returncode == 0, ended.stderr
    require_fields("bench model", result := json.loads(ended.stdout))
    cases = [(row["case"], row["context"], row["batch"], row["bf16_batch"]) for row in result["rows"]]
    assert cases == [("batch 1", 100, 1, 1), ("batch 1", 600, 1, 1), ("full", 600, 2, 5)]
    assert result["tokens"] - 2560 == result["bf16_tokens"] == 4096  # and one request's windows, of 8 tokens a page
    assert all(row["milliseconds"] > 0 < row["bf16_milliseconds"] for row in result["rows"])
