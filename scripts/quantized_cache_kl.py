"""The mean KL of transformers' own 2-bit `QuantizedCache`, on the passages that `oscar-kv check` scores.

pip install hqq; python scripts/quantized_cache_kl.py MODEL [TEXT ...]
"""

import sys
from pathlib import Path

import torch
from transformers import DynamicCache, QuantizedCache

from oscar_eval.fidelity.figures import compare, summarize
from oscar_eval.fidelity.measure import predict
from oscar_eval.fidelity.passages import read_passages
from oscar_kv.attention import Windows
from oscar_kv.models import cache_argument, load_model

RESIDUAL = 128  # its default; chunks of this size see the cache exactly as single tokens would


@torch.no_grad()
def main(name: str, *texts: str) -> None:
    model, tokenizer = load_model(name)
    passages = read_passages(list(map(Path, texts)), tokenizer, model.config, Windows(), context=None, count=None)
    rows: dict[int, list[tuple[str, torch.Tensor]]] = {0: [], 1: []}
    for passage in passages:
        reference, first = predict(model, passage, DynamicCache(config=model.config), 0), -passage.scored
        ids = passage.ids[None].to(model.device)
        for axis, found in rows.items():
            cache = QuantizedCache("hqq", model.config, 2, axis, axis, residual_length=RESIDUAL)
            model(ids[:, :first], logits_to_keep=1, **cache_argument(model, cache))
            logits = [
                model(part, **cache_argument(model, cache)).logits[0] for part in ids[:, first:].split(RESIDUAL, 1)
            ]
            found.append((passage.text, compare(reference, torch.cat(logits), ids[0, first + 1 :])))
    for axis, found in rows.items():
        figures = summarize(found)
        print(f"axis {axis}: KL {figures.kl:.3f}, same top token {figures.top_token_agreement:.1%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
