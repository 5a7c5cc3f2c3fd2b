"""A cache that is used again answers the prompt that it is given, or refuses."""

import contextlib
import gc
import inspect
import weakref

import pytest
import torch
from transformers import pipeline
from transformers.cache_utils import LinearAttentionLayer

from oscar_kv import OscarCache, OscarError
from oscar_kv.models import cache_argument
from tests.engines.transformers.support import error, forward, generate, tokens
from tests.tiny_models import random_profile, tiny_model, tiny_tokenizer

FIRST, OTHER = tokens(2, 100), tokens(2, 140, seed=1)
PROMPTS = {
    "the same": FIRST,
    "shorter": FIRST[:, :40],
    "unrelated": OTHER[:, :60],
    "unrelated and longer": OTHER,
    "a rewritten turn": torch.cat([FIRST[:, :70], OTHER[:, :60]], 1),
    "one row rewritten": torch.stack([torch.cat([FIRST[0], OTHER[0, :20]]), OTHER[1, :120]]),
}


@pytest.mark.parametrize("padding", [0, 4])
@pytest.mark.parametrize("case", PROMPTS)
def test_a_second_prompt_gets_its_own_answer(model, profile, case, padding):
    def answer(cache, ids):
        mask = (torch.arange(ids.shape[1]) >= padding).long().expand(2, -1)
        return generate(model, cache, ids, 9, attention_mask=mask).sequences

    answer(cache := OscarCache(model, profile), FIRST)
    assert torch.equal(answer(cache, PROMPTS[case]), answer(None, PROMPTS[case]))
    assert cache.get_seq_length() == PROMPTS[case].shape[1] + 8


@pytest.mark.parametrize("case", ["the same", "a rewritten turn"])
def test_drafting_on_a_used_cache(model, profile, case):
    generate(model, cache := OscarCache(model, profile), FIRST[:1], 5)
    found = generate(model, cache, PROMPTS[case][:1], 5, prompt_lookup_num_tokens=3).sequences
    assert torch.equal(found, generate(model, None, PROMPTS[case][:1], 5).sequences)
    assert cache.get_seq_length() == found.shape[1] - 1


def test_keys_of_a_longer_rope_are_not_kept_for_a_short_prompt():
    factors = {"short_factor": [1.0] * 16, "long_factor": [4.0] * 16, "original_max_position_embeddings": 90}
    model = tiny_model(rope_parameters={"rope_type": "longrope", "rope_theta": 1e4, "factor": 4.0, **factors})
    generate(model, cache := OscarCache(model, random_profile(model)), FIRST, 3)
    assert torch.equal(*(generate(model, each, FIRST[:, :70], 9).sequences for each in (cache, None)))


def test_only_what_differs_and_the_recent_window_are_read_again(model, profile):
    cache, read = OscarCache(model, profile, sink=4, recent=16), []
    with model.model.embed_tokens.register_forward_hook(lambda _, ids, rows: read.append(rows.shape[1])):
        turn = generate(model, cache, FIRST, 1).sequences
        for ids in (torch.cat([turn, OTHER[:, :9]], 1), PROMPTS["a rewritten turn"], FIRST[:, :50]):
            generate(model, cache, ids, 1)
    assert read == [100, 10, 60, 16]


def test_ids_follow_crops_and_reordered_rows(model, profile):
    cache, read = OscarCache(model, profile), []
    with torch.no_grad():
        model(FIRST, **cache_argument(model, cache))
    cache.crop(-30)
    cache.batch_select_indices(torch.tensor([1]))
    with model.model.embed_tokens.register_forward_hook(lambda _, ids, rows: read.append(rows.shape[1])):
        found = generate(model, cache, FIRST[1:], 3).sequences
    assert read[0] == 30 and torch.equal(found, generate(model, None, FIRST[1:], 3).sequences)


def test_a_pipeline_with_two_prompts_and_one_cache(model, profile):
    run = pipeline(
        "text-generation", model, tokenizer=tiny_tokenizer(), max_new_tokens=8, do_sample=False, device="cpu"
    )
    prompts = ["The Eiffel Tower is in", "To make a good soup of lentils, first take"]
    assert run(prompts, **cache_argument(model, OscarCache(model, profile))) == run(prompts)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_layers_that_cannot_go_back_refuse_and_lose_nothing(family):
    model = tiny_model(family)
    turn = generate(model, cache := OscarCache(model, random_profile(model)), FIRST, 3).sequences
    with pytest.raises(OscarError, match="only 70 of the 102 cached tokens"):
        generate(model, cache, PROMPTS["a rewritten turn"], 3)
    for ids in (turn, OTHER):  # going on works, and so does starting anew
        assert torch.equal(*(generate(model, each, ids, 3).sequences for each in (cache, None)))


@pytest.mark.parametrize("length", [50, 140])
def test_embeddings_are_never_taken_for_the_cached_tokens(model, profile, length):
    def logits(cache, **prompt):
        prompt |= {} if cache is None else cache_argument(model, cache)
        return model.generate(**prompt, max_new_tokens=1, output_logits=True, return_dict_in_generate=True).logits[0]

    forward(model, cache := OscarCache(model, profile), FIRST)
    for prompt in ({"inputs_embeds": model.model.embed_tokens(OTHER[:, :length])}, {"input_ids": FIRST}):
        assert error(logits(cache, **prompt), logits(None, **prompt)) < 1e-4


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_an_input_of_any_name_has_the_prompt_read_again(model, profile, dtype):
    class Hearing(type(model)):
        __module__ = type(model).__module__

        def forward(self, input_ids=None, attention_mask=None, sound=None, **kwargs):
            embeds, _ = self.model.embed_tokens(input_ids), kwargs.pop("inputs_embeds", None)
            embeds[:, :1] += sound * (input_ids.shape[1] > 1)
            return super().forward(inputs_embeds=embeds, attention_mask=attention_mask, **kwargs)

    model.__class__ = Hearing
    cache = OscarCache(model, profile)
    for level in (1, -1):
        settings = {"sound": torch.full((2, 1, 1), level, dtype=dtype), "output_logits": True}
        assert error(*(generate(model, each, FIRST, 1, **settings).logits[0] for each in (cache, None))) < 1e-4


def test_continuous_batching_is_refused():
    model = tiny_model("mistral")
    with pytest.raises(OscarError, match="would ignore OscarCache"):
        model.generate_batch([[5, 6]], max_new_tokens=2, past_key_values=OscarCache(model, random_profile(model)))


@pytest.mark.filterwarnings("ignore:Dynamo does not know how to trace")
@pytest.mark.parametrize("part", ["model", "forward", "layers"])
def test_compiling_is_refused(part):
    torch.compiler.reset()
    model = call = tiny_model()
    cache = OscarCache(model, random_profile(model))
    if part == "model":
        call = torch.compile(model, backend="eager")
    elif part == "forward":
        model.forward = torch.compile(model.forward, backend="eager")
    else:
        model.model.layers[0].compile(backend="eager")
    with pytest.raises(OscarError, match=r"torch\.compile"), torch.no_grad():
        call(FIRST, **cache_argument(model, cache))


def test_the_guards_keep_no_model_alive():
    model = tiny_model()
    OscarCache(model, random_profile(model))
    gc.disable()
    try:
        alive, model = weakref.ref(model), None
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("case", ["unrelated", "a rewritten turn"])
def test_a_refused_generate_leaves_the_cache_as_it_was(model, profile, case):
    forward(model, cache := OscarCache(model, profile, sink=4, recent=16), FIRST)
    expected, other = forward(model, cache.fork(), OTHER[:, :3]), tiny_model(seed=1)
    OscarCache(other, random_profile(other))
    wrong = [{"use_cache": False}, {"output_attentions": True}, {"misspelt": 1}, {"repetition_penalty": -1.0}]
    for each, settings in [(other, {}), *((model, settings) for settings in wrong)]:
        with pytest.raises((OscarError, ValueError)):
            generate(each, cache, PROMPTS[case], 2, **settings)
    assert torch.equal(forward(model, cache, OTHER[:, :3]), expected)


@pytest.mark.parametrize("settings", [None, {}, {"recurrent_states_to_keep": 2}], ids=str)
@pytest.mark.parametrize("family", ["gemma3", "qwen3_5"])
def test_a_crop_is_right_or_changes_nothing(family, settings):
    recurrences = "recurrent_states_to_keep" in inspect.getsource(LinearAttentionLayer.activate_past_recording)
    if settings and not recurrences:
        pytest.skip("this transformers records no recurrent states")
    model, ids = tiny_model(family), FIRST[:1]
    forward(model, cache := OscarCache(model, random_profile(model)), ids[:, :50])
    if settings is not None:
        cache.activate_past_recording(**settings)
    forward(model, cache, ids[:, 50:54])
    expected, dropped = forward(model, None, ids[:, :55]), []
    for count in (1, 2, 3, 4, 5, 10):
        fork = cache.fork()
        with contextlib.suppress(OscarError):
            fork.crop(-count)
            dropped.append(count)
        at = 54 - count * (count in dropped)
        if count not in dropped and settings is not None:
            fork.crop(0)  # transformers 5.17 needs that between two recorded passes
        assert error(forward(model, fork, ids[:, at : at + 1]), expected[:, at : at + 1]) < 1e-4
    assert dropped == ([] if settings is None else [1, 2, 3, 4] if family == "gemma3" else [1, 2] if settings else [])


def test_selecting_no_sequence_empties_the_cache(model, profile, tmp_path):
    forward(model, cache := OscarCache(model, profile), FIRST)
    cache.batch_select_indices(torch.tensor([False, False]))
    with pytest.raises(OscarError, match="holds no tokens"):
        cache.save(tmp_path / "cache")
