"""Seeded sequences of publish, rollback, kill and failed write, under a polling Triton with clients.

It also measures what an object store cannot make atomic, and what Triton downloads after many releases. It needs
SeaweedFS, and root for the mount point. `--sequences N` sets their number, 200 by default.
"""

import argparse
import math
import multiprocessing
import threading
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

import numpy as np
from harness import heading, report, scratch
from object_store import object_store
from release_sequences import KINDS, built, mounted, play, run, under_load
from releases import from_spec, linear

from tritongen.files.stores import FileStore

PLACES = ("folder", "mount", "s3")


def sequences_of(kind, folder, count):
    totals = Counter()
    for place in PLACES:
        with ExitStack() as stack:
            destination = f"s3://store/{kind}" if place == "s3" else folder / f"{place}-{kind}"
            if place == "mount":
                stack.enter_context(mounted(destination))
            run("publish", built(folder, kind, 1), destination)
            load, numbers, replicas = stack.enter_context(under_load(destination)), [1], 0
            for seed in range(count):
                replicas += play(f"{place} {kind} {seed}", kind, destination, folder, load, numbers)
        own = Counter(sequences=count, replicas=replicas, requests=len(load.seen) + len(load.failures))
        own.update(failed=len(load.failures), mixed=len(load.mixed))
        print(f"  {kind}, {place}: {dict(own)} {set(load.failures) or ''}", flush=True)
        totals.update(own)
    return totals


def downloaded_after(releases, folder):
    destination = f"s3://store/after-{releases}"
    for number in range(1, releases + 1):
        run("publish", built(folder, "plain", number), destination)
    return sum(size for size, _ in FileStore(destination).listing("top").values())


def seconds_incomplete(folder, megabytes):
    """How long a first upload shows a part of a model that needs several files, as a poll of the store sees it."""
    side, name = round(math.sqrt(megabytes * 1e6 / 4)), f"first-{megabytes}"
    (folder / f"{name}.txt").write_text("".join(f"class {index}\n" for index in range(side)))
    source = linear(folder / f"{name}.onnx", np.eye(side))
    repository = from_spec(folder, name, models={"m": {"source": source, "labels": f"{name}.txt"}})
    place, listings, done = FileStore(f"s3://store/{name}"), [], threading.Event()

    def watch():
        while not done.is_set():
            listings.append((set(place.listing("m")), time.perf_counter()))

    watcher = threading.Thread(target=watch)
    watcher.start()
    run("publish", repository, place.shown)
    done.set()
    watcher.join()
    needed = {key for key in place.listing("m") if not key.endswith("tritongen.json")}
    begun = next(at for seen, at in listings if seen)
    return next(at for seen, at in listings if needed <= seen) - begun


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequences", type=int, default=200)
    each = math.ceil(parser.parse_args().sequences / (len(KINDS) * len(PLACES)))
    heading("Releases under a polling Triton")
    with scratch() as folder:
        (folder / "store").mkdir()
        with object_store(folder / "store", "127.0.0.1"):
            growth = downloaded_after(20, folder / "many") / downloaded_after(2, folder / "many")
            report("bytes in a model's folder on S3 after 20 releases, against 2", growth, "times", at_most=1.01)
            for megabytes in (1, 200):
                seconds = seconds_incomplete(folder, megabytes)
                report(f"a first upload of {megabytes} MB to S3 is seen incomplete for", seconds, "s")
            with ProcessPoolExecutor(len(KINDS), multiprocessing.get_context("spawn")) as pool:
                totals = sum(pool.map(sequences_of, KINDS, [folder] * len(KINDS), [each] * len(KINDS)), Counter())
    for what in ("sequences", "replicas", "requests"):
        report(what, totals[what])
    report("requests that failed", totals["failed"], at_most=0)
    report("requests that met two releases", totals["mixed"], at_most=0)
