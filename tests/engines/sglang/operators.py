"""PyTorch in place of the operators of gated delta layers, which SGLang has only for GPUs."""

import itertools
import os

import torch
from torch.nn import functional

from oscar_kv.engines.sglang import support

CHUNK = 64  # SGLang's kernel gives the state before each of so many tokens, and checkpoints are taken from those


def convolve(x, weight, bias, *, conv_states, has_initial_state, cache_indices, query_start_loc, **_):
    """`x` is [channels, tokens], and a state holds the last inputs."""
    outputs = []
    for part, slot, goes_on in zip(
        x.split(query_start_loc.diff().tolist(), 1), cache_indices, has_initial_state, strict=True
    ):
        inputs = torch.cat([conv_states[slot].to(x.dtype) * goes_on, part], 1)
        conv_states[slot] = inputs[:, part.shape[1] :]
        outputs.append(functional.conv1d(inputs, weight[:, None], bias, groups=len(weight)))
    return functional.silu(torch.cat(outputs, 1))


def convolve_step(x, states, weight, bias, activation, *, conv_state_indices):
    each = {"has_initial_state": [True] * len(x), "query_start_loc": torch.arange(len(x) + 1)}
    return convolve(x.T, weight, bias, conv_states=states, cache_indices=conv_state_indices, **each).T


def gates(log_rate, a, b, bias):
    return (-log_rate.exp() * functional.softplus(a + bias))[None], b.sigmoid()[None]


def delta_rule(self, q, k, v, g, beta, *, ssm_states, cache_indices, query_start_loc, **_):
    """A state is [heads, value size, key size]. Its decay `g` is for each head, or in Kimi's for each key channel."""
    q, k = (x[0] * (x[0].square().sum(-1, True) + 1e-6).rsqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[1], 1) for x in (q * q.shape[-1] ** -0.5, k))
    output, before = torch.empty_like(v), []
    for slot, (start, end) in zip(cache_indices, itertools.pairwise(query_start_loc.tolist()), strict=True):
        state = ssm_states[slot].clone()
        for at in range(start, end):
            before += [state] * ((at - start) % CHUNK == 0)
            state = state * g[0, at].view(len(state), 1, -1).exp()
            surprise = beta[0, at, :, None, None] * (v[0, at, :, :, None] - state @ k[at, :, :, None])
            state = state + surprise * k[at, :, None]
            output[0, at] = (state @ q[at, :, :, None])[..., 0]
        ssm_states[slot] = state
    return output, None, torch.stack(before)[None]


def delta_step(self, q, k, v, a, b, *, A_log, dt_bias, **where):
    return delta_rule(self, q, k, v, *gates(A_log, a, b, dt_bias), **where)[0]


def kimi_step(self, q, k, v, a, b, *, A_log, dt_bias, track_state=None, **where):
    """`track_state` takes, for each sequence, the state before the chunk that `track_chunk_idx` names."""
    decay = -A_log.exp() * functional.softplus(a.reshape(k.shape) + dt_bias.view(k.shape[2:]))
    output, _, before = delta_rule(self, q, k, v, decay, b.sigmoid(), **where)
    if track_state is not None:
        chunks = (where["query_start_loc"].diff() + CHUNK - 1) // CHUNK
        track_state.copy_(before[0, chunks.cumsum(0) - chunks + where["track_chunk_idx"]])
    return (output, before) if where.get("return_intermediate_states") else output


def gated_norm(self, x, gate):
    gate = gate.sigmoid() if self.activation == "sigmoid" else functional.silu(gate)
    return functional.rms_norm(x, x.shape[-1:], self.weight, self.eps) * gate


def checkpoint(self, batch, conv_states, ssm_states, slots, layer_id=None):
    if (due := batch.mamba_track_mask) is not None:
        for states in (conv_states, ssm_states):
            states[self.forward_metadata.mamba_track_indices[due]] = states[slots[due]]


def install():
    from sglang.kernels.ops.attention.fla import fused_norm_gate
    from sglang.srt.arg_groups import mamba_hook
    from sglang.srt.layers.attention.linear import gdn_backend
    from sglang.srt.models import qwen2_moe, qwen3_5

    gdn_backend.causal_conv1d_fn = gdn_backend.causal_conv1d_fn_triton = convolve
    gdn_backend.causal_conv1d_update, gdn_backend.fused_gdn_gating = convolve_step, gates
    gdn_backend.GDNAttnBackend._track_mamba_state_decode = checkpoint
    kernel = gdn_backend.TritonGDNKernel
    kernel.extend, kernel.decode = delta_rule, delta_step
    kernel.supports_packed_decode = kernel.supports_track_state_snapshot = False
    if os.environ.get("TEST_MODELS") == "kimi_linear":
        from sglang.srt.layers.attention.linear import kda_backend

        kda_backend.causal_conv1d_fn, kda_backend.causal_conv1d_update = convolve, convolve_step
        kda_backend.KDAAttnBackend._track_mamba_state_decode = checkpoint
        kernel = kda_backend.TritonKDAKernel
        kernel.extend = kernel.decode = kimi_step
        kernel.supports_packed_decode = False
    qwen3_5.fused_sigmoid_mul = lambda x, gate, **_: x * gate.reshape(x.shape).sigmoid()
    qwen2_moe.fused_gate_sigmoid_mul_add = lambda x, gate, shared, out: out.add_((x @ gate)[:, None].sigmoid() * shared)
    fused_norm_gate.FusedRMSNormGated.forward = gated_norm
    torch.Tensor.pin_memory = lambda tensor: tensor
    mamba_hook._platform_supports_mamba_cache_extra_buffer = lambda: True
    support.require_gpu = lambda *_: None
