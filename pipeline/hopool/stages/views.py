"""The identity of a row: an image, a box in it, and a flip."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from hopool.job.fingerprints import combine_hashes
from hopool.methods.numerics.arrays import Array
from hopool.store.signatures import BOX_EDGES


@dataclass(frozen=True)
class Views:
    images: Array  # (n_rows,) indices into the catalogue
    boxes: Array  # (n_rows, 4); zeros mean the entire image
    flips: Array  # (n_rows,)

    @classmethod
    def from_images(cls, images: Array, boxes: Array | None = None, flips: Array | None = None) -> Self:
        # Absent boxes are a broadcast zero, which takes no memory at millions of rows.
        boxes = np.broadcast_to(np.int32(0), (len(images), 4)) if boxes is None else boxes
        return cls(images, boxes, np.zeros(len(images), bool) if flips is None else flips)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, rows: Array | slice) -> Self:
        has_boxes = self.boxes.strides != (0, 0)
        return self.from_images(self.images[rows], self.boxes[rows] if has_boxes else None, self.flips[rows])

    def concatenate(self, other: Self) -> Self:
        boxes = np.concatenate([self.boxes, other.boxes]) if self.boxes.any() or other.boxes.any() else None
        return self.from_images(np.append(self.images, other.images), boxes, np.append(self.flips, other.flips))

    def hash_rows(self, image_hashes: Array) -> Array:
        """Return a 64-bit hash of each row, given one of its image."""
        return combine_hashes(image_hashes.astype(np.uint64), *self.boxes.T, self.flips)

    def to_columns(self) -> dict[str, Array]:
        edges = {edge: np.ascontiguousarray(self.boxes[:, index]) for index, edge in enumerate(BOX_EDGES)}
        return edges | {"flip": self.flips}
