"""The store on a CPU: the same layout and results as `Store`, from kernels that read the codes directly."""

from ctypes import addressof

import torch
from torch import Tensor

from oscar_kv.attention.batch import BlockTable, PrefillBatch, Scoring
from oscar_kv.attention.cpu import compiler, tables
from oscar_kv.attention.cpu.arguments import FORMATS, PARTIAL, Step
from oscar_kv.attention.spec import KERNEL_ROUNDINGS, PAGE, LayerSpec
from oscar_kv.attention.store import Store

SHORT = 128  # the longest query_len for the kernels; longer ones use PyTorch's attention


class CpuStore(Store):
    path = "cpu"

    def __init__(self, spec: LayerSpec, pool: Tensor, window_buffer: Tensor) -> None:
        super().__init__(spec, pool, window_buffer)
        compiler.loaded()

    @staticmethod
    def serves(spec: LayerSpec) -> bool:
        return spec.dtype in FORMATS and all(side.rounding in KERNEL_ROUNDINGS for side in spec.sides)

    def write(self, keys: Tensor, values: Tensor, batch: PrefillBatch) -> None:
        self._write(keys, values, batch, "encode", "finish")

    def prefill(self, queries: Tensor, keys: Tensor, values: Tensor, batch: PrefillBatch, scoring: Scoring) -> Tensor:
        # MLA has so many query heads that even one token is a large matrix product, where PyTorch is faster.
        short = [seq.query_len <= SHORT and not self.is_mla(queries) for seq in batch.ranges]
        if short and all(short):
            return self._attend(queries, keys, values, batch, scoring)
        if not any(short):
            return super().prefill(queries, keys, values, batch, scoring)
        self._write(keys, values, batch, "encode")  # any request may read the pages that another writes
        alone = [(PrefillBatch(batch.table, (seq,)), where) for seq, where in batch.pieces()]
        return torch.cat([self.prefill(queries[at], keys[at], values[at], own, scoring) for own, at in alone])

    def _write(self, keys: Tensor, values: Tensor, batch: PrefillBatch, *kernels: str) -> None:
        plan, held = tables.plan(batch.ranges, self.windows, 0), list[Tensor]()
        step = self._step(keys, values, batch.table, plan, held)
        for name in kernels:
            _run(name, step, step.write_tasks)

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor, batch: PrefillBatch, scoring: Scoring) -> Tensor:
        heads, gqa_group = self.kv_heads, max(queries.shape[1] // self.kv_heads, 1)
        plan, held = tables.plan(batch.ranges, self.windows, gqa_group), list[Tensor]()
        step = self._step(keys, values, batch.table, plan, held)
        step.queries = _tokens(queries, (plan.tokens, heads * gqa_group, self.codec.key.head_dim), held)
        step.gqa_group, step.scale, step.softcap = gqa_group, scoring.scale, scoring.softcap or 0.0
        if scoring.sink_logits is not None:
            held.append(scoring.sink_logits.to("cpu", torch.float32).expand(heads * gqa_group).contiguous())
            step.sink_logits = held[-1].data_ptr()
        partials = self.pool.new_empty(len(plan.splits) * heads * PARTIAL, dtype=torch.float32)
        output = partials.new_empty(plan.tokens, heads * gqa_group, self.codec.value.head_dim)
        step.blocks, step.splits = addressof(plan.blocks), addressof(plan.splits)
        step.partials, step.output = partials.data_ptr(), output.data_ptr()
        _run("encode", step, step.write_tasks)
        _run("attend", step, len(plan.splits) * heads)
        _run("finish", step, step.write_tasks + len(plan.blocks) * heads)
        return output.to(queries.dtype)

    def _step(self, keys: Tensor, values: Tensor, table: BlockTable, plan: tables.Plan, held: list[Tensor]) -> Step:
        """Build and check the arguments of a write, which the kernels trust. `held` keeps converted tensors alive."""
        spec, pool, window_buffer, slots = self.spec, self.pool, self.window_buffer, table.first_slots.int()
        windows, entries = self.windows, table.window_pages if self.windows.page_size else window_buffer
        if entries is None or (windows.page_size and entries.shape[1:] != (windows.pages,)):
            raise ValueError(f"These windows need a table of {windows.pages} pages for each request")
        entries = entries.int().contiguous() if windows.page_size else entries
        if not (pool.is_cpu and window_buffer.is_cpu and slots.is_cpu and entries.is_cpu):
            raise ValueError("The buffers and the block table must be on the CPU")
        pages, requests = len(pool), min(len(entries), len(slots))
        if plan.requests > requests or plan.length > (slots.shape[1] * table.page_size if pages else 0):
            raise IndexError(
                f"The store or its block table lacks room for {plan.requests} requests of {plan.length} tokens"
            )
        held += slots, entries
        new, kept, dtype = [], [], torch.float32 if windows.bits == 8 else spec.dtype
        for tensor, side in zip((keys, values), spec.sides, strict=True):
            shape = plan.tokens, self.kv_heads, side.head_dim
            new.append(_tokens(tensor, shape, held))
            kept.append(new[-1] if tensor.dtype == dtype else _tokens(tensor.to(dtype), shape, held))
        return Step(
            *(addressof(tables.sides_of(spec)), self.kv_heads, windows.sink, windows.ring),
            *(pool.data_ptr(), pool.stride(0), pages * PAGE),
            *(window_buffer.data_ptr(), window_buffer.stride(0), len(window_buffer), windows.bits),
            windows.sink_pages * windows.page_size if windows.page_size else windows.sink,
            *(windows.page_size or 0, windows.pages, entries.data_ptr()),
            *(slots.data_ptr(), 4 * slots.stride(0), 4 * slots.stride(1), table.page_size),
            *(tuple(new), tuple(kept), addressof(plan.writes), len(plan.writes) * self.kv_heads * 2),
        )


def _tokens(tensor: Tensor, shape: tuple[int, int, int], held: list[Tensor]) -> tuple[int, int, int, int]:
    """Check a tensor [tokens, heads, D], and return the fields of its `Tokens`."""
    if tensor.shape != shape or not tensor.is_cpu:
        raise ValueError(f"Expected {list(shape)} on the CPU, got {list(tensor.shape)} on {tensor.device}")
    if tensor.dtype not in FORMATS:
        tensor = tensor.float()
    if tensor.stride(2) != 1:
        tensor = tensor.contiguous()
    held.append(tensor)
    strides, size = tensor.stride(), tensor.itemsize
    return tensor.data_ptr(), strides[0] * size, strides[1] * size, FORMATS[tensor.dtype]


def _run(name: str, step: Step, tasks: int) -> None:
    compiler.loaded().run(name, step, tasks)
    if step.out_of_range[0]:
        raise IndexError("The block table or the windows' table points outside the pool")
