"""Validations from the first format of results, which have the digest of one file and none of the whole model.

`records/older.py` cannot upgrade them on loading, since what they prove depends on the model that is published.
"""

from collections.abc import Sequence

from tritongen.comparison.standing import Judged
from tritongen.records.results import Validation
from tritongen.repository.listing import StoredModel
from tritongen.verdict.outcome import Outcome

NOT_COVERED = "Its records cover neither external weights, plugins, Python files, steps nor a changed config."


def still_applying(model: StoredModel, arch: str | None, entries: Sequence[Judged], model_digest: str) -> list[Judged]:
    """Return the old-format entries that still apply. A pass applies only if the one file is the whole model."""
    record = model.record
    if record is None:
        return []
    plan = next((plan for plan in model.plans if plan.arch == arch), None)
    file_digest = plan.digest if plan else record.files.get(f"{record.version}/model.onnx")
    same_file = [entry for entry in entries if file_digest and entry.result.artifact_digest == file_digest]
    # A later record of the same file under another digest shows that the rest of the model has changed since.
    if any(entry.result.model_digest not in (None, model_digest) for entry in same_file):
        return []
    older = [entry for entry in same_file if entry.result.model_digest is None]
    validations = [entry.result for entry in older if isinstance(entry.result, Validation)]
    batch_sizes = {validation.interface.max_batch_size for validation in validations if validation.interface}
    has_plugins = any(name.startswith(f"{record.version}/plugin.") for name in record.files)
    if has_plugins or not batch_sizes <= {model.config.max_batch_size}:
        return [entry for entry in older if entry.result.status == "failed"]
    return older


def remark_on(name: str, subject_text: str, validations: Sequence[Validation]) -> Outcome | None:
    """Say what is left unproven, if all the validations have the old format."""
    if not validations or any(validation.model_digest for validation in validations):
        return None
    message = (
        f"{subject_text} was validated by an earlier tritongen, whose record covers that one file. It covers neither "
        "the config, the labels and the warm-up, nor the channels, decisions and sizes that are checked now."
    )
    return Outcome("not run", name, message, "evidence-partial", "Validate it again to cover those.")
