"""`hopool duplicates`: write the groups of near-duplicates in a run's source, and a contact sheet of the largest."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from hopool.data.sources.catalogue import Listing
from hopool.execution.context import ExecutionContext
from hopool.job.loading import override_job
from hopool.methods.numerics.arrays import Array, rank_within_strata
from hopool.models.results import DuplicateCounts
from hopool.reports.pages import render_page
from hopool.stages.illustrate import draw_pictures, draw_row_thumbnail
from hopool.stages.near_duplicates import NearDuplicates
from hopool.stages.reopen import CollectionCommand
from hopool.stages.scan import Source
from hopool.stages.views import Views
from hopool.store.receipts import OutputFile

MAX_SHEET_IMAGES = 600
MAX_IMAGES_PER_GROUP = 12  # on the sheet


@dataclass(frozen=True)
class DuplicatesCommand(CollectionCommand[DuplicateCounts]):
    name = "duplicates"
    is_exclusive = False
    output: OutputFile

    def validate(self) -> Listing:
        self.output.check_writable()
        self.output.with_suffix(".html").check_writable((".html",))
        return super().validate()

    def is_small(self, inputs: Listing) -> bool:
        return inputs.is_quick_to_encode

    def execute(self, inputs: Listing, context: ExecutionContext) -> DuplicateCounts:
        source = self.open_source(inputs, context)
        images = np.arange(len(source.ids))
        source.ensure_digests(images)
        job = override_job(self.run.job, {"split.group_near_duplicates": True})
        near_duplicates = NearDuplicates(source, job, images, np.zeros(len(images), int))
        members, groups = _number_groups(near_duplicates.cluster_ids)
        near_duplicates.add_notes()
        counts: DuplicateCounts = {
            "n_images": len(images),
            "n_duplicates": len(members),
            "n_groups": int(groups.max(initial=0)),
            "n_failed": near_duplicates.count_unreadable(),
        }
        self.output.write_tables([pa.table({"id": source.ids.take(members), "group": groups})])
        sections = self._build_sections(source, members, groups)
        sheet = render_page("duplicates.html", name=source.root.name, counts=counts, groups=sections)
        self.output.with_suffix(".html").write_bytes(sheet)
        return counts

    def _build_sections(self, source: Source, members: Array, groups: Array) -> dict[int, dict[str, Any]]:
        """Return the size of each of the first groups, and the ids and pictures of its first images."""
        sizes = np.bincount(groups)
        rows = np.flatnonzero(rank_within_strata(groups, members) < MAX_IMAGES_PER_GROUP)
        rows = rows[groups[rows] <= groups[rows[:MAX_SHEET_IMAGES]].max(initial=0)]
        pictures: list[str | None] = [None] * len(rows)
        if not self.run.job.reads_arrays:
            functions = [partial(draw_row_thumbnail, self.run.job)] * len(rows)
            pictures = draw_pictures(source, functions, Views.from_images(members[rows]))
        sections: dict[int, dict[str, Any]] = {}
        for group, image, picture in zip(groups[rows].tolist(), members[rows].tolist(), pictures, strict=True):
            section = sections.setdefault(group, {"size": sizes[group], "cards": []})
            section["cards"].append({"id": source.ids[image].as_py(), "picture": picture})
        return sections


def _number_groups(cluster_ids: Array) -> tuple[Array, Array]:
    """Return the rows that share a cluster, in the order of their groups, and their groups. Group 1 is the largest."""
    _, first_rows, clusters, sizes = np.unique_all(cluster_ids)
    groups = 1 + np.argsort(np.lexsort((first_rows, -sizes)))[clusters]
    rows = np.argsort(groups, kind="stable")[: sizes[sizes > 1].sum()]
    return rows, groups[rows]
