"""Latent attention in real servers. OSCAR_KV_TEST_LONG=1 adds the families and ranks that CI has no time for."""

import functools
import inspect
import json
import os
import re
import textwrap

import pytest
import torch

from oscar_kv import calibrate, load_profile
from oscar_kv.models import load_model
from tests.engines.latent_models import FULL_SIZE, LATENT, OTHERS, save_latent
from tests.engines.sglang import families
from tests.engines.sglang.drafting import shortfall
from tests.engines.sglang.families import Family
from tests.engines.sglang.servers import CHUNK, DRAFTING, FORKING, SERVER, random_tokens, replay, running, two_ranks
from tests.tiny_models import random_profile, tiny_tokenizer

pytestmark = pytest.mark.sglang

long = pytest.mark.skipif(not os.environ.get("OSCAR_KV_TEST_LONG"), reason="slow: set OSCAR_KV_TEST_LONG=1")
EXACT, CLOSE = 2e-3, 0.02  # as for the other families
ON_GPU = ["--chunked-prefill-size", CHUNK, "--mem-fraction-static", 0.5, "--skip-server-warmup"]
ON_GPU += ["--sampling-backend", "pytorch", "--grammar-backend", "none", "--decode-log-interval", 1]
CARD = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0")}
_TOKENIZER = """
from transformers import PreTrainedTokenizerFast
class Own(PreTrainedTokenizerFast):
    vocab_files_names = {"tokenizer_file": "own.json"}
    def __init__(self, **given):
        super().__init__(**given | {"tokenizer_file": given["name_or_path"] + "/own.json"})
"""


def modules(name):
    return name if name in ("glm4_moe_lite", "kimi_k25", *OTHERS) else "deepseek_v2"


def saved(folder, name, **config):
    return load_model(save_latent(folder, name, **config), dtype="float32", device="cpu")[0]


def errors(name, folder, monkeypatch, flags, variables, summary, **config):
    """Of a conversation with hits and retractions: against the stock cache, and against `OscarCache`."""
    monkeypatch.setattr(families, "save", lambda _, folder: saved(folder, name, **config))
    served = families.serve(Family(name, modules(name)), folder, flags, **variables)
    turns = served.turns
    assert (turns["hit"].answer.cached, turns["hit on an answer"].answer.cached) == (448, 64)
    assert sum(turn.answer.retractions for turn in turns.values()) >= 1

    def error(name, **options):
        return float(summary((families.replay(served, turns[name], **options) - turns[name].answer.logprobs).abs()))

    earlier = {"hit": turns["outside"], "hit on an answer": turns["long answer"]}
    stock = {name: error(name, packed=False, earlier=earlier.get(name)) for name in turns}
    packed = {name: error(name, earlier=earlier.get(name)) for name in turns}
    print(stock, packed)
    return stock, packed, served.log


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        pytest.param(name, ranks, marks=[] if (name, ranks) == ("deepseek_v2", 1) else long)
        for name in (*LATENT, *OTHERS, "kimi_k25")
        for ranks in (1, 2)
    ],
)
def test_it_is_the_stock_cache_inside_the_windows_and_oscar_cache_outside(name, ranks, tmp_path, monkeypatch):
    flags, variables = [*SERVER, "--tp-size", ranks], two_ranks() if ranks > 1 else {}
    stock, packed, log = errors(name, tmp_path, monkeypatch, flags, variables | {"TEST_EXPANDED": 1}, torch.max)
    assert "expanded prefill" in log and "not expanded" not in log
    assert packed["inside"] < EXACT and max(*packed.values(), stock["inside"]) < CLOSE < stock["outside"]


@pytest.mark.slow
def test_the_log_says_why_long_prefills_stay_absorbed(tmp_path):
    random_profile(saved(tmp_path / "model", "deepseek_v2")).save(path := tmp_path / "profile")
    command = [*FORKING, "--model-path", tmp_path / "model", *SERVER, "--cpu-offload-gb", 1]
    with running(command, tmp_path, OSCAR_KV_PROFILE=path, TEST_MODELS="deepseek_v2") as server:
        assert "long prefills not expanded (weights are offloaded)" in server.log


@pytest.mark.slow
@pytest.mark.parametrize("name", ["kimi_k2", *(pytest.param(name, marks=long) for name in OTHERS)])
def test_two_ranks_calibrate_the_profile_that_transformers_gives(name, tmp_path):
    model, prompt = (
        saved(tmp_path / "model", name),
        tiny_tokenizer().encode(inspect.getdoc(textwrap.TextWrapper))[:500],
    )
    command = ["tests.engines.sglang.stand_ins", "--model-path", tmp_path / "model", "--kv-cache-dtype", "int2"]
    command += [*SERVER, "--max-running-requests", 2, "--tp-size", 2, "--enable-metrics", "--trust-remote-code"]
    # As Kimi's, this tokenizer loads only through code of its own.
    (tmp_path / "model/own.py").write_text(_TOKENIZER)
    (tmp_path / "model/tokenizer.json").rename(tmp_path / "model/own.json")
    settings = json.loads((path := tmp_path / "model/tokenizer_config.json").read_text())
    path.write_text(json.dumps(settings | {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}))
    with running(
        command, tmp_path, TEST_MODELS=modules(name), OSCAR_KV_CACHE=tmp_path, HF_MODULES_CACHE=tmp_path, **two_ranks()
    ) as server:
        answer, log = server.generate(prompt, 8), server.log
        drift = server.metric("oscar_kv:drift")
    assert log.index("Load weight end") < log.index("Calibrating"), "it was calibrated before the server had loaded it"
    assert len(drift) == 8 and 0.5 < min(drift) <= max(drift) < 2

    (path,) = (tmp_path / "profiles").glob("*.safetensors")
    inside, outside = load_profile(path), calibrate(model, tiny_tokenizer())
    assert inside.origin == outside.origin
    assert name == "minicpm3" or "layer 1 key" in inside.identity.fingerprint  # that model deletes its kv_b_proj
    assert not inside.identity.differences(outside.identity)
    for (*place, ours), (*_, theirs) in zip(inside.codecs(), outside.codecs(), strict=True):
        assert ours.widths() == theirs.widths(), place
        torch.testing.assert_close(ours.mean, theirs.mean, atol=1e-3, rtol=1e-3)
        # What an error costs in each direction, which does not depend on the signs of eigenvectors.
        found, expected = (codec.forward @ codec.forward.mT for codec in (ours, theirs))
        assert (found - expected).norm() < 0.01 * expected.norm(), place
    torch.testing.assert_close(answer.logprobs, replay(model, inside, prompt, answer), atol=CLOSE, rtol=0)


@pytest.mark.parametrize("name", [pytest.param(name, marks=long) for name in ("deepseek_v3", "glm4_moe_lite")])
def test_mtp_through_a_prefix_hit(name, tmp_path):
    model = saved(tmp_path / "model", name, mtp=True)
    (profile := random_profile(model)).save(path := tmp_path / "profile.safetensors")
    command = [*DRAFTING, "--model-path", tmp_path / "model", *SERVER, "--speculative-algorithm", "NEXTN"]
    drafter = "glm4_moe_lite_nextn" if name == "glm4_moe_lite" else "deepseek_nextn"
    short, long = random_tokens(50, seed=0), random_tokens(600, seed=1)
    variables = {"OSCAR_KV_PROFILE": path, "TEST_MODELS": f"{modules(name)} {drafter}"}
    with running([*command, "--max-running-requests", 2], tmp_path, **variables) as server:
        inside, outside, again = server.generate(short, 24), server.generate(long, 24), server.generate(long, 4)
    assert shortfall(model, short, inside) == 0 and inside.steps > 0 and again.cached == 320
    torch.testing.assert_close(outside.logprobs, replay(model, profile, long, outside), atol=CLOSE, rtol=0)


def sampled(ask):
    """Greedy answers of random weights go round in a loop, whose errors are one figure repeated."""

    def varied(name, prompt, count):
        count = count if count == 1 else max(count, 30)
        return ask(name, prompt, count, {"sampling_params": {"max_new_tokens": count, "ignore_eos": True}})

    families._converse(varied)


@pytest.mark.parametrize("on_gpu", [pytest.param(False, marks=long), pytest.param(True, marks=pytest.mark.gpu)])
def test_deepseeks_sizes_in_16_bits(on_gpu, tmp_path, monkeypatch):
    """Each answer is much nearer to `OscarCache`'s than the stock cache's is.

    Those are in float32, so codes tip. With feedback one would change all the later codes of its latent.
    """
    monkeypatch.setattr(families, "random_profile", functools.partial(random_profile, rounding="minmax"))
    flags = [*(ON_GPU if on_gpu else SERVER), "--dtype", "float16", "--random-seed", 0]
    options = {"converse": sampled, **(CARD if on_gpu else {})}
    stock, packed, log = errors("deepseek_v3", tmp_path, monkeypatch, flags, options, torch.mean, **FULL_SIZE)
    assert not on_gpu or ("fused attention" in log and re.search("Decode batch.*cuda graph: True", log))
    assert max(packed[name] for name in ("inside", "long answer")) < 0.005 and packed["hit on an answer"] < CLOSE
    assert all(packed[name] < 0.4 * stock[name] for name in ("outside", "hit", "crowded-5", "crowded-6"))
