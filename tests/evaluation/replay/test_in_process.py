"""Tiny models with real caches."""

import dataclasses
import json
import random
import shutil
from pathlib import Path

import pytest
import torch

from oscar_eval.replay import search
from oscar_eval.replay.divergence import TOP, kl, probabilities
from oscar_kv.codec import LayerCodec
from oscar_kv.engines.transformers import OscarCache
from oscar_kv.models import load_model
from oscar_kv.profile import load_profile
from tests.evaluation.tasks.helpers import saved
from tests.tiny_models import random_profile

WINDOWS = ("--sink", 4, "--recent", 16)


def prompts(count, size=60):
    draw = random.Random(0)
    return ["".join(draw.choices("abcdefgh ", k=size + 3 * n)) for n in range(count)]


def stored(cache):
    answers = (json.loads(file.read_text()) for file in Path("run/answers", cache).iterdir())
    return sorted(answers, key=lambda answer: answer["prompt_tokens"])


def wrong_profile(model):
    """Its keys are read back through other matrices than they were written with."""
    own, other = (random_profile(model, seed=seed) for seed in (0, 1))
    layers = {
        index: LayerCodec(dataclasses.replace(layer.key, backward=other.layers[index].key.backward), layer.value)
        for index, layer in own.layers.items()
    }
    dataclasses.replace(own, layers=layers).save("wrong.safetensors")
    return "wrong.safetensors"


@torch.no_grad()
def test_a_wrong_profile_fails_with_the_kl_of_decoding_along_bf16s_reply(run_replay, model_folder, tmp_path):
    (model, tokenizer), texts = load_model(model_folder), prompts(6)
    command = [model_folder, "--requests", saved(tmp_path, [{"prompt": text} for text in texts]), *WINDOWS, "-o", "run"]
    command += ["--max-tokens", 8, "--no-worse-than", "fp8", "--profile"]
    result = run_replay(*command, wrong_profile(model))
    figures = {name: own["mean"] for name, own in result.found["overall"]["measures"]["kl"]["caches"].items()}
    assert 0 < result.found["overall"]["measures"]["differs"]["caches"]["refined"]["mean"] < 1
    assert result.status == 3 and figures["bf16-again"] < 1e-5 < figures["fp8"] < figures["refined"] / 10

    def top(logits):
        values, ids = logits.log_softmax(-1).topk(TOP)
        return probabilities(zip(map(str, ids.tolist()), values.tolist(), strict=True))

    for text, reference, answer in zip(texts, stored("bf16"), stored("refined"), strict=True):
        ids = tokenizer(text).input_ids
        cache = OscarCache(model, load_profile("wrong.safetensors"), sink=4, recent=16, window_bits=8)
        exact = model(torch.tensor([ids + reference["tokens"][:-1]])).logits[0, len(ids) - 1 :]
        steps = [ids, *([token] for token in reference["tokens"][:-1])]
        packed = [model(torch.tensor([step]), past_key_values=cache).logits[0, -1] for step in steps]
        assert reference["tokens"] == exact.argmax(-1).tolist()
        assert answer["kl"] == pytest.approx(list(map(kl, map(top, exact), map(top, packed))), abs=2e-3)

    assert run_replay(*command, "wrong.safetensors").report == result.report
    assert "window_bits was 8 and is now 16" in run_replay(*command, "wrong.safetensors", "--window-bits", 16).error
    random_profile(model).save("other.safetensors")
    assert "another profile" in run_replay(*command, "other.safetensors").error

    result = run_replay(*command, "wrong.safetensors", "--search")
    assert "No search: it leaves 4 conversations" in result.stderr and result.report["search"] == {"refined": []}
    shutil.rmtree("run/answers/refined")  # another profile, against the same answers of BF16 and FP8
    result = run_replay(*command, "other.safetensors")
    assert result.report["caches"]["refined"]["profile_digest"] == load_profile("other.safetensors").digest
    assert "refined: answers" in result.stderr and "bf16: answers" not in result.stderr


def test_a_reply_of_one_token_reads_the_cache_too(run_replay, model_folder, tmp_path):
    log = saved(tmp_path, [{"prompt": prompts(1, 200)[0], "max_tokens": 1}])
    result = run_replay(model_folder, "--requests", log, *WINDOWS, "--method", "naive", "--no-worse-than", "bf16")
    noise, packed = (own["mean"] for own in result.found["overall"]["measures"]["kl"]["caches"].values())
    assert result.status == 4 and noise < 1e-6 < 1e-5 < packed


def test_a_stop_text_ends_a_reply(run_replay, model_folder, tmp_path):
    def reply(**fields):
        log = saved(tmp_path, [{"prompt": prompts(1)[0], "max_tokens": 24, **fields}])
        run_replay(model_folder, "--requests", log, "--method", "quarot", "--no-worse-than", "bf16", "-o", "run")
        return min(stored("bf16"), key=lambda answer: len(answer["tokens"]))

    whole = reply()
    stop = whole["text"][0]
    assert whole["cut_off"] and len(whole["tokens"]) == 24
    assert (cut := reply(stop=["unsaid", stop]))["text"] == "" and len(cut["tokens"]) == 1 and not cut["cut_off"]


def test_what_only_a_server_can_do_is_refused_before_any_work(run_replay, model_folder, tmp_path):
    chat = {"messages": [{"role": "user", "content": "Hi"}]}
    rows = [
        chat | {"response_format": {"type": "json_object"}},
        chat | {"tools": [{"name": "f"}]},
        {"prompt": "a" * 9000},
    ]
    result = run_replay(model_folder, "--requests", saved(tmp_path, rows), "-o", "run")
    causes = [
        "line 1: Only a server applies `response_format`",
        "line 2: The model's chat template ignores",
        "line 3: The prompt has",
    ]
    assert result.status == 1 and all(cause in result.stderr for cause in causes) and not Path("run").exists()


@pytest.mark.slow
def test_the_search_names_the_least_bits_that_pass(run_replay, model_folder, tmp_path, monkeypatch):
    def calibrate(options, requests, bits, profile, calibrate=search.calibrate):
        if bits > 4:
            return calibrate(options, requests, bits, profile)
        shutil.copy("wrong.safetensors", profile)  # with random weights, even two bits are good

    monkeypatch.setattr(search, "calibrate", calibrate)
    monkeypatch.setattr(search, "BITS", (2.5, 4.5, 5))
    log = saved(tmp_path, [{"messages": [{"role": "user", "content": text}]} for text in prompts(32, 150)])
    command = [
        model_folder,
        "--requests",
        log,
        *WINDOWS,
        "--max-tokens",
        8,
        "--no-worse-than",
        "turboquant",
        "--search",
    ]
    command += ["--profile", wrong_profile(load_model(model_folder)[0]), "-o", "run"]
    result = run_replay(*command)
    trials = result.report["search"]["refined"]
    assert result.status == 3 and [trial["outcome"] for trial in trials] == ["worse", "no worse"]
    assert trials[1]["overall"]["requests"] == 24 and load_profile(trials[1]["profile"]).bits_per_element > 4
    monkeypatch.delattr(search, "calibrate")  # a second run has nothing to do
    assert f"with --profile {trials[1]['profile']} --sink 4 --recent 16\n" in run_replay(*command, as_json=False).stdout
