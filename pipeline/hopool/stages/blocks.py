"""Linear algebra on stored rows, split into tasks by blocks of rows and of features."""

from functools import partial
from itertools import combinations_with_replacement, pairwise
from typing import Any

import numpy as np

from hopool.execution.context import ExecutionContext
from hopool.execution.tasks import load_once
from hopool.files import Location, map_with_prefetch
from hopool.job.fingerprints import compute_digest
from hopool.methods.classifiers.kernels import KernelName
from hopool.methods.numerics.arrays import Array, round_up, split_evenly, split_range
from hopool.store.matrix import RowSelection, StoredMatrix, sum_over_blocks

TILE_ROWS = 2048
MIN_TASKS = 16  # if there are enough blocks of features


def _group_blocks(blocks: list[slice], group_count: int) -> list[list[slice]]:
    return [blocks[span] for span in split_evenly(len(blocks), -(-len(blocks) // group_count))]


def compute_pairwise_sums(context: ExecutionContext, kernel: KernelName, rows: RowSelection, edges: list[int]) -> Array:
    """Return sums over features (n_parts, n_rows, n_rows). The order of addition depends only on the shapes."""
    tile_rows = TILE_ROWS // 2 if rows.matrix.n_column_blocks < 4 else TILE_ROWS
    tile_pairs = list(combinations_with_replacement(split_evenly(len(rows), tile_rows), 2))
    work = [
        (part, left, right, blocks)
        for part, (start, stop) in enumerate(pairwise(edges))
        for blocks in _group_blocks(rows.matrix.get_column_blocks(start, stop), -(-MIN_TASKS // len(tile_pairs)))
        for left, right in tile_pairs
    ]
    tasks = (
        partial(_sum_tile, kernel, rows[left], None if left == right else rows[right], blocks)
        for _, left, right, blocks in work
    )
    sums = np.zeros((len(edges) - 1, len(rows), len(rows)))
    tiles = context.run_stage("gram matrix", tasks, [1] * len(work), "blocks")
    for (part, left, right, _), tile in zip(work, tiles, strict=True):
        sums[part, left, right] += tile
        sums[part, right, left] = sums[part, left, right].T
    return sums


def _sum_tile(kernel: KernelName, left: RowSelection, right: RowSelection | None, blocks: list[slice]) -> Array:
    return sum_over_blocks(kernel, left.read_columns, None if right is None else right.read_columns, blocks)


def write_row_combinations(
    context: ExecutionContext, rows: RowSelection, factors: Array, target: StoredMatrix, scales: Array | None = None
) -> None:
    """Write `factors.T @ rows` to `target`, with each column multiplied by its entry of `scales`."""
    factors, file = factors.astype(np.float32), target.location / "factors.npz"
    file.write_arrays({"factors": factors})  # They can be too large to be a task's argument.
    task = partial(_write_combinations, rows, file, compute_digest(factors.tobytes()), target)
    groups = _group_blocks(rows.matrix.get_column_blocks(), MIN_TASKS)
    tasks = (
        partial(task, [(block, 1.0 if scales is None else scales[block]) for block in blocks]) for blocks in groups
    )
    context.complete_stage("form weights", tasks, [1] * len(groups), "blocks")
    file.remove_file()


def _write_combinations(
    rows: RowSelection, file: Location, digest: int, target: StoredMatrix, blocks: list[tuple[slice, Any]]
) -> None:
    factors = load_once((file, digest), file.require_arrays)["factors"]
    spans = split_evenly(len(rows), TILE_ROWS)
    reads = [partial(rows[span].read_columns, block) for block, _ in blocks for span in spans]
    tiles = map_with_prefetch(lambda read: read(), reads)
    for block, scales in blocks:
        combinations = np.add.reduce([factors[span].T @ next(tiles) for span in spans])
        target.write_block(scales * combinations, column=block.start)


def copy_rows(context: ExecutionContext, rows: RowSelection, target: StoredMatrix) -> None:
    spans = split_range(0, len(rows), round_up(TILE_ROWS // 2, target.block_rows))
    blocks = target.get_column_blocks()
    tasks = (partial(_copy_tile, rows[span], span.start, block, target) for block in blocks for span in spans)
    context.complete_stage("keep support", tasks, [1] * (len(blocks) * len(spans)), "blocks")


def _copy_tile(rows: RowSelection, first_row: int, block: slice, target: StoredMatrix) -> None:
    target.write_block(rows.read_columns(block), first_row, block.start)
