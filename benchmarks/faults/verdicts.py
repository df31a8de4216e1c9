"""The two routes to a verdict. This is the only file of the benchmark that calls the judge."""

import json
import shutil
import tempfile
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from conversions import NAME
from storage import cache_root, remembered
from tasks import ROWS

import tritongen
from tritongen.accuracy.judge import Judge, describe, worst_score
from tritongen.accuracy.metrics import describe_metric
from tritongen.accuracy.reference_stats import Outputs
from tritongen.files.digests import file_digest
from tritongen.inference.simulation import Simulation, limits_of
from tritongen.inference.under_test import ModelUnderTest
from tritongen.records.model import MODEL_RECORD
from tritongen.repository.listing import list_models
from tritongen.spec.schema import Settings
from tritongen.verdict.rule import worst


class Verdict(NamedTuple):
    status: str
    """`passed`, `failed` or `inconclusive`."""
    detail: str


def judged(repository, answer):
    """Judges `answer`, a function from a request to its reply, as the model of a good build, with no server.

    Consecutive samples in batches of `ROWS` are the requests whose replies a large model already has on disk.
    """
    subject, simulation, expected = _under_test(repository)
    interface = subject.interface
    outputs = Outputs([tensor.name for tensor in interface.outputs], interface.max_batch_size > 0)
    judge = Judge(outputs, limits_of([simulation], simulation.precision, subject.settings))
    samples, rows = dict(np.load(subject.data.path)), ROWS if outputs.by_row else 1
    for start in range(0, len(next(iter(samples.values()))), rows):
        feed = {name: array[start : start + rows] for name, array in samples.items()}
        judge.add(feed, answer(feed), expected(feed), partial(simulation.run, feed))
    score = worst_score(judge.scores())
    if not score.passed:
        return Verdict("failed", describe(score))
    status = worst(["passed", *(estimate.status for estimate in judge.estimates())])
    return Verdict(status, "; ".join([describe(score), *map(describe_metric, judge.estimates())]))


@lru_cache(maxsize=2)
def _under_test(repository):
    (model,) = list_models(repository)
    subject = ModelUnderTest(model, Settings())
    simulation, folder = Simulation(subject, None), cache_root() / "references" / subject.source.digest[:16]
    return subject, simulation, remembered(lambda feed: subject.reference.run(feed), folder)


def validated(cases):
    """Serves the cases of one model from one repository, and returns the verdict of `tritongen validate` on each."""
    if not cases:
        return []
    # As deep as the good builds, so that the relative paths in their records still lead to the source and the samples.
    with tempfile.TemporaryDirectory(dir=cases[0].repository.parents[1]) as folder:
        repository, names = Path(folder, "repository"), [f"case{index}" for index in range(len(cases))]
        for name, case in zip(names, cases, strict=True):
            _copy_model(case.repository / NAME, repository / name)
            onnx.save(case.graph(), repository / name / "1/model.onnx")
        results = tritongen.validate(repository, server="embedded")
    verdicts = {validation.model: _verdict(validation) for validation in results.validations}
    if missing := set(names) - verdicts.keys():
        raise RuntimeError(f"validate gave no verdict on {sorted(missing)}: {results.findings}")
    return [verdicts[name] for name in names]


def _copy_model(source, target):
    """Copies a model's folder under another name, without its model file."""
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("model.onnx"))
    config, record = target / "config.pbtxt", json.loads((target / MODEL_RECORD).read_text())
    config.write_text(config.read_text().replace(f'name: "{NAME}"', f'name: "{target.name}"', 1))
    record["files"][config.name] = file_digest(config)
    (target / MODEL_RECORD).write_text(json.dumps(record | {"name": target.name, "model": target.name}))


def _verdict(validation):
    details = [f"{check.name}: {check.detail}" for check in validation.checks if check.status == validation.status]
    details = details[:1] + [describe_metric(metric) for metric in validation.metrics if metric.is_estimate]
    return Verdict(validation.status, "; ".join(details) or validation.detail)
