"""vLLM's own transfer from a prefill to a decode server. Both windows travel, so only the last token is computed again.

The prefill server seals its reply. A decode server reads the blocks only if it would have computed the same bytes.
Otherwise it computes the prompt itself, as the blocks would go into its prefix cache under the wrong name.
"""

import hashlib
import json
import logging
from typing import Any

import numpy as np

from oscar_kv.engines.vllm import upstream
from oscar_kv.engines.vllm.managers import WindowManager
from oscar_kv.engines.vllm.upstream import Request

log = logging.getLogger("vllm.oscar_kv")
_SEAL = "oscar_kv_seal"  # in kv_transfer_params, which a router passes on whole
_Base = upstream.resolve("distributed.kv_transfer.kv_connector.v1.nixl:NixlPullConnector")  # which imports NIXL


@upstream.overrides(_Base, own=("_windows", "_seal"))
class NixlPullConnector(_Base):  # type: ignore[misc, valid-type]
    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: upstream.VllmConfig) -> None:
        return None

    def _windows(self) -> tuple[int, WindowManager.Params]:
        groups = enumerate(self._kv_cache_config.kv_cache_groups)
        return next((at, group.manager_config.params) for at, group in groups if group.manager_cls is WindowManager)

    def _seal(self, request: Request, tokens: int) -> str | None:
        """A digest of all that decides the blocks of a request's first `tokens`. Embeddings get none."""
        if request.prompt_embeds is not None:
            return None
        adapter = request.lora_request and (request.lora_request.lora_name, request.lora_request.lora_path)
        images = [feature.identifier for feature in request.mm_features if feature.mm_position.offset < tokens]
        sha = hashlib.sha256(json.dumps([self._windows()[1].namespace, request.cache_salt, adapter, images]).encode())
        sha.update(np.asarray(request.all_token_ids[:tokens], "<i4").data)
        return sha.hexdigest()

    def request_finished_all_groups(self, request: Request, block_ids: tuple[list[int], ...]) -> tuple[bool, Any]:
        """vLLM has cut each group's blocks to the prompt's length, which the windows' do not follow."""
        blocks, group = list(block_ids), self._windows()[0]
        blocks[group] = self._kv_cache_manager.get_block_ids(request.request_id)[group]
        is_held, reply = super().request_finished_all_groups(request, tuple(blocks))
        return is_held, reply and reply | {_SEAL: self._seal(request, reply["remote_num_tokens"])}

    def on_new_request(self, request: Request) -> None:
        super().on_new_request(request)
        params = request.kv_transfer_params or {}
        tokens, seal = params.get("remote_num_tokens"), params.pop(_SEAL, None)
        if isinstance(tokens, int) and seal is not None and seal == self._seal(request, tokens):
            params[_SEAL] = tokens  # which may be loaded

    def get_num_new_matched_tokens(self, request: Request, num_computed_tokens: int) -> tuple[int | None, bool]:
        found, is_async = super().get_num_new_matched_tokens(request, num_computed_tokens)
        if found and request.kv_transfer_params.get(_SEAL) != num_computed_tokens + found:
            log.warning(
                "oscar-kv: computing request %s here, as its prefill server has other weights, another profile or "
                "other flags, or got another prompt or salt, or generated more than one token.",
                request.request_id,
            )
            return 0, False
        return found, is_async


NixlConnector = NixlPullConnector  # vLLM looks for either name
