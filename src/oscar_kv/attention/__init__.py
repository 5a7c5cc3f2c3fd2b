"""One layer's paged store and its operations, shared by every engine."""

from torch import Tensor

from oscar_kv.attention.batch import MAX_DRAFTS, Batch, DecodeBatch, PageTable, PrefillBatch, Scoring, Span, Windows
from oscar_kv.attention.spec import PAGE, LayerSpec
from oscar_kv.attention.store import Store
from oscar_kv.errors import OscarError

__all__ = ["MAX_DRAFTS", "PAGE", "PATHS", "Batch", "DecodeBatch", "LayerSpec", "PageTable", "PrefillBatch", "Scoring"]
__all__ += ["Span", "Store", "Windows", "open_store", "require_path"]

PATHS = ("auto", "fused", "torch")


def require_path(path: str) -> None:
    if path not in PATHS:
        raise OscarError(f"There is no attention path {path!r}. Use one of: {', '.join(PATHS)}.")


def open_store(spec: LayerSpec, pool: Tensor, rows: Tensor, path: str = "auto") -> Store:
    """A store on borrowed buffers. Its `path` says what "auto" chose.

    That is "fused" on an NVIDIA GPU, or an error there; "cpu" on a CPU, but for two baselines' roundings; else "torch".
    """
    require_path(path)
    if path == "fused" or (path == "auto" and pool.device.type == "cuda"):
        from oscar_kv.attention.cuda.store import CudaStore

        return CudaStore(spec, pool, rows)
    if path == "auto" and pool.is_cpu:
        from oscar_kv.attention.cpu.store import CpuStore

        if CpuStore.serves(spec):
            return CpuStore(spec, pool, rows)
    return Store(spec, pool, rows)
