"""The location of an HTML output."""

__lazy_modules__ = ["hopool.models.inputs", "hopool.reports.pages"]


from hopool.errors import RequestError, raise_as_request_error
from hopool.files import Location
from hopool.job.settings import StorageSettings
from hopool.models.inputs import Url
from hopool.reports.pages import PAGE_MARKERS


def locate_page(url: Url | None, storage: StorageSettings, kind: str) -> Location | None:
    """Locate an HTML output, which may replace only an earlier page of the same `kind`."""
    page = storage.locate_output(url) if url else None
    with raise_as_request_error():
        if page and page.get_version() and PAGE_MARKERS[kind] not in (page.read_bytes() or b""):
            raise RequestError(f"{page} exists and is not a {kind}: choose another name with --out")
    return page
