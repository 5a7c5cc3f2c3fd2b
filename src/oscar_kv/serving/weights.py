"""What the cache reads from a server's loaded model, and the one change that it makes to it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from oscar_kv.attention import LayerSpec, Scoring
from oscar_kv.cache.folding import fold_output_projection, fold_value_projection
from oscar_kv.profile import ModelIdentity
from oscar_kv.serving.expanded import Expanded

_SAMPLED_TOKENS = 1024  # by `ModelIdentity.with_weights`


@dataclass(frozen=True)
class Convention:
    """How an engine's tensors differ from transformers', which a profile is fitted to."""

    splits_pairs: bool = False  # the even channels of a query or a key come before the odd ones
    value_scale: float = 1.0  # it has been moved from the values into the output projection

    def in_order(self, heads: Tensor) -> Tensor:
        """Put the channels of `heads` [..., D] in transformers' order."""
        return heads.unflatten(-1, (2, -1)).mT.flatten(-2) if self.splits_pairs else heads


@dataclass(frozen=True, eq=False)
class Attention:
    """One rank's part of a layer. The tensors are views of the model's own, or None where it is quantized or packed."""

    query_heads: int
    scoring: Scoring
    key_weight: Tensor | None
    value_weight: Tensor | None
    value_bias: Tensor | None
    output_weight: Tensor | None
    convention: Convention = Convention()
    is_sparse: bool = False
    expanded: Expanded | None = None  # for dense MLA

    @property
    def is_plain(self) -> bool:
        return self.value_weight is not None and self.output_weight is not None

    def fold(self, layer: LayerSpec) -> None:
        """Move the value rotation into the weights."""
        assert self.output_weight is not None
        for values in (self.value_weight, self.value_bias):
            if values is not None:
                values.copy_(fold_value_projection(values, layer.codec.value))
        self.output_weight.copy_(fold_output_projection(self.output_weight, layer.codec.value))


def without_lora(module: Any) -> Any:
    return getattr(module, "base_layer", module)


def identify(config: Any, embedding: Tensor | None, layers: Mapping[int, Attention]) -> ModelIdentity:
    """Fingerprint the first rank's weights, before they are folded. `embedding` is [vocabulary, hidden]."""
    # Engines pad the table. A rank with only part of a very small one has too few tokens to sample.
    if embedding is not None:
        tokens = config.get_text_config(decoder=True).vocab_size
        embedding = embedding[:tokens] if len(embedding) >= min(tokens, _SAMPLED_TOKENS) else None
    projections = {index: (layer.key_weight, layer.value_weight) for index, layer in layers.items()}
    return ModelIdentity.from_config(config).with_weights(embedding, projections)
