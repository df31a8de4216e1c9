"""The small files of a model's folder: labels, warm-up samples and initial states."""

from collections.abc import Mapping
from pathlib import Path

from tritongen.data.labels import read_class_names
from tritongen.datatypes import FLOATS
from tritongen.errors import BadInput, suggest
from tritongen.records.interface import Interface
from tritongen.records.model import ModelRecord, OnnxRecord
from tritongen.repository.config import built_tensors, served_tensors, warms_up, warmup_file
from tritongen.repository.sequence_batching import INITIAL_STATES, initial_file

Contents = dict[str, Path | bytes]
"""A model's files, by their path inside its folder. Each is a file to copy, or the bytes to write."""


def labels_by_output(name: str, interface: Interface, labels: Path | Mapping[str, Path] | None) -> Mapping[str, Path]:
    """Return each output's label file. A single file goes to the outputs that have as many classes as it has names."""
    if not isinstance(labels, Path):
        return labels or {}
    count, outputs = len(read_class_names(labels)), interface.client_outputs
    fitting = [
        tensor.name
        for tensor in outputs
        if len(outputs) == 1 or (tensor.shape[-1:] == (count,) and tensor.datatype in FLOATS)
    ]
    if not fitting:
        message = f"It has {count} names, and no output of {name} has that many classes."
        raise BadInput("labels-invalid", labels, message, "Under `labels`, map the output's name to the file.")
    return dict.fromkeys(fitting, labels)


def label_files(
    name: str, interface: Interface, labels: Path | Mapping[str, Path] | None
) -> tuple[dict[str, str], Contents]:
    """Return each output's label file name, and the files, cleaned of what Triton would read as part of a name."""
    outputs = {tensor.name: tensor for tensor in interface.client_outputs}
    chosen: dict[str, str] = {}
    contents: Contents = {}
    for index, (output, path) in enumerate(labels_by_output(name, interface, labels).items()):
        if output not in outputs:
            message = f"Labels are given for '{output}', which is not an output."
            raise BadInput("labels-invalid", name, message, suggest(output, outputs))
        names, classes = read_class_names(path), outputs[output].shape[-1:]
        if outputs[output].datatype in FLOATS and classes > (1,) and classes != (len(names),):
            message = f"It has {len(names)} names, but output '{output}' has {classes[0]} classes."
            raise BadInput("labels-invalid", path, message, "Give one name a line, with no title or header.")
        chosen[output] = f"labels_{index}.txt" if index else "labels.txt"
        contents[chosen[output]] = "".join(f"{line}\n" for line in names).encode()
    return chosen, contents


def generated_files(record: ModelRecord) -> Contents:
    """Return the files that a generated config names, in the types that the plans turned out to have."""
    if not isinstance(record, OnnxRecord):
        return {}
    return _warmup_files(record) | _initial_states(record)


def _initial_states(record: OnnxRecord) -> Contents:
    sequencing = record.interface.sequencing
    if not sequencing or record.is_taken_over or not any(state.initial for state in sequencing.states):
        return {}
    from tritongen.graph.stepping import initial_value

    types = {record.source_name(tensor.name): tensor.datatype for tensor in built_tensors(record)[0]}
    return {
        f"{INITIAL_STATES}/{initial_file(index)}": initial_value(state, types[state.input]).tobytes()
        for index, state in enumerate(sequencing.states)
        if state.initial and state.input in types
    }


def _warmup_files(record: OnnxRecord) -> Contents:
    """Generate the warm-up samples. Zeros are not valid for every model, and the user's data should not ship."""
    if not warms_up(record):
        return {}
    from tritongen.data.arrays import to_bytes
    from tritongen.data.generate import generate

    interface, inputs = record.interface, served_tensors(record)[0]
    shapes = {name: sizes.opt for name, sizes in interface.profiles[0].items()}
    if interface.max_batch_size:
        shapes = {name: (1, *shape[1:]) for name, shape in shapes.items()}
    named = [tensor.updated(name=record.source_name(tensor.name)) for tensor in inputs]
    feed = generate(named, interface.values, shapes, seed=0)
    return {f"warmup/{warmup_file(index)}": to_bytes(array) for index, array in enumerate(feed.values())}
