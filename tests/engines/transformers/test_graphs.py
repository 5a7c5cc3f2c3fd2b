"""Decoding from graphs: real ones on a GPU, and on a CPU one that is as blind to new buffers."""

import threading

import pytest
import torch

from oscar_kv import OscarCache, OscarError
from oscar_kv.attention import Store
from oscar_kv.cache.growing import GrowingCache
from oscar_kv.engines.transformers import graphs
from tests.engines.transformers.support import GPU, both_paths, forward, generate, tokens
from tests.tiny_models import FAMILIES, random_profile, tiny_model

_REAL = graphs.Graph


class _Rehearsal:
    """Recording changes nothing. Replaying works on the buffers that were recorded, whatever the cache has now."""

    def __init__(self, device, work):
        self._work, self._stores = work, {}

        def record(cache, index, queries, keys, values, batch, scoring):
            store = cache.stores[index]
            self._stores[index] = type(store)(store.spec, store.pool, store.window_buffer), batch
            self._cache = cache
            return queries

        self._run(record)

    def replay(self):
        def run(cache, index, queries, keys, values, batch, scoring):
            store, recorded = self._stores[index]
            return store.attend(queries, keys, values, recorded, scoring)

        self._cache.layout.step.attended.clear()
        return self._run(run)

    def _run(self, run):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(GrowingCache, "run", run)
            return self._work()


@pytest.fixture
def events(monkeypatch):
    """Of all graphs: "R" for a recording, and "." for a replay."""
    found = []

    class Counted:
        def __init__(self, device, work):
            self._graph = (_REAL if device.type == "cuda" else _Rehearsal)(device, work)
            found.append("R")

        def replay(self):
            found.append(".")
            return self._graph.replay()

    monkeypatch.setattr(graphs, "Graph", Counted)
    monkeypatch.setattr(graphs, "on_gpu", lambda cache: True)
    return found


def _assert_as_eager(model, cache, ids, count, **settings):
    results = []
    for each, eager in ((cache.__deepcopy__({}), True), (cache, False)):
        torch.manual_seed(0)
        results.append(generate(model, each, ids, count, output_logits=True, disable_compile=eager, **settings))
    assert torch.equal(*(torch.stack(result.logits) for result in results))
    assert torch.equal(cache._packed.ids[:, : ids.shape[1]][0].cpu(), ids[0].int())
    return results[-1].sequences.cpu()


@both_paths
@pytest.mark.parametrize("settings", [{}, {"do_sample": True, "num_return_sequences": 2}, {"num_beams": 3}], ids=str)
def test_graphs_give_the_eager_results_with_padding_and_growth(path, events, settings, monkeypatch):
    monkeypatch.setattr(graphs, "_AHEAD", 8)
    model, mask = path.model(), (torch.arange(115) >= torch.tensor([[0], [60]])).long()
    cache = OscarCache(model, random_profile(model), sink=2, recent=4)
    _assert_as_eager(model, cache, tokens(2, 115), 20, attention_mask=mask, **settings)
    assert events.count(".") == 18 and 2 <= events.count("R") <= (8 if "num_beams" in settings else 3)


@both_paths
def test_one_recording_serves_across_pages_and_after_a_crop_or_a_file(path, events, tmp_path):
    model = path.model()
    cache = OscarCache(model, profile := random_profile(model), sink=2, recent=4)
    turn = _assert_as_eager(model, cache, tokens(1, 60), 12)
    _assert_as_eager(model, cache, torch.cat([turn[:, :50], tokens(1, 72, seed=1)], 1), 12)
    cache.save(tmp_path / "cache")
    _assert_as_eager(model, OscarCache.load(tmp_path / "cache", model, profile), turn, 12)
    assert "".join(events) == 3 * ("R" + 10 * ".")


@both_paths
def test_a_fork_may_grow_the_pool_between_two_replays(path, events):
    model, ids, forks = path.model(), tokens(1, 100), []
    cache = OscarCache(model, profile := random_profile(model), sink=2, recent=4)

    def branch(so_far, scores):
        if so_far.shape[1] == 105:
            forks.append(cache.fork())
            forward(model, forks[0], tokens(1, 200, seed=1))
        return scores

    found = generate(model, cache, ids, 12, output_logits=True, logits_processor=[branch])
    alone = OscarCache(model, profile, sink=2, recent=4)
    expected = generate(model, alone, ids, 12, output_logits=True, disable_compile=True)
    assert torch.equal(torch.stack(found.logits), torch.stack(expected.logits))
    assert "".join(events) == "R....R......"


@pytest.mark.parametrize(
    "family", [name for name, config in FAMILIES.items() if not {"layer_types", "kv_lora_rank"} & set(config)]
)
def test_no_plain_family_keeps_its_length_on_the_host(family, events):
    model = tiny_model(family)
    _assert_as_eager(model, OscarCache(model, random_profile(model)), tokens(1, 9), 9)
    assert "".join(events) == "R......."


def _before_the_norm(model, action):
    native = model.model.norm.forward
    model.model.norm.forward = lambda states: native(action(states))


def _hooked(model, cache):
    model.lm_head.register_forward_hook(lambda *arguments: None)


def _reading_the_length(model, cache):
    _before_the_norm(model, lambda states: states + 0 * cache.get_seq_length())


def _waiting(model, cache):
    _before_the_norm(model, lambda states: states + 0 * states.sum().item())


def _drawing(model, cache):
    _before_the_norm(model, lambda states: states + 0 * torch.rand_like(states))


_DYNAMIC = {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}


@both_paths
@pytest.mark.parametrize(
    ("config", "change", "settings", "reason"),
    [
        ({"family": "gemma3"}, None, {}, "sliding or linear"),
        (_DYNAMIC, None, {}, "RoPE changes"),
        ({}, _hooked, {}, "forward hooks"),
        ({}, _reading_the_length, {}, "length on the host"),
        ({}, None, {"output_hidden_states": True}, "output_hidden_states"),
    ],
)
def test_what_a_graph_would_get_wrong_is_decoded_eagerly_and_said_once(
    path, events, capsys, config, change, settings, reason
):
    model = path.model(**config)
    cache = OscarCache(model, random_profile(model))
    if change:
        change(model, cache)
    for _ in range(2):
        cache.reset()
        _assert_as_eager(model, cache, tokens(1, 9), 9, **settings)
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "without CUDA graphs" in line]
    assert reason in line and not events


@pytest.mark.parametrize("kind", ["hook", "pre_hook"])
def test_hooks_on_all_modules_are_not_skipped(kind, events, capsys):
    model = tiny_model("llama")
    with getattr(torch.nn.modules.module, f"register_module_forward_{kind}")(lambda *arguments: None):
        generate(model, OscarCache(model, random_profile(model)), tokens(1, 9), 9)
    assert "forward hooks" in capsys.readouterr().err and not events


@both_paths
@pytest.mark.parametrize("errors", [[torch.OutOfMemoryError], [RuntimeError], [torch.OutOfMemoryError] * 2])
def test_a_recording_without_memory_is_tried_again_and_then_left(path, events, capsys, errors):
    model, left, failures = path.model(), list(errors), len(errors)
    cache = OscarCache(model, random_profile(model))

    def allocate(states):
        if cache._recorded and left:
            raise left.pop()("CUDA out of memory.")
        return states

    _before_the_norm(model, allocate)
    _assert_as_eager(model, cache, tokens(1, 9), 9)
    assert "".join(events) == ("R......." if failures == 1 else "")
    assert ("too little GPU memory" in capsys.readouterr().err) == (failures == 2)


def test_a_window_that_never_slides_still_ends(events):
    model = tiny_model("phi3", sliding_window=20, max_position_embeddings=20)
    with pytest.raises(OscarError, match="past the model's window"):
        generate(model, OscarCache(model, random_profile(model)), tokens(1, 9), 20)
    assert events.count(".") == 10


@pytest.mark.gpu
@pytest.mark.parametrize("change", [_waiting, _drawing])
def test_a_recording_that_fails_leaves_the_gpu_and_its_random_numbers_usable(change, events, capsys):
    model = GPU.model()
    change(model, None)
    _assert_as_eager(model, OscarCache(model, random_profile(model)), tokens(1, 400), 12, do_sample=change is _waiting)
    assert "cannot be recorded" in capsys.readouterr().err and not events
    model = GPU.model()
    _assert_as_eager(model, OscarCache(model, random_profile(model)), tokens(1, 400), 12, do_sample=True)
    assert events.count(".") == 10


@pytest.mark.gpu
@pytest.mark.parametrize("experts", ["eager", "grouped_mm", "batched_mm"])
def test_experts_are_recorded_or_it_is_said_that_they_are_not(experts, events, capsys):
    model = GPU.model("qwen3_moe")
    model.set_experts_implementation(experts)
    _assert_as_eager(model, OscarCache(model, random_profile(model)), tokens(1, 400), 12)
    assert bool(events) != ("cannot be recorded" in capsys.readouterr().err)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_a_replayed_step_never_waits_for_the_gpu(events, monkeypatch):
    model, decode = GPU.model(), graphs.Decoder._decode

    def strictly(decoder, inputs):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return decode(decoder, inputs)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(graphs.Decoder, "_decode", strictly)
    monkeypatch.setattr(Store, "_run", None)
    generate(model, OscarCache(model, random_profile(model)), tokens(2, 400), 100)
    assert "".join(events) == "R" + 98 * "."


@pytest.mark.gpu
def test_forks_record_and_replay_in_threads_while_another_samples(events):
    model, ids, found, done = GPU.model(), tokens(1, 400), {}, threading.Event()
    forward(model, cache := OscarCache(model, random_profile(model)), ids)
    prompts = [torch.cat([ids, tokens(1, 9, seed=seed)], 1) for seed in range(3)]
    expected = [generate(model, cache.fork(), prompt, 80, disable_compile=True).sequences for prompt in prompts]

    def branch(index):
        found[index] = generate(model, cache.fork(), prompts[index], 80).sequences

    def sample():
        while not done.wait(0.001):
            torch.rand(9, device="cuda").sum().item()
        found["sampled"] = True

    threads = [threading.Thread(target=branch, args=(index,)) for index in range(3)]
    for thread in (sampler := threading.Thread(target=sample), *threads):
        thread.start()
    for thread in threads:
        thread.join()
    done.set()
    sampler.join()
    assert found["sampled"] and all(torch.equal(found[index], each) for index, each in enumerate(expected))
    assert events.count(".") == 3 * 78
