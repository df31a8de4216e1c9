import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import cli, codes, snapshot

import tritongen
from tritongen.errors import BadInput
from tritongen.files.cache import cached_folder
from tritongen.files.cache_areas import TRASH

FILLING = """
import sys
from tritongen.files.cache import cached_folder, scratch_folder

def fill(folder):
    (folder / "half").write_text("1")
    print(flush=True)
    sys.stdin.readline()

with scratch_folder():
    cached_folder("plans", "a" * 64, fill)
"""
KILLED_WHILE_DELETING = """
import os, tritongen
unlink = os.unlink
os.unlink = lambda *arguments, **options: (unlink(*arguments, **options), os._exit(9))
tritongen.cache(prune=True)
"""


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITONGEN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def entry(root, letter, size=1000, days=0):
    folder = root / "plans" / (letter * 64)
    folder.mkdir(parents=True)
    for name in ("model.plan", "log"):
        (folder / name).write_bytes(bytes(size // 2))
    os.utime(folder, (time.time() - days * 86400,) * 2)
    return folder


def left(root):
    return "".join(sorted(path.name[0] for path in root.glob("plans/[a-f]*")))


@pytest.mark.server
def test_it_is_shown_by_area_and_pruned_by_age_and_size(root):
    assert (tritongen.cache().cache.areas, root.exists()) == ((), False)
    for letter, days in zip("abcd", (1, 40, 10, 5), strict=True):
        entry(root, letter, days=days)
    assert [(area.name, area.entries, area.bytes) for area in tritongen.cache().cache.areas] == [("plans", 4, 4000)]
    assert "would remove 1.0 kB, and leave 3.0 kB" in cli("cache", "--prune", "--older-than", "30d", "--dry-run").stdout
    assert left(root) == "abcd"
    for limits, expected in (({"older_than": "30d"}, "acd"), ({"max_size": "2kB"}, "ad"), ({}, "")):
        tritongen.cache(prune=True, **limits)
        assert left(root) == expected


def test_an_entry_in_use_stays_and_counts_as_just_used(root):
    entry(root, "a", days=40), entry(root, "b")
    cached_folder("plans", "a" * 64, pytest.fail)
    results = tritongen.cache(prune=True, max_size=0)
    assert (left(root), codes(results), results.cache.areas[0].in_use) == ("a", ["cache-in-use"], 1)
    assert results.cache.areas[0].last_used.timestamp() > time.time() - 86400


@pytest.mark.parametrize(
    "options",
    [
        {"older_than": "30d"},
        {"dry_run": True},
        *({"prune": True, "older_than": age} for age in ("30", "3m", "-1d", "")),
        *({"prune": True, "max_size": size} for size in ("20", "lots", "1,5GB", -1, "")),
    ],
)
def test_an_unclear_limit_removes_nothing(root, options):
    entry(root, "a", days=400)
    with pytest.raises(BadInput):
        tritongen.cache(**options)
    assert left(root) == "a"


def test_a_users_files_stay_and_links_are_not_followed(root, tmp_path):
    outside = entry(tmp_path / "outside", "b").parent
    (entry(root, "a") / "link").symlink_to(outside)
    (root / "plans" / ("c" * 64)).symlink_to(outside / ("b" * 64))
    (root / "conversions").symlink_to(outside)
    own = ["notes", "models/resnet/model.onnx", f"models/{'d' * 64}", "jobs/tmp_results/x", "jobs/run-0123456789ab/x"]
    for path in (root / name for name in own):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    (root / "models" / TRASH).symlink_to(outside)
    before = snapshot(outside)
    results = tritongen.cache(prune=True)
    assert ([(area.name, area.removed) for area in results.cache.areas], left(root)) == ([("plans", 1)], "c")
    assert (snapshot(outside), codes(results)) == (before, ["cache-linked"])
    assert [(root / name).read_text() for name in own] == ["mine"] * len(own)


@pytest.mark.server
def test_what_is_being_filled_stays_until_its_process_is_killed(root):
    with subprocess.Popen([sys.executable, "-c", FILLING], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as filling:
        filling.stdout.readline()
        during = tritongen.cache(prune=True).cache.areas
        filling.kill()
    assert [(area.name, area.in_use, area.removed) for area in during] == [("plans", 1, 0), ("jobs", 1, 0)]
    tritongen.cache(prune=True, older_than="30d")
    assert not left(root)
    tritongen.cache(prune=True)
    assert not list(root.glob("jobs/tritongen-*"))


def test_a_killed_prune_leaves_no_half_entry(root):
    entry(root, "a")
    assert subprocess.run([sys.executable, "-c", KILLED_WHILE_DELETING]).returncode == 9
    assert len(snapshot(root / "plans")) == 1
    assert os.listdir(cached_folder("plans", "a" * 64, lambda folder: (folder / "new").touch())) == ["new"]
    assert tritongen.cache(prune=True, older_than="30d").cache.areas[0].removed_bytes == 500
    assert not os.listdir(root / "plans" / TRASH)


@pytest.mark.server
def test_a_run_passes_while_the_cache_is_pruned_without_pause(own_cache, zoo_model, tmp_path):
    source, held = zoo_model("plain_batch"), set()
    plans = ["build", source, "-o", tmp_path / "plans", "--backend", "tensorrt_rtx", "--arch", "sm86"]
    served = ["run", source, "-o", tmp_path / "served", "--backend", "onnxruntime", "--precision", "fp16"]
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(lambda: [cli(*plans), cli(*served, "--concurrency", 1, "--seconds", 0.2)])
        while not running.done():
            results = tritongen.cache(prune=True)
            assert results.passed, results.findings
            held |= {area.name for area in results.cache.areas if area.in_use}
            time.sleep(0.01)
    assert [done.returncode for done in running.result()] == [0, 0], running.result()
    assert held >= {"plans", "jobs", "conversions", "backends", "servers"}
    # So every name that those commands gave is one that the prune knows.
    tritongen.cache(prune=True)
    assert [path for path in own_cache.glob("*/*") if not path.parent.is_symlink() and path.name != TRASH] == []
