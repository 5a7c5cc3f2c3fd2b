"""The memory of a checkpoint's weights, from its config and the description of its quantization."""

import fnmatch
import json
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from oscar_kv.errors import OscarError
from oscar_kv.models import quantization_of

_MODELOPT_FILE = "hf_quant_config.json"
# Each format's name for the list of modules that it leaves in 16 bits.
_SKIPPED = ("ignore", "ignored_layers", "exclude_modules", "modules_to_not_convert", "llm_int8_skip_modules")


def stored_bytes(model: Any, config: Any) -> float:
    """Of a model on the meta device. Only the matrices of the text decoder's layers count as quantized."""
    from transformers.core_model_loading import revert_weight_conversion

    given = quantization_of(config) or {}
    given = _modelopt_file(config.name_or_path) | (given if isinstance(given, dict) else given.to_dict())
    fields = given | (given.get("quantization") or {})
    if not fields or fields.get("quant_algo", "") is None:  # ModelOpt may quantize the KV cache alone
        return 2 * sum(weight.numel() for weight in model.parameters())
    decoder = set(model.get_decoder().parameters())
    matrices = {n: w for n, w in model.named_parameters() if w in decoder and ".layers." in n and w.ndim > 1}
    others = sum(weight.numel() for name, weight in model.named_parameters() if name not in matrices)
    # The rules name modules as the checkpoint does, where transformers may have renamed or fused them.
    bits, stored = _bits_by_module(fields), revert_weight_conversion(model, matrices)
    return 2 * others + sum(w.numel() * bits(name.removesuffix(".weight")) / 8 for name, w in stored.items())


def _modelopt_file(name: str) -> dict[str, Any]:
    """NVIDIA's checkpoints may describe their quantization beside the config, not in it."""
    from transformers.utils import cached_file

    try:
        return dict(json.loads(Path(cached_file(name, _MODELOPT_FILE) or "").read_bytes())) if name else {}
    except OSError:  # there is none
        return {}
    except (ValueError, TypeError) as error:
        raise OscarError(f"The {_MODELOPT_FILE} of {name} is not a JSON object. Fetch it again.") from error


def _bits_by_module(fields: dict[str, Any]) -> Callable[[str], float]:
    """The first rule that matches a module decides. Where a format lists its modules, the rest have 16 bits."""
    rules: dict[str, float] = {pattern: 16 for key in _SKIPPED for pattern in fields.get(key) or ()}
    for pattern, changes in (fields.get("dynamic") or {}).items():  # GPTQ
        regex = f"re:{pattern.removeprefix('-:').removeprefix('+:')}"
        rules.setdefault(regex, 16 if pattern.startswith("-:") else _bits(fields | changes))
    for name, changes in (fields.get("extra_config") or {}).items():  # AutoRound
        rules.setdefault(name, _bits(fields | changes))
    for name, own in (fields.get("quantized_layers") or {}).items():  # ModelOpt
        rules.setdefault(name, _bits(own))
    for group in (fields.get("config_groups") or {}).values():  # compressed-tensors
        for target in group.get("targets") or ["Linear"]:
            rules.setdefault(target, _bits(group["weights"]) if group.get("weights") else 16)
    listed = fields.get("quantized_layers") or fields.get("config_groups")
    default = rules.pop("Linear", 16) if listed else _bits(fields)
    patterns = _compiled(rules)

    def bits(module: str) -> float:
        parts = module.split(".")  # a plain name may be that of a parent, and may lack the first parts
        names = (".".join(parts[start:stop]) for stop in range(len(parts), 0, -1) for start in range(stop))
        found = next((name for name in names if name in rules), None)
        found = found or next((rule for rule, regex in patterns.items() if regex.match(module)), None)
        return default if found is None else rules[found]

    return bits


def _compiled(rules: Collection[str]) -> dict[str, re.Pattern[str]]:
    """The rules that are regular expressions or have wildcards."""
    try:
        regexes = {rule: re.compile(rule[3:]) for rule in rules if rule.startswith("re:")}
    except re.error as error:
        raise OscarError(f"The quantization's pattern {error.pattern!r} is not valid. Check the config.") from error
    wild = [rule for rule in rules if "*" in rule and rule not in regexes]
    return regexes | {rule: re.compile(f"{fnmatch.translate(rule)}|{fnmatch.translate(rule + '.*')}") for rule in wild}


def _bits(fields: dict[str, Any]) -> float:
    """Of one element, with its share of a group's scale where the format is narrower than a byte."""
    name = f"{fields.get('quant_method') or ''} {fields.get('quant_algo') or ''}".lower().strip()
    bits = fields.get("bits") or fields.get("num_bits")
    bits = bits or (4 if re.search("fp4|int4|w4a", name) or fields.get("load_in_4bit") else 0)
    bits = bits or (8 if re.search("fp8|int8|w8a", name) or fields.get("load_in_8bit") else 0)
    if not bits:
        raise OscarError(f"The size of {name!r} weights is not known. Plan with the unquantized model.")
    return bits if bits >= 8 else bits + (0.5 if "nvfp4" in name or fields.get("group_size") == 16 else 0.25)
