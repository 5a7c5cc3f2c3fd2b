"""MLA's long prefills, on expanded keys and values. At DeepSeek's sizes that takes a third of the arithmetic.

A server has absorbed the queries already, and applies each head's value matrix to the output. So a head's query lies
in the row space of its key matrix, and only the output's part in that of its value matrix counts. Orthonormal bases of
the two spaces therefore stand in for the matrices, and the server's own code stays as it is.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from oscar_kv.attention import BlockTable, PrefillBatch, QueryRange, Scoring, Store
from oscar_kv.attention.partial import Partial, attend
from oscar_kv.models.latent import Expansion

# Both are measured on an H200, against the absorbed kernel.
_BLOCK_FLOPS = 6e11  # what that does while the host launches the operators for one block of keys
_SLOWER = 1.4  # the time that FlashAttention 2 takes for the same arithmetic
_FLASH_SIZE = 256  # FlashAttention's largest head size


class Expanded:
    def __init__(self, expansion: Expansion, dtype: torch.dtype) -> None:
        """`expansion` has one rank's heads, at any scale. The bases take as much memory again."""
        self._bases = Expansion(_basis(expansion.keys).to(dtype), _basis(expansion.values).to(dtype))

    def pays(self, store: Store, batch: PrefillBatch) -> bool:
        """Whether this step is cheaper expanded than absorbed."""
        if (found := batch.plans.get(Expanded)) is None:
            (heads, keys, rank), values = self._bases.keys.shape, self._bases.values.shape[1]
            size = max(keys + (rotary := store.codec.key.head_dim), values)
            pairs = sum(seq.query_len * (seq.start + seq.query_len / 2) for seq in batch.ranges)
            tokens = sum(seq.start + 2 * seq.query_len for seq in batch.ranges)  # to expand, or to take to a basis
            blocks = sum(2 + seq.start / self._block(batch) for seq, _ in batch.pieces())
            absorbed = 2 * heads * pairs * (2 * rank + rotary)
            expanded = 2 * heads * (pairs * 2 * size + tokens * rank * (keys + values))
            cost = max(_SLOWER * expanded, _BLOCK_FLOPS * blocks)
            found = batch.plans[Expanded] = cost < absorbed and size <= _FLASH_SIZE
        return found

    def prefill(
        self,
        store: Store,
        queries: Tensor,
        keys: Tensor,
        latent: Tensor,
        batch: PrefillBatch,
        scoring: Scoring,
        out: Tensor | None = None,
    ) -> Tensor:
        """As `Store.prefill`, but a head's output lacks the part that its value matrix would drop."""
        mixed = queries.new_empty(*queries.shape[:2], self._bases.values.shape[1])
        prefixes = store.write_and_recall(keys, latent, batch)
        for (seq, where), (_, exact) in zip(batch.pieces(), prefixes, strict=True):
            own, *new = (tensor[where].transpose(0, 1) for tensor in (queries, keys, latent))
            mixed[where] = self._attend(own, new, _earlier(store, batch.table, seq, exact, self._block(batch)), scoring)
        output = (mixed.transpose(0, 1) @ self._bases.values).transpose(0, 1)
        return output.contiguous() if out is None else out.copy_(output)

    def _block(self, batch: PrefillBatch) -> int:
        """The tokens expanded at a time: so few that all scratch stays within `budget.QUERY_COPIES`."""
        return -(-batch.offsets[-1] // (2 if self._bases.values.shape[1] <= 128 else 4))

    def _attend(self, queries: Tensor, new: list[Tensor], earlier: Iterator[list[Tensor]], scoring: Scoring) -> Tensor:
        """From absorbed queries [heads, n, size] to outputs [n, heads, D] in the values' basis."""
        bases, rank = self._bases, self._bases.keys.shape[2]
        queries = torch.cat([queries[..., :rank] @ bases.keys.mT, queries[..., rank:]], 2)
        result = _flash(queries, *bases.expand(*new), scoring, causal=True)
        result.output = result.output.float()
        for block in earlier:
            result.absorb(_flash(queries, *bases.expand(*(side.to(queries) for side in block)), scoring, causal=False))
        return result.finish(scoring)


def _basis(matrices: Tensor) -> Tensor:
    """Rows [heads, D, rank] that are orthonormal and span those of `matrices`, or are zero where these span less."""
    rows = matrices.double()
    gram = rows @ rows.mT
    diagonal = gram.diagonal(dim1=1, dim2=2)
    diagonal += 1e-12 * diagonal.amax(1, keepdim=True) + 1e-300
    return torch.linalg.solve_triangular(torch.linalg.cholesky_ex(gram).L, rows, upper=False)


def _earlier(
    store: Store, table: BlockTable, seq: QueryRange, exact: list[Tensor], block: int
) -> Iterator[list[Tensor]]:
    """Blocks of a request's earlier rotary keys and latents, [1, tokens, size]: its windows', then its history's."""
    if exact[0].shape[1]:
        yield from map(list, zip(*(side.split(block, 1) for side in exact), strict=True))
    yield from map(list, map(store.read_packed, store.history_slots(table, seq, block)))


def _flash(queries: Tensor, keys: Tensor, values: Tensor, scoring: Scoring, causal: bool) -> Partial:
    """`partial.attend`, in 16 bits on a GPU. The operator needs equal head sizes."""
    if queries.is_cpu:
        return attend(queries, keys, values, scoring, causal=causal)
    size = max(queries.shape[2], width := values.shape[2])
    padded = (
        torch.nn.functional.pad(x, (0, size - x.shape[2])) if x.shape[2] < size else x for x in (queries, keys, values)
    )
    output, lse, *_ = torch.ops.aten._scaled_dot_product_flash_attention(
        *(x[None] for x in padded), 0.0, causal, scale=scoring.scale
    )
    return Partial(output[0, ..., :width], lse[0])
