"""The model that is calibrated: one of transformers, or one as a server has loaded it."""

from typing import Any, Protocol

from torch import Tensor

from oscar_kv.calibration.capture import Observer, watch
from oscar_kv.calibration.gains import layer_gains
from oscar_kv.calibration.stretch import Stretch
from oscar_kv.models import attention_layers
from oscar_kv.profile import ModelIdentity


class ObservedModel(Protocol):
    """A model whose attention inputs calibration can watch."""

    config: Any
    identity: ModelIdentity

    def watch(self, ids: Tensor, observer: Observer, *, offset: int = 0, stretch: Stretch | None = None) -> None:
        """Prefill ids [tokens] at positions from `offset` on, and show `observer` each packed layer."""

    def gains(self, ids: Tensor) -> dict[int, float]:
        """The KL on ids [tokens] that a unit of error in each layer's output causes, as `layer_gains` measures it."""


class TransformersModel:
    def __init__(self, model: Any) -> None:
        self._model, self.config, self.identity = model, model.config, ModelIdentity.from_model(model)

    def watch(self, ids: Tensor, observer: Observer, *, offset: int = 0, stretch: Stretch | None = None) -> None:
        watch(self._model, ids, observer, offset=offset, stretch=stretch)

    def gains(self, ids: Tensor) -> dict[int, float]:
        return layer_gains(self._model, ids, attention_layers(self.config))
