import json

import pytest
import torch

from oscar_eval.tasks.options import Options
from oscar_eval.tasks.runners import decoder, local
from oscar_eval.tasks.runners.base import Request, Sampling
from oscar_eval.tasks.runners.chat import encode
from oscar_eval.tasks.runners.local import sample
from oscar_eval.tasks.suites import Gpqa
from oscar_kv import defaults
from oscar_kv.attention import Store
from oscar_kv.models import load_model
from oscar_kv.profile.zoo import pulled_path
from tests.evaluation.tasks.helpers import events, gpqa_rows, saved, untimed
from tests.profile.helpers import cached_profile_path
from tests.tiny_models import random_profile, save_tiny_model, tiny_model

# One token in twenty ends a reply, so that the rows of a batch finish at different steps.
STOPS = list(range(2, 259, 20))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"), "llama", max_position_embeddings=2048, eos_token_id=STOPS)


@pytest.fixture
def command(model, tmp_path):
    rows = [row | {"Question": row["Question"] + " and more" * 12 * n} for n, row in enumerate(gpqa_rows(5))]
    return ["gpqa", "--model", model, "--data", saved(tmp_path, rows), "--max-tokens", 12, "--device", "cpu"]


def replies(folder):
    return {(event["method"], event["problem"], event["seed"]): untimed(event) for event in events(folder, "reply")}


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (Sampling(1, 1, 0, 1), [0.1, 0.4, 0.2, 0.3]),
        (Sampling(0.5, 1, 99, 1), [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        (Sampling(1, 1, 2, 1), [0, 4 / 7, 0, 3 / 7]),
        (Sampling(1, 0.75, 3, 1), [0, 4 / 9, 2 / 9, 3 / 9]),
        (Sampling(0, 1, 0, 1), [0, 1, 0, 0]),
    ],
)
def test_sampling_follows_the_distribution(sampling, expected):
    logits = torch.tensor([0.1, 0.4, 0.2, 0.3]).log().expand(1001, -1)
    drawn = sample(logits, [n / 1000 for n in range(1001)], sampling)
    assert (drawn.bincount(minlength=4) / 1001).tolist() == pytest.approx(expected, abs=0.002)


def test_greedy_replies_are_those_of_generate(run_eval, command, model, tmp_path):
    run_eval(*command, "--method", "bf16", "--temperature", 0, "-o", "run")
    task, (loaded, tokenizer) = Gpqa([command[4]]), load_model(model, device="cpu")
    for (_, problem, _), reply in replies(tmp_path / "run").items():
        ids = encode(tokenizer, task, task.prompt(problem, 0))
        new = loaded.generate(torch.tensor([ids]), max_new_tokens=12, do_sample=False)[0, len(ids) :].tolist()
        assert reply["text"] == tokenizer.decode([token for token in new if token not in STOPS])
        assert (reply["prompt_tokens"], reply["reply_tokens"]) == (len(ids), len(new))
        assert reply["cut_off"] == (new[-1] not in STOPS)


@pytest.mark.parametrize("family", ["qwen3", "gemma3", "qwen3_5"])
def test_a_reply_does_not_depend_on_its_batch(run_eval, command, tmp_path, monkeypatch, family):
    command = [*command, "--model", save_tiny_model(tmp_path / family, family, eos_token_id=STOPS)]
    for module in (decoder, local):  # the shortest row of a batch then starts with a chunk of padding
        monkeypatch.setattr(module, "PREFILL_CHUNK", 400)
    methods = ["--method", "bf16", "--method", "saw-int4", "--seeds", 2]
    run_eval(*command, *methods, "-o", "batched")
    run_eval(*command, *methods, "-o", "alone", "--concurrency", 1)
    batched = replies(tmp_path / "batched")
    assert batched == replies(tmp_path / "alone") and len(batched) == 20
    assert len({reply["reply_tokens"] for reply in batched.values()}) > 2
    assert batched["bf16", "rec0", 0]["text"] != batched["bf16", "rec0", 1]["text"]


def test_a_run_that_was_cut_resumes_with_the_same_profile_and_replies(run_eval, command, tmp_path):
    random_profile(tiny_model(eos_token_id=STOPS)).save(tmp_path / "profile")
    command = [*command, "--profile", "profile", "-o", "run"]
    whole, before = run_eval(*command).report, replies(tmp_path / "run")
    assert list(whole["methods"]) == ["bf16", "refined"] and whole["complete"]
    log = tmp_path / "run" / "results.jsonl"
    log.write_text("".join(log.read_text().splitlines(keepends=True)[:12]))  # two replies into the second method
    assert untimed(run_eval(*command).report) == untimed(whole)
    assert replies(tmp_path / "run") == before and len(events(tmp_path / "run", "reply")) == 10
    random_profile(tiny_model(), seed=1).save(tmp_path / "profile")
    assert "of another profile" in run_eval(*command).error


def test_the_windows_have_a_servers_bits_and_a_resumed_run_keeps_its_own(run_eval, command, tmp_path, monkeypatch):
    seen, prefill = set(), Store.prefill
    monkeypatch.setattr(Store, "prefill", lambda store, *given: seen.add(store.windows.bits) or prefill(store, *given))
    random_profile(tiny_model(eos_token_id=STOPS)).save(tmp_path / "profile")
    command = [*command, "--limit", 1, "--method", "refined", "--profile", "profile", "-o", "run"]
    assert "Bits of the sink and the recent window: 8 (refined)." in run_eval(*command).report["notes"] and seen == {8}
    assert "window_bits was 8 and is now 16" in run_eval(*command, "--window-bits", 16).error
    old = json.loads((manifest := tmp_path / "run" / "run.json").read_text()) | {"version": 2}
    del old["methods"]["refined"]["window_bits"]
    manifest.write_text(json.dumps(old))
    seen.clear()
    assert run_eval(*command, "--seeds", 2).report["methods"]["refined"]["window_bits"] == 16 and seen == {16}


def test_bits_are_those_of_refined_and_do_not_change_in_a_run(run_eval, command, empty_cache, monkeypatch):
    monkeypatch.setattr(defaults, "TOKENS", 512)
    command = [*command, "--limit", 1, "-o", "run", "--bits"]
    assert "not paper" in run_eval(*command, 3, "--method", "paper").error
    assert run_eval(*command, 3).report["methods"]["refined"]["bits"] == 3
    assert "of another profile" in run_eval(*command, 2).error


@pytest.mark.parametrize("source", [[], ["--profile", "zoo"]], ids=["cached", "zoo"])
def test_replies_are_never_reported_for_a_profile_that_replaced_theirs(run_eval, command, model, empty_cache, source):
    path = pulled_path(model) if source else cached_profile_path(model, None)
    profiles = [random_profile(tiny_model(eos_token_id=STOPS), seed=seed) for seed in (0, 1)]
    command = [*command, "--limit", 1, "--method", "refined", "-o", "run"]
    profiles[0].save(path)
    first = run_eval(*command, *source).report
    assert first["complete"] and run_eval(*command, *source).report == first
    profiles[1].save(path)
    own = "run/profiles/refined.safetensors"
    assert f"--profile {own} --output run`" in run_eval(*command, *source).error
    assert run_eval(*command, "--profile", own).report == first


def test_the_question_and_the_reply_read_the_needle_as_codes(run_eval, model, tmp_path, monkeypatch):
    """The tokenizer has one token a byte, so the needle's place in the text is its place in the cache."""
    steps, prompts, prefill = [], [], Store.prefill

    def watched(store, queries, keys, values, batch, scoring):
        steps.extend((span, store.windows.packed_range(span.start, span.exact_from)) for span, _ in batch.pieces())
        return prefill(store, queries, keys, values, batch, scoring)

    def encoded(tokenizer, *arguments):
        prompts.append(tokenizer.convert_ids_to_tokens(ids := encode(tokenizer, *arguments)))
        return ids

    monkeypatch.setattr(Store, "prefill", watched)
    monkeypatch.setattr(local, "encode", encoded)
    for depth in (0, 100):
        steps.clear()
        arguments = (
            "--lengths",
            "1536",
            "--depths",
            depth,
            "--needles",
            "single",
            "--max-tokens",
            3,
            "--device",
            "cpu",
        )
        report = run_eval("niah", "--model", model, "--method", "turboquant", *arguments).report
        digits = [at for at, token in enumerate(prompts[-1]) if token.isdigit()]
        answering = [packed for span, packed in steps if span.start + span.query_len >= len(prompts[-1])]
        assert len(digits) == 7 and answering and all(at in packed for at in digits for packed in answering)
        assert report["results"][0]["inside_windows"] == 0 and not any("prefix" in note for note in report["notes"])


def test_the_context_limits_replies_and_prompts(run_eval, model, tmp_path):
    rows = [row | {"Question": "x" * size} for row, size in zip(gpqa_rows(2), (1830, 3000), strict=True)]
    arguments = ("--model", model, "--method", "bf16", "--device", "cpu", "--temperature", 0, "-o", "run")
    result = run_eval("gpqa", "--data", saved(tmp_path, rows), *arguments)
    (reply,), (failure,) = events(tmp_path / "run", "reply"), events(tmp_path / "run", "failure")
    assert reply["prompt_tokens"] + reply["reply_tokens"] <= 2048 and "context 2048" in failure["reason"]
    assert "partial" in result.error
    assert "past the model's context" in run_eval("niah", "--lengths", "4K", *arguments).error


def test_a_users_chat_goes_through_the_models_template(run_eval, tmp_path):
    model = save_tiny_model(tmp_path / "chatty")
    template = (
        "{% for m in messages %}{{ raise_exception('no tools') if m.role == 'tool' }}<{{ m.content }}>{% endfor %}"
    )
    (tmp_path / "chatty" / "chat_template.jinja").write_text(template)
    chat = [{"role": "system", "content": "x" * 400}, {"role": "user", "content": "Where?"}]
    command = ["prompts", "--model", model, "--method", "bf16", "--method", "fp8", "--max-tokens", 2, "--device", "cpu"]
    report = run_eval(*command, "--data", saved(tmp_path, [{"messages": chat, "answer": "Paris"}]), "-o", "run").report
    assert report["complete"] and report["methods"]["fp8"]["bits"] == 8 and report["results"][1]["pairs"] == 1
    assert {(r["prompt_tokens"], r["cached_tokens"]) for r in replies(tmp_path / "run").values()} == {(410, 282)}
    data = saved(tmp_path, [{"messages": [*chat, {"role": "tool", "content": "{}"}], "answer": "Paris"}])
    assert "data.jsonl, the prompt '1': The model's chat template refuses" in run_eval(*command, "--data", data).error
    data = saved(tmp_path, [{"messages": chat, "answer": "Paris", "response_format": {"type": "json_object"}}])
    assert "'response_format', which only a server applies" in run_eval(*command, "--data", data).error
    assert report["results"][1]["inside_windows"] == 0 and report["methods"]["fp8"]["exact_windows"] is False


def test_changed_weights_and_templates_never_mix(run_eval, command, tmp_path):
    command = [*command, "--model", save_tiny_model(tmp_path / "own"), "--method", "bf16", "--limit", 1, "-o", "run"]
    assert run_eval(*command).report["complete"]
    for name, setting in (("generation_config.json", "model_files"), ("chat_template.jinja", "chat_template")):
        with (tmp_path / "own" / name).open("a") as file:
            file.write("  ")
        assert f"{setting} was" in run_eval(*command).error
    save_tiny_model(tmp_path / "own", seed=1)
    assert "weights was" in run_eval(*command).error
    assert json.loads((tmp_path / "run" / "report.json").read_text())["complete"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_kind_of_method_runs_and_a_slow_path_is_announced(tmp_path, monkeypatch, device):
    name = save_tiny_model(tmp_path / "wide", head_dim=64, eos_token_id=STOPS)
    rows = [row | {"Question": "x" * (200 + 70 * n)} for n, row in enumerate(gpqa_rows(4))]
    task, said = Gpqa([saved(tmp_path, rows)]), []
    requests = [Request(task, problem, 0, Sampling(1, 0.95, 40, 24)) for problem in task.problems]
    monkeypatch.setattr(local, "say", said.append)
    runner = local.LocalRunner(Options(("gpqa",), name, dtype="bfloat16", device=device))
    for method in ("bf16", "quarot", "turboquant", "fp8"):
        assert runner.prepare(method, tmp_path / method, {})["device"] == device
        results = {}
        runner.answer(method, requests, set(requests), results.__setitem__)
        assert set(results) == set(requests)
        assert all(reply.prompt_tokens > 320 and 1 <= reply.reply_tokens <= 24 for reply in results.values())
    assert ["PyTorch attention path" in line for line in said] == [True, True] * (device == "cuda")
