"""Sends the request that failed a check again, or where only a reference to it is left, repeats the check."""

from functools import partial
from pathlib import Path

import numpy as np

from tritongen.accuracy.answers import comparable
from tritongen.accuracy.judge import Judge, describe, worst_score
from tritongen.data.arrays import Feed, is_float
from tritongen.data.samples import Samples
from tritongen.errors import BadInput
from tritongen.files.digests import path_digest
from tritongen.inference.loaded import LoadedModel
from tritongen.inference.sequences import Step, play
from tritongen.options import Options
from tritongen.records.results import Check, OutputScore
from tritongen.repository.references import find_file
from tritongen.repository.store import read_record
from tritongen.server.client import RequestFailed
from tritongen.validation.checks import CheckRunner
from tritongen.validation.failures import Failure, Note, SampleFile, SampleOption, keep_whole, read_failure
from tritongen.validation.oracle import Oracle


def options_for_replay(path: Path, repository: Path, given: Options) -> Options:
    """Add the model's name, and the samples if the request has to be made from them again."""
    note, failure = read_failure(path)
    options = given.copy()
    options["name"] = name = given.get("name") or note.model
    if failure is None:
        for option, samples in note.samples.items():
            options[option] = _find_samples(option, samples, repository / name, given)
    return options


def _find_samples(option: SampleOption, samples: SampleFile, folder: Path, given: Options) -> Path:
    reference = samples.file
    if stated := given.get(option):
        file = Samples(Path(stated)).file
        if file.exists() and path_digest(file) == reference.digest:
            return Path(stated)
        message = f"The request was made from {reference.location}, and this is not what that held then."
        raise BadInput("data-missing", stated, message, "Give those samples, or validate again.")
    sample_file = find_file(reference, folder)
    if sample_file is None:
        fate = "has changed" if (folder.resolve() / reference.location).exists() else "is gone"
        message = f"The request was made from {reference.location}, which {fate}, and the cache does not have it."
        raise BadInput("data-missing", folder.name, message, f"Give those samples with --{option}, or validate again.")
    path = sample_file.with_name(f"{sample_file.name}:{samples.function}") if samples.function else sample_file
    if sample_file.suffix == ".py":  # A saved request may come from anywhere, so it cannot choose code to run.
        record = read_record(folder)
        named = (record.data.digest, record.data_function) if record and record.data else None
        if named != (reference.digest, samples.function):
            message = "The request was made by code that the model's record does not name."
            raise BadInput("data-missing", folder.name, message, f"To run it, give --{option} {path}.")
    return path


def replay(loaded: LoadedModel, oracle: Oracle, note: Note, failure: Failure | None) -> Check:
    if failure is None:
        return _repeat_check(loaded, oracle, note)
    keep_whole(loaded.subject, note, failure)
    return _send_again(loaded, oracle, note, failure)


def _repeat_check(loaded: LoadedModel, oracle: Oracle, note: Note) -> Check:
    """Run the failed check again on the same samples. The checks that it builds on run too."""
    runner = CheckRunner(loaded, oracle)
    with oracle.remembering():
        checks = [runner.every_sample()] if note.check == loaded.client.protocol else runner.run()
    check = next((check for check in checks if check.name == note.check and check.status != "not run"), None)
    if check is None:
        detail = f"The check '{note.check}' does not run on this model and server."
        return Check(name="replay", status="inconclusive", detail=detail)
    detail = f"The check '{note.check}' was repeated on the samples: {check.detail}"
    return check.updated(name="replay", detail=detail)


def _send_again(loaded: LoadedModel, oracle: Oracle, note: Note, failure: Failure) -> Check:
    feeds = [*failure.companions, failure.feed]
    try:
        if failure.marks:
            replies = play(loaded, list(map(Step, feeds, failure.marks)))[-1:]
        elif failure.at_once:
            replies = loaded.infer_at_once(feeds * 4)[len(feeds) - 1 :: len(feeds)]
        else:
            replies = [loaded.infer(feed) for feed in feeds][-1:]
    except RequestFailed as error:
        return Check(name="replay", status="failed", detail=f"The request failed: {error.finding.message}")
    judge = Judge(loaded.outputs, loaded.limits)
    answers = [loaded.wire.reply(reply, failure.expected) for reply in replies]
    simulate = None if failure.marks or loaded.subject.expected else partial(oracle.simulate, failure.feed)
    for found in answers:
        judge.add(failure.feed, found, failure.expected or found, simulate)
    scores = judge.scores()
    passed, detail = worst_score(scores).passed, describe(worst_score(scores))
    # Some faults show only over many samples, and then one request can only show whether its answer is still the same.
    if note.score and any(_is_wrong_as_before(note.score, found, failure) for found in answers):
        passed = False
        detail = f"The answer is as wrong as in the check '{note.check}': {describe(note.score)}"
    return Check(
        name="replay", status="passed" if passed else "failed", detail=detail, samples=judge.samples, outputs=scores
    )


def _is_wrong_as_before(score: OutputScore, found: Feed, failure: Failure) -> bool:
    """Is the new answer nearer to the saved wrong answer than to the right one?"""
    now, wrong, right = (side.get(score.output) for side in (found, failure.found, failure.expected))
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
