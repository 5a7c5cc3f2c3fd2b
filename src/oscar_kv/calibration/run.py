"""Calibration from end to end."""

from collections.abc import Sequence
from typing import Any

from oscar_kv.calibration.capture import watch
from oscar_kv.calibration.error import relative_error
from oscar_kv.calibration.methods import rotated_codec
from oscar_kv.calibration.moments import LayerMoments
from oscar_kv.calibration.names import DEFAULT_METHOD, DEFAULT_TOKENS, PAPER_CLIPS, SIDES
from oscar_kv.calibration.refined import refined_codec
from oscar_kv.calibration.rope import layer_rope
from oscar_kv.calibration.sequences import SEQUENCE, Text, sequences, shuffled_pieces
from oscar_kv.codec import LayerCodec, fit_group_size
from oscar_kv.codec.rotation import paper_rotation
from oscar_kv.models import attention_layers
from oscar_kv.profile import ModelIdentity, Profile


def calibrate(
    model: Any,
    tokenizer: Any,
    texts: Sequence[Text] | None = None,
    *,
    method: str = DEFAULT_METHOD,
    tokens: int = DEFAULT_TOKENS,
    group_size: int = 128,
    bits: float | None = None,
    key_clip: float | None = None,
    value_clip: float | None = None,
    seed: int = 0,
) -> Profile:
    if texts is None:
        from oscar_kv.calibration.texts import default_texts

        texts = default_texts()
    moments = {index: LayerMoments(seed) for index in attention_layers(model.config)}
    for add in [LayerMoments.add, LayerMoments.add_paper_values][: 1 + (method == "paper")]:
        for ids in sequences(tokenizer, shuffled_pieces(tokenizer, texts, seed), SEQUENCE, tokens):
            watch(model, ids, lambda seen, add=add: add(moments[seen.layer], seen))
    identity, layers, statistics = ModelIdentity.from_model(model), {}, {}
    group = fit_group_size(group_size, identity.head_dim)
    for index, layer in moments.items():
        codecs = []
        for side, rows, clip in zip(SIDES, layer.sample, (key_clip, value_clip), strict=True):
            if method == "paper":
                moment = layer.queries if side == "key" else layer.paper_values
                rotation, values = paper_rotation(moment.second.mean(0))
                statistics[f"layers.{index}.{side}.eigenvalues"] = values.float()
                codec = rotated_codec(rotation, 2, group, "minmax", PAPER_CLIPS[side] if clip is None else clip)
            else:
                rope = layer_rope(model.config, index)
                cost = rope.spread_moment(layer.queries.second) if side == "key" else layer.output_cost
                codec = refined_codec(cost, bits=2, group_size=group)
            statistics[f"layers.{index}.{side}.error"] = relative_error(codec, rows, codec.decode(*codec.encode(rows)))
            codecs.append(codec)
        layers[index] = LayerCodec(*codecs)
    return Profile(method, identity, layers, {"tokens": layer.tokens, "seed": seed}, statistics)
