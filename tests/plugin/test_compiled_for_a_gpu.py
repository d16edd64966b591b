"""A Llama's training step and decoding step, as XLA compiles them for two H100s."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import levattn

hax = pytest.importorskip("haliax")

from levanter.inference.engine import GenState
from levanter.inference.jit_scheduler import DecodeState
from levanter.inference.page_table import PageTable
from levanter.layers.attention import AttentionMask
from levanter.layers.sampler import Sampler
from levanter.models.llama import LlamaConfig

from levattn.plugin.engine import generate
from support import described_gpu
from support.meshes import make_mesh

CONFIG = LlamaConfig(
    max_seq_len=1024,
    hidden_dim=1024,
    intermediate_dim=256,
    num_layers=2,
    num_heads=8,
    num_kv_heads=4,
)
MAPPING = {"batch": "data", "heads": "model", "kv_head": "model"}
PAGES = 4096
MOVES = {"copy", "transpose", "slice", "dynamic-slice", "concatenate", "gather", "pad", "constant"}
"""Opcodes that compute nothing."""
GATHERS = ("all-gather", "all-to-all", "collective-permute")


def llama():
    model = CONFIG.build(hax.Axis("vocab", 256), key=jax.random.key(0))
    return jax.tree.map(lambda x: x.astype(jnp.bfloat16), model)


def compiled(step, make_arguments, mesh, *static):
    def placed(x):
        spec = (
            hax.partitioning.pspec_for_axis(x.axes, MAPPING) if hax.is_named_array(x) else jax.P()
        )
        sharding = jax.NamedSharding(mesh, spec)
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), x)

    levattn.enable("flash")
    arguments = jax.tree.map(placed, jax.eval_shape(make_arguments), is_leaf=hax.is_named_array)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh), hax.axis_mapping(MAPPING):
        return described_gpu.Program(step.lower(*arguments, *static).compile())


def training_step():
    def loss(model, tokens, ids):
        hidden = model.activations(tokens, AttentionMask.causal().with_segment_ids(ids))
        return hax.square(hidden.astype(jnp.float32)).mean().scalar()

    def arguments():
        return llama(), *[hax.zeros({"batch": 4, "position": 1024}, jnp.int32)] * 2

    mesh = make_mesh(described_gpu.devices(4), data=2, model=2)
    return compiled(jax.jit(jax.grad(loss)), arguments, mesh)


def decoding_step():
    """The engine's whole loop."""

    def arguments():
        model, table = llama(), PageTable.init(PAGES, 8, 128, 8)
        cache = model.initial_cache(table.spec(), dtype=jnp.bfloat16)
        return GenState(cache, DecodeState.init(table, 0, 4, 16, 8)), model, Sampler()

    mesh = make_mesh(described_gpu.devices(2), data=1, model=2)
    return compiled(generate.decoding_loop("gpu"), arguments, mesh, 8, 32)


def layer_with_a_detour():
    """float32, for whose outliers the device chooses between the kernel and the reference."""
    sharding = jax.sharding.SingleDeviceSharding(described_gpu.devices(1)[0])
    q = jax.ShapeDtypeStruct((2, 1024, 4, 64), jnp.float32, sharding=sharding)

    def both_passes(q, k, v, d_out):
        out, pull_back = jax.vjp(lambda *x: levattn.attention(*x, backend="flash"), q, k, v)
        return out, pull_back(d_out)

    return described_gpu.Program(jax.jit(both_passes).lower(q, q, q, q).compile())


HIDING = (
    {},
    {"causal": True},
    {"bidirectional_window": 9},
    {"key_ranges": (None, 99)},
    {"segment_ids": np.zeros((1, 256), "i4")},
    {"mask": np.tri(256, dtype=bool)},
)


def plans_of_forward_passes():
    """How many each call of HIDING makes."""
    sharding = jax.sharding.SingleDeviceSharding(described_gpu.devices(1)[0])
    q = jax.ShapeDtypeStruct((1, 256, 4, 64), jnp.bfloat16, sharding=sharding)
    passes = (jax.jit(functools.partial(levattn.attention, backend="flash", **x)) for x in HIDING)
    compiled = (described_gpu.Program(each.lower(q, q, q).compile()) for each in passes)
    return [len(program.calls("levattn_hopper_plan")) for program in compiled]


@pytest.fixture(scope="module")
def programs():
    return described_gpu.compile_in_a_child(
        training_step, decoding_step, layer_with_a_detour, plans_of_forward_passes
    )


def test_training_runs_our_kernels_on_q_k_and_v_as_they_are_made(programs):
    training = programs[0]
    forward, backward = (training.calls(f"levattn_hopper_{x}") for x in ("forward", "backward"))
    assert (len(forward), len(backward)) == (2, 1)  # remat repeats the forward pass
    for call in forward + backward:
        q, k, v = (training.named[name] for name in call.operands[:3])
        assert [x.shape.split("{")[0] for x in (q, k, v)] == [
            f"bf16[2,1024,{n},128]" for n in (4, 2, 2)
        ]
        assert all(training.work_of(x) - MOVES for x in (q, k, v)), (q, k, v)
    assert [x for x in training.named.values() if x.opcode.startswith(GATHERS)] == []


def test_decoding_runs_our_kernel_and_touches_the_cache_only_to_write_a_token(programs):
    decoding = programs[1]
    assert len(decoding.calls("levattn_hopper_paged")) == CONFIG.num_layers
    for call in decoding.calls("levattn_hopper_paged"):
        assert decoding.work_of(decoding.named[call.operands[0]]) - MOVES
        assert "scatter" in decoding.work_of(decoding.named[call.operands[-1]])
    assert decoding.scratch_bytes < PAGES * 128 * 4 * 128 * 2 / 4  # of a device's share of a layer
    assert [x for x in decoding.named.values() if x.opcode.startswith(GATHERS)] == []


def test_decoding_copies_no_weights_and_has_no_inner_loop(programs):
    decoding = programs[1]
    body = decoding.body_of_only_loop()
    matrices = [x for x in body.values() if x.opcode in ("fusion", "copy") and x.size >= 2**18]
    assert [x for x in matrices if not decoding.work_of(x) - MOVES] == []
    assert [x for x in body.values() if x.opcode == "sort" and ",256]" in x.shape] == []


def test_a_detour_that_is_not_taken_costs_no_transpose(programs):
    layer = programs[2]
    calls = layer.calls("levattn_hopper_forward") + layer.calls("levattn_hopper_backward")
    choices = [x for x in layer.named.values() if x.opcode == "conditional"]
    assert len(calls) == 2 and choices
    usual = [
        c for c in layer.computations.values() if any(x in calls + choices for x in c.values())
    ]
    large = [x for c in usual for x in c.values() if x.opcode == "fusion" and x.size == 2**19]
    assert large and [x for x in large if not layer.work_of(x) - MOVES] == []


def test_only_a_forward_pass_that_hides_nothing_goes_without_a_plan(programs):
    assert programs[3] == [0, 1, 1, 1, 1, 1]
