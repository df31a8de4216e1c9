"""Explains the plans of a stored model, and holds them to its `expect`."""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import reduce
from operator import or_
from pathlib import Path
from typing import Any

from tritongen import containers
from tritongen.engines.difference import difference
from tritongen.engines.explanation import explanation_of
from tritongen.engines.facts import EngineFacts
from tritongen.engines.graph_facts import GraphFacts, graph_facts
from tritongen.engines.reading import parse_facts, read_facts
from tritongen.engines.remarks import expectation_findings, expectations, gain_findings, remarks
from tritongen.errors import BadInput, TritongenError
from tritongen.findings import Finding
from tritongen.plans.profiling import profile_plan
from tritongen.plans.schedule import built_here
from tritongen.plans.toolchains import Library, find_environment
from tritongen.precisions import is_quantized
from tritongen.records.checks import Expect
from tritongen.records.engine import Difference, Expectation, Explanation
from tritongen.records.model import OnnxRecord, PlanRecord
from tritongen.records.results import Gate, Results
from tritongen.repository.fingerprint import model_digest
from tritongen.repository.listing import StoredModel
from tritongen.repository.references import find_source
from tritongen.spec.schema import Builder, RepositorySettings
from tritongen.targets.gpus import Gpu, local_gpus


@dataclass
class Inspection:
    builder: Builder = field(default_factory=Builder)
    """Its `python` or `trtexec` is the TensorRT that times the plans."""
    measure: bool | None = None
    """Whether to time the plans. That runs them, so by default only those that this machine built are timed."""
    findings: list[Finding] = field(default_factory=list)
    explanations: list[Explanation] = field(default_factory=list)
    expectations: list[Expectation] = field(default_factory=list)
    differences: list[Difference] = field(default_factory=list)
    gates: list[Gate] = field(default_factory=list)
    _seen: list[tuple[OnnxRecord, PlanRecord, Explanation]] = field(default_factory=list)

    def add(self, explanation: Explanation, expect: Expect | None = None) -> None:
        self.explanations.append(explanation)
        self.findings += remarks(explanation)
        for expectation in expectations(explanation, expect or Expect()):
            self.expectations.append(expectation)
            self.findings += expectation_findings(expectation)

    def of_model(self, model: StoredModel, archs: Sequence[str] = ()) -> None:
        for version in model.built_versions:
            if version.is_recorded:
                self.of_version(version, archs)

    def of_version(self, model: StoredModel, archs: Sequence[str] = (), dense: Path | None = None) -> None:
        """Explain one version's plans.

        `dense` is the plan for this machine's GPU, built with sparse kernels forbidden.
        """
        record = model.onnx_record
        if record is None:
            return
        plans = [plan for plan in record.plans if not archs or plan.arch in archs]
        graph = self._graph(model, record) if plans else None
        for plan in plans:
            title = f"{model.name} version {model.version}" if len(record.versions) > 1 else model.name
            name = f"{title} ({plan.arch})"
            path = model.version_folder / plan.file
            facts = EngineFacts(
                sparsity_allowed=bool(plan.options.get("sparsity")), arch=plan.arch, tensorrt=plan.toolchain.version
            )
            facts = facts | self.timed(name, path, plan, plan.toolchain.library) | beside(path)
            explanation = explanation_of(name, facts, graph, plan.precision).updated(model=model.name)
            if dense and explanation.ms:
                twin = self.timed(f"{name}, dense", dense, plan, plan.toolchain.library, trusted=True)
                explanation = explanation.updated(dense_ms=twin.ms)
                self.differences.append(difference(explanation, explanation_of(f"{name}, dense", twin)))
            if not explanation.layers:
                message = f"This plan was built without a GPU, and only an {plan.arch} GPU can show its layers."
                self.findings.append(Finding("layers-unavailable", "info", name, message, "Run `explain` there."))
            self.add(explanation, record.expect)
            self.gates += _gates(model, plan, explanation)
            self._seen.append((record, plan, explanation))

    def pair_up(self) -> None:
        """Compare each plan with the plan that it is meant to beat: the same source, dense or in a higher precision."""
        for record, plan, explanation in self._seen:
            is_sparse = bool(plan.options.get("sparsity"))
            wanted = [plan.precision] if is_sparse else []
            wanted += ["fp16", "bf16", "fp32"] if is_quantized(plan.precision) else ["fp32"]
            rivals = [
                (wanted.index(other_plan.precision), other)
                for other_record, other_plan, other in self._seen
                if other_record.source.digest == record.source.digest
                and (other_plan.arch, other_plan.toolchain, other_plan.options.get("sparsity"))
                == (plan.arch, plan.toolchain, None)
                and other_plan.precision in wanted
                and other is not explanation
                and other.layers
            ]
            if rivals and explanation.layers and (is_sparse or plan.precision != "fp32") and not explanation.dense_ms:
                self.differences.append(difference(explanation, min(rivals, key=lambda ranked: ranked[0])[1]))

    def timed(
        self, name: str, path: Path, record: PlanRecord | None, library: Library, *, trusted: bool = False
    ) -> EngineFacts:
        """Profile the plan on this machine's GPU. The facts are empty if it cannot, or may not, run the plan."""
        gpu = next((gpu for gpu in local_gpus() if record is None or gpu.arch == record.arch), None)
        if gpu is None or self.measure is False or not path.is_file():
            return EngineFacts()
        local_record = built_here(record.key, path) if record else None
        if not (local_record or trusted or self.measure):
            message = "Its layers were not timed, because that runs the plan, and this machine did not build it."
            self.findings.append(Finding("not-timed", "info", name, message, "If you trust it, pass --measure."))
            return EngineFacts()
        try:
            response, texts = self._profile(
                name, path, local_record or record, library, gpu, plugins=bool(local_record or self.measure)
            )
            parsed_facts = [parse_facts(text, name) for text in texts]
        except TritongenError as error:
            self.findings.append(dataclasses.replace(error.finding, severity="warning"))
            return EngineFacts()
        shapes = {key: tuple(shape) for key, shape in response["shapes"].items()}
        facts = EngineFacts(ms=response.get("ms"), shapes=shapes, device=gpu.name, arch=gpu.arch)
        return reduce(or_, parsed_facts, facts)

    def into(self, results: Results) -> Results:
        gains = [finding for change in self.differences for finding in gain_findings(change)]
        return results.updated(
            findings=(*results.findings, *self.findings, *gains),
            explanations=tuple(self.explanations),
            expectations=tuple(self.expectations),
            differences=tuple(self.differences),
            gates=(*results.gates, *self.gates),
        )

    def _profile(
        self, name: str, path: Path, record: PlanRecord | None, library: Library, gpu: Gpu, plugins: bool
    ) -> tuple[dict[str, Any], list[str]]:
        image, kind = (record.toolchain.image, record.toolchain.builder) if record else (None, None)
        is_named = self.builder.python or self.builder.trtexec
        repo_settings = (
            RepositorySettings(runner="docker", image=image)
            if image and not is_named and containers.is_reachable()
            else RepositorySettings(runner="local")
        )
        builder = self.builder if is_named else Builder(kind=kind)
        environment = find_environment(library, builder, repo_settings, pull=False)
        return profile_plan(
            name, path, record, environment, gpu, sorted(path.parent.glob("plugin.*")) if plugins else ()
        )

    def _graph(self, model: StoredModel, record: OnnxRecord) -> GraphFacts | None:
        source = find_source(record.source, model.folder, download=False)
        if source is None:
            message = "The ONNX model is not here, so what is pruned, and how much attention there is, is unknown."
            self.findings.append(Finding("source-missing", "info", model.name, message))
            return None
        return graph_facts(source.path, {name: sizes.opt for name, sizes in record.interface.profiles[0].items()})


def _gates(model: StoredModel, plan: PlanRecord, explanation: Explanation) -> Iterator[Gate]:
    """Yield the expectations as gates that are bound to the model's files, so that `publish` can enforce them."""
    assert model.record
    for expectation in expectations(explanation, model.record.expect):
        yield Gate(
            model=model.name,
            backend=model.backend,
            arch=plan.arch,
            model_digest=model_digest(model, plan.arch),
            name=f"expect: {expectation.name}",
            status=expectation.status,
            least=float(getattr(model.record.expect, expectation.name)),
            detail=expectation.detail,
        )


def beside(plan: Path) -> EngineFacts:
    """Return the layer info, the profile and the log that lie beside a plan."""
    facts = EngineFacts()
    for path in (plan.with_name(f"{plan.stem}.{suffix}") for suffix in ("layers.json", "profile.json", "log")):
        with suppress(BadInput):
            facts |= EngineFacts() if path.is_symlink() else read_facts(path)
    return facts
