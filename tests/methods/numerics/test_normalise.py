import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from hopool.methods.numerics.normalise import apply_maxexp


@given(st.one_of(st.integers(1, 130), st.just(10**9)), st.integers(0, 5000))
def test_maxexp_has_a_small_relative_error_at_every_magnitude(trials, value_count):
    rng = np.random.default_rng(value_count)
    values = (rng.choice([-1, 0, 1], value_count) * 10 ** rng.uniform(-12, 0.3, value_count)).astype(np.float32)
    with np.errstate(divide="ignore"):
        expected = -np.sign(values) * np.expm1(trials * np.log1p(-np.minimum(np.abs(values.astype(float)), 1)))
    np.testing.assert_allclose(apply_maxexp(values, trials), expected, rtol=5e-6)
