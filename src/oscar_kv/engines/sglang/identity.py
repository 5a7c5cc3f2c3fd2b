"""Names all that decides a page's bytes, for pages that leave the server as files or transfers."""

import inspect
import json
from pathlib import Path
from typing import Any

from oscar_kv.cache import stored
from oscar_kv.engines.sglang.slots import Slots
from oscar_kv.engines.sglang.upstream import ModelRunner, context
from oscar_kv.errors import OscarError
from oscar_kv.serving.start import Worker

# Flags that change the forward pass without changing a weight or the config.
_FLAGS = ("quantization", "inkling2_loop_num_passes", "forward_hooks", "enable_quant_communications")
_PROVENANCE = ("_name_or_path", "_commit_hash", "transformers_version")  # config fields that change no result


def model_digest(runner: ModelRunner) -> str:
    """Hash this rank's weights as loaded, the config, the model's source code and `_FLAGS`. Call it before folding."""
    model, arguments = runner.model, context.get_server_args()
    weights = model.state_dict()
    experts = [each for each in model.modules() if hasattr(each, "num_local_experts") and hasattr(each, "quant_method")]
    hidden = any(all(weight.ndim < 3 for weight in each.parameters()) for each in experts)  # a kernel has taken them
    if hidden or any(weight.is_meta for weight in weights.values()):
        raise OscarError(
            "SGLang keeps some of this model's weights where the 2-bit cache cannot hash them, so pages could reach "
            "another model. Use another --moe-runner-backend, or no --hicache-storage-backend and no disaggregation."
        )
    classes = {type(module) for module in model.modules() if not type(module).__module__.startswith("torch.")}
    sources = {getattr(inspect.getmodule(each), "__file__", None) for each in classes}
    described = {
        "config": _without_provenance(runner.model_config.hf_config.to_dict()),
        "code": sorted(Path(source).read_text("utf-8") for source in sources if source),
        "flags": [getattr(arguments, name) for name in _FLAGS],
    }
    return stored.digest(weights, json.dumps(described, sort_keys=True, default=str))


def namespace(worker: Worker, slots: Slots, digest: str) -> str:
    """Name the pages' format and then the model. Every rank calls this, with its own `model_digest`."""
    loading, quantized = context.get_model(), getattr(worker.config, "quantization_config", None)
    flags = loading.revision, loading.quantization, loading.json_model_override_args
    variant = json.dumps([context.get_serving().served_model_name, *flags, quantized], sort_keys=True, default=str)
    identity = worker.gather(worker.identity)[0]  # only the first rank's has the embedding's fingerprint
    layout = {"page": [slots.budget.page_size, slots.pages[0].nbytes], "rank": [worker.rank, worker.ranks]}
    model = stored.digest({}, " ".join(worker.gather(digest)))  # every rank's weights shape each key
    return f"{stored.namespace(slots.cache.spec, identity, variant=variant, **layout)}-{model}"


def _without_provenance(fields: Any) -> Any:
    if not isinstance(fields, dict):
        return fields
    return {str(name): _without_provenance(value) for name, value in fields.items() if name not in _PROVENANCE}
