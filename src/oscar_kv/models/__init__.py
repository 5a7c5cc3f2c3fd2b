"""Loading Hugging Face models, and which of their layers the cache packs."""

import contextlib
import errno
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import torch
from huggingface_hub import errors as hub

from oscar_kv.errors import OscarError
from oscar_kv.models.widening import can_widen_at_use, widen_at_use

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}
_SHAPES = {"head_dim", "num_attention_heads", "num_key_value_heads"}
_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")  # of a container
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "cannot allocate memory", "not enough memory")


def load_config(name: str) -> Any:
    from transformers import AutoConfig

    with _loading(name, "config"):
        return AutoConfig.from_pretrained(name, trust_remote_code=False)


def load_tokenizer(name: str) -> Any:
    from transformers import AutoTokenizer

    with _loading(name, "tokenizer"):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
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
) -> tuple[Any, Any]:
    """A causal language model and its tokenizer, spread over the devices at hand unless `device` names one.

    Without `dtype` it is the checkpoint's, or float32 on a CPU that would only emulate that. There the weights
    stay in 16 bits if float32 ones would not leave room to work and `reserve` bytes more.
    `download_dir` takes the place of the Hub's cache for the weights alone, as in SGLang.
    """
    from transformers import AutoModelForCausalLM, GenerationConfig

    if isinstance(dtype, str):
        if dtype != "auto" and dtype not in DTYPES:
            raise OscarError(f"There is no dtype {dtype!r}. Use one of: {', '.join(DTYPES)}.")
        dtype = DTYPES.get(dtype)
    placement = _placement(device)
    attention_layers(config := load_config(name))  # refuse before downloading the weights
    tokenizer = load_tokenizer(name)
    options = {"device_map": placement}
    if download_dir:  # it may hold nothing but the weights
        options |= {"cache_dir": download_dir, "config": config, "generation_config": GenerationConfig()}
    with _loading(name, "weights"):
        model, report = AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype or "auto", trust_remote_code=False, output_loading_info=True, **options
        )
        if missing := report["missing_keys"]:  # transformers fills them with random numbers
            raise OscarError(f"{name} lacks {len(missing)} of its weights, such as {min(missing)}. Fetch it again.")
        if dtype is None and _is_faster_in_float32(model):  # the config keeps the checkpoint's dtype
            if 3 * model.get_memory_footprint() + reserve < _available_memory():
                model.float()
            elif can_widen_at_use(model):
                widen_at_use(model)
    return model.eval(), tokenizer


def is_widened(model: Any) -> bool:
    """Whether a 16-bit model computes in float32 only because the CPU is faster that way."""
    return bool(model.dtype == torch.float32 and model.config.dtype in (torch.bfloat16, torch.float16))


def attention_layers(config: Any) -> list[int]:
    """The layers whose cache grows with the context. Sliding and linear layers are not among them."""
    from transformers.cache_utils import DynamicCache, DynamicLayer

    text, name = config.get_text_config(decoder=True), config.name_or_path or f"This {config.model_type} model"
    instead = "Use a decoder-only model with multi-head or grouped-query attention."
    if getattr(config, "is_encoder_decoder", False):
        raise OscarError(f"{name} is an encoder-decoder model, which is not supported. {instead}")
    if getattr(text, "kv_lora_rank", None):
        raise OscarError(f"{name} uses multi-head latent attention (MLA), which is not supported. {instead}")
    if getattr(text, "num_kv_shared_layers", None) or "reuse" in (getattr(text, "kv_sharing_modes", None) or ()):
        raise OscarError(f"{name} shares keys and values between layers, which is not supported. {instead}")
    if _SHAPES & set(getattr(text, "per_layer_attributes", None) or ()):
        raise OscarError(f"{name} has layers with different attention shapes, which is not supported. {instead}")
    if not getattr(text, "num_attention_heads", None):
        raise OscarError(f"{name} has no attention layers, so it has no KV cache. {instead}")
    window, limit = getattr(text, "sliding_window", None), getattr(text, "max_position_embeddings", None)
    if window and limit and window >= limit and not getattr(text, "layer_types", None):
        return list(range(text.num_hidden_layers))  # as in Phi-4-mini, whose window never slides
    layers = [index for index, layer in enumerate(DynamicCache(config=config).layers) if type(layer) is DynamicLayer]
    if not layers:
        raise OscarError(f"{name} has no plain full-attention layer, so there is nothing to pack. Use its stock cache.")
    return layers


def cache_argument(model: Any, cache: Any) -> dict[str, Any]:
    """The keyword that passes a cache. Newer transformers warn about the old name, and older ones ignore the new."""
    renamed = "cache" in inspect.signature(model.forward).parameters
    return {"cache" if renamed else "past_key_values": cache}


@contextlib.contextmanager
def explained(name: str) -> Iterator[None]:
    """Turn the failures that users meet while fetching or running `name` into one-line errors."""
    try:
        yield
    except OscarError:
        raise
    except Exception as error:
        if message := _explain(name, list(_causes(error))):
            raise OscarError(message) from error
        raise


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _explain(name: str, causes: list[BaseException]) -> str | None:
    def among(*kinds: type[BaseException]) -> bool:
        return any(isinstance(cause, kinds) for cause in causes)

    reports = [str(cause).lower() for cause in causes if isinstance(cause, RuntimeError | OSError)]
    if among(MemoryError, torch.OutOfMemoryError) or any(sign in text for sign in _OUT_OF_MEMORY for text in reports):
        return f"Out of memory with {name}. Free some memory, or use a smaller model, batch or context."
    if any(isinstance(cause, OSError) and cause.errno == errno.ENOSPC for cause in causes):
        return f"The disk filled up while working with {name}. Free some space, or point HF_HOME at a larger disk."
    if among(hub.GatedRepoError):
        return f"{name} is gated. Ask for access at https://huggingface.co/{name}, then run `hf auth login`."
    if among(hub.RepositoryNotFoundError, hub.HFValidationError):
        return (
            f"{name} is neither a folder nor a repository on the Hugging Face Hub. "
            "Check the spelling; if it is private, run `hf auth login`."
        )
    # By name, since the Hub's client changes its HTTP library between releases.
    dropped = any(kind.__name__ == "TransportError" for cause in causes for kind in type(cause).__mro__)
    if dropped or among(hub.LocalEntryNotFoundError, hub.OfflineModeIsEnabled):
        return (
            f"Cannot reach the Hugging Face Hub, and {name} is not downloaded. "
            "Check the network and HF_HUB_OFFLINE, or give a local folder."
        )
    return None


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


def _placement(device: str | None) -> Any:
    if device in (None, "auto"):
        return "auto"
    try:
        probe = torch.zeros(1, device=device)
        probe.item()
        return probe.device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise OscarError(f"There is no device {device!r} here. Use auto, cpu, or a GPU such as cuda:0.") from error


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
