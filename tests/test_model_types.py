"""Every model type that transformers generates text with is packed rightly, or refused with its true reason."""

import math
from pathlib import Path

import pytest
import torch
import transformers

from oscar_kv import OscarCache, OscarError, enable
from oscar_kv.calibration.moments import RefinedMoments
from oscar_kv.calibration.observed import TransformersModel
from oscar_kv.calibration.run import _measured_ropes
from oscar_kv.calibration.stretch import Stretch
from oscar_kv.models import attention_layers
from tests.engines.transformers.support import CPU, Reference, assert_follows_reference, error, generate, tokens
from tests.shrinking import MODEL_TYPES, default_config, random_model, shrunk
from tests.tiny_models import random_profile

pytestmark = pytest.mark.filterwarnings("ignore")

_REASONS = {
    "encoder-decoder": "bart bigbird_pegasus blenderbot blenderbot-small florence2 marian mbart musicgen "
    "musicgen_melody mvp pegasus pix2struct plbart pp_formulanet prophetnet t5gemma2 udop vision-encoder-decoder "
    "whisper",
    "no full-attention layer": "gemma4_unified_assistant recurrent_gemma",
    "no attention layers": "falcon_mamba mamba mamba2 rwkv xlstm",
    "not one stack of layers": "blt pi0 pi05",
    "compressed attention": "deepseek_v4",
    "sparse attention": "dots3_note dots3_note_text glm5_next kolibri1_1 qwen4 qwen4_exp qwen4_exp_text qwen4_moe "
    "qwen4_moe_text qwen4_text",
    "linear state and full attention in one layer": "falcon_h1 inkling2 inkling2_loop inkling2_loop_text "
    "inkling2_text inkling_mm_model inkling_text zamba zamba2 zaya",
    "cache of its own": "minimax unlimited_ocr",
    "attends to later tokens": "bert bert-generation camembert data2vec-text electra ernie paligemma roberta "
    "roberta-prelayernorm roc_bert xlm-roberta xlm-roberta-xl xmod",
    "does not use transformers' attention interface": "big_bird bloom cpmant git gpt_neo gpt_neox_japanese "
    "megatron-bert mpt openai-gpt rembert roformer trocr xglm xlm xlnet",
    "between the cache and attention": "diffllama jetmoe",
    "handles cached keys and values outside": "doge",
    "does not attend to the text": "mllama",
    "attends more than once": "hrm_text",
    "cannot generate text": "evolla",
    "does not read plain text": "idefics",
}
_REFUSED = {name: reason for reason, names in _REASONS.items() for name in names.split()}
# These want an image with every prompt, so their text model is tried alone.
_TEXT_MODEL_ONLY = ("blip-2", "instructblip", "instructblipvideo")
# transformers cannot build or run these from a default config, or needs timm for them. Only the config is tried.
_UNBUILT = ("apertus1p5", "blip", "diffusion_gemma", "fast_vlm", "gemma3n", "kosmos-2", "muse_spark", "perception_lm")
_UNBUILT += ("reformer",)
# Calibration does not find their output projections, so it counts all their layers alike.
_UNWEIGHTED = ("ctrl", "dbrx", "falcon", "fuyu", "gpt-sw3", "gpt2", "gpt_bigcode", "gpt_neox", "modernbert-decoder")
_UNWEIGHTED += ("nemotron_h_omni", "persimmon")
_WITHOUT_CONFIG = ("gemma4_assistant",)
_PACKED = sorted(set(MODEL_TYPES).difference(_REFUSED, _UNBUILT, _WITHOUT_CONFIG))


def _model(model_type):
    attention_layers(config := default_config(model_type))
    model = random_model(shrunk(config))
    return model.language_model if model_type in _TEXT_MODEL_ONLY else model


@pytest.mark.parametrize("model_type", _PACKED)
def test_packed(model_type):
    model, ids = _model(model_type), tokens(1, 24)
    profile = random_profile(model, "minmax")
    found, expected = (
        torch.stack(generate(model, cache, ids, 2, output_logits=True).logits)
        for cache in (OscarCache(model, profile), None)
    )
    assert error(found, expected) < CPU.tolerance
    cache, reference = OscarCache(model, profile, sink=2, recent=4), Reference(model, profile, 2, 4)
    assert_follows_reference(CPU, model, cache, reference, tokens(29).split([20, 1, 8]))

    with torch.no_grad():
        native = model(input_ids=ids).logits
        enable(model, profile)
        output = model(input_ids=ids, use_cache=True)
    assert error(output.logits, native) < CPU.tolerance
    assert any(isinstance(value, OscarCache) for value in output.values())

    subject, moments = TransformersModel(model), {index: RefinedMoments() for index in profile.layers}
    subject.watch(ids[0], lambda seen: moments[seen.layer].add(seen), offset=5)
    for index, own in moments.items():
        assert own.keys.mean.shape == profile.identity.shape(index)[1:3]
    outputs = []  # so few tokens are all near, and a stretch changes nothing
    for stretch in (None, Stretch.of(model.config, _measured_ropes(subject, ids[0]), 128)):
        subject.watch(ids[0], lambda seen: outputs.append(seen.output), stretch=stretch)
    assert error(outputs[-1], outputs[len(outputs) // 2 - 1]) < CPU.tolerance
    gains = subject.gains(ids[0])
    assert all(0 < gain < math.inf for gain in gains.values())
    assert bool(gains) == (model_type not in _UNWEIGHTED) and (not gains or gains.keys() >= profile.layers.keys())


@pytest.mark.parametrize("model_type", sorted(_REFUSED.keys() & set(MODEL_TYPES)))
def test_refused(model_type):
    with pytest.raises(OscarError, match=_REFUSED[model_type]):
        model = _model(model_type)
        generate(model, OscarCache(model, random_profile(model, "minmax")), tokens(1, 8), 2)


@pytest.mark.parametrize("model_type", sorted(set(_UNBUILT) & set(MODEL_TYPES)))
def test_the_config_alone(model_type):
    assert attention_layers(default_config(model_type))


@pytest.mark.skipif(not transformers.__version__.startswith("5.27."), reason="the count is that of transformers 5.27")
def test_the_manual_gives_the_count():
    page = " ".join((Path(__file__).parents[1] / "docs/support.md").read_text().split())
    assert f"{len(MODEL_TYPES)} model types, {len(_PACKED)} are packed and {len(_REFUSED)} refused" in page
