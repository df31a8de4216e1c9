"""300 kills at random points. Any loss stops it with a failed assertion."""

import random

from harness import heading, report, scratch
from kills import kill_builds, kill_merges, kill_releases, kill_set_ups
from object_store import object_store

heading("Kills")
for name, kill, count in (("build", kill_builds, 100), ("merge", kill_merges, 80), ("set-up", kill_set_ups, 20)):
    with scratch() as folder:
        report(
            f"{count} kills of {name} lost nothing; those that cut a write short", kill(folder, count, random.Random(0))
        )
with scratch() as folder, object_store(folder, "127.0.0.1"):
    for kind, destination, count in (("a folder", None, 60), ("an object store", "s3://store/live", 40)):
        (folder / kind).mkdir()
        left = kill_releases(folder / kind, count, random.Random(0), destination)
        report(f"{count} kills of publish and rollback on {kind}; those that left the new", left.count("new"))
