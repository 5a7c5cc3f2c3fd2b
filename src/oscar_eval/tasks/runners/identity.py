"""Whether the server behind --base-url is still the one that gave a run's saved replies.

A name and an address prove nothing, so two things are compared: what vLLM and SGLang say of their configuration, and
how any server answers one fixed prompt.
"""

import json
import math
import re
from typing import Any

from oscar_eval.tasks.suites.base import digest

PROBE = "Name a colour, an animal and a city."
PAGES = ("/server_info", "/metrics")
_TOLERANCE = 0.1  # of a token's probability, which also moves with the rest of the server's batch
_SGLANG_FIELDS = ("model_path", "revision", "weight_version", "quantization", "kv_cache_dtype", "chat_template")
_PROFILE_METRICS = re.compile(r"(?m)^oscar_kv:(?:bits_per_element|calibration_error)\{.*\} (\S+)$")
_WINDOW_METRICS = re.compile(r'(?m)^oscar_kv:window_tokens\{.*window="(\w+)".*\} (\S+)$')


def describe_server(completion: dict[str, Any], pages: dict[str, str]) -> dict[str, Any]:
    """`completion` is the greedy answer to `PROBE`. `pages` has the text of each of `PAGES`, or ""."""
    choice, fingerprint = completion["choices"][0], str(completion.get("system_fingerprint"))
    steps = [[step["token"], math.exp(step["logprob"])] for step in (choice.get("logprobs") or {}).get("content") or []]
    try:
        info = json.loads(pages["/server_info"])
        configuration = [info.get(name) for name in _SGLANG_FIELDS]
    except (ValueError, AttributeError):
        configuration = []
    # vLLM's fingerprint is a hash of its configuration. Other servers' may differ from one request to the next.
    configuration += [fingerprint] if fingerprint.startswith("vllm-") else []
    return {
        "model": completion.get("model"),
        "configuration": digest(configuration),
        "profile": digest(sorted(set(_PROFILE_METRICS.findall(pages["/metrics"])))),
        "window size": dict(_WINDOW_METRICS.findall(pages["/metrics"])),
        "chat template": (completion.get("usage") or {}).get("prompt_tokens"),
        "answer": steps or [[digest(choice["message"].get("content")), 1.0]],
    }


def changed_part(then: dict[str, Any], now: dict[str, Any]) -> str | None:
    if part := next((part for part in then if part != "answer" and then[part] != now.get(part)), None):
        return part
    for (old_token, old), (new_token, new) in zip(then["answer"], now["answer"], strict=False):
        if abs(old - new) > _TOLERANCE or (old_token != new_token and old + new > 1 + _TOLERANCE):
            return "answer to a fixed prompt"
        if old_token != new_token:  # a near tie, after which the texts cannot be compared
            break
    return None
