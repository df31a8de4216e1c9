"""Records a few generated requests with a model's answers, to show later that another server runs that model."""

from contextlib import suppress
from pathlib import Path

from tritongen.accuracy.judge import describe, worst_score
from tritongen.errors import BadInput
from tritongen.files.atomic import write_file
from tritongen.files.cache import scratch_folder
from tritongen.inference.loaded import LoadedModel
from tritongen.recording.archive import answers_file, packed
from tritongen.recording.folder import OpenRecording, RecordingWriter
from tritongen.recording.judging import ReplayJudge
from tritongen.recording.limits import ReplayLimits
from tritongen.recording.recorder import Recorder, answers_to
from tritongen.records.base import Status
from tritongen.records.recording import RecordedModel


def generated_answers(loaded: LoadedModel) -> bytes | None:
    """Return the archive of one version. None if no inputs can be generated that the model takes."""
    with scratch_folder() as folder, suppress(BadInput):
        writer = RecordingWriter(folder)
        Recorder(writer).record_generated(loaded)
        if writer.models:
            return packed({loaded.version: writer.close()}, {})
    return None


def keep_generated_answers(loaded: LoadedModel, results: Path, model_digest: str) -> None:
    """Save the archive in the results folder. A folder that cannot be written is reported when the record is saved."""
    if content := generated_answers(loaded):
        path = results / answers_file(model_digest)
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_file(path, content)


def judge_answers(loaded: LoadedModel, recording: OpenRecording, recorded: RecordedModel) -> tuple[Status, str]:
    """Ask only whether the server computes this model. What the model's precision costs was judged by validation."""
    is_noisy = recorded.differs_from_itself
    judge = ReplayJudge(loaded, recorded, ReplayLimits(loaded, recorded.arithmetic, is_noisy=is_noisy))
    for conversation in recording.conversations(recorded):
        requests = [exchange.request for exchange in conversation]
        judge.add(conversation, answers_to(loaded, requests), answers_to(loaded, requests) if is_noisy else ())
    scores, random = tuple(judge.scores()), judge.random_outputs()
    if not (worst := worst_score(scores)).passed:
        return "failed", f"its answers are not those that were recorded: {describe(worst).rstrip('.')}"
    if all(score.unproven or score.output in random for score in scores):
        return "inconclusive", "its answers are random or never vary, so they cannot show which model gives them"
    return "passed", f"it answers {recorded.requests} generated requests as they were recorded"
