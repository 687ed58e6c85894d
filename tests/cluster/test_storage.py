import io
import os
import zipfile

import cloudpickle
import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zarr

import hopool
import servers
from hopool import RequestError, RunError
from samples import (
    TINY_JOB,
    assert_same_result,
    crop_texture,
    encode_image,
    format_set_options,
    run_cli,
    run_tiny_job,
    write_tar,
)

pytestmark = pytest.mark.usefixtures("skip_report")


def test_an_anonymous_source_and_a_profile_for_the_run(s3_endpoint, s3_textures, s3_output, trained_run, tmp_path):
    (tmp_path / "keys").write_text(
        f"[lab]\naws_access_key_id={servers.ACCESS_KEY}\naws_secret_access_key={servers.SECRET_KEY}\n"
    )
    environment = {name: value for name, value in os.environ.items() if "ACCESS_KEY" not in name}
    environment["AWS_SHARED_CREDENTIALS_FILE"] = str(tmp_path / "keys")
    arguments = (
        "run",
        "--data",
        s3_textures,
        "--out",
        s3_output,
        "--workers",
        0,
        *format_set_options(TINY_JOB | {"storage.endpoint": s3_endpoint}),
    )
    refused = run_cli(*arguments, env=environment)
    assert (refused.returncode, refused.stderr.count("\n"), "credentials" in refused.stderr) == (2, 1, True)
    assert (
        run_cli(
            *arguments, "--set", "storage.anonymous=true", "--set", "storage.profile=lab", env=environment
        ).returncode
        == 0
    )
    assert_same_result(hopool.load(s3_output, {"storage.endpoint": s3_endpoint}), trained_run)


def test_no_credential_reaches_a_task_a_log_or_the_run(
    s3_endpoint, s3_textures, s3_output, cluster, monkeypatch, capfd
):
    submitted_calls, map_tasks = [], cluster.client.map

    def record_tasks(function, tasks, **options):
        submitted_calls.extend(cloudpickle.dumps((task, options)) for task in tasks)
        return map_tasks(function, tasks, **options)

    monkeypatch.setattr(cluster.client, "map", record_tasks)
    hopool.run(TINY_JOB, s3_textures, s3_output, {"storage.endpoint": s3_endpoint}, client=cluster.client)
    fs = servers.open_s3_filesystem(s3_endpoint)
    contents = [
        *submitted_calls,
        *map(fs.cat_file, fs.find(s3_output)),
        (cluster.directory / "log").read_bytes(),
        "".join(capfd.readouterr()).encode(),
    ]
    assert len(submitted_calls) > 20
    assert not any(servers.SECRET_KEY.encode() in content for content in contents)


def test_keys_are_not_glob_patterns_and_directory_markers_are_not_images(s3_endpoint, s3_output, trained_run):
    fs, settings = servers.open_s3_filesystem(s3_endpoint), {"storage.endpoint": s3_endpoint}
    pixels_by_name = {
        "a1.png": crop_texture("brick", 60),
        "a[1].png": crop_texture("grass", 60),
        "a*é #?+%20.png": crop_texture("moon", 60),
    }
    for name, pixels in pixels_by_name.items():
        fs.pipe_file(f"{s3_output[5:]}/in/{name}", encode_image(pixels))
    fs.call_s3("put_object", Bucket="private", Key=f"{s3_output.rpartition('/')[2]}/in/folder.png/", Body=b"")
    hopool.predict(trained_run.location.path, f"{s3_output}/in", f"{s3_output}/scores.parquet", settings, quiet=True)
    table = pq.read_table(io.BytesIO(fs.cat_file(f"{s3_output}/scores.parquet"))).to_pydict()
    assert dict(zip(table["id"], table["prediction"], strict=True)) == dict(
        zip(pixels_by_name, ("brick", "grass", "moon"), strict=True)
    )
    with pytest.raises(RequestError, match="patterns"):
        run_tiny_job(f"{s3_output}/in", f"{s3_output}/run[1]", settings)
    with pytest.raises(RequestError, match="holds no images"):
        run_tiny_job(f"{s3_output}/absent", f"{s3_output}/run", settings)


def test_a_prefix_can_be_an_output_once_its_files_are_deleted(s3_endpoint, s3_textures, s3_output, trained_run):
    fs, settings = servers.open_s3_filesystem(s3_endpoint), {"storage.endpoint": s3_endpoint}
    fs.pipe_file(user_file := f"{s3_output[5:]}/deep/down/mine.txt", b"mine")
    with pytest.raises(RequestError, match="not a hopool run"):
        run_tiny_job(s3_textures, s3_output, settings)
    fs.rm_file(user_file)
    assert_same_result(run_tiny_job(s3_textures, s3_output, settings), trained_run)


def test_a_rerun_fetches_only_what_changed_or_timed_out(s3_endpoint, s3_proxy, textures, s3_output, trained_run):
    source, store, fs = (
        servers.upload_directory(s3_endpoint, textures, f"{s3_output[5:]}/in"),
        f"{s3_output}/store.zarr",
        servers.open_s3_filesystem(s3_endpoint),
    )

    def encode():
        s3_proxy.requests.clear()
        counts = hopool.encode(
            trained_run, source, store, {"storage.endpoint": s3_proxy.endpoint}, workers=0, quiet=True
        )
        return counts, {path.rpartition("/")[2] for method, path in s3_proxy.requests if path.endswith(".png")}

    encode()
    for name in ("brick/new1.png", "brick/new2.png", "moon/moon01.png"):
        fs.pipe_file(f"{source}/{name}", encode_image(crop_texture("coins", len(name) + int(name[-5]))))
    fs.rm_file(f"{source}/moon/moon02.png")
    s3_proxy.rule = lambda method, path: (408, "TimedOut") if path.endswith(".png") else None
    with pytest.raises(RunError, match=r"cannot read .*\.png"):
        encode()
    s3_proxy.rule = None
    counts, fetched = encode()
    assert (counts["n_encoded"], counts["n_deleted"], counts["n_failed"]) == (3, 1, 0)
    assert fetched == {"new1.png", "new2.png", "moon01.png"}
    group = zarr.open_group(store, mode="r", storage_options={"endpoint_url": s3_endpoint})
    np.testing.assert_array_equal(group["signature"][37], trained_run.encode(crop_texture("coins", 16))[0])


@pytest.mark.parametrize("kind", ["tar", "zip"])
def test_an_archive_is_read_in_few_requests(
    s3_endpoint, s3_proxy, textures, s3_output, trained_run, tmp_path, threaded_client, kind
):
    members = {path.relative_to(textures).as_posix(): path.read_bytes() for path in sorted(textures.glob("*/*"))}
    if kind == "tar":
        write_tar(tmp_path / "all.tar", members)
    else:
        with zipfile.ZipFile(tmp_path / "all.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            for name, content in members.items():
                archive.writestr(name, content)
    source = f"{servers.upload_directory(s3_endpoint, tmp_path, f'{s3_output[5:]}/in')}/all.{kind}"
    finished = run_tiny_job(source, f"{s3_output}/run", {"storage.endpoint": s3_proxy.endpoint}, client=threaded_client)
    assert_same_result(finished, trained_run)
    s3_proxy.requests.clear()
    hopool.encode(
        finished,
        source,
        f"{s3_output}/store",
        {"storage.endpoint": s3_proxy.endpoint},
        client=threaded_client,
        quiet=True,
    )
    assert sum(method == "GET" and path.endswith(kind) for method, path in s3_proxy.requests) <= 9


def test_source_and_run_in_a_memory_file_system(textures, trained_run):
    for path in textures.glob("*/*"):
        fsspec.filesystem("memory").pipe_file(f"/photos/{path.relative_to(textures)}", path.read_bytes())
    assert_same_result(run_tiny_job("memory://photos", "memory://run"), trained_run)


def test_credentials_limited_to_the_prefixes_of_the_source_and_the_output(
    s3_endpoint, s3_proxy, textures, s3_output, trained_run
):
    """Such a policy gives 403 for the prefixes themselves, and for missing keys."""
    source, fs = (
        servers.upload_directory(s3_endpoint, textures / "brick", f"{s3_output[5:]}/in"),
        servers.open_s3_filesystem(s3_endpoint),
    )

    def deny_missing_keys(method, path):
        is_denied = method in ("GET", "HEAD") and path.strip("/") != "private" and not fs.isfile(path.strip("/"))
        return (403, "AccessDenied") if is_denied else None

    def encode():
        return hopool.encode(
            trained_run, source, f"{s3_output}/store", {"storage.endpoint": s3_proxy.endpoint}, quiet=True
        )

    s3_proxy.rule = deny_missing_keys
    assert encode()["n_encoded"] == 12
    s3_proxy.rule = lambda method, path: (403, "AccessDenied") if path.endswith("store.json") else None
    with pytest.raises(RequestError, match=r"cannot read .*store\.json"):
        encode()


def test_a_table_of_keys_needs_no_listing(s3_endpoint, s3_proxy, s3_textures, trained_run, tmp_path, cluster):
    urls = [f"{s3_textures}/{name}/{name}00.png" for name in ("brick", "grass", "absent")]
    (tmp_path / "table.csv").write_text("\n".join(["url", *urls]))
    options = {"settings": {"storage.endpoint": s3_proxy.endpoint}, "client": cluster.client, "quiet": True}
    counts = hopool.predict(trained_run, tmp_path / "table.csv", tmp_path / "scores.parquet", **options)
    scores = pq.read_table(tmp_path / "scores.parquet").to_pydict()
    assert (scores["id"], scores["prediction"], counts["n_failed"]) == (urls[:2], ["brick", "grass"], 1)
    listings = [path for method, path in s3_proxy.requests if path.strip("/") == "public"]
    assert len(listings) <= 1  # s3fs checks whether the missing key is a directory.


def test_workers_read_parquet_from_s3(s3_endpoint, textures, s3_output, trained_run, tmp_path, cluster):
    paths = sorted(textures.glob("*/*00.png"))
    pq.write_table(pa.table({"image": [path.read_bytes() for path in paths]}), tmp_path / "0.parquet")
    source = servers.upload_directory(s3_endpoint, tmp_path, s3_output.removeprefix("s3://"))
    options = {"settings": {"storage.endpoint": s3_endpoint}, "client": cluster.client, "quiet": True}
    hopool.predict(trained_run, source, tmp_path / "scores.parquet", **options)
    assert pq.read_table(tmp_path / "scores.parquet")["prediction"].to_pylist() == [path.parent.name for path in paths]
