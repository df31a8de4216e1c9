"""Right conversions and planted faults of the five models, each with its answers and what it truly costs."""

import zlib
from dataclasses import dataclass
from itertools import product

import numpy as np
import onnx
import onnxruntime
from injector import FAULTS, STRENGTHS, plant

import tritongen
from tritongen.accuracy.baseline import Outputs
from tritongen.accuracy.judge import Judge
from tritongen.accuracy.limits import DEFAULT_BUDGET, limits_for
from tritongen.records.checks import Tolerance
from tritongen.records.model import ModelRecord
from tritongen.spec.schema import Checks

PRECISIONS = ("fp32", "fp16", "int8")
CONVERSIONS = [("fp16", "max"), ("bf16", "max"), ("fp8", "max"), *product(["int8"], ["max", "percentile", "entropy"])]
_ANYTHING = {"max_error": 1000, "max_changed": 1}


@dataclass(frozen=True)
class Trial:
    task: str
    precision: str
    what: str
    model: onnx.ModelProto
    cost: float
    """The share of the task's score that it loses over all samples. For a fault, that is beyond the conversion's."""
    exchanges: list
    """For each request: its inputs, the trial's outputs and the source model's."""
    batches: bool

    @property
    def is_harmful(self):
        return self.cost > DEFAULT_BUDGET


def scores_of(trial):
    """By the judge that validation uses, with the default limits and no labels."""
    limits = limits_for(trial.precision, "fp32", False, Checks())
    judge = Judge(Outputs(list(trial.exchanges[0][2]), trial.batches), limits)
    for exchange in trial.exchanges:
        judge.add(*exchange)
    return judge.scores()


class Trials:
    def __init__(self, task, folder, seed):
        self.task, self._folder, self._seed = task, folder, seed
        self.source = onnx.load(task.model)
        rows, name = 8 if task.batches else 1, self.source.graph.input[0].name
        self._feeds = [{name: task.samples[start : start + rows]} for start in range(0, len(task.samples), rows)]
        self._expected = self._run(self.source)
        self.score = self._score(self._expected)
        self._ranges = self._measure_ranges()

    def converted(self, precision, method="max", draw=0):
        """By tritongen's own conversion, calibrated on a seeded half of the calibration samples."""
        return onnx.load(self._build(precision, method, draw, "converted") / "m/1/model.onnx")

    def conversions(self, draws, chosen=CONVERSIONS):
        """Each is judged on all samples, and then on smaller and smaller seeded subsets, which are noisier."""
        for (precision, method), draw in product(chosen, range(draws)):
            model = self.converted(precision, method, draw)
            yield self._trial(
                precision, f"{method} calibration, draw {draw}", model, self.score, len(self._feeds) >> draw
            )

    def faults(self, precision, kinds=FAULTS, strengths=STRENGTHS):
        model = self.converted(precision)
        before = min(self.score, self._score(self._run(model)))
        for kind, strength in product(kinds, strengths):
            seed = zlib.crc32(repr((self._seed, self.task.name, precision, kind, strength)).encode())
            yield self._trial(
                precision, f"{kind} at {strength}", plant(model, self._ranges, kind, strength, seed), before
            )

    def validated(self, trial):
        """The results of `validate`, with the trial's model in the place of the one that was built."""
        repository, samples = self._build(trial.precision, "max", 0, "served"), self._folder / "samples.npz"
        # The build was let through on any error, and validation has to use the default limits.
        record = ModelRecord.load(repository / "m/tritongen.json").model_copy(update={"tolerance": Tolerance()})
        (repository / "m/tritongen.json").write_text(record.to_json())
        onnx.save(trial.model, repository / "m/1/model.onnx")
        feeds = [feed for feed, _, _ in trial.exchanges]
        np.savez(samples, **{name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]})
        return tritongen.validate(repository, data=samples, server="embedded")

    def _build(self, precision, method, draw, purpose):
        folder = self._folder / f"{self.task.name}-{precision}-{method}-{draw}-{purpose}"
        folder.mkdir(exist_ok=True)
        name = self.source.graph.input[0].name
        np.savez(folder / "calibration.npz", **{name: self._half_of(self.task.calibration, draw)})
        options = {"calibration": folder / "calibration.npz", "quantization": {"method": method}}
        options |= {"name": "m", "backend": "onnxruntime", "precision": precision, "tolerance": _ANYTHING}
        results = tritongen.build(self.task.model, folder / "repository", **options)
        assert results.passed, results.findings
        return folder / "repository"

    def _trial(self, precision, what, model, before, requests=None):
        found = self._run(model)
        exchanges = list(zip(self._feeds, found, self._expected, strict=True))
        picked = np.random.RandomState(zlib.crc32(f"{self._seed} {what}".encode())).permutation(len(exchanges))
        judged = [exchanges[index] for index in sorted(picked[:requests])]
        return Trial(self.task.name, precision, what, model, before - self._score(found), judged, self.task.batches)

    def _half_of(self, samples, draw):
        return samples[np.random.RandomState([self._seed, draw]).permutation(len(samples))[::2]]

    def _score(self, answers):
        arrays = [next(iter(answer.values())) for answer in answers]
        return self.task.score(list(np.concatenate(arrays)) if self.task.batches else arrays)

    def _run(self, model):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC  # As it is served.
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        names = [output.name for output in session.get_outputs()]
        return [dict(zip(names, session.run(None, feed), strict=True)) for feed in self._feeds]

    def _measure_ranges(self):
        model = onnx.ModelProto()
        model.CopyFrom(self.source)
        nodes = [node for node in model.graph.node if node.op_type in ("Relu", "Conv", "Gemm")]
        outputs = {output.name for output in model.graph.output}
        model.graph.output.extend(onnx.ValueInfoProto(name=n.output[0]) for n in nodes if n.output[0] not in outputs)
        answers = self._run(model)[:16]
        tensors = {node.name: np.concatenate([answer[node.output[0]] for answer in answers]) for node in nodes}
        return {name: (tensor.shape, float(tensor.max())) for name, tensor in tensors.items()}
