"""Read concept columns, whose cells are flags, into a label matrix."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from hopool.data.labels.tables import factorize_column
from hopool.errors import RequestError
from hopool.job.settings import DataSettings
from hopool.methods.classifiers.targets import POSITIVE, UNKNOWN
from hopool.methods.numerics.arrays import Array

# The canonical form of each flag: "1", "0", "-1", "no", "?" or "".
_FLAGS = {f"{number}{decimals}": number for number in ("1", "0", "-1") for decimals in ("", ".0", ",0", ".00", ",00")}
_FLAGS |= dict.fromkeys(("+1", "yes", "y", "true", "x"), "1") | dict.fromkeys(("no", "n", "false"), "no")
_FLAGS |= dict.fromkeys(("?", "na", "n/a", "#n/a", "<na>", "nan", "null", "unknown"), "?") | {"": ""}
NEGATIVE = 0
MIN_ZERO_RATIO = 4  # cells of 0 for each cell of -1, from which -1 is taken to mean unknown


def contains_flags(cells: pa.Array) -> bool:
    return set(pc.utf8_lower(cells.unique()).to_pylist()) <= _FLAGS.keys()


def build_matrix_from_flags(columns: dict[str, pa.Array], lines: Array, data: DataSettings) -> sparse.csr_matrix:
    """Return a label matrix of shape (len(lines), len(columns))."""
    unknown = {_FLAGS.get(value.lower(), value.lower()) for value in data.unknown_labels}
    encoded, counts = [], Counter[str]()
    for name, cells in columns.items():
        values, indices = factorize_column(pc.utf8_lower(cells))
        flags = [_FLAGS.get(value, value) for value in values]
        for index, (flag, count) in enumerate(zip(flags, np.bincount(indices), strict=True)):
            if flag not in _FLAGS and flag not in unknown:
                line = lines[np.argmax(indices == index)]
                raise RequestError(
                    f"line {line}: {name} is {flag!r}, but a concept is 1, 0, yes, no or blank; "
                    "correct it, or list it in data.unknown_labels"
                )
            counts[flag] += int(count)
        encoded.append((flags, indices))
    if counts[""] and not (counts["0"] or counts["-1"] or counts["no"]) and data.blank is None:
        raise RequestError("the concept columns mark only positives: set data.blank to negative or unknown")
    meanings = {"1": POSITIVE, "0": NEGATIVE, "-1": NEGATIVE, "no": NEGATIVE, "?": UNKNOWN}
    meanings[""] = NEGATIVE if data.blank == "negative" else UNKNOWN
    meanings |= dict.fromkeys(unknown or _infer_unknown_flags(counts), UNKNOWN)
    vectors = [np.array([meanings[flag] for flag in flags], np.int8)[indices] for flags, indices in encoded]
    return sparse.hstack([sparse.csc_matrix(vector[:, None]) for vector in vectors], format="csr")


def _infer_unknown_flags(counts: Counter[str]) -> list[str]:
    """Where both 0 and -1 occur, the usual one is negative and the other unknown: 0 in PASCAL VOC, -1 in CheXpert."""
    if not (counts["0"] and counts["-1"]):
        return []
    if counts["-1"] > counts["0"] + counts[""]:
        return ["0"]
    if counts["0"] >= MIN_ZERO_RATIO * counts["-1"]:
        return ["-1"]
    raise RequestError(
        f"the concept columns have {counts['0']:,} cells of 0 and {counts['-1']:,} of -1, and either may be the "
        "negative: set data.unknown_labels to the one that means unknown, 0 or -1"
    )
