"""Trained models of other families through `oscar-kv serve` on the CPU. They take too long for CI."""

import os

import pytest
import torch
from transformers import AutoTokenizer

from oscar_kv.models import load_model
from oscar_kv.resolve import resolve_profile
from tests.engines.sglang.servers import NO_WATCHDOG, ROOT, replay, running

pytestmark = [
    pytest.mark.sglang,
    pytest.mark.skipif(not os.environ.get("OSCAR_KV_TEST_LONG"), reason="slow: set OSCAR_KV_TEST_LONG=1"),
]

CODE, CHUNK = "48213", 1024


def chat(name, length):
    """About `length` tokens, with a fact a third of the way in, where it is packed."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    text = tokenizer.encode((ROOT / "examples/long.txt").read_text(), add_special_tokens=False)[:length]
    before, after = tokenizer.decode(text[: length // 3]), tokenizer.decode(text[length // 3 :])
    content = f"{before}\n\nThe code of the garden gate is {CODE}.\n\n{after}\n\nWhat is the code of the garden gate?"
    options = {"add_generation_prompt": True, "enable_thinking": False, "return_dict": False}
    return tokenizer, tokenizer.apply_chat_template([{"role": "user", "content": content}], **options)


def answers(name, dtype, length, folder):
    tokenizer, prompt = chat(name, length)
    command = [
        "oscar_kv",
        "serve",
        name,
        "--dtype",
        dtype,
        "--context-length",
        4096,
        "--skip-server-warmup",
        *NO_WATCHDOG,
    ]
    with running(command, folder, SGLANG_EXTERNAL_MODEL_PACKAGE="") as server:
        first, again = server.generate(prompt, 16), server.generate(prompt, 16)
        print(*(line for line in server.log.splitlines() if "bits an element" in line))
    for answer in (first, again):
        print(f"{len(prompt)} tokens, {answer.cached} cached: {tokenizer.decode(answer.tokens)!r}")
        assert CODE in tokenizer.decode(answer.tokens)
    assert again.cached == (len(prompt) - 256) // 64 * 64
    return prompt, first


def test_olmo2_agrees_with_oscar_cache(tmp_path):
    name = "allenai/OLMo-2-0425-1B-Instruct"
    prompt, answer = answers(name, "float32", 1500, tmp_path)
    model, _ = loaded = load_model(name, dtype="float32", device="cpu")
    expected = replay(model, resolve_profile(name, loaded=loaded), prompt, answer, chunk=CHUNK)
    print(f"Log-probabilities differ by up to {(answer.logprobs - expected).abs().max():.4f}")
    torch.testing.assert_close(answer.logprobs, expected, atol=0.1, rtol=0)


def test_smollm3_answers_a_long_prompt(tmp_path):
    answers("HuggingFaceTB/SmolLM3-3B", "bfloat16", 3900, tmp_path)
