"""One layer's paged KV store and its attention, shared by every engine. A query reads a request in three parts:

    |  sink: the first tokens  |  history: quantized ("packed"), paged  |  recent window: a ring buffer  |

The sink and the ring are the exact windows, of 8 or 16 bits, indexed by request slot. Every token is also quantized
into the pool as it arrives, so nothing moves when it leaves the ring. A slot alone is a token's index in the pool, as
in a slot mapping.
"""

from torch import Tensor

from oscar_kv.attention.batch import Batch, BlockTable, DecodeBatch, PrefillBatch, QueryRange, Scoring, Windows
from oscar_kv.attention.spec import PAGE, LayerSpec
from oscar_kv.attention.store import MAX_DECODE_LEN, Store
from oscar_kv.errors import OscarError

__all__ = ["MAX_DECODE_LEN", "PAGE", "PATHS", "Batch", "BlockTable", "DecodeBatch", "LayerSpec", "PrefillBatch"]
__all__ += ["QueryRange", "Scoring", "Store", "Windows", "open_store", "require_path"]

PATHS = ("auto", "fused", "torch")


def require_path(path: str) -> None:
    if path not in PATHS:
        raise OscarError(f"There is no attention path {path!r}. Use one of: {', '.join(PATHS)}.")


def open_store(spec: LayerSpec, pool: Tensor, window_buffer: Tensor, path: str = "auto") -> Store:
    """Open a store on the caller's buffers: uint8 [pages, spec.page_bytes] and [request slots, spec.window_bytes].

    Its `path` says what "auto" chose: "fused" on an NVIDIA GPU, "cpu" where the CPU kernels have the quantizer, and
    else "torch". A GPU that the kernels cannot serve is an error.
    """
    require_path(path)
    if path == "fused" or (path == "auto" and pool.device.type == "cuda"):
        from oscar_kv.attention.cuda.store import CudaStore

        return CudaStore(spec, pool, window_buffer)
    if path == "auto" and pool.is_cpu:
        from oscar_kv.attention.cpu.store import CpuStore

        if CpuStore.serves(spec):
            return CpuStore(spec, pool, window_buffer)
    return Store(spec, pool, window_buffer)
