"""Time every command and interface on a small and a large collection of crops, and a search of a large store.

python benchmarks/commands.py PHOTOS [--counts 100 100000] [--only interfaces search]

PHOTOS is a directory of <class>/<name>.jpg to crop. Each command starts its own cluster and is timed from start to
exit. The lower bound is the encoder alone, in a loop on one core.
"""

import argparse
import shutil
import tarfile
import tempfile
from contextlib import chdir
from pathlib import Path

import timing  # isort: skip  (It must set the BLAS environment variables first.)
import numpy as np
import pyarrow as pa

import crops
import hopool
import servers
from hopool.files import Location
from hopool.store.signatures import BOX_EDGES, OK, SignatureStore, open_finished_store

JOB = Path(__file__).resolve().parents[1] / "jobs/crops.toml"
MAX_IN_PROCESS_IMAGES = 2000  # The in-process times are extrapolated from this many images.
SHARD_ROWS = 1024


def read_first_shard(source):
    with tarfile.open(min(source.rglob("*.tar"))) as tar:
        return [tar.extractfile(entry).read() for entry in tar if entry.name.endswith(".jpg")][:MAX_IN_PROCESS_IMAGES]


def time_interfaces(options, image_count, endpoint, scratch):
    """Return the seconds of each command and interface on `image_count` crops."""
    source, run, store, query = (scratch / name for name in ("crops", "run", "store.zarr", "query.jpg"))
    crops.write_shards(options.photos, source, image_count)
    s3_source = servers.upload_directory(endpoint, source, f"private/crops{image_count}")
    job = JOB, *(f"--set={setting}" for setting in options.set)
    s3_options = "--data", s3_source, "--out", f"s3://private/run{image_count}", f"--set=storage.endpoint={endpoint}"
    seconds = {
        "`run`": timing.time_command("run", *job, "--data", source, "--out", run),
        "`run`, S3 to S3": timing.time_command("run", *job, *s3_options),
        "`run` again": timing.time_command("run", *job, "--data", source, "--out", run),
    }
    files = read_first_shard(source)
    query.write_bytes(files[0])
    model = hopool.load(run)
    estimator = hopool.SignatureEncoder()
    estimator.encoder_ = model.encoder
    for name, function in {"`Model.encode`": model.encode, "The estimator": estimator.transform}.items():
        seconds[name] = timing.time_per_item(function, [files]) * image_count / len(files)
    commands = {
        "encode": (run, source, "--out", store),
        "predict": (run, source, "--out", scratch / "scores.csv"),
        "evaluate": (run, source / "test"),
        "search": (store, query),
        "sweep": (*job, "--data", source, "--out", run, "--grid", "classifier.kind=kda,ridge"),
        "inspect": (source,),
        "plan": (*job, "--data", source),
        "status": (run,),
        "report": (run,),
        "clean": (run,),
    }
    return seconds | {f"`{name}`": timing.time_command(name, *arguments) for name, arguments in commands.items()}


def measure_interfaces(options, scratch):
    with servers.start_s3_server(scratch / "s3") as endpoint:
        columns = [time_interfaces(options, count, endpoint, scratch / str(count)) for count in options.counts]
    rows = ((name, [timing.format_duration(column[name]) for column in columns]) for name in columns[0])
    timing.print_table([f"{count:,} images" for count in options.counts], rows)


def expand_store(directory, row_count):
    """Repeat the signatures of an int8 store up to `row_count` rows. Return the paths of its shards."""
    location = Location.parse(directory)
    matrix = open_finished_store(location).matrix
    signatures = matrix.read_rows(np.arange(matrix.n_rows))
    store = SignatureStore(location, signatures.shape[1], SHARD_ROWS, row_count, "int8")
    content, _ = store.serialize_shard(np.resize(signatures, (SHARD_ROWS, store.n_features)))
    shutil.rmtree(directory / "signature")
    paths = [directory / f"signature/c/{shard}/0" for shard in range(-(-row_count // SHARD_ROWS))]
    for path in paths:
        path.parent.mkdir(parents=True)
        path.write_bytes(content)
    columns = {name: np.zeros(row_count, bool) for name in (*BOX_EDGES, "flip")}
    row_table = pa.table({"id": [f"{index}.jpg" for index in range(row_count)], **columns})
    store.write_metadata(row_table, np.full(row_count, OK), {})
    return paths


def measure_search(options, scratch):
    """The store repeats one shard of real signatures, since the search time does not depend on their values."""
    source, store, query = (scratch / name for name in ("crops", "store.zarr", "query.jpg"))
    crops.write_shards(options.photos, source, options.search_crops)
    settings = [f"signatures.projection={options.projection}", "signatures.precision=int8", "classifier.penalty=0.1"]
    run = hopool.run(JOB, source, scratch / "run", settings + options.set, quiet=True)
    hopool.encode(run, source / "test", store, quiet=True)
    query.write_bytes(read_first_shard(source)[0])
    shard_paths = expand_store(store, options.search_rows)
    read_seconds, byte_count = timing.time_call(lambda: sum(len(path.read_bytes()) for path in shard_paths))
    seconds = timing.time_command("search", store, query)
    in_process_seconds = timing.time_command("search", store, query, "--workers", 0)
    size = f"{options.search_rows:,} rows of {options.projection:,} bytes"
    print(f"search of {size}: {seconds:.1f} s, or {in_process_seconds:.1f} s with --workers 0")
    print(f"reading the {byte_count / 1e9:.1f} GB from the page cache: {read_seconds:.1f} s")


def main(arguments=None):
    measurements = {"interfaces": measure_interfaces, "search": measure_search}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=lambda path: Path(path).resolve())
    parser.add_argument("--only", nargs="+", choices=measurements, default=list(measurements))
    parser.add_argument("--counts", type=int, nargs="+", default=[100, 100_000], help="crops in each collection")
    parser.add_argument("--search-crops", type=int, default=6000, help="crops that the searched model is trained on")
    parser.add_argument("--search-rows", type=int, default=10**6)
    parser.add_argument("--projection", type=int, default=4096, help="values in each searched row")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args(arguments)
    servers.use_dummy_credentials()
    for name in options.only:
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch):  # Commands write HTML to the working directory.
            measurements[name](options, Path(scratch))


if __name__ == "__main__":
    main()
