import json
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from oscar_kv import OscarCache, OscarError, load_profile, models
from oscar_kv.cache.file import read_snapshot
from oscar_kv.cli import build_app
from oscar_kv.cli import generate as command
from oscar_kv.engines.transformers.answer import DEMO_PROMPT
from oscar_kv.engines.transformers.prompts import encode_prompt
from tests.engines.transformers.support import forward, generate, tokens
from tests.tiny_models import random_profile, save_tiny_model, tiny_model, tiny_tokenizer

_PROMPT = " ".join(["A handbook for keepers."] * 26)


def _invoke(*arguments):
    return CliRunner().invoke(build_app(), ["generate", *map(str, arguments)], catch_exceptions=False).stdout


@pytest.fixture(scope="module")
def model():
    model = tiny_model()
    model.lm_head.weight.data[model.config.eos_token_id] = 0  # so that greedy answers run to their limit
    return model


@pytest.fixture(scope="module")
def folder(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("model")
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    random_profile(model).save(folder / "profile")
    return folder


@pytest.fixture
def run(folder):
    defaults = [folder, "--device", "cpu", "--profile", folder / "profile", "--max-new-tokens", 12]
    return lambda *arguments: _invoke(*defaults, *arguments)


def test_json_has_the_packed_caches_answer_and_its_measured_size(run, folder, model, tmp_path):
    (tmp_path / "prompt.txt").write_text(_PROMPT, encoding="utf-16")
    report = json.loads(run("--prompt-file", tmp_path / "prompt.txt", "--sink", 4, "--recent", 8, "--json"))
    tokenizer, cache = tiny_tokenizer(), OscarCache(model, load_profile(folder / "profile"), sink=4, recent=8)
    chat = [{"role": "user", "content": _PROMPT}]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    expected = generate(model, cache, ids, 12).sequences[0, ids.shape[1] :]
    elements = (ids.shape[1] + 11) * 2 * 2 * 2 * 32
    assert report.pop("tokens_per_second") > 0 and report.pop("prefill_seconds") > 0
    assert report == {
        "model": str(folder),
        "method": "refined",
        "text": tokenizer.decode(expected, skip_special_tokens=True),
        "finish_reason": "length",
        "prompt_tokens": ids.shape[1],
        "new_tokens": 12,
        "cache_bytes": cache.nbytes,
        "bf16_bytes": 2 * elements,
        "bits_per_element": 8 * cache.nbytes / elements,
        "history_bits_per_element": 2.5,
        "attention": "cpu",
    }


def test_the_report_says_when_the_cache_was_not_put_to_the_test(run):
    short, long = run("--prompt", "Hello", "--max-new-tokens", 1), run("--prompt", _PROMPT, "--fold-values")
    assert "fit the exact windows" in short and "smaller" not in short
    assert "fit the exact windows" not in long and "KiB at 16 bits" in short
    assert all(part in long for part in ("at 16 bits", "an element", "tokens a second", "cpu", "cut off"))


def test_sampling_is_seeded(run):
    texts = [
        json.loads(run("--prompt", "Hi", "--raw", "--temperature", 1, "--seed", seed, "--json"))["text"]
        for seed in (1, 1, 2)
    ]
    assert texts[0] == texts[1] != texts[2]


def test_the_first_run_calibrates_and_a_widened_model_keeps_16_bit_windows(tmp_path, monkeypatch):
    monkeypatch.setenv("OSCAR_KV_CACHE", str(tmp_path / "cache"))
    name, reports = save_tiny_model(tmp_path / "model", dtype=torch.bfloat16), []
    for native in (True, False):
        monkeypatch.setattr(models.loading, "_has_bfloat16_instructions", lambda native=native: native)
        reports.append(
            json.loads(_invoke(name, "--prompt", _PROMPT, "--device", "cpu", "--max-new-tokens", 1, "--json"))
        )
    assert len(list((tmp_path / "cache").rglob("*.safetensors"))) == 1
    assert reports[0]["cache_bytes"] == reports[1]["cache_bytes"]


def test_a_saved_cache_serves_another_question_or_the_next_turn(run, tmp_path, monkeypatch):
    first, second, lines = tmp_path / "first", tmp_path / "second", []
    monkeypatch.setattr(command, "say", lines.append)
    run("--prompt", _PROMPT + " Who?", "--recent", 16, "--save-cache", first)
    saved = read_snapshot(first).ids[0]
    assert len(saved) == len(_PROMPT) + 5 + 19 + 12  # the template, and the whole answer

    asked = ["--prompt", _PROMPT + " Why, and since when, if at all, and how?", "--json"]
    report = json.loads(run(*asked, "--load-cache", first, "--whole-prompt"))
    assert report["reused_tokens"] == (shared := 6 + len(_PROMPT + " Wh"))
    assert f"replaces the text in {first}: reusing {shared} tokens" in lines[-1]
    assert report["prompt_tokens"] == json.loads(run(*asked))["prompt_tokens"]

    for flags, added in [([], "</s>\n<s>user\nAnd?</s>\n<s>assistant\n"), (["--raw"], "And?")]:
        run("--prompt", "And?", *flags, "--load-cache", first, "--save-cache", second)
        assert f"continues {first}: reusing {len(saved)} tokens" in lines[-1]
        assert tiny_tokenizer().decode(read_snapshot(second).ids[0, len(saved) : -12]) == added


def test_a_prompt_that_opens_like_the_saved_one_is_still_the_next_turn(run, tmp_path):
    first, second, instruction = (
        tmp_path / "first",
        tmp_path / "second",
        "Answer briefly, and from the document alone. ",
    )
    run("--prompt", instruction + "The keeper is Ada.", "--save-cache", first)
    run("--prompt", instruction + "Who?", "--load-cache", first, "--save-cache", second)
    saved, ids = (read_snapshot(path).ids[0] for path in (first, second))
    assert torch.equal(ids[: len(saved)], saved)
    assert tiny_tokenizer().decode(ids[len(saved) : -12]) == f"</s>\n<s>user\n{instruction}Who?</s>\n<s>assistant\n"


def test_a_chats_tools_system_prompt_and_context_reach_the_model(run, folder, tmp_path, monkeypatch):
    tokenizer, saved, file = tiny_tokenizer(), tmp_path / "cache", tmp_path / "chat.json"
    tokenizer.chat_template = (
        "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}" + tokenizer.chat_template
    )
    monkeypatch.setattr(models, "load_tokenizer", lambda name: tokenizer)
    tools = [{"type": "function", "function": {"name": "light_lamp"}}]
    chat = {"messages": [{"role": "user", "content": "Who?"}], "system": "Be brief.", "context": "Ada keeps it."}
    file.write_text(json.dumps(chat | {"tools": tools}))
    run("--prompt-file", file, "--save-cache", saved)
    text = tokenizer.decode(read_snapshot(saved).ids[0])
    assert all(part in text for part in ("light_lamp", "Be brief.", "Ada keeps it.", "Who?"))
    with pytest.raises(OscarError, match="--whole-prompt"):
        run("--prompt-file", file, "--load-cache", saved)


def test_bad_cache_files_and_flags_are_refused_before_the_weights_load(run, folder, model, tmp_path, monkeypatch):
    files = {name: tmp_path / name for name in ("good", "batch", "profile", "model")}
    for name, reader, seed, ids in [
        ("good", model, 0, tokens(1, 300)),
        ("batch", model, 0, tokens(2, 9)),
        ("profile", model, 1, tokens(1, 9)),
        ("model", tiny_model("qwen3"), 0, tokens(1, 9)),
    ]:
        forward(reader, cache := OscarCache(reader, random_profile(reader, seed=seed)), ids)
        cache.save(files[name])
    monkeypatch.setattr(models, "load_model", None)
    for arguments, message in [
        (["--load-cache", tmp_path / "none"], "none"),
        (["--load-cache", folder / "profile"], "not a saved cache"),
        (["--load-cache", files["batch"]], "holds a batch"),
        (["--load-cache", files["profile"]], "another profile"),
        (["--load-cache", files["model"]], "qwen3 in the cache and llama"),
        (["--load-cache", files["good"], "--sink", 4], "saved with --sink 64"),
        (["--load-cache", files["good"], "--prompt", "a" * 8000], "context is 8,192"),
        (["--save-cache", tmp_path], "is a folder"),
        (["--save-cache", folder / "model.safetensors"], "taken for weights"),
        (["--save-cache", folder / "profile"], "also an input"),
    ]:
        with pytest.raises(OscarError, match=message):
            run("--prompt", "Hello", *arguments)


def test_terminal_escapes_in_the_answer_are_dropped(capsys):
    command._stream("a\x1b[2J\x9b\rb\n\té")
    assert capsys.readouterr().out == "a[2Jb\n\té"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Give one prompt"),
        (["--prompt", "a", "--demo"], "Give one prompt"),
        (["--prompt", " "], "empty"),
        (["--prompt", "caf\udce9"], "not valid Unicode"),
        (["--prompt-file", "no-such-file.txt"], "no-such-file.txt"),
        (["--prompt", "a" * 9000], "context is 8,192"),
        (["--prompt", "a", "--method", "best"], "no method"),
        (["--prompt", "a", "--attention", "flash"], "no attention path"),
        (["--prompt", "a", "--temperature", "inf"], "finite"),
    ],
)
def test_bad_input_is_refused_before_the_weights_load(run, monkeypatch, arguments, message):
    monkeypatch.setattr(models, "load_model", None)
    with pytest.raises(OscarError, match=message):
        run(*arguments)


def test_the_example_is_the_bundled_prompt():
    assert (Path(__file__).parents[3] / "examples" / "long.txt").read_bytes() == DEMO_PROMPT.read_bytes()


@pytest.mark.model
def test_the_demo_finds_a_fact_that_is_held_in_2_bits():
    report = json.loads(_invoke("HuggingFaceTB/SmolLM2-135M-Instruct", "--demo", "--max-new-tokens", 24, "--json"))
    assert "Admiral Biscuit" in report["text"]
    assert report["prompt_tokens"] > 3800
    assert report["bf16_bytes"] > 4 * report["cache_bytes"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--group-size", 48], "group size 48"),
        (["--key-clip", 0.9], "does not clip"),
        (["--method", "Paper", "--value-clip", 2], "out of range"),
    ],
)
def test_bad_calibration_settings_are_refused_before_the_weights_load(folder, monkeypatch, arguments, message):
    monkeypatch.setattr(models, "load_model", None)
    with pytest.raises(OscarError, match=message):
        _invoke(folder, "--prompt", "a", *arguments)


@pytest.mark.parametrize("temperature", ["1e-45", "1e-6"])
def test_the_coldest_temperatures_are_greedy(run, temperature):
    texts = [json.loads(run("--prompt", "Hi", "--temperature", t, "--json"))["text"] for t in (temperature, 0, 1e45)]
    assert texts[0] == texts[1] != texts[2]


@pytest.mark.parametrize("raw", [True, False])
def test_a_huge_prompt_is_refused_without_being_tokenized_whole(model, raw, monkeypatch):
    tokenizer, seen = tiny_tokenizer(), []
    call = type(tokenizer).__call__
    monkeypatch.setattr(type(tokenizer), "__call__", lambda s, text, **k: seen.append(len(text)) or call(s, text, **k))
    with pytest.raises(OscarError, match=r"has over .* context is"):
        encode_prompt(tokenizer, model.config, "many words " * 10**6, raw=raw)
    assert sum(seen) < 2**18
