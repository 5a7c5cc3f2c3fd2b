"""SGLang on a GPU, with the fused kernels, CUDA graphs and the overlap scheduler. The servers start side by side.

OSCAR_KV_SGLANG_PYTHON must name an interpreter whose SGLang runs there. OSCAR_KV_TEST_MODEL may name a copy
of the model.
"""

import inspect
import os
import re
import statistics
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from oscar_kv.engines.transformers import StepwiseCache
from oscar_kv.models import load_model
from oscar_kv.resolve import resolve_profile
from tests.engines.sglang.drafting import forced, save_eagle3, save_with_mtp, shortfall, top_kl
from tests.engines.sglang.servers import CHUNK, random_tokens, replay, running, server_cache, stepwise
from tests.engines.sglang.test_slots import check_traffic
from tests.engines.sglang.test_soak import abort_midway
from tests.tiny_models import random_profile

pytestmark = [pytest.mark.gpu, pytest.mark.sglang, pytest.mark.model]

MODEL = os.environ.get("OSCAR_KV_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
POOL = 32768
FLAGS = ["--chunked-prefill-size", CHUNK, "--max-total-tokens", POOL, "--max-running-requests", 12, "--enable-metrics"]
FLAGS += ["--mem-fraction-static", 0.9, "--sampling-backend", "pytorch", "--grammar-backend", "none"]
FLAGS += ["--decode-log-interval", 1, "--dtype", "bfloat16", "--skip-server-warmup"]
TRAINED = ["plain", "mixed", "NGRAM", "EAGLE3"]
MTP_BITS = 4  # bfloat16 tips codes, and at 2 bits that alone is half of what a random model's bound allows


@pytest.fixture(scope="module")
def trained():
    model, tokenizer = loaded = load_model(MODEL, dtype="float32", device="cpu")
    profile = resolve_profile(MODEL, profile=os.environ.get("OSCAR_KV_PROFILE"), loaded=loaded)
    return model, profile, tokenizer(inspect.getdoc(statistics))["input_ids"]


def exercise(name, server, text):
    """All the traffic of one server."""
    if name == "MTP":
        prompts = [random_tokens(length, seed) for seed, length in enumerate((200, 600, 600, 600))]
        turns = [(prompt, server.generate(prompt, 24)) for prompt in prompts]
        return {"turns": turns, "again": server.generate(prompts[1], 4)}
    short, long = text[:60] + text[:20], text[:640] + text[100:130]  # what comes next is in the packed history
    found = {"inside": (short, server.generate(short, 32))}
    found["outside"] = long, server.generate(long, 48, top_logprobs_num=20)

    def ask(number):
        if name == "plain":
            return server.generate(random_tokens(1948, number), 100)
        prompt = text[number % 3 : 400 + 11 * number] + text[100:120]
        if number % 6 == 5:
            abort_midway(server, prompt, f"abort-{number}", None)
        return prompt, server.generate(prompt, 24 + number)

    with ThreadPoolExecutor(12) as clients:
        found["turns"] = list(clients.map(ask, range(12 if name == "plain" else 24)))
    server.http.post("/flush_cache", params={"timeout": 60}).raise_for_status()
    return found | {"errors": server.metric("oscar_kv:error")}


@pytest.fixture(scope="module")
def servers(request, trained, tmp_path_factory):
    """Futures of what each answered, so that a server that fails takes only its own tests with it."""
    folder = tmp_path_factory.mktemp("gpu")
    trained[1].save(folder / "profile")
    tiny = save_with_mtp(folder / "tiny", head_dim=64)
    random_profile(load_model(tiny, dtype="float32", device="cpu")[0], bits=MTP_BITS).save(folder / "tiny.profile")
    ours, mixed = [MODEL, "--profile", folder / "profile"], "--enable-mixed-chunk"
    draft = ["--speculative-draft-model-path", save_eagle3(folder / "draft", trained[0].config)]
    commands = {
        "plain": ours,
        "mixed": [*ours, mixed],
        "NGRAM": [*ours, "--speculative-algorithm", "NGRAM"],
        "EAGLE3": [*ours, "--speculative-algorithm", "EAGLE3", *draft, mixed],
        "MTP": [tiny, "--profile", folder / "tiny.profile", "--speculative-algorithm", "NEXTN"],
    }

    def start(name):
        variables = {f"SGLANG_ENABLE_STRICT_MEM_CHECK_DURING_{when}": 1 for when in ("IDLE", "BUSY")}
        variables |= {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", 0)}
        variables |= {"TEST_EXPERTS": 1} if name == "MTP" else {}
        variables |= {"SGLANG_TEST_RETRACT": 1, "SGLANG_TEST_RETRACT_INTERVAL": 7} if name != "plain" else {}
        with running(["oscar_kv", "serve", *commands[name], *FLAGS], folder, **variables) as server:
            found = exercise(name, server, trained[2])
            assert server.process.poll() is None and "hit an exception" not in server.log
            return SimpleNamespace(log=server.log, model=commands[name][0], **found)

    chosen = [item for item in request.session.items if item.path == request.path and "servers" in item.fixturenames]
    with ThreadPoolExecutor(len(commands)) as threads:
        futures = {name: threads.submit(start, name) for name in {item.callspec.params["name"] for item in chosen}}
    print("The servers have stopped.")
    return futures


@pytest.mark.parametrize("name", TRAINED)
def test_trained_weights_under_graphs(servers, trained, name):
    server, (model, profile, _) = servers[name].result(), trained
    (short, inside), (long, outside) = server.inside, server.outside
    exact = forced(model, None, long, outside.tokens)
    plain = stepwise(model, server_cache(model, profile), long, outside.tokens)
    served, expected = (top_kl(exact, outside.top_ids, x) for x in (outside.top, plain.gather(1, outside.top_ids)))
    apart, below = top_kl(plain, outside.top_ids, outside.top), shortfall(model, short, inside)
    print(f"{name}: KL {served:.4f}, in float32 {expected:.4f}, {apart=:.4f}, {below=:.3f}, {outside.steps=}")
    assert below < 0.25  # a logit has eight bits, so near ties may fall either way
    assert served < 1.5 * expected + 0.005 and apart < 0.02
    assert name != "NGRAM" or inside.steps + outside.steps < 60
    assert "fused attention" in server.log
    for step in ("Prefill", "Decode"):
        assert re.search(f"{step} batch.*cuda graph: True", server.log)


@pytest.mark.parametrize("name", TRAINED[1:])
def test_hits_aborts_and_retractions_leak_nothing(servers, trained, name):
    """SGLang itself stops if a page or a request slot is unaccounted for."""
    server, (model, profile, _), errors = servers[name].result(), trained, []
    for prompt, answer in server.turns[3::5]:
        expected = forced(model, server_cache(model, profile, StepwiseCache), prompt, answer.tokens)
        errors.append(float((expected[range(len(expected)), answer.tokens] - answer.logprobs).abs().mean()))
    retractions, hits = (sum(bool(getattr(one, x)) for _, one in server.turns) for x in ("retractions", "cached"))
    rounding = statistics.mean(server.errors)
    print(f"{name}: mean errors of log-probabilities up to {max(errors):.3f}, {rounding=:.3f}, {retractions=}, {hits=}")
    assert max(errors) < 0.15 and 0 < rounding < 0.6 and min(retractions, hits) >= 2


@pytest.mark.parametrize("name", ["plain"])
def test_as_many_requests_run_as_the_budget_says(servers, name):
    log = servers[name].result().log
    windows = int(re.search(r"windows take ([\d,]+)", log)[1].replace(",", ""))
    most = max(map(int, re.findall(r"Decode batch.*#running-req: (\d+)", log)))
    assert 2 < most == (POOL - 128 + windows) // (2048 + windows) < 12


@pytest.mark.parametrize("name", ["MTP"])
def test_drafts_of_a_random_model(servers, name):
    server = servers[name].result()
    model = load_model(server.model, dtype="float32", device="cpu")[0]
    profile = random_profile(model, bits=MTP_BITS)
    errors = [float((replay(model, profile, *turn) - turn[1].logprobs).abs().median()) for turn in server.turns]
    print(f"MTP: median errors {errors}")
    assert max(errors) < 0.05 and all(answer.steps for _, answer in server.turns) and server.again.cached == 320
    assert re.search("Decode batch.*cuda graph: True", server.log)


@pytest.mark.parametrize("options", [{}, {"host_entries": 4}], ids=str)
def test_windows_borrow_and_share_pages_on_the_device(options):
    check_traffic(device="cuda:0", **options)
