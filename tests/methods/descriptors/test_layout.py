import numpy as np

from hopool.methods.descriptors.layout import append_coordinates, assign_angle_cells, assign_spatial_cells


def test_spatial_cells_match_equation_57(rng):
    positions = rng.random((30, 2), np.float32)
    levels = [(1, 1), (3, 1), (1, 3), (2, 2)]
    expected = [
        [
            (int(column_count * x), int(row_count * y)) == cell
            for column_count, row_count in levels
            for cell in np.ndindex(column_count, row_count)
        ]
        for x, y in positions
    ]
    np.testing.assert_array_equal(assign_spatial_cells(positions, levels).toarray(), expected)


def test_angle_cells_are_one_hot_at_each_level():
    actual = assign_angle_cells(np.float32([0.4, 1]), [1, 3]).toarray()
    np.testing.assert_array_equal(actual, [[1, 0, 1, 0], [1, 0, 0, 1]])


def test_coordinates_are_centred_weighted_and_appended(rng):
    positions = rng.random((30, 2), np.float32)
    actual = append_coordinates(np.ones((30, 1), np.float32), positions, 0.36, centred=True)
    np.testing.assert_allclose(actual, np.c_[np.full(30, 0.8), 0.6 * (positions - 0.5)], atol=1e-6)
