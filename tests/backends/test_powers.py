import jax
import numpy as np

from levattn.backends.powers import times_power, two_to


def test_every_normal_power_is_exact_and_the_rest_are_clipped():
    exponents = np.arange(-300, 300, dtype=np.int32)
    expected = np.ldexp(1.0, exponents.clip(-126, 127))
    np.testing.assert_array_equal(jax.jit(two_to)(exponents), expected)


def test_a_factor_may_lie_outside_float32s_range():
    x, exponents = np.float32([3e-37, -7e36]), np.int32([240, -240])
    np.testing.assert_array_equal(jax.jit(times_power)(x, exponents), np.ldexp(x, exponents))
