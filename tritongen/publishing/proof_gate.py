"""The gate that `publish` and `bundle` share: whether the records prove a model, and hold nothing against it."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from tritongen.comparison.loading import load_results, measured
from tritongen.comparison.standing import judged_in
from tritongen.findings import Finding
from tritongen.options import Sources, source_list
from tritongen.publishing.proof import Allowed, Objection, objections, regressions
from tritongen.records.results import Results
from tritongen.repository.listing import StoredModel, judged_alone
from tritongen.repository.results_folder import results_folder


def read_records(repository: Path, named: Sources) -> list[Results]:
    """Return the named records and those beside the repository, so that naming others cannot hide a failure."""
    default = results_folder(repository, None)
    paths = [*map(Path, source_list(named)), *([default] if any(default.glob("*.json")) else [])]
    loaded = [record for path in paths for record in load_results(path)]
    comparisons = [record for record in loaded if record.parts]  # `measured` keeps only the parts of these.
    return [*measured(loaded), *comparisons]


class ProofGate:
    def __init__(self, models: Sequence[StoredModel], records: Sequence[Results], allowed: Allowed) -> None:
        self._records, self._allowed = records, allowed
        self._entries = list(judged_in(records))
        self._alone = {model.name for model in judged_alone(models)}

    def objections(self, versions: Sequence[StoredModel]) -> Iterator[Objection]:
        """Yield what speaks against these versions of one model."""
        for version in versions:
            title = f"{version.name} version {version.version}" if len(versions) > 1 else version.name
            raised = [
                *objections(version, self._entries, self._allowed, is_step=version.name not in self._alone),
                *regressions(version, self._records, self._allowed),
            ]
            yield from (replace(objection, outcome=replace(objection.outcome, subject=title)) for objection in raised)


def proof_findings(
    repository: Path, models: Sequence[StoredModel], results: Sources, allowed: Allowed
) -> list[Finding]:
    """Judge every version that the models serve. An error among the findings is a refusal."""
    gate = ProofGate(models, read_records(repository, results), allowed)
    served = [[model.at(version) for version in sorted(model.served_versions)] for model in models]
    return [objection.finding for versions in served for objection in gate.objections(versions)]
