"""SGLang's hierarchical cache in real servers: prefixes come back from host memory, and from files."""

import inspect
import os
import re
import shutil
import stat
import statistics
import time

import pytest
import torch
from safetensors.torch import load_file, save_file

from oscar_kv.cache.stored import HEADER_BYTES, write
from oscar_kv.models import load_model
from oscar_kv.resolve import resolve_profile
from tests.engines.sglang.servers import (
    CLOSE,
    FORKING,
    LEAK_CHECKS,
    LONG,
    SERVER,
    after_a_hit,
    random_tokens,
    replay,
    running,
    two_ranks,
)

pytestmark = pytest.mark.sglang

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HOST = ["--enable-hierarchical-cache", "--hicache-ratio", 4, "--max-total-tokens", 1024, "--max-running-requests", 2]
FILES = ["--hicache-storage-backend", "file", "--hicache-storage-prefetch-policy", "wait_complete"]
HIT, PAGES = 384, 11  # of a prompt of 700 tokens, with its answer


def serve(model, profile, folder, *flags, **variables):
    command = [*FORKING, "--model-path", model, *SERVER, *HOST, *FILES, "--file-storage-path", folder / "files", *flags]
    variables |= LEAK_CHECKS
    return running(command, folder, OSCAR_KV_PROFILE=profile, HF_HUB_OFFLINE=1, **variables)


def files(folder, count=0):
    """Oldest first, once there are so many: other threads write them."""
    for _ in range(600):
        if len(found := list((folder / "files").glob("*.bin"))) >= count:
            return sorted(found, key=lambda path: path.stat().st_mtime_ns)
        time.sleep(0.1)
    pytest.fail(f"Only {len(found)} of {count} files were written.")


def flush(server):
    server.http.post("/flush_cache", params={"timeout": 60}).raise_for_status()


def same(answer, hit):
    return answer.tokens == hit.tokens and torch.equal(answer.logprobs, hit.logprobs)


def alike(answer, hit):
    """A file holds the sink in the model's dtype, so 8-bit windows round it once more."""
    return answer.tokens == hit.tokens and torch.allclose(answer.logprobs, hit.logprobs, atol=1e-4, rtol=0)


def ordinary_hit(server, prompt, **fields):
    """On the prefix alone. Else the prefix cache would swap the pages that follow for those that it has."""
    assert server.generate(prompt[:HIT], 1, **fields).cached == 0
    return server.generate(prompt, 8, **fields)


def go_round(server, prompt, **fields):
    """An ordinary hit, and one after another prompt has taken the whole pool."""
    hit = ordinary_hit(server, prompt, **fields)
    server.generate(random_tokens(888, seed=99), 1, **fields)
    back = server.generate(prompt, 8, **fields)
    assert (hit.tiers, back.tiers) == ((HIT, 0, 0), (0, HIT, 0))
    return hit, back


@pytest.fixture(scope="module")
def server(tiny):
    with serve(tiny.name, tiny.path, tiny.folder) as server:
        yield server


@pytest.fixture
def stored(server, tiny):
    """A prompt that only the files have, with its ordinary hit, its pages' files and its sink's."""
    flush(server)
    for path in files(tiny.folder):
        path.unlink()
    hit = ordinary_hit(server, prompt := random_tokens(700, seed=1), cache_salt="a")
    written = files(tiny.folder, PAGES + 1)
    (sink,) = [path for path in written if ".sink" in path.name]
    flush(server)
    return prompt, hit, [path for path in written if path != sink], sink


def test_a_prefix_comes_back_from_the_host(server):
    hit, back = go_round(server, random_tokens(700, seed=0))
    assert same(back, hit)
    assert "the host keeps 9,280 tokens and 8 shared sinks" in server.log


def test_and_from_files_for_its_own_tenant_only(server, stored):
    prompt, hit, _, _ = stored
    strangers = [{}, {"cache_salt": "b"}, {"extra_key": "a"}]
    assert [server.generate(prompt, 1, **fields).cached for fields in strangers] == [0, 0, 0]
    back = server.generate(prompt, 8, cache_salt="a")
    assert back.tiers == (0, 0, HIT) and alike(back, hit)


@pytest.mark.parametrize("damage", ["a bit", "cut short", "another's", "the sink"])
def test_a_damaged_file_is_a_miss_and_is_written_again(server, tiny, stored, damage):
    prompt, _, pages, sink = stored
    path = sink if damage == "the sink" else pages[3]
    good = path.read_bytes()
    flipped = good[:1000] + bytes([good[1000] ^ 1]) + good[1001:]
    path.write_bytes({"cut short": good[:-1], "another's": pages[0].read_bytes()}.get(damage, flipped))
    answer = server.generate(prompt, 8, cache_salt="a")
    assert answer.cached <= (0 if path == sink else 3 * 64) and f"{path} was damaged" in server.log
    cache = after_a_hit(tiny.model, tiny.profile, prompt, answer.cached) if answer.cached else None
    expected = replay(tiny.model, tiny.profile, prompt, answer, cache=cache)
    torch.testing.assert_close(answer.logprobs, expected, **CLOSE)
    assert path in files(tiny.folder, PAGES + 1)
    flush(server)
    assert server.generate(prompt, 1, cache_salt="a").tiers == (0, 0, HIT)


def test_files_are_private(tiny, stored):
    _, _, pages, sink = stored
    assert {stat.S_IMODE(path.stat().st_mode) for path in (*pages, sink)} == {0o600}
    assert stat.S_IMODE(sink.parent.stat().st_mode) == 0o700


def test_a_fine_tune_of_one_mlp_under_the_same_name_misses(tiny, stored, tmp_path):
    shutil.copytree(tiny.name, tuned := tmp_path / "tuned")
    weights = load_file(tuned / "model.safetensors")
    weights["model.layers.0.mlp.down_proj.weight"][-1, -1] += 1
    save_file(weights, tuned / "model.safetensors", {"format": "pt"})
    with serve(tuned, tiny.path, tiny.folder, "--served-model-name", tiny.name) as other:
        assert other.generate(stored[0], 1, cache_salt="a").cached == 0


@pytest.mark.slow
def test_files_of_release_1_are_served_only_once_adopted(server, tiny, stored, tmp_path):
    """Also through a restart, in the default folder."""
    prompt, hit, pages, sink = stored
    (default := tmp_path / f"pages-{os.getuid()}").mkdir()
    for path in (*pages, sink):
        old = re.sub(r"(oscar1-[0-9a-f]{32})-[0-9a-f]{32}", r"\1", path.name)
        write(path.with_name(old), torch.tensor(list(path.read_bytes()[HEADER_BYTES:]), dtype=torch.uint8))
        path.unlink()
        shutil.copy(path.with_name(old), default)
    assert server.generate(prompt, 1, cache_salt="a").cached == 0
    command = [*FORKING, "--model-path", tiny.name, *SERVER, *HOST, *FILES]
    command += ["--hicache-storage-backend-extra-config", '{"adopt_old_pages": true}']
    with running(command, tmp_path, OSCAR_KV_PROFILE=tiny.path, OSCAR_KV_CACHE=tmp_path, HF_HUB_OFFLINE=1) as other:
        back = other.generate(prompt, 8, cache_salt="a")
    assert back.tiers == (0, 0, HIT) and alike(back, hit) and stat.S_IMODE(default.stat().st_mode) == 0o700


@LONG
def test_another_profile_misses(tiny, stored):
    with serve(tiny.name, tiny.folder / "other", tiny.folder) as other:
        assert other.generate(stored[0], 1, cache_salt="a").cached == 0


@LONG
def test_two_ranks_hit_and_miss_together(tiny, tmp_path):
    with serve(tiny.name, tiny.path, tmp_path, "--tp-size", 2, **two_ranks()) as server:
        hit, back = go_round(server, prompt := random_tokens(700, seed=2))
        sinks = [path for path in files(tmp_path, 2 * (PAGES + 13 + 2)) if path.name.endswith("_1_2.bin")]
        flush(server)
        read = server.generate(prompt, 8)
        for path in sinks:
            if ".sink" in path.name:
                path.write_bytes(b"")
        flush(server)
        assert server.generate(prompt, 1).cached == 0
    assert same(back, hit) and alike(read, hit) and read.tiers == (0, 0, HIT)


@LONG
@pytest.mark.model
def test_trained_weights_through_a_restart(tmp_path):
    loaded = load_model(MODEL, dtype="float32", device="cpu")
    resolve_profile(MODEL, loaded=loaded).save(path := tmp_path / "profile")
    prompt = loaded[1](inspect.getdoc(statistics))["input_ids"][:700]
    with serve(MODEL, path, tmp_path) as server:
        hit, back = go_round(server, prompt)
        files(tmp_path, PAGES + 13 + 2)
    with serve(MODEL, path, tmp_path) as server:
        read = server.generate(prompt, 8)
    assert same(back, hit) and alike(read, hit) and read.tiers == (0, 0, HIT)
