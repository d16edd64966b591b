"""The two functions through which Levanter's engine reaches attention and its cache."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import levattn
from levattn import decision_log
from levattn.machines import described, detection

hax = pytest.importorskip("haliax")

from levanter.layers import attention as layers
from levanter.layers import kv_cache

from levattn import serve
from levattn.cli.bench import stock
from levattn.problem import paged
from levattn.trials.paged import tables
from support.cases import normal
from support.meshes import collectives, make_mesh


def named_call():
    arrays = tables([1, 6], [11, 9], 4, (3, 4))
    return (
        hax.named(normal(9, 2, 3, 8), ("position", "kv_head", "q_heads_per_group", "head_size")),
        hax.named(normal(6, 4, 4, 8, seed=2), ("page", "slot", "kv_head", "head_size")),
        hax.named(arrays["kv_lens"], "seq"),
        hax.named(arrays["page_indices"], ("seq", "page")),
        hax.named(arrays["cu_q_lens"], "seq"),
        jnp.asarray(arrays["num_seqs"]),
    )


def attend(*call):
    return layers.ragged_paged_attention(*call, sm_scale=0.4, soft_cap=2.0)


@pytest.mark.parametrize("backend", ["flash", "reference"])
def test_a_routed_call_equals_levanters_own(backend):
    q, *rest = named_call()
    plain = [q.array.reshape(9, 6, 8), *(getattr(x, "array", x) for x in rest)]
    expected = stock.attend_paged(*paged.normalise(*plain, scale=0.4, soft_cap=2.0))
    levattn.enable(backend)
    got = jax.jit(attend)(q, *rest)
    assert got.axes == q.axes
    np.testing.assert_allclose(
        got.array.reshape(9, 6, 8)[:7],
        expected[:7],
        atol=5e-3 if jax.default_backend() == "gpu" else 1e-5,
    )


def test_a_named_backend_that_cannot_page_raises_and_a_tpu_keeps_levanters():
    levattn.enable("cudnn")
    with pytest.raises(levattn.BackendUnavailableError, match="cudnn: has no paged attention"):
        jax.eval_shape(attend, *named_call())
    levattn.enable("auto")
    with serve.dry_run(described.MACHINES["tpu"]) as decisions:
        jax.eval_shape(attend, *named_call())
    assert decisions[0].backend == "levanter"


@pytest.mark.parametrize(
    ("mapping", "kv_heads"), [({"kv_head": "model"}, 1), ({"heads": "model"}, 2)]
)
def test_the_cache_stays_where_the_axis_mapping_has_it(devices, mapping, kv_heads):
    levattn.enable("auto")
    expected = attend(*named_call())
    with jax.set_mesh(make_mesh(devices, data=2, model=2)), hax.axis_mapping(mapping):
        placed = hax.shard(named_call())
        program = jax.jit(attend).lower(*placed).compile()
        np.testing.assert_allclose(program(*placed).array, expected.array, atol=1e-6)
    assert not collectives(program)
    assert decision_log.decisions()[-1].problem.kv_heads == kv_heads


def write_arguments(pages=6, dtype="bfloat16"):
    places = np.int32([3, 0, 3, 5, 2_000_000]), np.int32([1, 2, 2, 0, 2_000_000])
    cache = jnp.asarray(normal(pages, 4, 4, 8, dtype=dtype))
    return cache, *places, normal(5, 2, 8, seed=2), normal(5, 2, 8, seed=3), np.int32(3)


def test_the_cache_write_equals_levanters_own():
    expected = kv_cache.kv_update_unified_prefix(*write_arguments())
    levattn.enable("auto")
    np.testing.assert_array_equal(kv_cache.kv_update_unified_prefix(*write_arguments()), expected)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_the_cache_write_copies_no_cache(dtype):
    levattn.enable("auto")
    arguments = write_arguments(2**14, dtype)
    write = jax.jit(lambda *x: kv_cache.kv_update_unified_prefix(*x), donate_argnums=0)
    assert (
        write.lower(*arguments).compile().memory_analysis().temp_size_in_bytes
        < arguments[0].nbytes / 8
    )


@pytest.mark.parametrize(
    ("backend", "machine", "ours"),
    [
        ("auto", "cpu", True),
        ("auto", "tpu", False),
        ("reference", "tpu", True),
        ("levanter", "cpu", False),
    ],
)
def test_the_cache_write_follows_the_request(monkeypatch, backend, machine, ours):
    monkeypatch.setattr(detection, "current", lambda: described.MACHINES[machine])
    levattn.enable(backend)
    program = str(
        jax.make_jaxpr(lambda *x: kv_cache.kv_update_unified_prefix(*x))(*write_arguments())
    )
    assert ("while" not in program) == ours
