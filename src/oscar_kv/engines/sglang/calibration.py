"""SGLang's loaded model, as `serving.calibration` runs it."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from oscar_kv.calibration.capture import output_projection
from oscar_kv.calibration.stretch import Stretch
from oscar_kv.engines.sglang.dummy_run import AttentionCall, DummyRun, blocks_of
from oscar_kv.engines.sglang.latent import Unabsorbed, is_latent
from oscar_kv.engines.sglang.upstream import ForwardMode, LogitsProcessor, context, forward_batch_info
from oscar_kv.serving.calibration import Heads
from oscar_kv.serving.weights import without_lora


class Engine:
    def __init__(self, dummy_run: DummyRun, model: Any, config: Any) -> None:
        self._dummy_run, self._model, self._blocks = dummy_run, model, blocks_of(model)
        self._latent = {index: block for index, (block, _) in self._blocks.items() if is_latent(block)}
        self._unabsorbed = Unabsorbed(config, self.project)

    def run(
        self, ids: list[int], offset: int, stretch: Stretch | None, watch: Callable[[int, Heads], None], logits: bool
    ) -> Tensor | None:
        def show(call: AttentionCall) -> None:
            output = call.output.view(*call.queries.shape[:2], -1)
            heads = Heads(call.queries, call.keys, call.values, output, call.scoring)
            if call.index in self._latent:
                heads = self._unabsorbed.heads(self._latent[call.index], heads)
            if stretch and (layer := call.layer.graph_layer_id) in stretch.ropes:
                size = heads.keys.shape[2]  # with MLA the queries stay absorbed, and only their rotary part is new
                queries = torch.cat([call.queries[..., :-size], heads.queries[..., -size:]], 2)
                q, k, v = (own.transpose(0, 1) for own in (queries, heads.keys, heads.values))
                output.copy_(stretch.attend(layer, q, k, v, call.scoring) / call.convention.value_scale)
            watch(call.layer.graph_layer_id, heads)

        found: list[Tensor] = []
        with contextlib.ExitStack() as hooks:
            for block in self._latent.values():
                self._unabsorbed.hook(block, hooks)
            for module in self._model.modules() if logits else ():
                if isinstance(module, LogitsProcessor):
                    hooks.enter_context(module.register_forward_pre_hook(_for_every_token))
                    hooks.enter_context(module.register_forward_hook(lambda *io: found.append(io[2].next_token_logits)))
            self._dummy_run.run(ids, show, offset=offset)
        return found[-1] if found else None

    def projection(self, layer: int) -> nn.Module | None:
        return output_projection(self._blocks.get(layer, (None,))[0])

    def project(self, projection: nn.Module, inputs: Tensor) -> Tensor:
        linear = without_lora(projection)
        return linear.quant_method.apply(linear, inputs, bias=None)

    def join(self, part: Tensor) -> Tensor:
        return context.get_parallel().attn_tp_group.all_gather(part, dim=0)


def _for_every_token(_: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Pass the batch off as a decode step, for which SGLang computes every token's logits."""
    return tuple(
        dataclasses.replace(each, forward_mode=ForwardMode.DECODE)
        if isinstance(each, forward_batch_info.ForwardBatch)
        else each
        for each in arguments
    )
