"""What both servers must do: SmolLM2 behind `oscar-kv serve`, through the `openai` client, against `OscarCache`."""

import dataclasses
import inspect
import statistics
import textwrap

import openai
import pytest
import torch

from oscar_kv import OscarCache
from oscar_kv.models import load_model
from oscar_kv.resolve import resolve_profile
from tests.engines.sglang import servers as sglang
from tests.engines.sglang.servers import CHUNK, Answer, after_a_hit, last_logprobs, replay, server_cache
from tests.engines.vllm import servers as vllm
from tests.released.interface import require_metrics

pytestmark = [pytest.mark.model, pytest.mark.slow]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SGLANG = [*sglang.SERVER, "--enable-metrics", "--enable-cache-report", "--max-running-requests", 2]
# vLLM's pool has two requests of 448 tokens with their windows of 20 blocks, and its null block.
ENGINES = {
    "sglang": (sglang.running, [*SGLANG, "--max-total-tokens", 2048]),
    "vllm": (vllm.running, [*vllm.SERVER, "--max-num-seqs", 2, "--num-gpu-blocks-override", 2 * (7 + 20) + 1]),
}
CLOSE = {"atol": 0.05, "rtol": 0}  # room for a code that rounds the other way
# Text that every Python has and that calibration has not seen.
PROSE, CODE = inspect.getdoc(statistics), inspect.getsource(textwrap)


@pytest.fixture(scope="module")
def loaded():
    return load_model(MODEL, dtype="float32", device="cpu")


@pytest.fixture(scope="module")
def profile(loaded):
    profile = resolve_profile(MODEL, loaded=loaded)
    OscarCache(loaded[0], profile, fold_values=True)  # so that 8-bit windows round the same values as a server's
    return profile


@pytest.fixture(scope="module", params=[pytest.param(name, marks=getattr(pytest.mark, name)) for name in ENGINES])
def engine(request):
    return request.param


def start(engine, folder, *more):
    running, flags = ENGINES[engine]
    return running(["oscar_kv", "serve", MODEL, *more, *flags], folder)  # each environment has only its own engine


@pytest.fixture(scope="module")
def server(engine, profile, tmp_path_factory):
    with start(engine, tmp_path_factory.mktemp("log")) as server:
        yield server


def chat(server, text, **options):
    client = openai.OpenAI(
        base_url=f"{server.http.base_url}/v1", api_key="none", http_client=server.http, max_retries=0
    )
    messages = [{"role": "user", "content": text}]
    return client.chat.completions.create(
        model=MODEL, messages=messages, **{"temperature": 0, "max_tokens": 6} | options
    )


def as_prompt(tokenizer, text):
    return tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)["input_ids"]


def as_answer(tokenizer, choice):
    scored = choice.logprobs.content
    tokens = [token for row in scored for token in tokenizer.encode(row.token)]
    return Answer(tokens, torch.tensor([row.logprob for row in scored]), 0, 0)


def drift(server, tokenizer, text):
    """The mean over all layers and both sides, after a prompt of `text`."""
    server.generate(tokenizer(text)["input_ids"][:400], 34)  # a step samples one of the 30 layers
    ratios = server.metric("oscar_kv:drift")
    assert len(ratios) == 60
    return statistics.mean(ratios)


def test_drift_is_level_with_the_right_profile_and_rises_with_a_wrong_one(engine, server, loaded, profile, tmp_path):
    assert 0.8 < drift(server, loaded[1], PROSE) < 1.25
    assert server.metric("oscar_kv:bits_per_element") == [profile.bits_per_element]
    assert len(server.metric("oscar_kv:window_tokens")) == 2
    require_metrics(page := server.http.get("/metrics", follow_redirects=True).text)
    assert engine == "sglang" or "process_resident_memory_bytes" in page  # as without the plugin
    if engine == "sglang":  # the sampler is the same in both, and a server takes long to start
        # Each layer gets the next one's codec. The model's identity stays, so that the server accepts it.
        shifted = {index: profile.layers[(index + 1) % 30] for index in profile.layers}
        dataclasses.replace(profile, layers=shifted).save(tmp_path / "wrong.safetensors")
        with start(engine, tmp_path, "--profile", tmp_path / "wrong.safetensors") as other:
            assert drift(other, loaded[1], PROSE) > 1.5


def test_the_start_up_line(server, profile):
    (line,) = [line for line in server.log.splitlines() if "bits an element" in line]
    assert f"refined cache at {profile.bits_per_element:.2f} bits an element" in line and line.endswith("values folded")


def test_plain_and_streaming_chat(server):
    question = "What is the capital of France?"
    plain = chat(server, question, max_tokens=8).choices[0].message.content
    parts = chat(server, question, max_tokens=8, stream=True)
    assert "Paris" in plain and "".join(part.choices[0].delta.content or "" for part in parts if part.choices) == plain


def test_each_of_n_samples_has_its_own_cache(server, loaded, profile):
    (model, tokenizer), text = loaded, "Invent a name for a cat."
    choices = chat(server, text, n=2, temperature=1, seed=1, logprobs=True).choices
    assert len({choice.message.content for choice in choices}) == 2
    for answer in (as_answer(tokenizer, choice) for choice in choices):
        torch.testing.assert_close(answer.logprobs, replay(model, profile, as_prompt(tokenizer, text), answer), **CLOSE)


def agrees(answer, expected, case):
    errors = (answer.logprobs - expected).abs()
    print(f"{case}, against OscarCache: mean {errors.mean():.4f}, largest {errors.max():.4f}")
    return errors.mean() < 0.01 and errors.max() < CLOSE["atol"]


def test_chunked_prefill_agrees_with_oscar_cache(server, loaded, profile):
    model, tokenizer = loaded
    prompt = tokenizer(CODE)["input_ids"][:700]
    answer = server.generate(prompt, 16)
    assert agrees(answer, replay(model, profile, prompt, answer), "cold")


def test_a_prefix_hit_agrees_with_oscar_cache_and_keeps_to_its_salt(server, loaded, profile):
    model, tokenizer = loaded
    texts = [f"{PROSE[:1600]}\n\n{question}" for question in ("What is this text about?", "Name one function.")]
    chat(server, texts[0], max_tokens=1)
    reply = chat(server, texts[1], logprobs=True)
    cached = reply.usage.prompt_tokens_details.cached_tokens
    assert cached == (reply.usage.prompt_tokens - 256) // 64 * 64 > 0

    first, second = (as_prompt(tokenizer, text) for text in texts)
    answer, cache = as_answer(tokenizer, reply.choices[0]), after_a_hit(model, profile, first, cached)
    expected = replay(model, profile, second, answer, cache=cache)
    print(f"after a hit, against OscarCache: largest {(answer.logprobs - expected).abs().max():.4f}")
    torch.testing.assert_close(answer.logprobs, expected, **CLOSE)
    assert server.generate(second, 1, cache_salt="another tenant").cached == 0


def prefilled(model, cache, prompt, ends):
    for end in ends:
        last_logprobs(model, cache, prompt[cache.get_seq_length() : end])
    return cache


def test_a_hit_within_one_step(engine, server, loaded, profile):
    if engine == "sglang":
        pytest.skip("SGLang shares pages only once their step has run")
    model, tokenizer = loaded
    second = tokenizer(CODE)["input_ids"][1000:1580]
    first = second[: CHUNK + 128]  # its second step writes the last two pages, and has room for 64 tokens of the other
    _, hit = server.generate_together([first, second], 2)
    assert hit.cached == len(first)
    cache = prefilled(model, server_cache(model, profile), second, [CHUNK, len(first), len(second)])
    cache.crop(len(first) - len(second))
    prefilled(model, cache, second, [len(first) + 64, len(first) + 64 + CHUNK - 1])
    assert agrees(hit, replay(model, profile, second, hit, cache=cache), "a hit within one step")


def test_a_preempted_request_goes_on_from_its_own_prefix(engine, server, loaded, profile):
    if engine == "sglang":
        pytest.skip("SGLang's retractions are in its soak")
    model, tokenizer = loaded
    first, second = (tokenizer(CODE)["input_ids"][start:][:length] for start, length in ((1600, 440), (2100, 446)))
    _, answer = server.generate_together([first, second], 8)
    assert server.metric("vllm:num_preemptions_total") == [1]
    # Its third token needs an eighth block. When the other request has ended, it finds three blocks of its own.
    cache, again = server_cache(model, profile), second + answer.tokens[:3]
    before, after = (Answer(answer.tokens[at], answer.logprobs[at], 0, 0) for at in (slice(3), slice(3, None)))
    prefilled(model, cache, second, [136, 136 + CHUNK - 1])
    assert agrees(before, replay(model, profile, second, before, cache=cache), "before preemption")
    cache.crop(192 - cache.get_seq_length())
    assert agrees(after, replay(model, profile, again, after, cache=cache), "after preemption")
