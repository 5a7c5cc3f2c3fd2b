"""A profile that is made inside a real server is the one that transformers gives."""

import dataclasses
import os

import pytest
import safetensors.torch
import torch

from oscar_eval.fidelity.candidates import Candidate
from oscar_eval.fidelity.measure import measure
from oscar_eval.fidelity.passages import read_passages
from oscar_kv import calibrate, load_profile
from oscar_kv.attention import Windows
from oscar_kv.models import load_model
from oscar_kv.resolve import resolve_profile
from tests.engines.sglang.families import FAMILIES, chosen, save
from tests.engines.sglang.servers import NO_WATCHDOG, SERVER, random_tokens, replay, running, two_ranks
from tests.tiny_models import as_fp8, tiny_tokenizer

pytestmark = pytest.mark.sglang

_ON_TWO = {"flags": ("--tp-size", 2), "variables": two_ranks()}
_FAMILIES = FAMILIES | {
    # Both ranks hold its one KV head, and half of the queries and learned sinks.
    "one_kv_head": dataclasses.replace(
        FAMILIES["gpt_oss"], config=FAMILIES["gpt_oss"].config | {"num_key_value_heads": 1}, **_ON_TWO
    ),
    # With its RoPE overridden it would be calibrated outside. So SGLang gets a config class from the checkpoint.
    "mimo_v2": dataclasses.replace(
        FAMILIES["mimo_v2"], flags=("--trust-remote-code",), released={"auto_map": {"AutoConfig": "own.Own"}}
    ),
}
_OWN_CONFIG = """
from transformers import PreTrainedConfig

class Own(PreTrainedConfig):
    model_type = "mimo_v2_flash"
"""


@pytest.mark.parametrize("name", dict.fromkeys(["one_kv_head", *chosen([])]))
@pytest.mark.slow
def test_inside_as_outside(name, tmp_path):
    family, prompt = _FAMILIES[name], random_tokens(500, seed=0)
    model = save(family, tmp_path / "model")
    variables = {"TEST_MODELS": family.modules, "OSCAR_KV_CACHE": tmp_path / "cache", **family.variables}
    if "--trust-remote-code" in family.flags:
        (tmp_path / "model/own.py").write_text(_OWN_CONFIG)
        variables["HF_MODULES_CACHE"] = tmp_path
    if family.states == "recurrent":
        variables |= {"TEST_RECURRENT": 1, "SGLANG_MAMBA_CONV_DTYPE": "float32"}
    command = ["tests.engines.sglang.stand_ins", "--model-path", tmp_path / "model", "--kv-cache-dtype", "int2"]
    with running([*command, *SERVER, "--max-running-requests", 2, *family.flags], tmp_path, **variables) as server:
        answer, log = server.generate(prompt, 4), server.log
    assert log.index("Load weight end") < log.index("Calibrating"), "it was calibrated before the server had loaded it"

    (path,) = (tmp_path / "cache/profiles").glob("*.safetensors")
    inside, outside = load_profile(path), calibrate(model, tiny_tokenizer())
    assert inside.origin == outside.origin and inside.identity.fingerprint
    for (*place, ours), (*_, theirs) in zip(inside.codecs(), outside.codecs(), strict=True):
        assert ours.widths() == theirs.widths(), place
        torch.testing.assert_close(ours.mean, theirs.mean, atol=1e-3, rtol=1e-3)
        found, expected = (codec.forward @ codec.forward.mT for codec in (ours, theirs))  # whatever the signs
        assert (found - expected).norm() < (0.05 if name == "gemma4" else 0.01) * expected.norm(), place
    passages = read_passages([], tiny_tokenizer(), model.config, Windows(), context=768, count=1)
    report = measure(model, passages, [Candidate(inside), Candidate(outside)], Windows(), far=False)
    found, expected = (result.near for result in report.results)
    assert expected.kl_interval[0] <= found.kl <= expected.kl_interval[1]
    if not family.shift:
        torch.testing.assert_close(answer.logprobs, replay(model, inside, prompt, answer), atol=0.02, rtol=0)


def _kl_inside_and_outside(name, served, flags, folder, **variables):
    """Of trained weights. `served` is `name`, or a quantized copy of it."""
    command = ["oscar_kv", "serve", served, "--context-length", 4096, "--skip-server-warmup", *NO_WATCHDOG, *flags]
    with running(command, folder, OSCAR_KV_CACHE=folder, **variables) as server:
        assert len(server.generate(random_tokens(500, seed=0), 4).tokens) == 4
    (path,) = (folder / "profiles").glob("*.safetensors")
    model, tokenizer = loaded = load_model(name)
    profiles = load_profile(path), resolve_profile(name, loaded=loaded)
    passages = read_passages([], tokenizer, model.config, Windows(), context=1024, count=1)
    report = measure(model, passages, list(map(Candidate, profiles)), Windows(), far=False)
    inside, outside = (result.near for result in report.results)
    print(f"KL inside {inside.kl:.5f} {inside.kl_interval}, outside {outside.kl:.5f} {outside.kl_interval}")
    assert outside.kl_interval[0] <= inside.kl <= outside.kl_interval[1]


@pytest.mark.skipif(not os.environ.get("OSCAR_KV_TEST_LONG"), reason="slow: set OSCAR_KV_TEST_LONG=1")
def test_trained_weights_on_two_ranks(tmp_path):
    name, flags = "allenai/OLMo-2-0425-1B-Instruct", ["--device", "cpu", "--tp-size", 2, "--max-total-tokens", 8192]
    _kl_inside_and_outside(name, name, flags, tmp_path, TEST_MODELS="olmo2", **two_ranks())


@pytest.mark.gpu
@pytest.mark.model
@pytest.mark.parametrize("fp8", [False, True])
def test_trained_weights_on_a_gpu(fp8, tmp_path, monkeypatch):
    monkeypatch.delenv("OSCAR_KV_PROFILE", raising=False)
    name = served = os.environ.get("OSCAR_KV_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
    if fp8:
        for part in load_model(name, dtype="bfloat16", device="cpu"):
            part.save_pretrained(served := tmp_path / "fp8")
        as_fp8(served, {"quant_method": "fp8", "activation_scheme": "dynamic"}, "_scale")
        weights = safetensors.torch.load_file(file := served / "model.safetensors")
        safetensors.torch.save_file({key: value.squeeze() for key, value in weights.items()}, file)  # scalar scales
    flags = ["--mem-fraction-static", 0.5, "--sampling-backend", "pytorch", "--grammar-backend", "none"]
    card = os.environ.get("CUDA_VISIBLE_DEVICES", 0)
    _kl_inside_and_outside(name, served, flags, tmp_path, CUDA_VISIBLE_DEVICES=card)
