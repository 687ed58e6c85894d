"""Score each tile of a source's images, and draw heat maps. The images' own scores reuse this pass."""

__lazy_modules__ = ["hopool.reports.heat_maps"]

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from hopool.data.sources.inputs import get_first_image, load_image
from hopool.data.sources.rasters import open_levels
from hopool.data.sources.reading import Row
from hopool.data.sources.samples import Sample
from hopool.job.settings import Job
from hopool.methods.numerics.arrays import Array, State, split_range
from hopool.reports.heat_maps import plot_tile_scores
from hopool.stages.images import map_images
from hopool.stages.regions import Section, iter_sections
from hopool.stages.scoring import Scorer
from hopool.stages.shards import build_sample_encoder
from hopool.stages.views import Views
from hopool.store.exports import build_score_table
from hopool.store.signatures import BOX_EDGES

OVERVIEW_SIDE = 1024


@dataclass
class ImageTiles:
    """The scored tiles of one image."""

    sample_id: str
    content: Sample
    boxes: list[Array] = field(default_factory=list)
    scores: list[Array] = field(default_factory=list)


def score_tiles(scorer: Scorer) -> dict[str, ImageTiles]:
    """Return the tiles of each readable image of the source, by the image's id."""
    model, source, views = scorer.model, scorer.source, Views.from_images(np.arange(len(scorer.source.ids)))
    source.ensure_digests(views.images)
    encoder = build_sample_encoder({scorer.store.location: scorer.reference}, source.root)
    batches = (source.select_batch(views[span]) for span in split_range(0, len(views), 1024))
    sections = list(iter_sections(model.job, batches))
    tasks = (partial(encoder.cache_section, section, model.location) for section in sections)
    states = source.context.run_stage("score tiles", tasks, [1] * len(sections), "sections", reads_images=True)
    images: dict[str, ImageTiles] = {}
    failed_ids = set()
    for section, state in zip(sections, states, strict=True):
        if state is None:
            failed_ids.add(section.row["id"])
        else:
            _add_section(images, section, state)
    return {name: image for name, image in images.items() if image.sample_id not in failed_ids}


def _add_section(images: dict[str, ImageTiles], section: Section, state: State) -> None:
    for index, files in enumerate(section.content.images):
        if (is_member := state["images"] == index).any():
            image = images.setdefault(
                files[0]["id"], ImageTiles(section.row["id"], Sample(section.content.root, [files]))
            )
            image.boxes.append(state["boxes"][is_member])
            image.scores.append(state["scores"][is_member])


def iter_tile_tables(job: Job, images: dict[str, ImageTiles], classes: Sequence[str]) -> Iterator[pa.Table]:
    """Yield the tiles of each image in reading order. A tile of a group has its `image` too."""
    for name, image in images.items():
        boxes, scores = np.concatenate(image.boxes), np.concatenate(image.scores)
        order = np.lexsort(boxes[:, :2].T)
        names = {"id": image.sample_id} | ({"image": name} if job.data.label_level == "group" else {})
        columns = {key: pa.repeat(value, len(boxes)) for key, value in names.items()}
        columns |= dict(zip(BOX_EDGES, boxes[order].T.copy(), strict=True))
        yield build_score_table(columns, scores[order], classes)


def draw_tile_map(
    job: Job, classes: Sequence[str], image: ImageTiles, column: int, isolate: bool = False
) -> bytes | None:
    """Return a PNG of the image's scores of class `column`, or None if it cannot be read."""
    section = Section(image.content, {"id": image.sample_id}, 0)
    (png,) = map_images(partial(_plot_image, job, classes, image, column), section, isolate)
    return None if isinstance(png, Exception) else png


def _plot_image(job: Job, classes: Sequence[str], image: ImageTiles, column: int, content: Any, _: Row) -> bytes:
    content = get_first_image(content)
    with open_levels(content, job.image) as (level, *_smaller_levels):
        size = level.width, level.height
    settings = job.image.model_copy(update={"max_side": OVERVIEW_SIDE, "max_area": None})
    boxes, scores = np.concatenate(image.boxes), np.concatenate(image.scores)
    return plot_tile_scores(load_image(content, settings, colour=True).pixels, size, boxes, scores, classes, column)
