"""Write a sweep's table, and its plot of accuracy against signature length and time."""

__lazy_modules__ = ["hopool.reports.plots"]

from typing import Any

import pyarrow as pa

from hopool.files import Location
from hopool.methods.classifiers.regression import REGRESSION_METRICS, format_number
from hopool.reports.pages import render_page
from hopool.reports.pictures import make_data_url
from hopool.reports.plots import plot_sweep
from hopool.store.exports import write_tables

METRIC_LABELS = {"mean_class_accuracy": "mean class accuracy", "map": "MAP", "r2": "R2"}
_HIDDEN_COLUMNS = {"merit", "accuracy", "test_accuracy", "judged_on"}
_HIDDEN_COLUMNS |= {f"{prefix}constant_{name}" for prefix in ("", "test_") for name in ("mae", "rmse", "r2")}


def _list_columns(rows: list[dict[str, Any]]) -> list[str]:
    return list(dict.fromkeys(column for row in rows for column in row))


def _format_cell(column: str, value: Any) -> str:
    if column == "chosen":
        return "*" if value else ""
    if value is None:
        return ""
    if column.removeprefix("test_") in REGRESSION_METRICS:
        return format_number(value)
    return f"{value:.1%}" if column.removeprefix("test_") in METRIC_LABELS else str(value)


def format_sweep_table(rows: list[dict[str, Any]]) -> list[list[str]]:
    """Return a header and the cells of `rows` as text. The column `split` appears only if there are several splits."""
    hidden_columns = _HIDDEN_COLUMNS if any(row["split"] for row in rows) else _HIDDEN_COLUMNS | {"split"}
    columns = [column for column in _list_columns(rows) if column not in hidden_columns]
    return [columns, *([_format_cell(column, row.get(column)) for column in columns] for row in rows)]


def write_sweep(run_directory: Location, rows: list[dict[str, Any]], swept_keys: list[str]) -> None:
    """Write sweep.csv, sweep.png, sweep.html and, last, sweep.json."""
    metric = next(name for name in METRIC_LABELS if name in rows[0])
    validation_method = rows[0]["judged_on"]
    plot = plot_sweep(rows, metric, f"{METRIC_LABELS[metric]}, by {validation_method}")
    columns = {name: [row.get(name) for row in rows] for name in _list_columns(rows)}
    columns |= {key: [str(row[key]) for row in rows] for key in swept_keys}  # Their values may differ in type.
    with (run_directory / "sweep.csv").open_atomic() as file:
        write_tables(file, "sweep.csv", [pa.table(columns)])
    (run_directory / "sweep.png").write_bytes(plot)
    page = render_page(
        "sweep.html",
        name=run_directory.name,
        cells=format_sweep_table(rows),
        chart=make_data_url(plot, "png"),
        validation_method=validation_method,
    )
    (run_directory / "sweep.html").write_bytes(page)
    (run_directory / "sweep.json").write_json(rows)
