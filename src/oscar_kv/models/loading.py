"""Loading Hugging Face models, and passing them a cache."""

import contextlib
import contextvars
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import torch

from oscar_kv.errors import OscarError
from oscar_kv.models.failures import explained
from oscar_kv.models.layers import attention_layers
from oscar_kv.models.widening import can_widen_at_use, widen_at_use
from oscar_kv.profile.identity import SAME_MODELS

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")  # of a container
is_evaluating = contextvars.ContextVar("is_evaluating", default=False)


def load_config(name: str, revision: str | None = None) -> Any:
    """In transformers' own class, even where an engine has registered another for the model's type."""
    import transformers

    with _loading(name, "config"):
        fields = transformers.PreTrainedConfig.get_config_dict(name, revision=revision)[0]
        if fields.get("model_type") in SAME_MODELS:
            return config_of(fields, name)
        config = transformers.AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
        return config if type(config).__module__.startswith("transformers.") else config_of(fields, name, config)


def config_of(fields: dict[str, Any], name: str, otherwise: Any = None) -> Any:
    """transformers' own config for the fields of a config.json, if it knows their type."""
    import transformers
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

    kind = SAME_MODELS.get(fields["model_type"], fields["model_type"])
    if (own := getattr(transformers, CONFIG_MAPPING_NAMES.get(kind, ""), None)) is None:
        return otherwise
    config = own.from_dict(fields | {"model_type": kind})
    config.name_or_path = name
    return config


def quantization_of(config: Any) -> Any:
    """The checkpoint's, if any. Some wrappers keep it with their text model."""
    owners = config, config.get_text_config(decoder=True)
    return next(filter(None, (getattr(owner, "quantization_config", None) for owner in owners)), None)


def load_tokenizer(name: str, revision: str | None = None) -> Any:
    from transformers import AutoTokenizer, PreTrainedConfig

    with _loading(name, "tokenizer"):
        is_renamed = PreTrainedConfig.get_config_dict(name, revision=revision)[0].get("model_type") in SAME_MODELS
        config = load_config(name, revision) if is_renamed else None
        tokenizer = AutoTokenizer.from_pretrained(name, config=config, revision=revision, trust_remote_code=False)
    # Without tokenizer files, transformers builds an empty tokenizer from the config.
    if not tokenizer("a", add_special_tokens=False)["input_ids"]:
        raise OscarError(f"{name} has no tokenizer files. Save the model's tokenizer beside its weights.")
    return tokenizer


def load_model(
    name: str,
    *,
    dtype: torch.dtype | str | None = None,
    device: str | None = None,
    reserve: int = 0,
    download_dir: str | None = None,
    revision: str | None = None,
) -> tuple[Any, Any]:
    """A causal language model and its tokenizer, spread over the devices at hand unless `device` names one.

    Without `dtype` it is the checkpoint's, or float32 on a CPU that would only emulate that. There the weights
    stay in 16 bits if float32 ones would not leave room to work and `reserve` bytes more.
    `download_dir` takes the place of the Hub's cache for the weights alone, as in SGLang.
    """
    from transformers import GenerationConfig

    if isinstance(dtype, str):
        if dtype != "auto" and dtype not in DTYPES:
            raise OscarError(f"There is no dtype {dtype!r}. Use one of: {', '.join(DTYPES)}.")
        dtype = DTYPES.get(dtype)
    placement = "auto" if device in (None, "auto") else named_device(device)
    attention_layers(config := load_config(name, revision))  # refuse before downloading the weights
    _require_known_format(name, config)
    tokenizer = load_tokenizer(name, revision)
    options = {"device_map": placement, "config": config, "revision": revision}
    if download_dir:  # it may hold nothing but the weights
        options |= {"cache_dir": download_dir, "generation_config": GenerationConfig()}
    with _loading(name, "weights"):
        model, report = model_class(config).from_pretrained(
            name, dtype=dtype or "auto", trust_remote_code=False, output_loading_info=True, **options
        )
        if missing := report["missing_keys"]:  # transformers fills them with random numbers
            raise OscarError(f"{name} lacks {len(missing)} of its weights, such as {min(missing)}. Fetch it again.")
        if any(key.endswith(".weight_scale") for key in report["unexpected_keys"]):  # it would run without them
            raise _unreadable(name, "scaled")
        if dtype is None and _is_faster_in_float32(model):  # the config keeps the checkpoint's dtype
            if 3 * model.get_memory_footprint() + reserve < _available_memory():
                model.float()
            elif can_widen_at_use(model):
                widen_at_use(model)
    return model.eval(), tokenizer


def model_class(config: Any) -> Any:
    """transformers' auto class that generates text from this config. A vision wrapper may have only the second."""
    import transformers

    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    raise OscarError(f"transformers cannot generate text with a {config.model_type} model. Use a language model.")


def is_widened(model: Any) -> bool:
    """Whether a 16-bit model computes in float32 only because the CPU is faster that way."""
    return bool(model.dtype == torch.float32 and model.config.dtype in (torch.bfloat16, torch.float16))


@contextlib.contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """For our own passes: no dropout, no gradients, and no cache from `enable`. Each module gets its mode back."""
    token = is_evaluating.set(True)
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        with torch.no_grad():
            yield
    finally:
        is_evaluating.reset(token)
        for module, training in modes:
            module.training = training


def decoder_of(model: Any) -> Any:
    """The part of a model that reads text. transformers takes anything that is called `decoder` for it."""
    decoder = model.get_decoder() if hasattr(model, "get_decoder") else model
    return decoder if hasattr(decoder, "config") else model


def input_device(model: Any) -> torch.device:
    """Where ids go. An offloaded embedding is on no device, and fetches them itself."""
    return torch.device("cpu") if model.device.type == "meta" else model.device


def named_device(device: Any) -> torch.device:
    """A device that exists here, with its index, so that it compares equal to a tensor's."""
    with contextlib.suppress(RuntimeError, AssertionError, ImportError):
        if isinstance(device, str | int | torch.device) and not (probe := torch.empty(0, device=device)).is_meta:
            return probe.device
    raise OscarError(f"There is no device {device!r} here. Use cpu, or a GPU such as cuda:0.")


def cache_argument(model: Any, cache: Any) -> dict[str, Any]:
    """The keyword that passes a cache. Newer transformers warn about the old name, and older ones ignore the new."""
    renamed = "cache" in inspect.signature(model.forward).parameters
    return {"cache" if renamed else "past_key_values": cache}


@contextlib.contextmanager
def _loading(name: str, part: str) -> Iterator[None]:
    if Path(name).is_file() or (Path(name).is_dir() and not Path(name, "config.json").is_file()):
        raise OscarError(f"{name} is not a model's folder. Give the folder that holds config.json, or a Hub id.")
    try:
        with explained(name):
            yield
    except OscarError:
        raise
    except Exception as error:  # each file format's parser has its own type, and all mean unusable files
        if "trust_remote_code" in str(error):
            raise OscarError(
                f"{name} needs its own Python code, which oscar-kv never runs. Use a model that transformers supports."
            ) from error
        cause = " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
        raise OscarError(f"Cannot load the {part} of {name}: {cause}. Check the model's files.") from error


def _require_known_format(name: str, config: Any) -> None:
    """Refuse an unknown quantization. transformers only warns, and then takes the codes for the weights."""
    from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

    method = (quantization_of(config) or {}).get("quant_method")
    if method and not any(known.startswith(method) for known in AUTO_QUANTIZER_MAPPING):
        raise _unreadable(name, repr(method))


def _unreadable(name: str, kind: str) -> OscarError:
    return OscarError(
        f"transformers cannot read the {kind} weights of {name}. Use the unquantized model, whose profile serves this "
        "one too, or let `oscar-kv serve` calibrate it in SGLang."
    )


def _has_bfloat16_instructions() -> bool:
    """Whether the CPU has them and oneDNN, which does the matrix products, may use them."""
    present = getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()
    return bool(present and torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _is_faster_in_float32(model: Any) -> bool:
    if getattr(model, "is_quantized", False) or any(weight.device.type != "cpu" for weight in model.parameters()):
        return False
    return not (model.dtype == torch.float32 or (model.dtype == torch.bfloat16 and _has_bfloat16_instructions()))


def _available_memory() -> int:
    available = psutil.virtual_memory().available
    for path in _MEMORY_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # no such file, or no limit in it
            available = min(available, int(Path(path).read_text()))
    return available
