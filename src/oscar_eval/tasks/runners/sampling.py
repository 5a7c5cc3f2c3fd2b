"""Sampling in which each row brings its own random number, so that no row depends on its batch."""

import torch
from torch import Tensor

from oscar_eval.tasks.runners.base import Sampling
from oscar_kv.engines.transformers.answer import usable_temperature


def sample(logits: Tensor, uniforms: list[float], sampling: Sampling) -> Tensor:
    """One token a row of `logits` [rows, vocabulary]. As in SGLang, top-p counts probabilities from before top-k."""
    if not (temperature := usable_temperature(sampling.temperature)):
        return logits.argmax(-1)
    logits = logits.float()
    probabilities = ((logits - logits.amax(-1, keepdim=True)) / temperature).softmax(-1)
    best, tokens = probabilities.topk(min(sampling.top_k or logits.shape[-1], logits.shape[-1]))
    running = (best * (best.cumsum(-1) - best <= sampling.top_p)).cumsum(-1)
    drawn = torch.tensor(uniforms, device=logits.device)[:, None] * running[:, -1:]
    return tokens.gather(-1, (running < drawn).sum(-1, keepdim=True))[:, 0]
