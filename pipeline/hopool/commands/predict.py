"""`hopool predict`: write each image's prediction and scores to a table."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from hopool.data.sources.catalogue import Listing, find_indices, list_source
from hopool.errors import RequestError, raise_as_request_error
from hopool.execution.context import ExecutionContext
from hopool.files import Location
from hopool.methods.classifiers.regression import PREDICTION_COLUMNS
from hopool.methods.numerics.arrays import split_range
from hopool.models.results import PredictCounts
from hopool.models.runs import get_run_directory
from hopool.stages.encode import EncodedRows, retry_after_repair
from hopool.stages.scan import Source
from hopool.stages.scoring import ScoringCommand, open_scorer, summarize_encoding
from hopool.stages.tile_scores import ImageTiles, draw_tile_map, iter_tile_tables, score_tiles
from hopool.stages.views import Views
from hopool.store.exports import build_score_table, join_class_names
from hopool.store.receipts import OutputFile
from hopool.store.signatures import BLANK, FAILED

MAX_BATCH_ROWS = 65_536
MAX_BATCH_VALUES = 2**22
RETRAIN_ADVICE = "repeat the command that trained it, which encodes nothing again"


@dataclass(frozen=True)
class PredictCommand(ScoringCommand[Listing, PredictCounts]):
    name = "predict"
    output_file: Location
    probabilities: bool = False
    overwrite: bool = False
    novelty: bool = False
    precision: float | None = None
    tiles_file: Location | None = None
    heat_map_directory: Location | None = None

    @property
    def _output(self) -> OutputFile:
        return self._open_output(self.output_file)

    def _open_output(self, file: Location) -> OutputFile:
        return OutputFile(file, get_run_directory(self.model), self.overwrite)

    def validate(self) -> Listing:
        if self.probabilities or self.precision is not None:
            self.model.require_predictor().head.require_classes(
                "--probabilities" if self.probabilities else "--precision"
            )
        if self.precision is not None:
            self._find_min_probability(self.precision)
        if not self.model.require_predictor().prototypes and self.novelty:
            raise RequestError(f"this model cannot measure novelty: {RETRAIN_ADVICE}")
        self.model.check_can_encode()
        self._output.check_writable()
        self._check_tile_options()
        with raise_as_request_error():
            return list_source(self.source, self.model.job.reads_arrays, self.model.job.data)

    def _check_tile_options(self) -> None:
        image, trained = self.model.job.image, self.model.description["job"]["image"]
        if (self.tiles_file or self.heat_map_directory) and not image.tile_size:
            raise RequestError("the model was trained without tiles: set image.tile_size to the size of its images")
        if not trained.get("tile_size") and 0 < image.max_side < (image.tile_size or 0):
            raise RequestError(
                f"image.tile_size = {image.tile_size}, but the model was trained on images of at most "
                f"image.max_side = {image.max_side} pixels: use smaller tiles of a higher image.pyramid_level"
            )
        if self.tiles_file == self.output_file:
            raise RequestError(f"the predictions and the tile scores need different files; got {self.output_file}")
        if self.tiles_file:
            self._open_output(self.tiles_file).check_writable()

    def _find_min_probability(self, precision: float) -> float:
        """Return the lowest probability above which the model's held-out decisions had `precision`."""
        curve = self.model.require_predictor().head.precision_curve
        if not 0 < precision < 1:
            raise RequestError(f"precision must be between 0 and 1, such as 0.95; got {precision:g}")
        if not len(curve):
            raise RequestError(f"this model has no held-out decisions to estimate a precision from: {RETRAIN_ADVICE}")
        if not (is_precise := curve[:, 2] >= precision).any():
            highest = np.floor(1000 * curve[:, 2].max()) / 1000
            raise RequestError(
                f"the held-out training images support a precision of at most {highest:g}; got {precision:g}: "
                "ask for less, or label more images"
            )
        return float(curve[is_precise, 0].min())

    def is_small(self, inputs: Listing) -> bool:
        return inputs.is_quick_to_encode

    def execute(self, inputs: Listing, context: ExecutionContext) -> PredictCounts:
        with open_scorer(self.model, inputs, self.model.job.data, context) as scorer:
            source = scorer.source
            tiles = score_tiles(scorer) if self.tiles_file or self.heat_map_directory else {}
            if self.tiles_file:
                tables = iter_tile_tables(self.model.job, tiles, self.model.classes)
                self._open_output(self.tiles_file).write_tables(tables)
            score_images = partial(scorer.score_views, Views.from_images(np.arange(len(source.ids))))
            encoded, decision_counts = retry_after_repair(score_images, partial(self._write_scores, source.ids))
            if self.heat_map_directory:
                self._write_heat_maps(self.heat_map_directory, tiles, source, encoded)
            counts = summarize_encoding(encoded, scorer.problems_file) | decision_counts
        return counts | {"n_trained_on": int(np.isin(source.digests, self.model.trained_on).sum())}

    def _write_heat_maps(
        self, directory: Location, tiles: dict[str, ImageTiles], source: Source, encoded: EncodedRows
    ) -> None:
        """Each image's map shows the class that is predicted for its sample. An archive's member may be named `..`."""
        job, classes = self.model.job, self.model.classes
        files = [self._open_output(directory / f"{name.replace('../', '__/')}.png") for name in tiles]
        for file in files:
            file.check_writable((".png",))
        samples = find_indices(pa.array([image.sample_id for image in tiles.values()], pa.string()), source.ids)
        samples, indices = np.unique(samples, return_inverse=True)
        columns = encoded.read_values(samples)[:, : len(classes)].argmax(axis=1)[indices].tolist()
        if self.model.require_predictor().head.task == "multi_class":  # Only differences between classes matter.
            for image in tiles.values():
                image.scores = [scores - scores.mean(axis=1, keepdims=True) for scores in image.scores]
        tasks = (partial(draw_tile_map, job, classes, *pair) for pair in zip(tiles.values(), columns, strict=True))
        maps = source.context.run_stage("draw heat maps", tasks, [1] * len(files), "images", reads_images=True)
        for file, png in zip(files, maps, strict=True):
            if png:
                file.write_bytes(png)

    def _write_scores(self, ids: pa.Array, encoded: EncodedRows) -> tuple[EncodedRows, dict[str, int]]:
        counts: Counter[str] = Counter()
        self._output.write_tables(self._iter_tables(ids, encoded, counts))
        return encoded, dict(counts)

    def _iter_tables(self, ids: pa.Array, encoded: EncodedRows, counts: Counter[str]) -> Iterator[pa.Table]:
        """A failed image has no row. A blank one has no prediction or scores. Novel and undecided ones are counted."""
        head, classes = self.model.require_predictor().head, self.model.classes
        readable = np.flatnonzero(encoded.statuses != FAILED)
        for span in split_range(0, len(readable), min(MAX_BATCH_ROWS, MAX_BATCH_VALUES // len(classes))):
            images = readable[span]
            outputs = encoded.read_values(images)
            outputs[encoded.statuses[images] == BLANK] = np.nan
            scores, novelty = np.split(outputs, [len(classes)], axis=1)
            trailing = {"novelty": pa.array(novelty[:, 0], from_pandas=True)} if self.novelty else {}
            is_novel = novelty > 1
            if novelty.size:
                counts["n_novel"] += int(is_novel.sum())
            if head.is_regression:
                yield build_score_table(
                    {"id": ids.take(images)}, head.add_interval(scores), PREDICTION_COLUMNS, trailing
                )
                continue
            decisions = head.decide_classes(scores)
            if self.precision is not None:
                # The precision was measured on images like the training set, so it says nothing about novel ones.
                is_certain = head.compute_probabilities(scores) >= self._find_min_probability(self.precision)
                kept = decisions & is_certain & ~is_novel
                counts["n_undecided"] += int((decisions != kept).any(axis=1).sum())
                decisions = kept
            columns = {"id": ids.take(images), "prediction": join_class_names(decisions, classes)}
            values = head.compute_probabilities(scores) if self.probabilities else scores
            yield build_score_table(columns, values, classes, trailing)
