"""What an ensemble should answer: its steps taken one by one, with the source model for each that has one."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tritongen.data.arrays import Feed, numpy_type
from tritongen.errors import Failed
from tritongen.inference.under_test import ModelUnderTest
from tritongen.inference.wire import Wire
from tritongen.records.sequencing import Mark
from tritongen.server.client import Client
from tritongen.spec.schema import Settings


class Pipeline:
    def __init__(self, subject: ModelUnderTest, client: Client) -> None:
        self._client = client
        self._members = {member.name: member for member in subject.stored.members}
        self._results, self._wires = subject.results, dict[tuple[str, int], Wire]()
        steps = [
            step
            for model in [subject.stored, *subject.stored.members]
            for step in model.config.ensemble_scheduling.step
        ]
        self._steps = {
            (step.model_name, step.model_version): self._subject(step.model_name, step.model_version) for step in steps
        }
        self.absent_steps = [name for (name, _), step in self._steps.items() if step is None]
        self.absent_steps += [] if steps else ["that the repository's config does not list"]

    @property
    def steps_without_source(self) -> list[ModelUnderTest]:
        return [
            step for step in self._steps.values() if step and not step.source and step.stored.traits.serves != "steps"
        ]

    def _subject(self, name: str, version: int) -> ModelUnderTest | None:
        if name not in self._members:
            return None
        member = self._members[name]
        step = ModelUnderTest(member, Settings(), results=self._results).at(member.for_step(version).version)
        if step.stored.is_unknown_older_version:  # As in someone else's repository, its own file is all there is.
            return replace(step, stored=replace(step.stored, record=None))
        return step

    def run(self, wire: Wire, feed: Feed, mark: Mark | None = None) -> Feed:
        """From and to the shapes that the model sees."""
        tensors, waiting = dict(feed), list(wire.config.ensemble_scheduling.step)
        while waiting:
            step = next((s for s in waiting if tensors.keys() >= set(s.input_map.values())), None)
            if step is None:
                raise Failed("ensemble-stuck", wire.config.name, "A step lacks an input.", "Give every optional input.")
            waiting.remove(step)
            outputs = self._step(step.model_name, step.model_version, _picked(tensors, step.input_map), mark)
            tensors |= {shared: outputs[own] for own, shared in step.output_map.items()}
        return {entry.name: tensors[entry.name] for entry in wire.config.output}

    def _step(self, name: str, number: int, sent: Feed, mark: Mark | None) -> Feed:
        member, version = self._steps.get((name, number)), str(number) if number > 0 else ""
        if (name, number) not in self._wires:
            record = member.stored.record if member else None
            self._wires[name, number] = Wire(self._client.config(name, version), record.renamed if record else {})
        wire = self._wires[name, number]
        if wire.config.HasField("ensemble_scheduling"):
            return wire.outer(self.run(wire, wire.inner(sent), mark))
        if member is None or member.reference is None:
            return self._client.infer(name, version, sent, mark)
        inner, reference = wire.inner(sent), member.reference
        feed = {}
        for tensor in member.sent_inputs(reference.inputs):
            # An input that a plan dropped is unused, so anything of the right shape does for it.
            shape = tuple(size if size > 0 else len(next(iter(inner.values()))) for size in tensor.shape)
            array = inner.get(wire.renamed.get(tensor.name, tensor.name), np.zeros(shape))
            if tensor.datatype == "BYTES":
                array = np.vectorize(lambda item: item.decode() if isinstance(item, bytes) else item, [object])(array)
            feed[tensor.name] = array.astype(numpy_type(tensor.datatype)).reshape(array.shape if tensor.shape else ())
        return wire.outer(member.reference_answer(feed, mark))


def _picked(tensors: Feed, mapping: Mapping[str, str]) -> Feed:
    return {own: tensors[shared] for own, shared in mapping.items()}
