"""200 kills at random points. Any loss stops it with a failed assertion."""

import random

from harness import heading, report, scratch
from kills import kill_builds, kill_merges, kill_set_ups

heading("Kills")
for name, kill, count in (("build", kill_builds, 100), ("merge", kill_merges, 80), ("set-up", kill_set_ups, 20)):
    with scratch() as folder:
        report(
            f"{count} kills of {name} lost nothing; those that cut a write short", kill(folder, count, random.Random(0))
        )
