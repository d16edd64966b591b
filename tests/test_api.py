"""The public functions: bad input, `enable`, and the log."""

import logging
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import levattn
from levattn import machines
from levattn.machines import environment
from levattn.problem import arguments
from levattn.selection import log as decision_log
from support.installs import python

Q = np.ones((2, 6, 4, 8), np.float32)
KV = np.ones((2, 6, 2, 8), np.float32)


def trace(**keywords):
    return jax.eval_shape(lambda: levattn.attention(**{"q": Q, "k": KV, "v": KV} | keywords))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"q": Q[0]}, "q must be [batch, length, heads, size] with no size of 0, got (6, 4, 8)"),
        ({"k": KV[:, :0]}, "got (2, 0, 2, 8)"),
        ({"v": KV.astype(np.int32)}, "v is int32. Cast it"),
        ({"v": KV[:, :5]}, "k and v must agree"),
        ({"k": KV[..., :4]}, "q and k must agree"),
        ({"q": Q[:, :, :3]}, "must be a multiple of k's"),
        ({"causal": "yes"}, "causal must be True or False, got 'yes'"),
        ({"causal_offset": 2}, "pass causal=True too"),
        ({"causal": True, "causal_offset": np.arange(3)}, "shape (2,), got int32 (3,)"),
        ({"causal": True, "causal_offset": 0.5}, "causal_offset must be an int"),
        ({"window": 0}, "window must be an int of at least 1, or None, got 0"),
        ({"window": (3, 0)}, "got (3, 0)"),
        ({"bidirectional_window": -1}, "at least 0, or None, got -1"),
        ({"segment_ids": np.zeros((2, 5), int)}, "shape (2, 6), got int64 (2, 5)"),
        ({"segment_ids": np.zeros((2, 6))}, "must be ints"),
        ({"q": Q[:, :3], "segment_ids": np.zeros((2, 3), int)}, "a (query, key) tuple"),
        ({"mask": np.zeros((6, 6), np.float32)}, "Pass an additive mask as bias"),
        ({"mask": np.zeros((2, 6), bool)}, "= (2, 4, 6, 6), got (2, 6)"),
        ({"bias": np.zeros((6, 6), bool)}, "Pass booleans as mask"),
        ({"scale": float("nan")}, "scale must be a finite number, got nan"),
        ({"soft_cap": 0}, "or None for no cap, got 0"),
        ({"sinks": np.zeros(2)}, "(4,), got (2,)"),
        ({"dropout_rate": 1.0}, "below 1, got 1.0"),
        ({"dropout_rate": 0.1}, "needs a dropout_key"),
        ({"dropout_rate": 0.1, "dropout_key": 7}, "jax.random.key(0), got 7"),
        ({"precision": "best"}, "precision must be"),
        ({"backend": "cudn"}, "Did you mean 'cudnn'?"),
        ({"backend": "levanter"}, "got plain arrays"),
    ],
)
def test_bad_input_names_the_value(keywords, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        trace(**keywords)


def test_a_traced_setting_says_how_to_make_it_static():
    with pytest.raises(TypeError, match=r"window must be known at trace time.*static"):
        jax.jit(lambda window: levattn.attention(Q, KV, KV, window=window))(3)


def test_numpy_scalars_become_python_ones():
    problem, _ = arguments.normalise(Q, KV, KV, window=np.int64(3), scale=np.float32(0.5))
    assert (type(problem.window), type(problem.scale)) == (int, float)


def test_ids_that_differ_only_above_32_bits_stay_apart():
    _, operands = arguments.normalise(Q, KV, KV, segment_ids=np.repeat([1, 1 + 2**32], 3))
    assert operands.q_ids[0].tolist() == [0, 0, 0, 1, 1, 1]


def test_the_output_has_the_querys_dtype():
    assert trace(q=Q.astype(jnp.bfloat16), backend="reference").dtype == jnp.bfloat16


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--xla_gpu_deterministic_ops=true", True),
        ("--xla_dump_to=x --xla_gpu_exclude_nondeterministic_ops", True),
        ("--xla_gpu_deterministic_ops=false", False),
    ],
)
def test_xlas_flags_ask_for_determinism(monkeypatch, flags, expected):
    with monkeypatch.context() as patch:
        environment.current()  # so that JAX does not start under these flags
        patch.setenv("XLA_FLAGS", flags)
        assert arguments.normalise(Q, KV, KV)[0].deterministic is expected


def test_enabling_again_reaches_a_function_that_is_already_compiled():
    attend = jax.jit(levattn.attention)
    levattn.enable("reference", deterministic=True)
    attend(Q, KV, KV)
    assert decision_log.decisions()[-1].problem.deterministic
    levattn.enable("cudnn")
    with pytest.raises(levattn.BackendUnavailableError, match="got float32"):
        attend(Q, KV, KV)


def test_each_distinct_call_is_reported_once(caplog):
    heard = []
    decision_log.add_listener(heard.append)
    try:
        for causal in (True, True, False, True):
            trace(causal=causal, backend="reference")
    finally:
        decision_log.remove_listener(heard.append)
    assert [decision.problem.causal for decision in heard] == [True, False]
    assert caplog.record_tuples == [("levattn", logging.INFO, str(each)) for each in heard]


@pytest.mark.parametrize(("backend", "level"), [("auto", "WARNING"), ("reference", "INFO")])
def test_falling_to_the_reference_on_a_gpu_is_a_warning(monkeypatch, caplog, backend, level):
    monkeypatch.setattr(environment, "current", lambda: machines.MACHINES["h100"])
    trace(backend=backend)
    assert [record.levelname for record in caplog.records] == [level]


def test_a_plain_program_sees_the_decision_traces_once_and_loads_no_levanter():
    result = python(
        """
        import sys, jax, levattn

        @jax.jit
        def attend(q):
            print("traced")
            return levattn.attention(q, q, q, backend="reference")

        for _ in range(2):
            attend(jax.numpy.ones((1, 4, 1, 8)))
        print("levanter" in sys.modules)
        """
    )
    assert result.stdout.split() == ["traced", "False"]
    assert "levattn: using reference for float32 q[1,4,1,8]" in result.stderr
