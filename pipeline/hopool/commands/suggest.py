"""`hopool suggest`: choose images to label, and write them as a table and as a page to label them on."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hopool.data.labels.layouts import Layout
from hopool.data.labels.loading import find_labels, read_labels
from hopool.data.sources.catalogue import Listing, find_indices
from hopool.errors import RequestError
from hopool.execution.context import ExecutionContext
from hopool.job.fingerprints import compute_fingerprint
from hopool.job.loading import override_job
from hopool.methods.analysis.sampling import choose_informative_rows, count_uncertain_rows
from hopool.methods.classifiers.head import compute_fused_kernel
from hopool.methods.numerics.arrays import Array
from hopool.models.results import Suggestions
from hopool.reports.pages import render_page
from hopool.stages.blocks import compute_pairwise_sums
from hopool.stages.encode import EncodedRows, encode_views, retry_after_repair
from hopool.stages.illustrate import draw_pictures, draw_row_thumbnail
from hopool.stages.models import score_stored_rows
from hopool.stages.near_duplicates import NearDuplicates
from hopool.stages.reopen import CollectionCommand
from hopool.stages.sampling import hash_ids, sample_images
from hopool.stages.scan import Source
from hopool.stages.shards import EncoderReference
from hopool.stages.suggestions import CHOSEN, RANDOM, read_labelled_ids, read_suggestions, record_suggestions
from hopool.stages.views import Views
from hopool.store.directories import OutputDirectory
from hopool.store.receipts import OutputFile

MAX_COUNT = 2000
MAX_COMPARED_IMAGES = 4096  # Their Gram matrix is formed.
MAX_SCORED_BYTES = 16 * 10**9  # of stored signatures, as float32
PICTURE_SIDE = 720


@dataclass(frozen=True)
class SuggestCommand(CollectionCommand[Suggestions]):
    name = "suggest"
    output: OutputFile
    count: int
    is_random: bool = False

    def validate(self) -> Listing:
        if not 1 <= self.count <= MAX_COUNT:
            raise RequestError(f"count must be from 1 to {MAX_COUNT:,}; got {self.count}")
        if self.run.predictor and not self.is_random:
            self.run.predictor.head.require_classes("suggest without --random, which chooses by uncertainty,")
        self.run.check_can_encode()
        self.output.check_writable((".csv",))
        self.output.with_suffix(".html").check_writable((".html",))
        return super().validate()

    def is_small(self, inputs: Listing) -> bool:
        return inputs.is_quick_to_encode

    def execute(self, inputs: Listing, context: ExecutionContext) -> Suggestions:
        context.executor.declare_network(self.run.job)
        source = self.open_source(inputs, context)
        is_known = self._find_known_images(source)
        layout = Layout(source.ids)
        candidates = np.flatnonzero(~is_known & ~layout.is_mask & ~layout.is_copy)
        if len(candidates):
            choose = self._draw_random_images if self.is_random else self._choose_images
            candidates = choose(source, candidates, np.flatnonzero(is_known))
        if not len(candidates):
            raise RequestError(f"every usable image of {source.root} has a label, or has been offered already")
        if len(candidates) < self.count:
            context.add_note(f"only {len(candidates):,} distinct images were found to offer")
        ids = source.ids.take(candidates)
        origin = RANDOM if self.is_random else CHOSEN
        record_suggestions(self.run.folder, ids, source.digests[candidates], origin, str(self.output.location))
        page = self.output.with_suffix(".html")
        page.write_bytes(self._render_page(source, candidates))
        self.output.write_tables([pa.table({"id": ids, "label": pa.nulls(len(ids), pa.string())})])
        return {"ids": ids.to_pylist(), "page": str(page.location)}

    def _find_known_images(self, source: Source) -> Array:
        """Return a mask of the images that have a label, or that another table has offered."""
        offered = read_suggestions(self.run.folder).filter(pc.field("table") != str(self.output.location))
        is_known = find_indices(source.ids, offered["id"]) >= 0
        if self.run.predictor:
            is_known |= find_indices(source.ids, read_labelled_ids(self.run.folder)) >= 0
        data = self.read_job().data
        with suppress(RequestError):  # The tables may have moved, or they may have gained rows since the last run.
            if files := find_labels(source.root, data):
                is_known[read_labels(source.root, source.images, data, files).images] = True
        return is_known

    def _with_signatures[Result](
        self, source: Source, images: Array, consume: Callable[[EncodedRows], Result]
    ) -> Result:
        """Return `consume` of the signatures of `images`, which are encoded if the run's store lacks them."""
        source.ensure_digests(images)
        reference = EncoderReference(self.run.job, self.run.location, self.run.encoder.fingerprint)
        encode = partial(encode_views, self.run.store, reference, source, Views.from_images(images))
        return retry_after_repair(encode, consume)

    def _remove_near_duplicates(self, source: Source, images: Array, known: Array) -> Array:
        """Return those of `images`, in order, that are near-duplicates of no earlier one and of none of `known`."""
        both = np.concatenate([known, images])
        source.ensure_digests(both)
        job = override_job(self.run.job, {"split.group_near_duplicates": True})
        clusters = NearDuplicates(source, job, both, np.zeros(len(both), int)).cluster_ids
        firsts = np.unique(clusters, return_index=True)[1]
        return both[np.sort(firsts[firsts >= len(known)])]

    def _draw_random_images(self, source: Source, candidates: Array, known: Array) -> Array:
        order = np.argsort(hash_ids(source, candidates, self.run.job.seed + 1))
        drawn = self._remove_near_duplicates(source, candidates[order[: 3 * self.count + 100]], known)
        return self._with_signatures(source, drawn, lambda encoded: drawn[np.sort(encoded.find_usable())])[: self.count]

    def _choose_images(self, source: Source, candidates: Array, known: Array) -> Array:
        run, job = self.run, self.run.job
        sample_size = MAX_COMPARED_IMAGES
        if run.predictor:  # Scoring stored signatures is cheap, so many more are searched for uncertain ones.
            stored_count = (OutputDirectory(run.store, "store").read_marker() or {}).get("n_alive", 0) - len(known)
            sample_size = max(sample_size, min(stored_count, MAX_SCORED_BYTES // (4 * job.n_features)))
        sample = sample_images(source, run.store, candidates, sample_size, job.seed)
        if run.predictor:
            sample = self._with_signatures(source, sample, partial(self._select_uncertain_images, source, sample))
        sample = self._remove_near_duplicates(source, sample, known)
        # Before there is a model, the images that other tables offered show which clusters are covered.
        covered = known[:0] if run.predictor else known[: MAX_COMPARED_IMAGES // 4]
        images = np.concatenate([sample, covered])

        def choose_rows(encoded: EncodedRows) -> Array:
            usable = encoded.find_usable()
            if (is_covered := usable >= len(sample)).all():
                return images[:0]
            sums = compute_pairwise_sums(source.context, "linear", encoded.select_rows(usable), job.part_edges)
            weights = run.predictor.head.weights if run.predictor else job.late_weights or [1] * len(sums)
            gram = compute_fused_kernel("linear", sums, np.ones(len(sums)), weights)
            with source.context.track_stage("choose images"):
                return images[usable[choose_informative_rows(gram, is_covered, self.count, job.seed)]]

        return self._with_signatures(source, images, choose_rows) if len(sample) else sample

    def _select_uncertain_images(self, source: Source, images: Array, encoded: EncodedRows) -> Array:
        usable = encoded.find_usable()
        head = self.run.require_predictor().head
        margins = score_stored_rows(
            source.context, self.run.location, encoded.select_rows(usable), head.compute_margins
        )
        count = min(count_uncertain_rows(self.count), MAX_COMPARED_IMAGES)
        return images[usable[np.argsort(margins, kind="stable")[:count]]]

    def _render_page(self, source: Source, images: Array) -> bytes:
        run, ids = self.run, source.ids.take(images).to_pylist()
        guesses: list[Any] = [None] * len(images)
        if run.predictor and not self.is_random:  # A guess would bias the labels of a test sample towards the model.
            guesses = self._with_signatures(source, images, partial(self._guess_classes, source))
        pictures: list[str | None] = [None] * len(images)
        if not run.job.reads_arrays:
            job = override_job(run.job, {"image.max_side": PICTURE_SIDE, "image.max_area": None})
            draw = partial(draw_row_thumbnail, job, side=PICTURE_SIDE)
            pictures = draw_pictures(source, [draw] * len(images), Views.from_images(images))
        rows = zip(ids, pictures, guesses, strict=True)
        return render_page(
            "labelling.html",
            name=source.root.name,
            cards=[{"id": name, "picture": picture or "", "guess": guess} for name, picture, guess in rows],
            classes=[] if run.predictor and run.predictor.head.is_regression else run.classes,
            multi_label=bool(run.predictor and run.predictor.head.is_multi_label),
            key=compute_fingerprint("split", str(source.root), ids),
            table_name=self.output.location.name,
        )

    def _guess_classes(self, source: Source, encoded: EncodedRows) -> list[list[str]]:
        order = encoded.find_usable()
        scores = score_stored_rows(source.context, self.run.location, encoded.select_rows(order))[np.argsort(order)]
        return [
            list(compress(self.run.classes, row)) for row in self.run.require_predictor().head.decide_classes(scores)
        ]
