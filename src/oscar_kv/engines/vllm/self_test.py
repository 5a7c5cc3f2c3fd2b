"""Sends the self-test's requests through a vLLM that is newer than any tested, before it takes others."""

import logging
import secrets
from typing import Any

from oscar_kv.attention import PAGE
from oscar_kv.engines.vllm import upstream
from oscar_kv.serving.refusals import VLLM_VERSION
from oscar_kv.serving.self_test import MOST_TOKENS, SelfTest, require_passed
from oscar_kv.serving.settings import read_settings

_DECODED = 3


def run(core: upstream.EngineCore) -> None:
    """One prompt, twice: it is longer than the windows, and so the second time a prefix hit."""
    model, settings, salt = core.vllm_config.model_config, read_settings(), secrets.token_hex()
    length = min(settings.sink + settings.recent + 2 * PAGE + 1, min(model.max_model_len, MOST_TOKENS) - PAGE // 2)
    prompt = [(position**2 + 7) % min(1000, model.get_vocab_size()) for position in range(length)]
    sampling = upstream.SamplingParams(temperature=0, max_tokens=_DECODED, ignore_eos=True)
    core.collective_rpc(_begin)
    for name in ("oscar-kv-self-test", "oscar-kv-self-test-hit"):
        hasher = core.request_block_hasher
        core.scheduler.add_request(upstream.Request(name, prompt, sampling, None, cache_salt=salt, block_hasher=hasher))
        while core.scheduler.has_requests() or core.batch_queue:
            core.post_step(core.step_fn()[1])
    require_passed("vLLM", VLLM_VERSION, core.collective_rpc(_finish, args=(length,)))
    logging.getLogger("vllm.oscar_kv").info("oscar-kv: this vLLM is newer than any tested, and passed the self-test")


def _begin(worker: Any) -> None:
    worker.oscar_kv_self_test = SelfTest(worker.model_runner.model_state.cache)


def _finish(worker: Any, tokens: int) -> str | None:
    return vars(worker).pop("oscar_kv_self_test").finish(tokens)
