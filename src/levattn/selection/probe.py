"""Runs a fused backend once on a tiny call, so that a broken install shows before training does."""

import functools
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from levattn.backends.runner import Runner
from levattn.machines.environment import Environment
from levattn.objection import quote
from levattn.problem import arguments, oracle, paged, paged_oracle
from levattn.request import AttentionBackend

OFF_SWITCH = "LEVATTN_SKIP_PROBE"


def failure(backend: AttentionBackend, machine: Environment, *, paged: bool = False) -> str | None:
    """What went wrong, if anything. A fused backend runs once an operation; others never."""
    skipped = os.environ.get(OFF_SWITCH, "").strip().lower() not in ("", "0", "false", "no", "off")
    return None if skipped or not backend.fused else _run_once(Runner(backend, machine), paged)


@functools.cache
def _run_once(runner: Runner, paged: bool = False) -> str | None:
    # JAX keeps the current trace and mesh for each thread, so a new one is outside both.
    with ThreadPoolExecutor(1, thread_name_prefix="levattn-probe") as pool:
        error = pool.submit(_check_paged if paged else _check, runner).exception()
    return None if error is None else quote(error)


def _check(runner: Runner) -> None:
    _check_call(runner, (np.arange(128)[None] >= 50).astype(np.int32))
    # Without ids cuDNN builds another graph, which is the one that auto prefers on Blackwell.
    if runner.backend is AttentionBackend.CUDNN:
        _check_call(runner, None)


def _check_call(runner: Runner, ids: np.ndarray | None) -> None:
    random = np.random.default_rng(0)
    q, k, v, d_out = (
        random.standard_normal((1, 128, heads, 64)).astype(jnp.bfloat16) for heads in (2, 1, 1, 2)
    )

    @jax.jit
    def both_passes(
        qkv: list[jax.Array], ids: jax.Array | None, d_out: jax.Array
    ) -> list[jax.Array]:
        def attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
            call = arguments.normalise(q, k, v, causal=True, segment_ids=ids)
            return runner.attend(*call).out

        out, pull_back = jax.vjp(attend, *qkv)
        return [out, *pull_back(d_out)]

    inputs = jax.device_put(([q, k, v], ids, d_out), _device(runner))
    got = dict(zip(("out", "q", "k", "v"), jax.device_get(both_passes(*inputs)), strict=True))
    deviations = oracle.compare(got, d_out, q=q, k=k, v=v, causal=True, segment_ids=ids)
    for name, deviation in deviations.items():
        if not deviation.ok:
            what = "the output" if name == "out" else f"the gradient of {name}"
            raise ArithmeticError(f"{what} is off by {deviation}")


def _check_paged(runner: Runner) -> None:
    """One sequence decodes and one prefills."""
    random = np.random.default_rng(0)
    call: dict[str, Any] = {
        "q": random.standard_normal((48, 2, 64)).astype(jnp.bfloat16),
        "kv_pages": random.standard_normal((10, 16, 2, 64)).astype(jnp.bfloat16),
        "kv_lens": np.array([75, 50], np.int32),
        "page_indices": random.permutation(10).reshape(2, 5).astype(np.int32),
        "cu_q_lens": np.array([0, 1, 41], np.int32),
        "num_seqs": np.int32(2),
    }
    attend = jax.jit(lambda call: runner.attend_paged(*paged.normalise(**call)))
    deviation = paged_oracle.compare(attend(jax.device_put(call, _device(runner))), **call)
    if not deviation.ok:
        raise ArithmeticError(f"the paged output is off by {deviation}")


def _device(runner: Runner) -> jax.Device:
    """This process's own: a probe must not wait for other processes."""
    return jax.local_devices(backend="cpu" if runner.machine.platform == "cpu" else None)[0]
