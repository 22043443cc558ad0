"""CPU stubs of the operators of flash-linear-attention 0.6.2, with their signatures and documented preconditions."""

import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import torch
from torch.nn import functional

from tests.backbones.rwkv_files import run_token_by_token


def chunk_rwkv7(
    r, w, k, v, a, b, scale=1.0, initial_state=None, output_final_state=False, *, safe_gate, chunk_size, lower_bound
):
    assert (safe_gate, chunk_size, lower_bound) == (True, 64, -0.6065306597126334)
    assert ((lower_bound <= w) & (w < 0)).all()
    assert len({tensor.dtype for tensor in (r, w, k, v, a, b)}) == 1
    assert initial_state.dtype == torch.float32
    output, state = run_token_by_token(*(tensor.float() for tensor in (r * scale, w, k, v, a, b)), initial_state)
    return output.to(r.dtype), state if output_final_state else None


def fused_mul_recurrent_rwkv7(
    r, w, k, v, kk, a, scale=1.0, initial_state=None, output_final_state=False, reverse=False, cu_seqlens=None
):
    offsets = [0, r.shape[1]] if cu_seqlens is None else cu_seqlens.tolist()
    assert (len(r), len(initial_state), offsets[-1]) == (1, len(offsets) - 1, r.shape[1])
    assert cu_seqlens is None or r.shape[1] > 1, "the operator would wait for the device"
    inputs = [tensor.float() for tensor in (r * scale, w, k, v, -kk, kk * a)]
    results = [
        run_token_by_token(*(tensor[:, start:end] for tensor in inputs), state[None])
        for start, end, state in zip(offsets, offsets[1:], initial_state, strict=False)
    ]
    outputs, states = zip(*results, strict=True)
    return torch.cat(outputs, 1).to(v.dtype), torch.cat(states) if output_final_state else None


def fused_addcmul_rwkv7(hidden_states, delta, xr, xw, xk, xv, xa, xg=None):
    return tuple(hidden_states + delta * weight for weight in (xr, xw, xk, xv, xa, xg))


def fused_k_rwkv7(k, a, ka):
    assert k.ndim == 3
    return k * (1 + (a - 1) * ka)


def gate_output_correction(o, r, k, r_k, v, g):
    assert r_k.shape == r.shape[2:]
    return (o + ((r * k * r_k).sum(-1, keepdim=True) * v).view(o.shape)) * g


def l2_norm(x, eps=1e-6):
    return (x * (x.float().square().sum(-1, keepdim=True) + eps).rsqrt()).to(x.dtype)


def group_norm(x, weight, bias, residual=None, eps=1e-5, *, num_groups=1):
    return functional.group_norm(x.flatten(0, -2), num_groups, weight, bias, eps).view(x.shape)


def sqrelu(x):
    return x.relu().square()


_MODULE_OPERATORS = {
    "fla": [],
    "fla.ops.rwkv7": [chunk_rwkv7, fused_mul_recurrent_rwkv7],
    "fla.ops.rwkv7.fused_addcmul": [fused_addcmul_rwkv7],
    "fla.ops.rwkv7.fused_k_update": [fused_k_rwkv7],
    "fla.ops.rwkv7.gate_output_correction": [gate_output_correction],
    "fla.modules.norm.l2norm": [l2_norm],
    "fla.modules.norm.layernorm": [group_norm],
    "fla.modules.activations": [sqrelu],
}


def install_fla_stub(monkeypatch, **replacements):
    """Return a set that collects the names of the operators that are called."""
    called_names = set()

    def record_calls(operator):
        def call_operator(*arguments, **options):
            called_names.add(operator.__name__)
            return replacements.get(operator.__name__, operator)(*arguments, **options)

        return call_operator

    for name, operators in _MODULE_OPERATORS.items():
        attributes = {operator.__name__: record_calls(operator) for operator in operators}
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(__spec__=ModuleSpec(name, None), **attributes))
    return called_names
