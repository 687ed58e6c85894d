import numpy as np
import pytest

from hopool.methods.numerics.learning import plan_minibatches


@pytest.mark.parametrize("row_count", [1, 100, 4097, 200_000])
def test_minibatches_cover_the_sample(row_count):
    is_covered = np.zeros(row_count, bool)
    for spans in plan_minibatches(row_count, batch_size=4096, step_count=50, span_size=2048):
        for span in spans:
            is_covered[span] = True
    assert is_covered.all()
