"""One-line errors for what goes wrong while a model is fetched or run."""

import contextlib
import errno
from collections.abc import Iterator

import torch
from huggingface_hub import errors as hub

from oscar_kv.errors import OscarError

_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "cannot allocate memory", "not enough memory")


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
    if among(hub.RevisionNotFoundError):
        return f"{name} has no such revision. Give one of its branches, tags or commits."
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
    if isinstance(causes[0], ImportError):  # as for quantized weights; transformers' own words name the package
        return f"{name} needs a package that is missing or too old. {' '.join(str(causes[0]).split())[:300]}"
    return None
