"""SmolLM2 behind `oscar-kv serve`, through the `openai` client."""

import dataclasses
import inspect
import statistics
import textwrap

import openai
import pytest
import torch

from oscar_kv.models import load_model
from oscar_kv.resolve import resolve_profile
from tests.engines.sglang.servers import SERVER, Answer, after_a_hit, replay, running
from tests.released.interface import require_metrics

pytestmark = [pytest.mark.sglang, pytest.mark.model]

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FLAGS = [*SERVER, "--enable-metrics", "--enable-cache-report", "--max-running-requests", 2, "--max-total-tokens", 2048]
# Text that every Python has and that calibration has not seen.
PROSE, CODE = inspect.getdoc(statistics), inspect.getsource(textwrap)


@pytest.fixture(scope="module")
def loaded():
    return load_model(MODEL, dtype="float32", device="cpu")


@pytest.fixture(scope="module")
def profile(loaded):
    return resolve_profile(MODEL, loaded=loaded)


@pytest.fixture(scope="module")
def server(profile, tmp_path_factory):
    with running(["oscar_kv", "serve", MODEL, *FLAGS], tmp_path_factory.mktemp("log")) as server:
        yield server


def chat(server, text, **options):
    client = openai.OpenAI(
        base_url=f"{server.http.base_url}/v1", api_key="none", http_client=server.http, max_retries=0
    )
    messages = [{"role": "user", "content": text}]
    return client.chat.completions.create(model=MODEL, messages=messages, temperature=0, max_tokens=12, **options)


def drift(server, tokenizer, text):
    """The mean over all layers and both sides, after a prompt of `text`."""
    server.generate(tokenizer(text)["input_ids"][:400], 3)
    ratios = server.metric("oscar_kv:drift")
    assert len(ratios) == 60
    return statistics.mean(ratios)


def test_drift_is_level_with_the_right_profile_and_rises_with_a_wrong_one(server, loaded, profile, tmp_path):
    right = drift(server, loaded[1], PROSE)
    assert server.metric("oscar_kv:bits_per_element") == [profile.bits_per_element]
    require_metrics(server.http.get("/metrics", follow_redirects=True).text)
    # Each layer gets the next one's codec. The model's identity stays, so that the server accepts it.
    shifted = {index: profile.layers[(index + 1) % 30] for index in profile.layers}
    dataclasses.replace(profile, layers=shifted).save(tmp_path / "wrong.safetensors")
    with running(["oscar_kv", "serve", MODEL, "--profile", tmp_path / "wrong.safetensors", *FLAGS], tmp_path) as other:
        wrong = drift(other, loaded[1], PROSE)
    print(f"drift: {right=:.3f}, {wrong=:.3f}")
    assert 0.8 < right < 1.25 and wrong > 1.5


def test_plain_and_streaming_chat(server):
    question = "What is the capital of France?"
    plain = chat(server, question).choices[0].message.content
    streamed = "".join(
        part.choices[0].delta.content or "" for part in chat(server, question, stream=True) if part.choices
    )
    assert "Paris" in plain and streamed == plain


def test_chunked_prefill_agrees_with_oscar_cache(server, loaded, profile):
    model, tokenizer = loaded
    prompt = tokenizer(CODE)["input_ids"][:700]
    answer = server.generate(prompt, 16)
    assert "#new-token: 192" in server.log
    errors = (answer.logprobs - replay(model, profile, prompt, answer)).abs()
    print(f"against OscarCache: mean {errors.mean():.4f}, largest {errors.max():.4f}")
    assert errors.mean() < 0.01 and errors.max() < 0.05  # room for a code that rounds the other way


def test_a_prefix_hit_agrees_with_oscar_cache(server, loaded, profile):
    model, tokenizer = loaded
    texts = [f"{PROSE[:1600]}\n\n{question}" for question in ("What is this text about?", "Name one function.")]
    chat(server, texts[0])
    reply = chat(server, texts[1], logprobs=True)
    cached = reply.usage.prompt_tokens_details.cached_tokens
    assert cached == (reply.usage.prompt_tokens - 256) // 64 * 64 > 0

    first, second = (
        tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)["input_ids"]
        for text in texts
    )
    scored = reply.choices[0].logprobs.content[:6]
    tokens = [token for row in scored for token in tokenizer.encode(row.token)]
    answer = Answer(tokens, torch.tensor([row.logprob for row in scored]), cached, 0)
    cache = after_a_hit(model, profile, first, cached)
    torch.testing.assert_close(answer.logprobs, replay(model, profile, second, answer, cache=cache), atol=0.05, rtol=0)
