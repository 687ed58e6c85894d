import numpy as np

from hopool.execution.cluster import ClusterOptions
from hopool.execution.context import ExecutionContext
from hopool.files import Location
from hopool.methods.analysis.candidates import MAX_EXHAUSTIVE_COUNT, find_candidates
from hopool.methods.analysis.sketches import IMAGE_SKETCH
from hopool.stages.links import _LinkStages


def test_search_on_workers_equals_search_in_the_driver(threaded_client, rng, tmp_path):
    sketches = np.zeros(MAX_EXHAUSTIVE_COUNT + 100, IMAGE_SKETCH)
    sketches["key"] = rng.integers(-20, 20, sketches["key"].shape)
    sketches[-100:], indices = sketches[:100], np.arange(len(sketches))
    executor = ClusterOptions(client=threaded_client).create_executor()
    candidates = _LinkStages(Location.parse(tmp_path), ExecutionContext(executor)).search_index(
        sketches, indices, indices
    )
    executor.close()
    np.testing.assert_array_equal(candidates, find_candidates(sketches, indices, indices))
    assert np.count_nonzero(candidates["second"] - candidates["first"] == MAX_EXHAUSTIVE_COUNT) >= 100
    assert not list(tmp_path.glob("*.faiss"))
