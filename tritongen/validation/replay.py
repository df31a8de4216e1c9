"""Saves the request that failed a check, and sends it again.

The file is an `.npz` with the request's inputs under their own names, so any client can load it. Beside them it holds
the right answer, the wrong one, and the requests that were sent before it or with it.
"""

import hashlib
import io
import shlex
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from tritongen.accuracy.answers import comparable
from tritongen.accuracy.judge import Judge, describe, worst_score
from tritongen.data.arrays import Array, Feed, is_float, numpy_type
from tritongen.errors import BadInput
from tritongen.files.atomic import write_file
from tritongen.files.text import require_file
from tritongen.inference.loaded import LoadedModel
from tritongen.inference.sequences import Step, play
from tritongen.records.base import Part
from tritongen.records.results import Check, OutputScore
from tritongen.records.sequencing import Mark
from tritongen.server.client import RequestFailed
from tritongen.validation.oracle import Oracle

_NOTE = "tritongen/failure"


class Note(Part):
    model: str
    version: int | None
    check: str
    score: OutputScore | None
    """None where the server refused the request."""
    companions: int
    at_once: bool
    marks: tuple[Mark, ...] = ()


@dataclass(frozen=True)
class Failure:
    feed: Feed
    found: Feed
    expected: Feed
    companions: Sequence[Feed] = ()
    """The requests that came before it, or with `at_once`, together with it."""
    at_once: bool = False
    marks: Sequence[Mark] = ()
    """For sequences, the place of each companion, and then of the request itself."""


def save_failure(live: LoadedModel, check: str, score: OutputScore | None, failure: Failure) -> str | None:
    """Returns the command that replays it, or None if it cannot be saved."""
    subject = live.subject
    if subject.results is None:
        return None
    known = {"model": subject.name, "version": live.evidence.version, "check": check, "score": score}
    sent = {"companions": len(failure.companions), "at_once": failure.at_once, "marks": failure.marks}
    note = Note.model_validate(known | sent)
    parts = {"": failure.feed, "found/": failure.found, "expected/": failure.expected}
    parts |= {f"companion {index}/": feed for index, feed in enumerate(failure.companions)}
    arrays = {prefix + name: _storable(array) for prefix, feed in parts.items() for name, array in feed.items()}
    content, digest = io.BytesIO(), hashlib.sha256()
    with zipfile.ZipFile(content, "w") as archive:  # np.savez would take an input named `file` for its own argument.
        for name, array in (arrays | {_NOTE: np.array(note.model_dump_json())}).items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)
            digest.update(array.tobytes())
    path = subject.results / "failures" / f"{subject.name}-{digest.hexdigest()[:8]}.npz"
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_file(path, content.getvalue())
        server = live.endpoint.info
        where = {"embedded": [], "docker": ["--image", server.detail]}.get(server.kind, ["--server", server.detail])
        return shlex.join(["tritongen", "validate", str(subject.stored.folder.parent), "--replay", str(path), *where])
    return None


def read_failure(path: Path) -> tuple[Note, Failure]:
    require_file(path, "a saved request")
    try:
        with np.load(path, allow_pickle=False) as stored:
            arrays = {name: _restored(array) for name, array in stored.items()}
        note = Note.model_validate_json(arrays.pop(_NOTE).item())
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        remedy = "Give a file from the `failures` folder of the results; samples go in --data."
        raise BadInput("replay-invalid", path, "This is not a request that a failed check saved.", remedy) from error

    def taken(prefix: str) -> Feed:
        return {name.removeprefix(prefix): arrays.pop(name) for name in list(arrays) if name.startswith(prefix)}

    found, expected = taken("found/"), taken("expected/")
    companions = [taken(f"companion {index}/") for index in range(note.companions)]
    return note, Failure(arrays, found, expected, companions, note.at_once, note.marks)


def replay(live: LoadedModel, oracle: Oracle, note: Note, failure: Failure) -> Check:
    feeds = [*failure.companions, failure.feed]
    try:
        if failure.marks:
            replies = play(live, list(map(Step, feeds, failure.marks)))[-1:]
        elif failure.at_once:
            replies = live.infer_at_once(feeds * 4)[len(feeds) - 1 :: len(feeds)]
        else:
            replies = [live.infer(feed) for feed in feeds][-1:]
    except RequestFailed as error:
        return Check(name="replay", status="failed", detail=f"The request failed: {error.finding.message}")
    judge, answers = Judge(live.outputs, live.limits), [live.wire.reply(reply, failure.expected) for reply in replies]
    simulate = None if failure.marks or live.subject.expected else partial(oracle.simulate, failure.feed)
    for found in answers:
        judge.add(failure.feed, found, failure.expected or found, simulate)
    scores = judge.scores()
    passed, detail = worst_score(scores).passed, describe(worst_score(scores))
    # Some faults show only over many samples, and then one request can only show whether its answer is still the same.
    if note.score and any(_is_wrong_as_before(note.score, found, failure) for found in answers):
        passed, detail = False, f"The answer is as wrong as in the check '{note.check}': {describe(note.score)}"
    return Check(
        name="replay", status="passed" if passed else "failed", detail=detail, samples=judge.samples, outputs=scores
    )


def _is_wrong_as_before(score: OutputScore, found: Feed, failure: Failure) -> bool:
    sides = [side.get(score.output) for side in (found, failure.found, failure.expected)]
    now, wrong, right = (
        (side for side in sides if side is not None) if all(s is not None for s in sides) else [None] * 3
    )
    if now is None or wrong is None or right is None or now.shape != wrong.shape:
        return False
    if right.shape != now.shape:
        return bool(np.allclose(now.astype(float), wrong.astype(float), rtol=1e-3))
    if not is_float(right):
        return bool((comparable(now) != comparable(wrong)).sum() < (comparable(now) != comparable(right)).sum())
    distances = [np.square(now.astype(float) - side.astype(float)) for side in (wrong, right)]
    if score.channel and score.channel[0] < now.ndim and score.channel[1] < now.shape[score.channel[0]]:
        distances = [np.take(distance, score.channel[1], score.channel[0]) for distance in distances]
    return bool(np.nansum(distances[0]) < np.nansum(distances[1]))


def _storable(array: Array) -> Array:
    """Without pickle, NumPy stores neither objects nor bfloat16."""
    if array.dtype == object:
        return comparable(array).astype(bytes)
    return array.astype(np.float32) if array.dtype == numpy_type("BF16") else array


def _restored(array: Array) -> Array:
    return array.astype(object) if array.dtype.kind == "S" else array
