"""Build sources from bytes, and read them back without a cluster."""

import io
import re
import tarfile
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pyarrow as pa

from hopool.data.sources.catalogue import index_archive, list_source, read_sidecars, select_read_columns
from hopool.data.sources.reading import iter_contents
from hopool.files import Location
from hopool.job.settings import DataSettings


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return directory


def build_tar(members, symbolic_links=(), hard_links=(), **options):
    """`members` is a dict, or a list of (name, content) if names repeat."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", **options) as archive:
        for name, content in members.items() if isinstance(members, dict) else members:
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
        for links, link_type in ((symbolic_links, tarfile.SYMTYPE), (hard_links, tarfile.LNKTYPE)):
            for name, target in dict(links).items():
                entry = tarfile.TarInfo(name)
                entry.type, entry.linkname = link_type, target
                archive.addfile(entry)
    return buffer.getvalue()


def load_catalogue(source, **settings):
    """Return the root and the complete catalogue."""
    data = DataSettings(**settings)
    listing = list_source(Location.parse(source), data=data)
    tables = [index_archive(listing.root, path, version, data) for path, version in listing.archives.items()]
    images = pa.concat_tables(tables, promote_options="default") if tables else listing.images
    return listing.root, read_sidecars(listing.root, images, data)


def read_images(root, images):
    """Return each image's bytes, or the reason why it failed, by id."""
    rows = select_read_columns(images).to_pylist()
    contents = zip(rows, iter_contents(root, rows), strict=True)
    return {row["id"]: content if isinstance(content, bytes) else str(content) for row, content in contents}


def read_source(source, **settings):
    return read_images(*load_catalogue(source, **settings))


def read_column(source, column, **settings):
    images = load_catalogue(source, **settings)[1]
    return dict(zip(images["id"].to_pylist(), images[column].to_pylist(), strict=True))


class RecordingHandler(SimpleHTTPRequestHandler):
    """Serves a directory, ignoring Range. `server.rule(method, path)` may return an error status to send instead."""

    def send_head(self):
        self.server.requests.append((self.command, re.sub(r"\?.*", "", self.path)))
        if status := self.server.rule(self.command, self.path):
            return self.send_error(status)
        return super().send_head()

    def log_message(self, *arguments):
        pass


class LoopbackServer(ThreadingHTTPServer):
    request_queue_size = 128


@contextmanager
def serve_directory(directory):
    with LoopbackServer(("127.0.0.1", 0), partial(RecordingHandler, directory=directory)) as server:
        server.requests, server.rule = [], lambda method, path: None
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
