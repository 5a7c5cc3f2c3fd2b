"""A profile that is made inside a real server is the one that transformers gives."""

import dataclasses

import pytest
import torch

from oscar_kv import calibrate, load_profile
from oscar_kv.attention import Windows
from oscar_kv.evaluation.fidelity.candidates import Candidate
from oscar_kv.evaluation.fidelity.measure import measure
from oscar_kv.evaluation.fidelity.passages import read_passages
from tests.engines.sglang.families import FAMILIES, chosen, save
from tests.engines.sglang.servers import SERVER, random_tokens, replay, running, two_ranks
from tests.tiny_models import tiny_tokenizer

pytestmark = pytest.mark.sglang

_ON_TWO = {"flags": ("--tp-size", 2), "variables": two_ranks()}
_FAMILIES = FAMILIES | {
    # Both ranks hold its one KV head, and half of the queries and learned sinks.
    "one_kv_head": dataclasses.replace(
        FAMILIES["gpt_oss"], config=FAMILIES["gpt_oss"].config | {"num_key_value_heads": 1}, **_ON_TWO
    ),
}


@pytest.mark.parametrize("name", dict.fromkeys(["one_kv_head", *chosen([])]))
def test_inside_as_outside(name, tmp_path):
    family, prompt = _FAMILIES[name], random_tokens(500, seed=0)
    model = save(family, tmp_path / "model")
    variables = {"TEST_MODELS": family.modules, "OSCAR_KV_CACHE": tmp_path / "cache", **family.variables}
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
    passages = read_passages([], tiny_tokenizer(), model.config, Windows(), context=768, count=1)
    report = measure(model, passages, [Candidate(inside), Candidate(outside)], Windows(), far=False)
    found, expected = (result.near for result in report.results)
    assert expected.kl_interval[0] <= found.kl <= expected.kl_interval[1]
    if not family.shift:
        torch.testing.assert_close(answer.logprobs, replay(model, inside, prompt, answer), atol=0.02, rtol=0)
