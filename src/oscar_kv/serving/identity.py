"""Names all that a loaded model adds to a page's bytes, for pages that leave the server as files or transfers."""

import inspect
import json
from pathlib import Path
from typing import Any

import torch

from oscar_kv.cache import stored

_PROVENANCE = ("_name_or_path", "_commit_hash", "transformers_version")  # config fields that change no result


def hides_weights(model: torch.nn.Module, count_of_experts: str) -> bool:
    """Whether `model_digest` would miss some. An engine's layer of experts has the attribute `count_of_experts`."""
    experts = [each for each in model.modules() if hasattr(each, count_of_experts) and hasattr(each, "quant_method")]
    taken = any(all(weight.ndim < 3 for weight in each.parameters()) for each in experts)  # by a kernel
    return taken or any(weight.is_meta for weight in model.state_dict().values())


def model_digest(model: torch.nn.Module, config: Any, flags: list[Any]) -> str:
    """Hash this rank's weights as loaded, the config, the model's source code and `flags`. Call it before folding."""
    classes = {type(module) for module in model.modules() if not type(module).__module__.startswith("torch.")}
    sources = {getattr(inspect.getmodule(each), "__file__", None) for each in classes}
    described = {
        "config": _without_provenance(config.to_dict()),
        "code": sorted(Path(source).read_text("utf-8") for source in sources if source),
        "flags": flags,
    }
    return stored.digest(model.state_dict(), json.dumps(described, sort_keys=True, default=str))


def _without_provenance(fields: Any) -> Any:
    if not isinstance(fields, dict):
        return fields
    return {str(name): _without_provenance(value) for name, value in fields.items() if name not in _PROVENANCE}
