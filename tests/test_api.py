"""The public functions: bad input, `enable`, and the log."""

import logging
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import levattn
from levattn import decision_log
from levattn.machines import described, detection
from levattn.problem import arguments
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
        ({"precision": ["highest", "highest"]}, "precision must be"),
        ({"v": None}, "v must be an array, got None"),
        ({"bias": "alibi"}, "bias must be an array, got 'alibi'"),
        ({"segment_ids": (np.zeros((2, 6), int), None)}, "The key segment_ids must be an array"),
        ({"segment_ids": [np.zeros(6, int)] * 2}, "could be the two rows or the (query, key) pair"),
        ({"key_ranges": np.arange(6)}, "key_ranges must be a (start, end) pair"),
        ({"key_ranges": (0.5, None)}, "The start of key_ranges must be an int or an int array"),
        ({"key_ranges": (0, np.arange(2))}, "end of key_ranges must broadcast to [batch, q_len]"),
        ({"alibi_slopes": np.ones(3)}, "alibi_slopes must hold one number a query head, (4,)"),
        ({"return_lse": 1}, "return_lse must be True or False, got 1"),
        ({"scale": 1e39}, "scale must be at most 1.7e+38 for float32 inputs, got 1e+39"),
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


@pytest.mark.parametrize(
    ("q_ids", "kv_ids"),
    [
        (np.int64([1, 1 + 2**32]), np.int64([1 + 2**32, 1])),
        (np.int64([1, 1 + 2**32]), jnp.int32([1, 2])),
        (jnp.int32([-1, 5]), np.int64([2**32 - 1, 5])),
        (jnp.uint32([2**32 - 1, 5]), jnp.int32([-1, 5])),
        (np.uint64([2**64 - 1, 2**31]), np.int64([-1, 2**31])),
        ([7, 7 + 2**40], jnp.int8([7, 0])),
    ],
)
def test_ids_are_equal_only_if_their_values_are(q_ids, kv_ids):
    _, operands = arguments.normalise(Q[:, :2], KV[:, :2], KV[:, :2], segment_ids=(q_ids, kv_ids))
    got = operands.q_ids[0][:, None] == operands.kv_ids[0][None]
    assert got.tolist() == [[int(a) == int(b) for b in kv_ids] for a in q_ids]


def test_a_list_of_two_arrays_is_the_pair_and_nested_lists_are_rows():
    def ids(value, batch=2):
        _, operands = arguments.normalise(Q[:batch], KV[:batch], KV[:batch], segment_ids=value)
        return operands.q_ids[:, 0].tolist(), operands.kv_ids[:, 0].tolist()

    assert ids([np.full((2, 6), 3), np.full((2, 6), 4)]) == ([3, 3], [4, 4])
    assert ids([np.full(6, 3), np.full(6, 4)], batch=1) == ([3], [4])
    assert ids([[3] * 6, [4] * 6]) == ([3, 4], [3, 4])


@pytest.mark.parametrize("far", [2**32, np.int64([2**32]), jnp.uint32([2**32 - 1]), 2**70])
def test_positions_beyond_int32_do_not_wrap_round(far):
    for options in ({"causal": True, "causal_offset": far}, {"key_ranges": (None, far)}):
        assert (arguments.normalise(Q, KV, KV, **options)[1].span_ends == 6).all()


@pytest.mark.parametrize("cap", [3e38, float("inf")])
def test_a_cap_that_can_change_nothing_is_none(cap):
    assert arguments.normalise(Q, KV, KV, soft_cap=cap)[0].soft_cap is None


def test_jaxs_default_precision_reaches_the_decision():
    attend = jax.jit(levattn.attention)
    attend(Q, KV, KV)
    with jax.default_matmul_precision("highest"):
        attend(Q, KV, KV)
    assert [d.problem.precision for d in decision_log.decisions()] == [None, "highest"]


def test_the_output_has_the_querys_dtype():
    assert trace(q=Q.astype(jnp.bfloat16), backend="reference").dtype == jnp.bfloat16


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--xla_gpu_deterministic_ops=true", True),
        ("--xla_dump_to=x --xla_gpu_exclude_nondeterministic_ops", True),
        ("--xla_gpu_deterministic_ops=false", False),
        ('--xla_gpu_deterministic_ops="true"', True),
        ("--xla_dump_to=x\n--xla_gpu_deterministic_ops='1'\n", True),
    ],
)
@pytest.mark.parametrize("in_a_file", [False, True])
def test_xlas_flags_ask_for_determinism(monkeypatch, tmp_path, flags, expected, in_a_file):
    (tmp_path / "flags").write_text(flags)
    flags = str(tmp_path / "flags") if in_a_file else flags
    with monkeypatch.context() as patch:
        detection.current()  # so that JAX does not start under these flags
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
    monkeypatch.setattr(detection, "current", lambda: described.MACHINES["h100"])
    trace(backend=backend, precision="highest")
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
