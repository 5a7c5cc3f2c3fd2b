"""What a run must know of a model's files: whether they are still the same, and whether they ask for an FP8 cache."""

import contextlib
import hashlib
import itertools
import os
import re
from collections.abc import Sequence
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import EntryNotFoundError

from oscar_eval.tasks.suites.base import digest
from oscar_kv.files import WEIGHT_SUFFIXES, user_path
from oscar_kv.models import explained, load_config
from oscar_kv.resolve import model_revision

# With the weights, these decide a reply: the config, the tokenizer and the chat template.
_SETTINGS = re.compile(r".*\.(json|jinja|model|tiktoken)|(merges|vocab)\.txt")
_LOCAL_SETTINGS = ("*config.json", "tokenizer.*", "chat_template.*", "vocab.*", "merges.txt")
_MODELOPT_FILE = "hf_quant_config.json"
_QUANTIZED_CACHE = re.compile(r'"kv_cache_(scheme|quant_algo)"\s*:\s*(\{\s*"|"[^"])')


def weights_digest(model: str, stored: str | None) -> str:
    """A hash of the model's revision. It stays `stored` through Hub commits that change no file that a run reads."""
    if stored and not user_path(model).is_dir():
        config = huggingface_hub.try_to_load_from_cache(model, "config.json")
        if isinstance(config, str):
            now = Path(config).parent
            for then in now.parent.iterdir():
                if digest([model, then.name]) == stored and (then == now or _are_alike(model, then, now)):
                    return stored
    return digest(model_revision(model))


def files_digest(model: str, server_flags: Sequence[str]) -> str:
    """Of the local files beside the weights that decide a reply: configs, the tokenizer, and a flag's template."""
    files = sorted(file for pattern in _LOCAL_SETTINGS for file in user_path(model).glob(pattern))
    flags = [part for flag in server_flags for part in flag.split("=", 1)]
    files += [Path(value) for flag, value in itertools.pairwise(flags) if flag.replace("_", "-") == "--chat-template"]
    return digest([hashlib.sha256(file.read_bytes()).hexdigest() for file in files if os.path.isfile(file)])


def _are_alike(model: str, *snapshots: Path) -> bool:
    # In the Hub's cache, files of the same content are links to one blob.
    if _agree(*({file.name: str(file.resolve()) for file in snapshot.iterdir()} for snapshot in snapshots)):
        return True
    try:  # the new commit's weights are linked only once they are loaded
        trees = [huggingface_hub.list_repo_tree(model, revision=snapshot.name) for snapshot in snapshots]
        return _agree(*({entry.path: getattr(entry, "blob_id", "") for entry in tree} for tree in trees))
    except Exception:  # the hub's releases use different HTTP clients, with no common base class
        return False


def _agree(then: dict[str, str], now: dict[str, str]) -> bool:
    """Whether two commits, given as hashes by file name, have the same weights and settings."""
    names = [name for name in then | now if name.endswith(WEIGHT_SUFFIXES) or _SETTINGS.fullmatch(name)]
    has_weights = any(name.endswith(WEIGHT_SUFFIXES) for name in names)
    return has_weights and all(then.get(name) == now.get(name) for name in names)


def asks_for_a_quantized_cache(model: str, server_flags: Sequence[str]) -> bool:
    """Whether the checkpoint asks for an FP8 KV cache, which a server would then use in place of the BF16 reference.

    The request may stand at any depth of the config, in a flag that overrides the config, or in ModelOpt's own file.
    """
    texts = [load_config(model).to_json_string(use_diff=False), *server_flags]
    folder = user_path(model)
    with explained(model), contextlib.suppress(EntryNotFoundError, FileNotFoundError):
        file = folder / _MODELOPT_FILE if folder.is_dir() else huggingface_hub.hf_hub_download(model, _MODELOPT_FILE)
        texts.append(Path(file).read_text(errors="replace"))
    return any(map(_QUANTIZED_CACHE.search, texts))
