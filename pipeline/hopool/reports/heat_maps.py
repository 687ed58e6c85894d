"""Heat maps of an image's tile scores."""

from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from hopool.methods.numerics.arrays import Array
from hopool.reports.plots import encode_png, truncate_label

PANEL_INCHES = 5
MAX_LEGEND_CLASSES = 20


def arrange_tiles(boxes: Array, values: Array) -> tuple[Array, Array, Array]:
    """Return the x and y edges of a grid of tiles, and their `values` on it, with NaN where there is no tile."""
    x_edges, y_edges = np.unique(boxes[:, 0::2]), np.unique(boxes[:, 1::2])
    grid = np.full((len(y_edges) - 1, len(x_edges) - 1), np.nan)
    grid[np.searchsorted(y_edges, boxes[:, 1]), np.searchsorted(x_edges, boxes[:, 0])] = values
    return x_edges, y_edges, grid


def plot_tile_scores(
    pixels: Array, size: tuple[int, int], boxes: Array, scores: Array, classes: Sequence[str], column: int
) -> bytes:
    """Return a PNG of the overview `pixels` of an image of `size` (width, height), and of its tiles' `scores`.

    It shows the scores of class `column` and, for more than two classes, each tile's highest-scoring class.
    """
    panel_count = 2 + (len(classes) > 2)
    aspect = float(np.clip(size[1] / size[0], 0.3, 2))
    figure = Figure((PANEL_INCHES * panel_count + 2, PANEL_INCHES * aspect + 0.6), layout="compressed")
    panels = figure.subplots(1, panel_count, sharex=True, sharey=True)
    grey = pixels if pixels.ndim == 2 else pixels.mean(axis=2)
    for index, axes in enumerate(panels):
        axes.imshow(grey if index else pixels.clip(0, 1), cmap="gray", extent=(0, size[0], size[1], 0))
    mesh = panels[1].pcolormesh(*arrange_tiles(boxes, scores[:, column]), cmap="inferno", alpha=0.7)
    panels[1].set_title(f"score of {truncate_label(classes[column])}", parse_math=False)
    figure.colorbar(mesh, ax=panels[1])
    if panel_count == 3:
        winners, ranks, counts = np.unique(scores.argmax(axis=1), return_inverse=True, return_counts=True)
        order = np.argsort(-counts, kind="stable")
        colours = colormaps["tab10" if len(winners) <= 10 else "tab20"]
        grid = arrange_tiles(boxes, np.argsort(order)[ranks] + 0.5)
        panels[2].pcolormesh(*grid, cmap=colours.with_extremes(over="white"), vmin=0, vmax=colours.N, alpha=0.7)
        panels[2].set_title("highest-scoring class")
        names = [truncate_label(classes[winner]) for winner in winners[order][:MAX_LEGEND_CLASSES]]
        handles = [Patch(color=colours(index)) for index in range(len(names))]
        for text in panels[2].legend(handles, names, loc="upper left", bbox_to_anchor=(1, 1)).get_texts():
            text.set_parse_math(False)
    panels[0].set(xlim=(0, size[0]), ylim=(size[1], 0))
    return encode_png(figure)
