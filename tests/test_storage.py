"""Copies of folders, on a disk and on an object store, and the host's cache of them."""

import base64
import errno
import gc
import os
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import fsspec
import numpy as np
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem

from rec_spark import RecSparkError, storage
from rec_spark.bundle.manifest import Tile
from rec_spark.bundle.tiles import read_into, write_tile
from rec_spark.sources.files import list_files
from rec_spark.training.rank import free_port as free_port
from rec_spark.workspace import locking
from rec_spark.workspace.locking import exclusive
from tests.commands import BIN, CHECKOUT, run, serving

FILES = {"a.npy": b"first", "tiles/b[1]*.npy": b"second", "empty": b""}


def write(folder, files):
    for name, content in files.items():
        with storage.open_file(storage.join(folder, name), "wb") as file:
            file.write(content)
    return folder


def read(folder):
    filesystem, root = storage.locate(str(folder))
    return {name.removeprefix(f"{root}/"): filesystem.cat_file(name) for name in filesystem.find(root)}


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    port = free_port()
    options = {"endpoint_url": f"http://127.0.0.1:{port}", "key": "test", "secret": "test"}
    server = serving(BIN / "moto_server", "-H", "127.0.0.1", "-p", port, port=port, cwd=tmp_path_factory.mktemp("s3"))
    with server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setitem(fsspec.config.conf, "s3", options | {"client_kwargs": {"region_name": "us-east-1"}})
        fsspec.filesystem("s3").call_s3("create_bucket", Bucket="lake")
        yield "s3://lake"


@pytest.fixture(scope="module")
def abfs(tmp_path_factory):
    port, key = free_port(), base64.b64encode(b"test").decode()
    azurite = CHECKOUT / ".venv/azurite/node_modules/.bin/azurite-blob"
    options = ["--blobHost", "127.0.0.1", "--blobPort", port, "--inMemoryPersistence", "--skipApiVersionCheck"]
    folder = tmp_path_factory.mktemp("azurite")
    server = serving(azurite, *options, "--disableTelemetry", port=port, cwd=folder, AZURITE_ACCOUNTS=f"acct:{key}")
    connection = f"AccountName=acct;AccountKey={key};BlobEndpoint=http://127.0.0.1:{port}/acct"
    with server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("AZURE_STORAGE_CONNECTION_STRING", connection)
        fsspec.filesystem("abfs").mkdir("box")
        yield "abfss://box@acct.dfs.core.windows.net"


@pytest.fixture
def new_folder(request, tmp_path):
    def make(store):
        roots = {"disk": str(tmp_path), "memory": "memory://lake"}
        return storage.join(roots.get(store) or request.getfixturevalue(store), uuid.uuid4().hex)

    return make


@pytest.mark.parametrize(
    ("source_store", "target_store"),
    [
        ("disk", "disk"),
        ("disk", "memory"),
        ("memory", "disk"),
        ("memory", "memory"),
        *(
            pytest.param(*stores, marks=pytest.mark.slow)
            for stores in [("disk", "s3"), ("s3", "disk"), ("s3", "s3"), ("memory", "s3")]
        ),
        *(
            pytest.param(*stores, marks=pytest.mark.slow)
            for stores in [("disk", "abfs"), ("abfs", "disk"), ("abfs", "abfs"), ("s3", "abfs")]
        ),
    ],
)
def test_a_published_copy_has_every_file_and_its_marker(new_folder, source_store, target_store):
    source, target = write(new_folder(source_store), FILES), new_folder(target_store)

    for _ in range(2):
        storage.publish_copy({"weights": source}, target, marker="whole")

    assert read(target) == {f"weights/{name}": content for name, content in FILES.items()} | {"whole": b""}


ON_SERVERS = [pytest.param(store, marks=pytest.mark.slow) for store in ("s3", "abfs")]


@pytest.mark.parametrize("store", ["disk", "memory", *ON_SERVERS])
def test_the_files_of_a_folder_or_a_glob_are_named_as_the_source_is(new_folder, store):
    folder = write(new_folder(store), {"a.csv": b"1", "day=1/b.csv": b"22", "_SUCCESS": b""})

    in_folder, in_glob = list_files(folder), list_files(f"{folder}/*/?.csv")

    assert [(file.path, file.size) for file in in_folder] == [(f"{folder}/a.csv", 1), (f"{folder}/day=1/b.csv", 2)]
    assert in_glob == in_folder[1:]
    assert storage.read_bytes(in_glob[0].path) == b"22"


@pytest.mark.parametrize("store", ON_SERVERS)
def test_a_workspace_on_a_server_is_leased_dated_and_removed(new_folder, store):
    folder = write(new_folder(store), FILES)

    with exclusive(folder) as require_lease:
        require_lease()
        assert "leases" in storage.children(folder)
    assert abs(storage.modified(folder).timestamp() - time.time()) < 60
    assert storage.size(folder) == 11
    storage.remove(folder)

    assert (storage.exists(folder), storage.children(folder)) == (False, [])


@pytest.mark.parametrize("store", ON_SERVERS)
def test_reading_a_tile_fetches_each_of_its_bytes_once(new_folder, store, monkeypatch):
    folder, tile, values = new_folder(store), Tile(row=0, column=0, rows=1000, width=8), torch.rand(1000, 8)
    write_tile(folder, "t", tile, values)
    monkeypatch.setattr("rec_spark.bundle.tiles._NUMBERS_PER_CHUNK", 800)
    filesystem, fetched = storage.locate(folder)[0], []
    fetch = filesystem.cat_file
    monkeypatch.setattr(
        filesystem, "cat_file", lambda *path, **bounds: fetched.append(fetch(*path, **bounds)) or fetched[-1]
    )
    monkeypatch.setattr(filesystem, "open", None)
    target = torch.empty_like(values)

    read_into(target, tile, folder, "t", [tile])

    assert torch.equal(target, values)
    assert 32_000 < sum(map(len, fetched)) <= 32_000 + 256


def test_onelakes_account_is_taken_from_its_url(monkeypatch):
    monkeypatch.delenv("AZURE_STORAGE_CONNECTION_STRING", raising=False)
    monkeypatch.setenv("AZURE_STORAGE_ANON", "true")

    filesystem, name = storage.locate("abfss://sales@onelake.dfs.fabric.microsoft.com/lake.Lakehouse/Files")

    assert (filesystem.account_url, name) == ("https://onelake.blob.fabric.microsoft.com", "sales/lake.Lakehouse/Files")


@pytest.mark.parametrize(
    ("typed", "for_python", "for_spark"),
    [
        ("/mnt/nfs/w", "/mnt/nfs/w", "file:/mnt/nfs/w"),
        ("file:/a b/", "/a b", "file:/a b"),
        ("file:///a", "/a", "file:/a"),
        ("/dbfs/x", "/dbfs/x", "dbfs:/x"),
        ("dbfs:/x", "/dbfs/x", "dbfs:/x"),
        ("dbfs:/Volumes/c/s/v", "/Volumes/c/s/v", "/Volumes/c/s/v"),
        ("hdfs:/x", "hdfs:///x", "hdfs:///x"),
        ("s3a://lake/x/", "s3a://lake/x", "s3a://lake/x"),
    ],
)
def test_a_path_means_one_place_to_python_and_to_spark(typed, for_python, for_spark):
    assert (storage.absolute(typed), storage.for_spark(storage.absolute(typed))) == (for_python, for_spark)


def test_copies_that_are_published_together_never_touch_a_mapped_file(tmp_path):
    source = write(str(tmp_path / "source"), {"tile": bytes(range(256)) * 4096})
    target = tmp_path / "served/model"

    def publish_and_map(_):
        storage.publish_copy({"weights": source}, str(target), marker="whole")
        stat = (target / "weights/tile").stat()
        return stat.st_ino, stat.st_mtime_ns, int(np.memmap(target / "weights/tile", mode="r").sum())

    with ThreadPoolExecutor(8) as pool:
        (seen,) = set(pool.map(publish_and_map, range(16)))

    assert seen[2] == 255 * 128 * 4096
    assert os.listdir(target.parent) == ["model"]


def test_a_copy_that_fails_leaves_nothing_and_one_that_was_left_half_made_is_completed(tmp_path):
    source, target = write(str(tmp_path / "source"), FILES), tmp_path / "served/model"

    with pytest.raises(RecSparkError):
        storage.publish_copy({"weights": source, "items": "nowhere://items"}, str(target), marker="whole")
    assert os.listdir(target.parent) == []

    write(str(target / "weights"), {"a.npy": b"fi"})
    storage.publish_copy({"weights": source}, str(target), marker="whole")

    assert (read(target / "weights"), (target / "whole").exists()) == (FILES, True)


def cached(cache):
    """The first letter of each copy's file."""
    return sorted(path.read_text()[0] for path in cache.glob("*/tile"))


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """It has room for three copies of 1,000 bytes."""
    monkeypatch.setenv("REC_SPARK_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("REC_SPARK_CACHE_GB", "3.5e-6")
    return tmp_path / "cache"


def use_in_another_process(letters, folder):
    script = f"""
from rec_spark import storage
for letter in {letters!r}:
    storage.locate("memory://")[0].pipe(f"/{{letter}}/tile", letter.encode() * 1000)
    storage.local_copy(f"memory://{{letter}}")
"""
    run(sys.executable, "-c", script, cwd=folder)


def test_the_cache_gives_up_its_least_recently_used_copy_and_abandoned_drafts_but_nothing_else(cache, tmp_path):
    use_in_another_process("abc", tmp_path)
    use_in_another_process("a", tmp_path)
    write(str(cache), {f"{'0' * 24}.draft/tile": b"x", "mine/notes": b"n" * 9000})

    use_in_another_process("d", tmp_path)

    assert cached(cache) == ["a", "c", "d"]
    assert (cache / "mine/notes").exists()


def test_the_cache_keeps_a_copy_that_a_live_process_uses(cache, tmp_path, new_folder):
    storage.local_copy(write(new_folder("memory"), {"tile": b"a" * 1000}))
    use_in_another_process("bc", tmp_path)

    use_in_another_process("de", tmp_path)

    assert cached(cache) == ["a", "d", "e"]


def test_a_bound_that_is_no_number_is_refused(cache, new_folder, monkeypatch):
    monkeypatch.setenv("REC_SPARK_CACHE_GB", "10G")

    with pytest.raises(RecSparkError, match="REC_SPARK_CACHE_GB is '10G'"):
        storage.local_copy(write(new_folder("memory"), FILES))


def fail(monkeypatch, owner, function, *, on, times, error=None):
    """Make the first calls of a function fail, for the paths that contain `on`."""
    real, failures = getattr(owner, function), iter(range(times))

    def failing(path, *arguments, **options):
        if on in str(path) and next(failures, None) is not None:
            raise error or OSError(errno.EIO, "Input/output error")
        return real(path, *arguments, **options)

    monkeypatch.setattr(storage, "_SECONDS_BETWEEN_TRIES", (0, 0))
    monkeypatch.setattr(owner, function, failing)


def test_an_io_error_is_tried_again_and_never_means_that_a_file_is_missing(tmp_path, monkeypatch):
    path = f"{write(str(tmp_path), {'forgotten.json': b''})}/forgotten.json"
    fail(monkeypatch, os, "stat", on="forgotten.json", times=4)

    with pytest.raises(OSError, match="Input/output"):
        storage.exists(path)
    assert storage.exists(path)
    assert not storage.exists(f"{path}/below")


def test_a_folder_that_cannot_be_listed_is_not_left_out_of_a_copy(tmp_path, monkeypatch):
    source = write(str(tmp_path / "source"), FILES)
    fail(monkeypatch, os, "scandir", on="tiles", times=1)

    with pytest.raises(OSError, match="Input/output"):
        storage.publish_copy({"weights": source}, str(tmp_path / "copy"), marker="whole")


def test_a_lease_outlasts_an_io_error_and_an_error_of_the_stores_client(tmp_path, monkeypatch):
    monkeypatch.setattr(locking, "HEARTBEAT_SECONDS", 0.2)

    with locking.leased(str(tmp_path)) as require_lease:
        (lease,) = os.listdir(tmp_path / "leases")
        fail(monkeypatch, os, "stat", on=lease, times=1)
        fail(monkeypatch, storage, "open_file", on=lease, times=1, error=RuntimeError("The connection was reset."))
        require_lease()
        time.sleep(0.5)
        with pytest.raises(RecSparkError, match="Another run is at work"), locking.leased(str(tmp_path)):
            pass


@pytest.mark.parametrize("megabytes", [0, 1, 60])
@pytest.mark.parametrize("store", ON_SERVERS)
def test_an_object_is_written_with_no_move_and_a_failed_write_leaves_the_old(new_folder, monkeypatch, store, megabytes):
    folder, content = write(new_folder(store), {"a": b"old"}), b"x" * megabytes * 2**20
    monkeypatch.setattr(storage.locate(folder)[0], "mv", None)

    with pytest.raises(ZeroDivisionError), storage.atomic_write(f"{folder}/a") as file:
        file.write(content)
        raise ZeroDivisionError
    del file
    gc.collect()
    assert read(folder) == {"a": b"old"}

    with storage.atomic_write(f"{folder}/a") as file:
        file.write(content)
    assert (storage.children(folder), storage.size(f"{folder}/a")) == (["a"], len(content))


def test_a_copy_that_lands_late_is_complete_before_it_is_marked(new_folder, monkeypatch):
    def copy_later(filesystem, source, target, **_):
        filesystem.pipe_file(target, b"")
        threading.Timer(0.3, filesystem.pipe_file, (target, filesystem.cat_file(source))).start()

    monkeypatch.setattr(MemoryFileSystem, "cp_file", copy_later)
    source, target = write(new_folder("memory"), FILES), new_folder("memory")

    storage.publish_copy({"weights": source}, target, marker="whole")

    assert read(f"{target}/weights") == FILES
