"""NumPy stand-ins for both routes to cuDNN, so that the code around them runs on a CPU.

It refuses what cuDNN refuses, and has the habits that a caller must steer round: a window alone
sees the future, and a mask is only an additive bias.
"""

import functools

import jax
import numpy as np
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.interpreters import mlir

had_a_mask = set()
"""For the calls that have run: True, False or both."""


@functools.cache
def install():
    for primitive, function in (
        (cudnn._dot_product_attention_fwd_p, _forward),
        (cudnn._dot_product_attention_bwd_p, _backward),
    ):
        call = functools.partial(_call, primitive, function)
        mlir.register_lowering(primitive, mlir.lower_fun(call), platform="cpu")


def _call(primitive, function, *operands, **parameters):
    q, k, v, bias = operands[:4]
    _check(q, k, v, bias, **parameters)
    avals, _ = primitive.abstract_eval(*map(jax.typeof, operands), **parameters)
    results = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]

    def compute(*arrays):
        had_a_mask.add(parameters["variadic_args"][0])
        arrays = [np.asarray(x).astype(np.float32) for x in arrays]
        arrays[1:3] = [np.repeat(x, q.shape[2] // k.shape[2], axis=2) for x in arrays[1:3]]
        values = function(*arrays, dtype=q.dtype, kv_heads=k.shape[2], **parameters)
        return [x.astype(result.dtype) for x, result in zip(values, results, strict=True)]

    return jax.pure_callback(compute, results, *operands[:4], *operands[10:])


def _check(q, k, v, bias, *, scale, variadic_args, sliding_window_length, layout, **_):
    bias = bias if variadic_args[0] else None
    cudnn.check_layout(q, k, v, bias, *[None] * 6, cudnn.AttentionLayout(layout))
    assert type(scale) is float and scale > 0
    assert q.shape[3] == v.shape[3] <= 256 and q.shape[3] % 8 == 0
    assert q.shape[1] % 2 == 0 and k.shape[1] % 128 == 0  # else its dq can be NaN
    if bias is not None:
        assert bias.dtype == q.dtype
        assert bias.shape[0] in (1, q.shape[0]) and bias.shape[1] in (1, q.shape[2])
    if sliding_window_length is not None:
        assert type(sliding_window_length) is int and bias is None and q.shape[1] <= k.shape[1]


def _product(spec, a, b):
    return np.einsum(spec, a, b, optimize=True)


def _logits(q, k, bias, *, scale, mask_type, sliding_window_length, **_):
    logits = _product("bqhd,bkhd->bhqk", q, k) * scale + (bias if bias.size else 0)
    i, j = np.indices(logits.shape[2:])
    if mask_type is cudnn.MaskType.CAUSAL:
        logits[..., j > i] = -np.inf
    if sliding_window_length:
        logits[..., j <= i - sliding_window_length] = -np.inf
    return logits


def _forward(q, k, v, bias, *, dtype, **parameters):
    logits = _logits(q, k, bias, **parameters)
    peak = logits.max(-1, keepdims=True)
    weights = np.exp(logits - peak)
    total = weights.sum(-1, keepdims=True)
    out = _product("bhqk,bkhd->bqhd", weights.astype(dtype).astype(np.float32) / total, v)
    return out, (peak + np.log(total))[..., 0]


def _backward(q, k, v, bias, lse, out, d_out, *, dtype, kv_heads, **parameters):
    weights = np.exp(_logits(q, k, bias, **parameters) - lse[..., None])
    delta = _product("bqhd,bqhd->bhq", out, d_out)[..., None]
    d_scores = weights * (_product("bqhd,bkhd->bhqk", d_out, v) - delta) * parameters["scale"]
    weights, d_scores = (x.astype(dtype).astype(np.float32) for x in (weights, d_scores))
    dk, dv = _product("bhqk,bqhd->bkhd", d_scores, q), _product("bhqk,bqhd->bkhd", weights, d_out)
    dk, dv = (x.reshape(*x.shape[:2], kv_heads, -1, x.shape[3]).sum(3) for x in (dk, dv))
    return _product("bhqk,bkhd->bqhd", d_scores, k), dk, dv


def launch_packed(spec, given, shapes):
    """For `packed.launch`. Like the handler, it finds the documents through the tables alone."""
    dtype = given["q"].dtype
    parameters = {
        "dtype": dtype,
        "scale": np.uint32(spec.scale_bits).view("f4"),
        "mask_type": cudnn.MaskType.CAUSAL if spec.causal else cudnn.MaskType.NO_MASK,
        "sliding_window_length": spec.window,
    }
    table_of = {"q": 0, "k": 1, "v": 2, "out": 3, "lse": 4, "d_out": 3, "dq": 0, "dk": 1, "dv": 2}

    def compute(given):
        arrays = {n: np.array(x, "f4") for n, x in given.items() if n in table_of}
        arrays |= {name: np.full(shape, np.nan, "f4") for name, (shape, _) in shapes.items()}
        lengths, offsets = np.asarray(given["lengths"]), np.array(given["offsets"]).view("i8")
        launched = -(-int(given["count"]) // spec.slots) * spec.slots
        assert launched < len(lengths) and lengths.max() <= spec.longest
        for slot in np.flatnonzero(lengths[:launched]):
            x = {}
            for name, array in arrays.items():
                shape = (1, lengths[slot], *array.shape[2:])
                first = offsets[table_of[name], slot, 0]
                x[name] = array.reshape(-1)[first : first + np.prod(shape)].reshape(shape)
            qkv = x["q"], *(np.repeat(x[n], spec.heads // spec.kv_heads, 2) for n in "kv")
            if spec.backward:
                rest = x["lse"].swapaxes(1, 2), x["out"], x["d_out"]
                found = _backward(*qkv, np.zeros(0), *rest, kv_heads=spec.kv_heads, **parameters)
            else:
                out, lse = _forward(*qkv, np.zeros(0), **parameters)
                found = out, lse.swapaxes(1, 2)
            for name, result in zip(shapes, found, strict=True):
                x[name][:] = result
        return [arrays[name].astype(kind) for name, (_, kind) in shapes.items()]

    return jax.pure_callback(compute, [jax.ShapeDtypeStruct(*x) for x in shapes.values()], given)
