"""The parts of the plugin that work without SGLang."""

import re
from array import array
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from oscar_kv import OscarError
from oscar_kv.cache.sinks import sink_key
from oscar_kv.engines.sglang import cpu, requests, speculation, support
from oscar_kv.serving.refusals import is_newer, require_version
from tests.serving.configs import qwen3_8b
from tests.tiny_models import tiny_config


def key(tokens, output=(), images=(), **fields):
    """`images` has the digest of all images up to each position."""
    plain = dict.fromkeys(("extra_key", "cache_salt", "lora_id", "skip_radix_cache_insert"))
    plain |= dict.fromkeys(("input_embeds", "positional_embed_overrides"))
    plain["media_prefix_identity"] = SimpleNamespace(at=dict(enumerate(images)).get)
    ids = {"origin_input_ids": array("q", tokens), "output_ids": array("q", output)}
    return requests.key_of(SimpleNamespace(**ids | plain | fields), 3)()


def test_sink_keys_keep_tenants_apart():
    tenants = [{}, {"extra_key": "a"}, {"cache_salt": "a"}, {"lora_id": "a"}, {"extra_key": "None"}]
    tenants += [{"extra_key": "ab", "lora_id": "b"}, {"extra_key": "ab"}, {"extra_key": "a", "cache_salt": "b"}]
    tenants += [{"cache_salt": "\ud800"}]
    assert len({key([1, 2, 3], **tenant) for tenant in tenants}) == len(tenants)
    assert key([1], output=[2, 3, 4]) == key([1, 2, 3, 9])


def test_sink_keys_keep_images_apart_whose_tokens_are_alike():
    text = sink_key([1, 2, 3], (None, None, None))  # files are named by it
    assert key([1, 2, 3]) == key([1, 2, 3, 4], images=[None, None, None, b"a"]) == text
    assert len({text, key([1, 2, 3], images=[None, b"a", b"a"]), key([1, 2, 3], images=[None, b"b", b"b"])}) == 3


@pytest.mark.parametrize(
    "fields",
    [
        {"skip_radix_cache_insert": True},
        {"input_embeds": [[0.0]]},
        {"positional_embed_overrides": [[0.0]]},
        {"tokens": [1, 2]},
    ],
)
def test_no_key_where_the_tokens_do_not_determine_the_sink(fields):
    assert key(**{"tokens": [1, 2, 3]} | fields) is None


@pytest.mark.parametrize(
    ("kind", "setting", "causal"), [("gemma3", None, False), ("gemma4", None, True), ("gemma4", "vision", False)]
)
def test_images_that_attend_ahead_are_told_apart(kind, setting, causal):
    config = SimpleNamespace(model_type=f"{kind}_text", use_bidirectional_attention=setting)
    assert requests.images_are_causal(SimpleNamespace(prepare_attn_masks=None), config) == causal


def test_sglangs_internals_come_through_upstream():
    files = Path(support.__file__).parent.glob("*.py")
    importing = {path.name for path in files if re.search(r"(?m)^\s*(from|import) sglang\b", path.read_text())}
    assert importing == {"patches.py"}  # for the plugin's registration; the rest goes through `upstream.py`


def test_older_versions_are_refused_and_newer_ones_are_known_as_such():
    for older in ("1.0.0", "0.5.23", "1.0.0.post2"):
        with pytest.raises(OscarError, match=f"this is {older}"):
            require_version("SGLang", "1.0.1", older)
    for later, newer in {"1.0.1+cpu": False, "1.0.10": False, "1.1.0rc1": True, "1.10": True, "2.0.0": True}.items():
        require_version("SGLang", "1.0.1", later)
        assert is_newer(later, "1.0.1") == newer


def test_cpu_defaults_fill_only_what_was_left_out():
    unset = (
        "quantization",
        "chunked_prefill_size",
        "mem_fraction_static",
        "max_total_tokens",
        "context_length",
        "max_running_requests",
    )
    bare = dict.fromkeys(unset) | {"dtype": "auto", "page_size": 64}
    chosen = cpu.defaults(SimpleNamespace(**bare), tiny_config(max_position_embeddings=40_000))
    assert (chosen["dtype"], chosen["chunked_prefill_size"], chosen["max_total_tokens"]) == ("float32", 1024, 40_128)
    assert "dtype" not in cpu.defaults(SimpleNamespace(**bare), qwen3_8b(vocab_size=10**9))
    given = bare | {"dtype": "bfloat16", "chunked_prefill_size": -1, "mem_fraction_static": 0.5}
    assert cpu.defaults(SimpleNamespace(**given), tiny_config()) == {"sleep_on_idle": True}


def test_murmur3_gives_the_known_hashes():
    assert cpu.murmur3([torch.tensor([0, -1, 0x87654321])]).tolist() == [0x2362F9DE, 0x76293B50, 0xF55B516B]


def with_defaults(algorithm, **given):
    """The arguments after the plugin's defaults."""
    names = ("num_steps", "num_draft_tokens", "eagle_topk", "draft_kv_cache_dtype", "draft_attention_backend")
    values = dict.fromkeys(names) | {"algorithm": algorithm, "ngram_max_bfs_breadth": 10} | given
    arguments = SimpleNamespace(device="cuda", **{f"speculative_{name}": value for name, value in values.items()})
    vars(arguments).update(speculation.defaults(arguments))
    support.require_chains(arguments)
    return arguments


def test_drafts_are_chains_unless_told_otherwise():
    cases = [with_defaults("ngram"), with_defaults("EAGLE3"), with_defaults("NEXTN", num_draft_tokens=2)]
    assert [case.speculative_num_draft_tokens for case in cases] == [8, 4, 2]
    assert [case.speculative_draft_kv_cache_dtype for case in cases[1:]] == ["auto", "auto"]


@pytest.mark.parametrize(
    ("algorithm", "given", "words"),
    [
        ("EAGLE3", {"eagle_topk": 4}, "not trees. Use --speculative-eagle-topk 1"),
        ("NGRAM", {"ngram_max_bfs_breadth": 2}, "not trees. Use --speculative-ngram-max-bfs-breadth 1"),
        ("NGRAM", {"num_draft_tokens": 12}, "2 to 8 tokens a step, not 12"),
        ("EAGLE", {"num_steps": 8}, "not 9"),
        ("STANDALONE", {}, "Use one of: NGRAM"),
    ],
)
def test_other_drafts_are_refused(algorithm, given, words):
    with pytest.raises(OscarError, match=words):
        with_defaults(algorithm, **given)


def test_a_tree_of_ngrams_becomes_its_longest_branch():
    masks = []
    for parents in ([0, 0, 2, 3], [0, 1, 0, 0], [0, 1, 2, 3]):
        masks.append(mask := np.eye(5, dtype=np.int64))
        for token, parent in enumerate(parents, 1):
            mask[token] |= mask[parent]
    tokens, mask = speculation.as_chains(np.tile(np.arange(5), 3), np.stack(masks).ravel())
    assert tokens.reshape(3, 5).tolist() == [[0, 2, 3, 4, 1], [0, 1, 2, 3, 4], [0, 1, 2, 3, 4]]
    assert (mask.reshape(3, 5, 5) == masks[2]).all()
