"""A Hub model's files, in a made-up cache and a made-up listing of the Hub."""

import json
import types

import huggingface_hub
import pytest

from oscar_eval.tasks import checkpoints
from oscar_eval.tasks.suites.base import digest

MODEL, OLD, NEW = "made/up", "a" * 40, "b" * 40
FILES = {"config.json": "c1", "model.safetensors": "w1", "tokenizer_config.json": "t1", "README.md": "r1"}
STORED = digest([MODEL, OLD])  # as in a run of the first release


@pytest.fixture
def fetch(tmp_path, monkeypatch):
    """Put files into the cache as the Hub's client does."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    root = tmp_path / "models--made--up"

    def fetch(commit, files):
        for folder in ("blobs", "refs", f"snapshots/{commit}"):
            (root / folder).mkdir(parents=True, exist_ok=True)
        (root / "refs" / "main").write_text(commit)
        for name, blob in files.items():
            (root / "blobs" / blob).touch()
            (root / "snapshots" / commit / name).symlink_to(f"../../blobs/{blob}")
        return root / "snapshots" / commit

    return fetch


@pytest.mark.parametrize("is_loaded", [True, False])
@pytest.mark.parametrize(
    ("change", "resumes"),
    [
        ({"README.md": "r2", "LICENSE.txt": "l1"}, True),
        ({"model.safetensors": "w2"}, False),
        ({"tokenizer_config.json": "t2"}, False),
        ({"chat_template.jinja": "j1"}, False),
    ],
)
def test_only_a_commit_that_can_change_replies_ends_a_run(fetch, monkeypatch, is_loaded, change, resumes):
    def listing(_, revision):
        files = FILES | (change if revision == NEW else {})
        return [types.SimpleNamespace(path=name, blob_id=blob) for name, blob in files.items()]

    fetch(OLD, FILES)
    assert checkpoints.weights_digest(MODEL, STORED) == STORED
    fetch(NEW, FILES | change if is_loaded else {"config.json": "c1"})
    if not is_loaded:
        assert checkpoints.weights_digest(MODEL, STORED) != STORED  # offline, nothing shows that they are alike
        monkeypatch.setattr(huggingface_hub, "list_repo_tree", listing)
    assert (checkpoints.weights_digest(MODEL, STORED) == STORED) == resumes


def test_a_quantized_cache_is_found_wherever_it_is_asked_for(fetch, tmp_path):
    def asks(config=None, modelopt=None, flags=()):
        (snapshot / "config.json").write_text(json.dumps({"model_type": "llama", **(config or {})}))
        if modelopt:
            (snapshot / "hf_quant_config.json").write_text(json.dumps(modelopt))
        (answer,) = {checkpoints.asks_for_a_quantized_cache(name, flags) for name in (MODEL, str(snapshot))}
        return answer

    snapshot, fp8 = fetch(OLD, FILES), {"kv_cache_quant_algo": "FP8"}
    assert not asks() and not asks({"quantization_config": {"quant_method": "modelopt", "kv_cache_scheme": None}})
    assert asks({"compression_config": {"kv_cache_scheme": {"type": "float", "num_bits": 8}}})
    assert asks(flags=["--json-model-override-args", json.dumps({"quantization_config": fp8})])
    assert not asks(modelopt={"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": None}})
    assert asks(modelopt={"quantization": fp8}) and asks(modelopt=fp8)
