"""PyTorch in place of operators that only vLLM's CPU build has. None of them touches the 2-bit cache."""

import torch
from torch import Tensor
from torch.nn import functional
from vllm.forward_context import get_forward_context
from vllm.utils.torch_utils import LayerNameType, _resolve_layer_name
from vllm.v1.worker import workspace


def install(monkeypatch):
    experts, recurrent = "vllm.model_executor.layers.fused_moe.experts.cpu_moe", "vllm.model_executor.layers.mamba.ops"
    monkeypatch.setattr(f"{experts}.cpu_prepack_moe_weight", lambda weight, _: weight)
    monkeypatch.setattr(f"{experts}.cpu_fused_moe", _experts)
    monkeypatch.setattr("vllm._custom_ops.topk_softmax", _route)
    monkeypatch.setattr(f"{recurrent}.cpu.causal_conv1d.causal_conv1d_update_cpu", _convolve_one_token)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    monkeypatch.setattr(f"{recurrent}.cpu.gdn_attention.cpu_gdn_attention_core", _gated_delta_rule)
    monkeypatch.setattr("vllm._custom_ops.rms_norm", _norm)
    monkeypatch.setattr("vllm._custom_ops.rotary_embedding", _rotate)
    communicator = "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"
    monkeypatch.setattr(f"{communicator}.all_gatherv", _gather_uneven)
    monkeypatch.setattr(f"{communicator}.reduce_scatterv", _scatter_uneven)


def install_for_kimi_linear(monkeypatch):
    """Apart, as its modules are slow to import. vLLM's own code still moves the states."""
    kernels = "vllm.models.kimi_k3.nvidia.ops.third_party.kda"
    monkeypatch.setattr("vllm.models.kimi_k3.nvidia.model.maybe_init_gemm_rs_ar", lambda *_: False)
    monkeypatch.setattr(f"{kernels}.chunk_kda_with_fused_gate", _kda_prefill)
    monkeypatch.setattr(f"{kernels}.fused_recurrent_kda_packed_decode", _kda_decode)
    monkeypatch.setattr(
        workspace, "_manager", workspace.WorkspaceManager(torch.device("cpu"))
    )  # a GPU's worker has one


def _gather_uneven(group, inputs, dim=0, sizes=None):
    if isinstance(inputs, list):
        return [_gather_uneven(group, one, dim) for one in inputs]
    parts = [None] * group.world_size
    torch.distributed.all_gather_object(parts, inputs, group=group.cpu_group)
    return torch.cat(parts, dim)


def _scatter_uneven(group, inputs, dim=-1, sizes=None):
    total = _gather_uneven(group, inputs[None]).sum(0)
    return total.split(sizes or total.shape[dim] // group.world_size, dim)[group.rank_in_group]


def _norm(output, inputs, weight, epsilon):
    """`weight` is [size], or [layers, size] for inputs that begin with the layer."""
    weight = weight.view(*weight.shape[:-1], *[1] * (inputs.ndim - weight.ndim), -1)
    output.copy_(functional.rms_norm(inputs, inputs.shape[-1:], eps=epsilon) * weight)


def _rotate(positions, query, key, size, angles, is_neox):
    assert key is None and is_neox
    heads, (cos, sin) = query.view(len(positions), -1, size), angles[positions, None].chunk(2, -1)
    first, second = heads.chunk(2, -1)
    heads.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], -1))


def _route(weights, chosen, _, logits, renormalize, bias, **__):
    """LongCat's router."""
    assert not renormalize
    scores = logits.softmax(1)
    weights.copy_(scores.gather(1, chosen.copy_((scores + bias).topk(chosen.shape[1]).indices).long()))


def _experts(output, hidden, up, down, up_bias, down_bias, weights, chosen, activation, *_):
    inner = torch.einsum("th,tkih->tki", hidden, up[chosen]) + (0 if up_bias is None else up_bias[chosen])
    if activation == "swigluoai":
        gate, linear = inner[..., ::2].clamp(max=7), inner[..., 1::2].clamp(-7, 7)
        inner = gate * torch.sigmoid(1.702 * gate) * (linear + 1)
    else:
        gate, linear = inner.chunk(2, -1)
        inner = functional.silu(gate) * linear
    each = torch.einsum("tki,tkhi->tkh", inner, down[chosen]) + (0 if down_bias is None else down_bias[chosen])
    output.copy_((each * weights[..., None]).sum(1))


def _convolve_one_token(inputs, states, weight, bias, activation, conv_state_indices, *_, **__):
    window = torch.cat([states[conv_state_indices], inputs[..., None]], -1)
    states[conv_state_indices] = window[..., 1:]
    result = (window * weight).sum(-1) + (0 if bias is None else bias)
    return functional.silu(result) if activation else result


def _gated_delta_rule(inputs: Tensor, betas: Tensor, gates: Tensor, core_attn_out: Tensor, name: LayerNameType) -> None:
    """Token by token, on the states where vLLM's own metadata say that they are."""
    layer = get_forward_context().no_compile_layers[_resolve_layer_name(name)]
    step, (tails, states) = get_forward_context().attn_metadata[layer.prefix], layer.kv_cache
    weight, everything = layer.conv1d.weight[:, 0].T, torch.arange(len(inputs))
    kept = len(weight) - 1

    def run(tokens, tail, state):
        """The convolution's inputs, and the state after each token."""
        padded, after = torch.cat([tail, inputs[tokens]]), []
        for at, token in enumerate(tokens):
            mixed = functional.silu((padded[at : at + kept + 1] * weight).sum(0))
            query, key, value = mixed.view(3, layer.num_v_heads, -1)
            query, key = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (query, key))
            decay = (-layer.A_log.exp() * functional.softplus(gates[token] + layer.dt_bias)).exp()
            state = state * decay[:, None, None]
            change = (value - (state @ key[..., None])[..., 0]) * betas[token].sigmoid()[:, None]
            after.append(state := state + change[..., None] * key[:, None])
            core_attn_out[token] = (state @ query[..., None])[..., 0] * layer.head_k_dim**-0.5
        return padded, after

    def sequences(count, offsets, tokens):
        tokens = everything if tokens is None or step.spec_sequence_masks is None else tokens
        return enumerate(tokens[offsets[at] : offsets[at + 1]] for at in range(count))

    plain = step.num_prefills + step.num_decodes
    for at, tokens in sequences(plain, step.non_spec_query_start_loc, step.non_spec_token_indx):
        block = step.non_spec_state_indices_tensor[at]
        if step.has_initial_state is not None and not step.has_initial_state[at]:
            tails[block] = states[block] = 0
        padded, after = run(tokens, tails[block, :kept], states[block])
        tails[block, :kept], states[block] = padded[-kept:], after[-1]
    for at, tokens in sequences(step.num_spec_decodes, step.spec_query_start_loc, step.spec_token_indx):
        blocks, last = step.spec_state_indices_tensor[at], step.num_accepted_tokens[at] - 1
        padded, after = run(tokens, tails[blocks[0], last : last + kept], states[blocks[last]])
        tails[blocks[0], : len(padded) - 1], states[blocks[: len(after)]] = padded[1:], torch.stack(after)


def _kda_step(state, query, key, value, gate, beta, rates, bias):
    """Kimi's delta rule for one token. It updates `state` [heads, D, D] in place."""
    query, key = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (query, key))
    state *= (-rates.view(-1, 1).exp() * functional.softplus(gate + bias.view_as(gate))).exp()[:, None]
    state += ((value - (state @ key[..., None])[..., 0]) * beta.sigmoid()[:, None])[..., None] * key[:, None]
    return (state @ query[..., None])[..., 0] * key.shape[1] ** -0.5


def _kda_prefill(q, k, v, raw_g, raw_beta, g_bias, initial_state, cu_seqlens, checkpoint_offsets, **more):
    output, states = torch.zeros_like(v), initial_state.clone()
    for at, state in enumerate(states):
        for count, token in enumerate(range(cu_seqlens[at], cu_seqlens[at + 1]), 1):
            output[0, token] = _kda_step(
                state, *(x[0, token] for x in (q, k, v, raw_g, raw_beta)), more["A_log"], g_bias
            )
            if checkpoint_offsets is not None and count == checkpoint_offsets[at]:
                more["checkpoint_state"][at] = state
    return output, states


def _kda_decode(mixed_qkv, raw_g, raw_beta, dt_bias, initial_state, state_indices, **more):
    tokens = zip(state_indices, mixed_qkv.unflatten(1, (3, *raw_g.shape[2:])), raw_g[0], raw_beta[0], strict=False)
    outputs = [_kda_step(initial_state[int(at)], *qkv, *rest, more["A_log"], dt_bias) for at, qkv, *rest in tokens]
    return torch.stack(outputs)[None], initial_state
