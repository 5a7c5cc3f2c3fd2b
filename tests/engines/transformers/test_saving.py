"""A cache that is saved and loaded again."""

import copy
import os
from pathlib import Path

import pytest
import safetensors.torch
import torch

import oscar_kv
from oscar_kv import OscarCache, OscarError, load_profile
from oscar_kv.cache.file import CACHE_FILE
from oscar_kv.engines.transformers import Footprint
from oscar_kv.engines.transformers.answer import DEMO_PROMPT
from oscar_kv.engines.transformers.prompts import encode_prompt
from oscar_kv.models import load_model
from tests.engines.transformers.support import CPU, GPU, both_paths, error, forward, generate, tokens
from tests.tiny_models import random_profile, tiny_model

FIXTURES = Path(__file__).with_name("fixtures")
_MASK = (torch.arange(500) >= torch.tensor([[0], [370]])).long()


@pytest.fixture
def file(tmp_path):
    return tmp_path / "cache.safetensors"


def _saved(model, profile, file, **settings):
    forward(model, cache := OscarCache(model, profile, **settings), tokens(2, 400), _MASK[:, :400])
    cache.save(file)
    return cache


def _continued(model, cache):
    ends = (401, 402, 499, 500)
    steps = [
        forward(model, cache, tokens(2, end - int(cache.get_seq_length()), seed=end), _MASK[:, :end]) for end in ends
    ]
    return torch.cat(steps, 1).cpu()


@both_paths
@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_5"])
def test_a_loaded_cache_continues_bit_for_bit(path, family, file):
    model = path.model(family)
    cache = _saved(model, profile := random_profile(model), file)
    assert sum(tensor.nbytes for tensor in safetensors.torch.load_file(file).values()) <= cache.nbytes
    with torch.inference_mode():
        loaded = OscarCache.load(file, model, profile)
    assert torch.equal(_continued(model, loaded), _continued(model, cache))


def test_beams_keep_sharing_their_pages_and_generate_knows_the_ids(model, profile, file):
    forward(model, cache := OscarCache(model, profile), tokens(1, 400))
    cache.batch_repeat_interleave(3)
    cache.save(file)
    loaded = OscarCache.load(file, model, profile)
    assert loaded.nbytes == cache.nbytes
    rewritten = torch.cat([tokens(1, 400)[:, :350], tokens(1, 60, seed=1)], 1)
    assert torch.equal(*(generate(model, each, rewritten, 4, num_beams=3).sequences for each in (loaded, cache)))


@pytest.mark.parametrize("kept", [30, 100, 390])
def test_cropped_tokens_and_those_of_forks_never_reach_the_file(profile, model, tmp_path, kept):
    for seed in (1, 2):
        forward(model, cache := OscarCache(model, profile), tokens(1, kept))
        forward(model, cache, tokens(1, 20, seed=seed))
        fork = cache.fork()
        cache.crop(-20)
        forward(model, fork, tokens(1, 70, seed=seed))
        cache.save(tmp_path / str(seed))
    assert (tmp_path / "1").read_bytes() == (tmp_path / "2").read_bytes()


@pytest.mark.parametrize("saved_folded", [False, True])
def test_a_cache_crosses_between_a_folded_model_and_a_plain_one(saved_folded, file):
    model, other = (tiny_model(num_hidden_layers=1) for _ in range(2))
    cache = _saved(model, profile := random_profile(model), file, fold_values=saved_folded)
    loaded = OscarCache.load(file, other, profile, fold_values=not saved_folded)
    assert error(_continued(other, loaded), _continued(model, cache)) < 1e-3


@pytest.mark.parametrize("family", ["gemma4", "mimo_v2_flash", "deepseek_v3"])
def test_so_do_shared_uneven_and_latent_layers(family, file):
    test_a_loaded_cache_continues_bit_for_bit(CPU, family, file)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
@pytest.mark.parametrize("dtypes", [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)])
def test_the_same_weights_in_another_dtype_are_the_same_model(family, dtypes, file):
    model, other = (tiny_model(family).to(dtype) for dtype in dtypes)
    cache = _saved(model, profile := random_profile(model), file)
    assert error(_continued(other, OscarCache.load(file, other, profile)), _continued(model, cache)) < GPU.tolerance


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_5"])
def test_a_cache_saved_on_a_gpu_continues_on_a_cpu_and_back(family, file):
    model = GPU.model(family, **{"num_hidden_layers": 1} if family == "llama" else {})
    on_cpu, profile = copy.deepcopy(model).float().cpu(), random_profile(model)
    for first, second in ((model, on_cpu), (on_cpu, model)):
        cache = _saved(first, profile, file)
        assert (
            error(_continued(second, OscarCache.load(file, second, profile)), _continued(first, cache)) < GPU.tolerance
        )


@pytest.mark.gpu
@pytest.mark.model
def test_trained_weights_recall_a_fact_on_the_fused_path_and_from_its_file_on_a_cpu(file, capsys):
    """OSCAR_KV_TEST_MODEL names the model's folder on a host without a network."""
    name = os.environ.get("OSCAR_KV_TEST_MODEL") or "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, tokenizer = load_model(name, device="cuda", dtype="bfloat16")
    ids = encode_prompt(tokenizer, model.config, DEMO_PROMPT.read_text())
    profile = oscar_kv.calibrate(model, tokenizer, tokens=4096)
    forward(model, cache := OscarCache(model, profile), ids[:, :-1])
    cache.save(file)
    found = generate(model, cache, ids, 24, output_logits=True)
    assert Footprint.of(cache).attention == "fused" and "without CUDA graphs" not in capsys.readouterr().err
    assert "Biscuit" in tokenizer.decode(found.sequences[0, ids.shape[1] :])

    loaded = OscarCache.load(file, model.float().cpu(), profile, attention="torch")
    plain = torch.cat([forward(model, loaded, token) for token in found.sequences[:, -25:-1].split(1, 1)], 1)[0]
    fused = torch.cat(found.logits).cpu()
    assert torch.kl_div(fused.log_softmax(-1), plain.log_softmax(-1), log_target=True).sum(-1).mean() < 0.01


def test_another_model_or_profile_is_refused(model, profile, file):
    _saved(model, profile, file)
    tuned = copy.deepcopy(model)
    tuned.model.layers[1].self_attn.v_proj.weight.data *= 1.03
    OscarCache(tuned, profile)  # near enough for a profile
    for reader, codes, message in [
        (tuned, profile, r"weights differ \(layer 1 value\)"),
        (tiny_model("qwen3"), profile, "llama in the cache and qwen3 in the model"),
        (tiny_model(rope_parameters={"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}), profile, "RoPE's factor"),
        (model, random_profile(model, seed=1), "another profile"),
        (model, random_profile(model, bits=4), "another profile"),
    ]:
        with pytest.raises(OscarError, match=message):
            OscarCache.load(file, reader, codes)


def test_what_saving_would_lose_is_refused(model, profile, file):
    with pytest.raises(OscarError, match="nothing to save"):
        OscarCache(model, profile).save(file)
    profile.save(file)
    with pytest.raises(OscarError, match="would destroy it"):
        _saved(model, profile, file)
    assert load_profile(file).method == "refined"


def test_a_cut_or_damaged_file_is_refused(model, profile, file):
    _saved(model, profile, file)
    whole = file.read_bytes()
    for content, message in [(whole[:-1], "cut short"), (whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:], "checksum")]:
        file.write_bytes(content)
        with pytest.raises(OscarError, match=message):
            OscarCache.load(file, model, profile)


def _places(value, path=()):
    for name, item in value.items() if isinstance(value, dict) else enumerate(value[:2]):
        yield (*path, name)
        if isinstance(item, dict | list) and name not in ("rope", "fingerprint", "bits"):
            yield from _places(item, (*path, name))


def test_every_field_and_tensor_is_checked_even_under_a_right_checksum(file):
    model, profile = _fixture_model()
    header, tensors = CACHE_FILE.read(FIXTURES / "cache-v1.safetensors")
    cases = [(header | {"new": 1}, tensors), (header, tensors | {"new": torch.zeros(1)})]
    for *parents, name in _places(header):
        for wrong in (-1, 10**12, [["x"]]):
            record = changed = copy.deepcopy(header)
            for parent in parents:
                record = record[parent]
            record[name] = wrong
            cases.append((changed, tensors))
    for name, tensor in tensors.items():
        cases.append((header, {other: tensors[other] for other in tensors.keys() - {name}}))
        wrongs = [tensor[:-1], tensor[None], tensor.long(), tensor[..., :1].expand(*tensor.shape[:-1], 777)]
        wrongs += [tensor - 10**6, tensor + 10**6] if tensor.dtype == torch.int32 else []
        cases += [(header, tensors | {name: wrong}) for wrong in wrongs]
    cases.append((header, tensors | {"page_table": tensors["page_table"][[0, 1, 3, 2]]}))  # a page at two positions
    for case in cases:
        CACHE_FILE.write(file, *case)
        with pytest.raises(OscarError):
            OscarCache.load(file, model, profile)


def _fixture_model():
    """With one layer of each kind but a sliding one. Its weights are kept, as a seed's depend on the libraries."""
    linear = {
        "linear_key_head_dim": 4,
        "linear_value_head_dim": 4,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 1,
    }
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_key_value_heads": 1}
    model = tiny_model("qwen3_5", **linear, **sizes)
    model.load_state_dict(safetensors.torch.load_file(FIXTURES / "weights.safetensors"))
    return model, load_profile(FIXTURES / "profile.safetensors")


def test_a_file_of_version_1_still_continues(file):
    """The fixtures are never made again. They hold two beams after padding, with a sink of 64 and 8 recent tokens."""
    model, profile = _fixture_model()
    step = safetensors.torch.load_file(FIXTURES / "next.safetensors")
    cache = OscarCache.load(FIXTURES / "cache-v1.safetensors", model, profile)
    cache.save(file)
    (header, tensors), (old_header, old_tensors) = map(CACHE_FILE.read, (file, FIXTURES / "cache-v1.safetensors"))
    assert header.pop("digests") and header == old_header | {"version": 2} and tensors.keys() == old_tensors.keys()
    assert all(torch.equal(tensor, old_tensors[name]) for name, tensor in tensors.items())
    assert error(forward(model, cache, step["ids"], step["mask"]), step["logits"]) < 1e-4


def test_a_file_of_version_2_still_continues():
    """It is that of version 1, saved again."""
    model, profile = _fixture_model()
    step = safetensors.torch.load_file(FIXTURES / "next.safetensors")
    cache = OscarCache.load(FIXTURES / "cache-v2.safetensors", model, profile)
    assert error(forward(model, cache, step["ids"], step["mask"]), step["logits"]) < 1e-4


def test_a_saved_cache_is_private_and_keeps_its_mode(model, profile, file):
    cache = _saved(model, profile, file)
    assert file.stat().st_mode & 0o777 == 0o600
    file.chmod(0o640)
    cache.save(file)
    assert file.stat().st_mode & 0o777 == 0o640


def test_a_refused_load_folds_nothing(tmp_path):
    model = tiny_model()
    forward(model, cache := OscarCache(model, profile := random_profile(model)), tokens(1, 9))
    cache.save(path := tmp_path / "cache")
    weights = copy.deepcopy(model.state_dict())
    with pytest.raises(OscarError, match="another profile"):
        OscarCache.load(path, model, random_profile(model, seed=3), fold_values=True)
    assert all(torch.equal(weights[name], weight) for name, weight in model.state_dict().items())
    assert OscarCache.load(path, model, profile).get_seq_length() == 9
    with pytest.raises(OscarError, match="Expected a transformers model"):
        OscarCache.load(model, path, profile)


@pytest.mark.parametrize("path", ["~no-such-user/cache", "a\0b", None], ids=repr)
def test_what_is_no_path_is_refused(model, profile, path):
    forward(model, cache := OscarCache(model, profile), tokens(1, 9))
    for use in (cache.save, load_profile, lambda path: OscarCache.load(path, model, profile)):
        with pytest.raises(OscarError, match="path"):
            use(path)
