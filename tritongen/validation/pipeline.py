"""Computes what an ensemble should answer, step by step, with the source model for each step that has one.

Built-in steps are computed here too, and so are those that were folded into a model. Where the answers allow it, each
text goes through by itself and unpadded, so that the reference cannot share a fault in padding with the server.
"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tritongen.data.arrays import Feed, join, numpy_type, take
from tritongen.errors import BadInput, Failed
from tritongen.graph.reference import Reference, scores_by_rank, scores_key
from tritongen.graph.source import edited
from tritongen.inference.simulation import Simulation
from tritongen.inference.tokenizer import text_preprocess
from tritongen.inference.under_test import ModelUnderTest
from tritongen.inference.wire import WireFormat
from tritongen.precisions import PRECISIONS
from tritongen.records.sequencing import Mark
from tritongen.server.client import Client
from tritongen.steps.reference import step_answer, with_folded_steps


class StepRun(NamedTuple):
    """What a built-in step is sent, and what it should answer."""

    step: ModelUnderTest
    inputs: Feed
    outputs: Feed


@dataclass(frozen=True)
class _Pass:
    """One request on its way through the steps."""

    mark: Mark | None = None
    padded: bool = True
    runs: list[StepRun] = field(default_factory=list)
    is_simulated: bool = False
    """Does each model answer as a right conversion of it would?"""


class _NotSimulated(Exception):
    pass


class Pipeline:
    def __init__(self, subject: ModelUnderTest, client: Client, arch: str | None) -> None:
        self._client = client
        self._wires: dict[tuple[str, int], WireFormat] = {}
        ensembles = [subject.stored, *subject.stored.steps]
        steps = [step for model in ensembles for step in model.config.ensemble_scheduling.step]
        self._steps = {
            (step.model_name, step.model_version): subject.step(step.model_name, step.model_version) for step in steps
        }
        self.absent_steps = [name for (name, _), step in self._steps.items() if step is None]
        if not steps:
            self.absent_steps.append("that the repository's config does not list")
        self._simulations = {key: Simulation(step, arch) for key, step in self._steps.items() if step}
        self._unfolded: dict[tuple[str, int], Reference] = {}
        self._tokenizers = {step.name: text_preprocess(step.stored) for step in self.built_in_steps}

    @property
    def steps_without_source(self) -> list[ModelUnderTest]:
        steps = (step for step in self._steps.values() if step and not _is_built_in(step))
        return [step for step in steps if not step.source and step.stored.traits.serves != "steps"]

    @property
    def has_sources(self) -> bool:
        return any(step and step.source for step in self._steps.values())

    @property
    def built_in_steps(self) -> list[ModelUnderTest]:
        return [step for step in self._steps.values() if step and _is_built_in(step)]

    def simulate(self, wire: WireFormat, feed: Feed, mark: Mark | None) -> Feed | None:
        """Return a right conversion's answer, or None if no step has a source model, or one cannot be simulated."""
        if self.has_sources:
            with suppress(_NotSimulated, BadInput):  # A step refuses scores that overflowed.
                return self.run(wire, feed, mark, is_simulated=True)
        return None

    def run(self, wire: WireFormat, feed: Feed, mark: Mark | None = None, *, is_simulated: bool = False) -> Feed:
        """Return the ensemble's right answer. Both it and `feed` have the shapes that the model sees."""
        has_token_axis = any(-1 in entry.dims for entry in wire.config.output)
        if not any(self._tokenizers.values()) or has_token_axis or mark or not wire.max_batch_size:
            return self._run(wire, feed, _Pass(mark, is_simulated=is_simulated))
        rows = len(next(iter(feed.values())))
        unpadded = _Pass(padded=False, is_simulated=is_simulated)
        return join([self._run(wire, take(feed, row, row + 1), unpadded) for row in range(rows)])

    def trace(self, wire: WireFormat, feed: Feed) -> list[StepRun]:
        """Return what each built-in step is sent, and should answer, for this request."""
        traced = _Pass()
        self._run(wire, feed, traced)
        return traced.runs

    def accepts(self, wire: WireFormat, feed: Feed) -> bool:
        """Do the tokenizers that read this request take its texts?"""
        for step in wire.config.ensemble_scheduling.step:
            member = self._steps[step.model_name, step.model_version]
            if member and self._tokenizers.get(member.name) and feed.keys() >= set(step.input_map.values()):
                try:
                    self.run_step(member, _picked(feed, step.input_map))
                except BadInput:
                    return False
        return True

    def run_step(self, step: ModelUnderTest, inputs: Feed, *, padded: bool = True) -> StepRun:
        record, texts = step.stored.record, self._tokenizers[step.name]
        assert record
        outputs = step_answer(record, texts.tokenizer if texts else None, inputs, padded=padded)
        types = {tensor.name: numpy_type(tensor.datatype) for tensor in record.interface.outputs}
        return StepRun(step, inputs, {name: outputs[name].astype(dtype) for name, dtype in types.items()})

    def _run(self, wire: WireFormat, feed: Feed, way: _Pass) -> Feed:
        tensors, waiting = dict(feed), list(wire.config.ensemble_scheduling.step)
        while waiting:
            step = next((s for s in waiting if tensors.keys() >= set(s.input_map.values())), None)
            if step is None:
                raise Failed("ensemble-stuck", wire.config.name, "A step lacks an input.", "Give every optional input.")
            waiting.remove(step)
            outputs = self._step(step.model_name, step.model_version, _picked(tensors, step.input_map), way)
            tensors |= {ensemble_name: outputs[step_name] for step_name, ensemble_name in step.output_map.items()}
            tensors |= _scores(outputs, step.output_map)
        names = {entry.name: entry.name for entry in wire.config.output}
        return _picked(tensors, names) | _scores(tensors, names)

    def _step(self, name: str, number: int, sent: Feed, way: _Pass) -> Feed:
        member, version = self._steps.get((name, number)), str(number) if number > 0 else ""
        if member and _is_built_in(member):
            run = self.run_step(member, sent, padded=way.padded)
            way.runs.append(run)
            return run.outputs | _ranked_scores(run)
        if (name, number) not in self._wires:
            record = member.stored.record if member else None
            self._wires[name, number] = WireFormat.of(self._client.config(name, version), record)
        wire = self._wires[name, number]
        if wire.config.HasField("ensemble_scheduling"):
            outputs = self._run(wire, wire.inner(sent), way)
            return outputs | wire.outer(outputs)
        if member is None or (reference := self._reference(member, number)) is None:
            return self._client.infer(name, version, sent, way.mark)
        feed = wire.for_source(sent, member.sent_inputs(reference.inputs))
        if way.is_simulated:
            answer = self._simulations[name, number].run(feed, way.mark)
            if answer is None:
                raise _NotSimulated
        elif folding := member.stored.onnx_record and member.stored.onnx_record.folding:
            answer = with_folded_steps(folding, feed, reference.run(feed))
        else:
            answer = member.reference_answer(feed, way.mark)
        return wire.outer(answer) | _scores(answer, {output: output for output in answer})

    def _reference(self, member: ModelUnderTest, number: int) -> Reference | None:
        """Return the step's source model as the user gave it, without what was folded in."""
        record = member.stored.onnx_record
        if not (record and record.folding):
            return member.reference
        if (member.name, number) not in self._unfolded:
            edits = record.interface.edits
            shapes = {name: dims for name, dims in edits.shapes.items() if name != record.folding.output}
            source = edited(member.original, edits.updated(shapes=shapes))
            basic = PRECISIONS[record.interface.precision].breaks_onnxruntime_fusions
            self._unfolded[member.name, number] = Reference(source, basic=basic)
        return self._unfolded[member.name, number]


def _is_built_in(step: ModelUnderTest) -> bool:
    return step.stored.built_in_step is not None


def _ranked_scores(run: StepRun) -> Feed:
    """Return every class's score at each rank of a `top_k` step. The judge tells a near-tie from a fault by them."""
    if "classes" not in run.outputs:
        return {}
    scores, ranks = run.inputs["input"].astype(np.float32), run.outputs["classes"].shape[-1]
    return {scores_key("classes"): scores_by_rank(scores, ranks)}


def _scores(tensors: Feed, mapping: Mapping[str, str]) -> Feed:
    return {scores_key(new): tensors[scores_key(old)] for old, new in mapping.items() if scores_key(old) in tensors}


def _picked(tensors: Feed, mapping: Mapping[str, str]) -> Feed:
    return {step_name: tensors[ensemble_name] for step_name, ensemble_name in mapping.items()}
