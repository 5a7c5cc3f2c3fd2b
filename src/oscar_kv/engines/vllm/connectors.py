"""Which KV connectors are served. Each is vLLM's own, under a subclass that knows about the windows."""

from typing import Any

from oscar_kv.errors import OscarError

_MODULES = {  # by the connector's name
    "NixlConnector": "nixl",
    "NixlPullConnector": "nixl",
    "OffloadingConnector": "offload",
    "LMCacheMPConnector": "lmcache",
}
# Of kv_connector_extra_config. The others would show a store the windows, or blocks in another layout.
_OFFLOAD_KEYS = {"cpu_bytes_to_use", "spec_name", "secondary_tiers", "eviction_policy", "offload_prompt_only"}
_SPECS = ("CPUOffloadingSpec", "TieringOffloadingSpec")
_REFUSED_KEYS = (
    "bidirectional_kv_xfer",  # a decode server's ring has moved on since the tokens that would go back
    "lmcache.mp.eager_prefetch",
    "lmcache.mp.lazy_offload",
    "lmcache.mp.save_unfull_chunk",
    "lmcache.mp.transfer_intermediate_tensors",
)


def listed(transfer: Any) -> list[dict[str, Any]]:
    """The fields of each connector in a `KVTransferConfig` or its JSON, looking through a `MultiConnector`."""
    fields = transfer if isinstance(transfer, dict) else vars(transfer) if transfer else {}
    if fields.get("kv_connector") == "MultiConnector":
        return [one for child in _extra(fields).get("connectors", []) for one in listed(child)]
    return [fields] if fields.get("kv_connector") else []


def kinds(transfer: Any) -> set[str]:
    """Some of "nixl", "offload" and "lmcache", and "files" where offloading goes on to those."""
    found = {_MODULES[one["kv_connector"]] for one in listed(transfer)}
    return found | {"files" for one in listed(transfer) if _extra(one).get("secondary_tiers")}


def require_known(transfer: Any, on_gpu: bool) -> None:
    for fields in listed(transfer):
        name, module, extra = fields["kv_connector"], fields.get("kv_connector_module_path"), _extra(fields)
        if name not in _MODULES or (module and not module.startswith((f"{__package__}.", "lmcache."))):
            raise OscarError(
                f"{name}{f' of {module}' if module else ''} would not move the 2-bit cache's exact windows. "
                "Use vLLM's NixlConnector, OffloadingConnector or LMCacheMPConnector, or another --kv-cache-dtype."
            )
        refused = [key for key in _REFUSED_KEYS if extra.get(key)]
        refused += ["enable_kv_checksum"] * bool(fields.get("enable_kv_checksum"))
        if _MODULES[name] == "nixl":
            refused += ["transfer_mode"] * (extra.get("transfer_mode", "pull") != "pull")
            refused += ["kv_buffer_device"] * (on_gpu and fields.get("kv_buffer_device") == "cpu")
        if _MODULES[name] == "offload":
            refused += sorted(extra.keys() - _OFFLOAD_KEYS)
            refused += ["spec_name"] * (extra.get("spec_name", _SPECS[0]) not in _SPECS)
            refused += [
                f"{tier.get('type')} tier" for tier in extra.get("secondary_tiers", []) if tier.get("type") != "fs"
            ]
        if refused:
            raise OscarError(
                f"The 2-bit cache does not support {name} with this {refused[0]}. Leave it out of --kv-transfer-config."
            )


def use_our_subclasses(transfer: Any) -> None:
    for fields in listed(transfer):
        fields["kv_connector_module_path"] = f"{__package__}.{_MODULES[fields['kv_connector']]}"


def _extra(fields: dict[str, Any]) -> dict[str, Any]:
    return fields.get("kv_connector_extra_config") or {}
