"""How fast a prefix comes back from host memory, on a GPU: python -m tests.engines.sglang.restoring PORT

The server needs --enable-hierarchical-cache and --enable-metrics, a pool that holds one prompt but not two, and a host
pool that holds both. The answer is JSON, in milliseconds: medians, but for the server's own mean of its copies.
"""

import argparse
import json
import random
import re
import statistics
import time

import httpx
import torch


def link_milliseconds(size):
    """For `size` bytes from pinned memory, a GiB at a time."""
    host, times = torch.ones(2**30, dtype=torch.uint8).pin_memory(), []
    device = host.cuda()
    for _ in range(3):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for done in range(0, size, len(host)):
            device[: size - done].copy_(host[: size - done], non_blocking=True)
        torch.cuda.synchronize()
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times)


def measure(http, tokens, rounds):
    def first_token(body):
        start = time.perf_counter()
        reply = http.post("/generate", content=body, headers={"content-type": "application/json"})
        return 1000 * (time.perf_counter() - start), reply.raise_for_status().json()["meta_info"]

    def prompt(seed, length):
        ids = random.Random(seed).choices(range(3, 259), k=length)
        return json.dumps({"input_ids": ids, "sampling_params": {"temperature": 0, "max_new_tokens": 1}})

    first_token(prompt(0, min(tokens, 9000)))
    bodies = [prompt(seed, tokens) for seed in (1, 2)]
    times = {"computed": [first_token(body)[0] for body in bodies], "host": [], "device": []}
    for body in bodies * rounds:
        for tier in ("host", "device"):
            taken, info = first_token(body)
            restored = info["cached_tokens_details"][tier]
            assert restored > 0.95 * tokens - 320, f"Not a hit on the {tier}: {info['cached_tokens_details']}"
            times[tier].append(taken)
    found = {f"first token, {name}": statistics.median(each) for name, each in times.items()}
    metrics = http.get("/metrics", follow_redirects=True).text
    total, count, moved = (
        sum(map(float, re.findall(rf"^sglang:load_back_{name}\{{.*\}} (\S+)$", metrics, re.M)))
        for name in ("duration_seconds_sum", "duration_seconds_count", "tokens_total")
    )
    return found | {"copy": 1000 * total / max(count, 1), "tokens a copy": moved / (2 * rounds)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("port", type=int)
    parser.add_argument("--tokens", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--bf16-token-bytes", type=int, default=36 * 8 * 128 * 2 * 2, help="default: Qwen3-8B's")
    given = parser.parse_args()
    with httpx.Client(base_url=f"http://127.0.0.1:{given.port}", timeout=300, trust_env=False) as client:
        result = measure(client, given.tokens, given.rounds)
    print(json.dumps(result), flush=True)
    print(json.dumps({"BF16 copy": link_milliseconds(int(result["tokens a copy"]) * given.bf16_token_bytes)}))
