"""The sum over rows of x_i x_j x_k for i <= j <= k, which is a sixth of the work of the full tensor.

As matrix products, these blocks are so narrow that BLAS spends most of its time packing them. This kernel is faster
because a tile of 6 i by 4 j by 16 k accumulates in registers over a block of rows.
"""

import numpy as np

from hopool.methods.numerics import simd
from hopool.methods.numerics.arrays import Array, round_up, split_range
from hopool.methods.numerics.jit import allocate_aligned, compile_inline, compile_kernel
from hopool.methods.numerics.simd import LANES, load, store

BLOCK_ROWS = 192  # A block stays in cache across all tiles.
TILE_I, TILE_J = 6, 4  # A tile has shape (TILE_I, TILE_J, LANES).


@compile_inline
def multiply_add(sums: tuple, terms: tuple, factor: float) -> tuple:
    """Return sums + terms * factor, for tuples of TILE_J vectors."""
    term0, term1, term2, term3 = terms
    return sums[0] + term0 * factor, sums[1] + term1 * factor, sums[2] + term2 * factor, sums[3] + term3 * factor


@compile_inline
def add_to_tile(tiles: Array, tile: int, i: int, sums: tuple) -> None:
    """tiles[tile, i] += sums"""
    for j in range(TILE_J):
        store(tiles, (tile, i, j, 0), load(tiles, (tile, i, j, 0), LANES) + sums[j])


@compile_kernel
def accumulate_tiles(x: Array, weighted_x: Array, row_count: int, size: int, tiles: Array) -> None:
    """Add weighted_x[:, i] * x[:, j] * x[:, k], summed over `row_count` rows, to tiles ordered by j, k and then i."""
    zero = simd.full(x, 0, LANES)
    tile = 0
    for j in range(0, size, TILE_J):
        for k in range(j, size, LANES):
            for i in range(0, j + TILE_J, TILE_I):
                sums0 = sums1 = sums2 = sums3 = sums4 = sums5 = (zero, zero, zero, zero)
                for row in range(row_count):
                    x_i, x_j, x_k = weighted_x[row, np.uint32(i) :], x[row, np.uint32(j) :], load(x, (row, k), LANES)
                    x_jk = (x_k * x_j[0], x_k * x_j[1], x_k * x_j[2], x_k * x_j[3])
                    sums0 = multiply_add(sums0, x_jk, x_i[0])
                    sums1 = multiply_add(sums1, x_jk, x_i[1])
                    sums2 = multiply_add(sums2, x_jk, x_i[2])
                    sums3 = multiply_add(sums3, x_jk, x_i[3])
                    sums4 = multiply_add(sums4, x_jk, x_i[4])
                    sums5 = multiply_add(sums5, x_jk, x_i[5])
                for offset, sums in enumerate((sums0, sums1, sums2, sums3, sums4, sums5)):
                    add_to_tile(tiles, tile, offset, sums)
                tile += 1


@compile_kernel
def pack_tiles(tiles: Array, first_tiles: Array, size: int, out: Array) -> None:
    """Copy the entries i <= j <= k to `out` in lexicographic order. Tiles of j start at first_tiles[j // TILE_J]."""
    index = 0
    for i in range(size):
        for j in range(i, size):
            j_start = j - j % TILE_J
            first_tile = first_tiles[j // TILE_J] + i // TILE_I
            tiles_per_k = -(-(j_start + TILE_J) // TILE_I)
            for k_offset in range(j - j_start, size - j_start):
                tile = first_tile + k_offset // LANES * tiles_per_k
                out[index] = tiles[tile, i % TILE_I, j - j_start, k_offset % LANES]
                index += 1


def sum_third_order_products(x: Array, weights: Array | None = None) -> Array:
    """Return the packed entries of einsum("n,ni,nj,nk->ijk", weights, x, x, x), for `x` (n, size)."""
    size = x.shape[1]
    j_starts = np.arange(0, size, TILE_J)
    k_tile_counts = -(-(size - j_starts) // LANES)
    i_tile_counts = -(-(j_starts + TILE_J) // TILE_I)
    first_tiles = np.append(0, (k_tile_counts * i_tile_counts).cumsum())
    tiles = allocate_aligned((first_tiles[-1], TILE_I, TILE_J, LANES))
    # A row stride of an odd number of cache lines distributes the rows over all cache sets.
    block = allocate_aligned((BLOCK_ROWS, round_up(size, 2 * LANES) + LANES))
    weighted_block = block if weights is None else np.zeros_like(block)
    for rows in split_range(0, len(x), BLOCK_ROWS):
        row_count = rows.stop - rows.start
        block[:row_count, :size] = x[rows]
        if weights is not None:
            weighted_block[:row_count, :size] = x[rows] * weights[rows, None]
        accumulate_tiles(block, weighted_block, row_count, size, tiles)
    out = np.empty(size * (size + 1) * (size + 2) // 6, np.float32)
    pack_tiles(tiles, first_tiles, size, out)
    return out
