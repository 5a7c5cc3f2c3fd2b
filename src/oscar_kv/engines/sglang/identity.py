"""Names all that decides a page's bytes, for pages that leave the server as files or transfers."""

import json

from oscar_kv.cache import stored
from oscar_kv.engines.sglang.slots import Slots
from oscar_kv.engines.sglang.upstream import ModelRunner, context
from oscar_kv.errors import OscarError
from oscar_kv.serving import identity
from oscar_kv.serving.start import Worker

# Flags that change the forward pass without changing a weight or the config.
_FLAGS = ("quantization", "inkling2_loop_num_passes", "forward_hooks", "enable_quant_communications")


def model_digest(runner: ModelRunner) -> str:
    """Hash this rank's weights as loaded, the config, the model's source code and `_FLAGS`. Call it before folding."""
    model, arguments = runner.model, context.get_server_args()
    if identity.hides_weights(model, "num_local_experts"):
        raise OscarError(
            "SGLang keeps some of this model's weights where the 2-bit cache cannot hash them, so pages could reach "
            "another model. Use another --moe-runner-backend, or no --hicache-storage-backend and no disaggregation."
        )
    return identity.model_digest(model, runner.model_config.hf_config, [getattr(arguments, name) for name in _FLAGS])


def namespace(worker: Worker, slots: Slots, digest: str) -> str:
    """Name the pages' format and then the model. Every rank calls this, with its own `model_digest`."""
    loading, quantized = context.get_model(), getattr(worker.config, "quantization_config", None)
    flags = loading.revision, loading.quantization, loading.json_model_override_args
    variant = json.dumps([context.get_serving().served_model_name, *flags, quantized], sort_keys=True, default=str)
    first = worker.gather(worker.identity)[0]  # only the first rank's has the embedding's fingerprint
    layout = {"page": [slots.budget.page_size, slots.pages[0].nbytes], "rank": [worker.rank, worker.ranks]}
    model = stored.digest({}, " ".join(worker.gather(digest)))  # every rank's weights shape each key
    return f"{stored.namespace(slots.cache.spec, first, variant=variant, **layout)}-{model}"
