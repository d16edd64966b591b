"""`levattn.merge` on its own. The conformance suite merges the backends' real results."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import levattn

OUT = np.ones((1, 2, 1, 3), np.float32)


def lse(*values):
    return np.float32(values).reshape(1, 2, 1)


def test_parts_are_weighted_by_their_sums_whatever_their_size():
    out, total = levattn.merge((OUT, lse(0, 1000)), (5 * OUT, lse(np.log(3), 1000)))
    np.testing.assert_allclose(out[0, :, 0, 0], [4, 3], rtol=1e-6)
    np.testing.assert_allclose(total, lse(np.log(4), 1000 + np.log(2)), rtol=1e-6)


def test_queries_that_see_nothing_give_no_nan_in_either_pass():
    parts = (0 * OUT, lse(-np.inf, -np.inf)), (OUT * lse(0, 1)[..., None], lse(-np.inf, 2))
    with jax.debug_nans():
        (out, total), pull_back = jax.vjp(levattn.merge, *parts)
        (d_first, d_first_lse), (d_second, d_second_lse) = pull_back((OUT, lse(1, 1)))
    assert out[0, :, 0, 0].tolist() == [0, 1] and total.ravel().tolist() == [-np.inf, 2]
    assert not d_first.any() and not d_first_lse.any()
    assert d_second[0, :, 0, 0].tolist() == d_second_lse.ravel().tolist() == [0, 1]


def test_the_output_keeps_its_dtype():
    out, total = levattn.merge(*[(OUT.astype(jnp.bfloat16), lse(0, 0))] * 2)
    assert (out.dtype, total.dtype) == (jnp.bfloat16, jnp.float32)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ((), "at least one (out, lse) pair"),
        ((OUT, OUT), "return_lse=True"),
        (((OUT, lse(0, 0).swapaxes(1, 2)),), "its lse must be (1, 2, 1), got (1, 1, 2)"),
        (
            ((OUT, lse(0, 0)), (OUT[..., :2], lse(0, 0))),
            "one shape, got [(1, 2, 1, 2), (1, 2, 1, 3)]",
        ),
    ],
)
def test_bad_parts_are_named(parts, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        levattn.merge(*parts)
