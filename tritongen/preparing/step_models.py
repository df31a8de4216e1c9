"""Turns an ensemble's built-in steps into Python models, with types and shapes that follow from its other models."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tritongen import pbtxt
from tritongen.data.labels import read_class_names
from tritongen.data.samples import Samples
from tritongen.datatypes import FLOATS, from_config, to_config
from tritongen.errors import BadInput, suggest
from tritongen.files.digests import file_digest
from tritongen.preparing.pipelines import Folder, check_members, common_fields
from tritongen.records.interface import Tensor
from tritongen.records.model import ModelRecord, OnnxRecord, StepRecord, valid_name
from tritongen.records.steps import OFFSETS, TOKEN_FIELDS, BuiltInStep
from tritongen.repository.config import config_interface, fits_dims, model_config
from tritongen.repository.references import refer
from tritongen.spec.schema import Ensemble, RepositorySettings
from tritongen.spec.steps import Step
from tritongen.steps.files import LABELS_FILE, REQUIREMENTS, REQUIREMENTS_FOR_OFFSETS, step_files
from tritongen.steps.tokenizer_source import TokenizerSource
from tritongen.steps.wiring import EMBEDDING, INPUT, MASK, input_of, mask_of, text_names, token_fields, tokenization_of
from tritongen.targets.backends import backend


@dataclass
class _Wired:
    """A step with its tensors, including their batch axis, and the ensemble's name for each."""

    step: Step
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    fields: dict[str, Any] = field(default_factory=dict)
    """Extra fields for the record of a built-in step."""

    @property
    def produced(self) -> dict[str, Tensor]:
        """The step's outputs, by the ensemble's names for them."""
        return {self.step.gives(tensor.name): tensor for tensor in self.outputs}

    def rename(self, old: str, new: str) -> None:
        inputs = {tensor.name: new for tensor in self.inputs if self.step.reads(tensor.name) == old}
        outputs = {tensor.name: new for tensor in self.outputs if self.step.gives(tensor.name) == old}
        self.step = self.step.updated(inputs=self.step.inputs | inputs, outputs=self.step.outputs | outputs)


def step_models(
    name: str,
    declared: Ensemble,
    members: Mapping[str, ModelRecord],
    tokenizers: Mapping[str, TokenizerSource],
    repo_settings: RepositorySettings,
    repository: Path,
) -> tuple[list[Folder], Ensemble]:
    """Return the folders of the built-in steps, and the ensemble with those models in place of the steps."""
    if not declared.has_built_in_steps:
        return [], declared
    check_members(name, declared, members)
    chain = _Chain(name, declared, members, tokenizers)
    folders: list[Folder] = []
    steps = []
    for wired in chain.wired:
        step = wired.step
        if step.kind:
            folder = repository / _step_name(name, step, [record.name for record, _ in folders])
            source = tokenizers[step.tokenize.source] if step.tokenize else None
            folders.append(_folder(folder, wired, chain.max_batch_size, source, repo_settings))
            known = {tensor.name for tensor in wired.outputs}
            outputs = {
                output: shared
                for output, shared in step.outputs.items()
                if output in known or output not in TOKEN_FIELDS
            }
            step = Step(model=folder.name, inputs=step.inputs, outputs=outputs)
        steps.append(step)
    return folders, declared.updated(steps=tuple(steps))


def _step_name(ensemble: str, step: Step, earlier: Sequence[str]) -> str:
    stem = f"{ensemble}_{step.kind}"
    count = sum(name.startswith(stem) for name in earlier)
    name = f"{stem}_{count + 1}" if count else stem
    try:
        valid_name(name)
    except ValueError as error:
        raise BadInput("spec-invalid", ensemble, f"{error}.", "Give the ensemble a shorter name.") from error
    return name


def _folder(
    folder: Path,
    wired: _Wired,
    max_batch_size: int,
    tokenizer: TokenizerSource | None,
    repo_settings: RepositorySettings,
) -> Folder:
    kind = wired.step.kind
    assert kind
    first_axis = 1 if max_batch_size > 0 else 0
    config: dict[str, Any] = {}
    for role, tensors in (("input", wired.inputs), ("output", wired.outputs)):
        config[role] = [
            {"name": tensor.name, "data_type": to_config(tensor.datatype), "dims": list(tensor.shape[first_axis:])}
            for tensor in tensors
        ]
    config["max_batch_size"] = max_batch_size
    config["instance_group"] = [{"kind": "KIND_CPU", "count": wired.step.instances or 1}]
    if max_batch_size > 1:
        config["dynamic_batching"] = {}
    fields: dict[str, Any] = {"step": BuiltInStep(kind=kind), "requirements": REQUIREMENTS.get(kind, ())} | wired.fields
    if tokenizer:
        fields["tokenizer"] = refer(tokenizer.shown, tokenizer.path, file_digest(tokenizer.path), folder)
    record = StepRecord(
        backend="python",
        interface=config_interface(pbtxt.from_mapping(config), {}, "as the models of its ensemble allow"),
        **common_fields(folder.name, config, repo_settings),
        **fields,
    )
    return record, step_files(record, tokenizer.path if tokenizer else None)


class _Chain:
    """Wires an ensemble's steps in order, and works out the tensors of each built-in step."""

    def __init__(
        self,
        name: str,
        declared: Ensemble,
        members: Mapping[str, ModelRecord],
        tokenizers: Mapping[str, TokenizerSource],
    ) -> None:
        self._name = name
        self._declared = declared
        self._members = members
        self._tokenizers = tokenizers
        configs = {step.model: model_config(members[step.model]) for step in declared.steps if step.model}
        if not configs:
            raise self._invalid("It has only built-in steps.", "Add a step with the key `model`.")
        self.max_batch_size = min(int(config.max_batch_size) for config in configs.values())
        self._models = {
            index: _Wired(step, _tensors(configs[step.model], "input"), _tensors(configs[step.model], "output"))
            for index, step in enumerate(declared.steps)
            if step.model
        }
        self.wired: list[_Wired] = []
        for index, step in enumerate(declared.steps):
            if step.model:
                self.wired.append(self._models[index])
                continue
            later = [model for number, model in self._models.items() if number > index]
            if step.tokenize:
                wired = self._tokenize(step, later)
            elif step.decode_image:
                wired = self._decode(step, later)
            elif step.reads_offsets:
                wired = self._spans(step)
            else:
                wired = self._compute(step)
            for shared in wired.produced.keys() & self._earlier.keys():
                # The last step to give a name keeps it. The earlier tensor is renamed, also where this step reads it.
                renamed = f"{shared}_before_{step.kind}"
                for earlier in self.wired:
                    earlier.rename(shared, renamed)
                inputs = {key: renamed if tensor == shared else tensor for key, tensor in wired.step.inputs.items()}
                wired.step = wired.step.updated(inputs=inputs)
            self.wired.append(wired)
        self._check_samples()

    def _tokenize(self, step: Step, later: Sequence[_Wired]) -> _Wired:
        tokenize = step.tokenize
        assert tokenize and tokenize.max_length and tokenize.pad_to_multiple_of
        read: dict[str, Tensor] = {}
        for model in later:
            fields = token_fields(step, model.step, model.inputs)
            for tensor in model.inputs:
                if tensor.name in fields:
                    read.setdefault(fields[tensor.name], tensor)
                    self._check_lengths(
                        model.step.model or "", tensor, tokenize.pad_to_multiple_of, tokenize.max_length
                    )
            if fields and MASK not in fields.values() and tokenize.pad_to_multiple_of < tokenize.max_length:
                self.max_batch_size = min(self.max_batch_size, 1)  # A text would be padded to its neighbour's length.
        if not read:
            model_inputs = [tensor.name for model in later[:1] for tensor in model.inputs]
            message = f"No step reads what 'tokenize' gives; the model after it takes {model_inputs or 'nothing'}."
            raise self._invalid(message, f"On the model's step, map its inputs to {', '.join(TOKEN_FIELDS[:3])}.")
        shape = next(iter(read.values())).shape
        for name in TOKEN_FIELDS:
            if step.gives(name) in self._declared.outputs:
                read.setdefault(name, Tensor(name=name, datatype="INT64", shape=shape))
        tokenization = tokenization_of(step, text_names(step), {name: name for name in read})
        inputs = [
            Tensor(name=name, datatype="BYTES", shape=self._one_value_per_row(shape)) for name in tokenization.texts
        ]
        outputs = [tensor.updated(name=name) for name, tensor in read.items()]
        return _Wired(step, inputs, outputs, {"tokenization": tokenization})

    def _check_lengths(self, model: str, tensor: Tensor, multiple: int, max_length: int) -> None:
        record = self._members[model]
        ranges = [(tensor.shape[-1],) * 2] if tensor.shape[-1] > 0 else [(1, max_length)]
        if isinstance(record, OnnxRecord) and backend(record.backend).serves == "plans":
            sizes = [profile[record.source_name(tensor.name)] for profile in record.interface.profiles]
            ranges = [(shapes.min[-1], shapes.max[-1]) for shapes in sizes]
        for length in [*range(multiple, max_length, multiple), max_length]:
            if not any(low <= length <= high for low, high in ranges):
                taken = ", ".join(str(low) if low == high else f"{low} to {high}" for low, high in ranges)
                message = f"'tokenize' can give {length} tokens, and {model} takes {taken}."
                remedy = "Set its `max_length` and `pad_to_multiple_of` to fit, or widen the model's `shapes`."
                raise BadInput("shape-invalid", self._name, message, remedy)

    def _decode(self, step: Step, later: Sequence[_Wired]) -> _Wired:
        from tritongen.data.images import check_channels

        preprocess, shared = self._declared.preprocess, step.gives("pixels")
        if preprocess is None:
            remedy = "Add one, such as `preprocess: {resize: 256, crop: 224, mean: [...], std: [...]}`."
            message = "Its step 'decode_image' needs a `preprocess`, which says how the model wants images prepared."
            raise BadInput("preprocess-missing", self._name, message, remedy)
        size = (
            (preprocess.crop, preprocess.crop)
            if isinstance(preprocess.crop, int)
            else preprocess.crop or preprocess.resize
        )
        if not isinstance(size, tuple):
            message = "Its `preprocess` leaves images in different sizes, and those cannot share a request."
            raise self._invalid(message, "Add `crop`, or give `resize` a height and a width.")
        readers = (tensor for model in later for tensor in model.inputs if model.step.reads(tensor.name) == shared)
        model_input = next(readers, None)
        if model_input is None:
            remedy = f"On the model's step, write `inputs: {{NAME: {shared}}}`."
            raise self._invalid("No step reads the pixels that 'decode_image' gives.", remedy)
        channels = check_channels(preprocess)
        shape = (*model_input.shape[:1], *((channels, *size) if preprocess.layout == "nchw" else (*size, channels)))
        if not fits_dims(shape, model_input.shape) or model_input.datatype not in (*FLOATS, "UINT8"):
            declared = f"{model_input.datatype} {list(model_input.shape)}"
            message = f"Its `preprocess` gives {list(shape)}, and '{model_input.name}' is {declared}."
            raise self._invalid(message, "Correct `resize`, `crop`, `color` or `layout`.")
        image = Tensor(name="image", datatype="BYTES", shape=self._one_value_per_row(shape))
        return _Wired(
            step,
            [image],
            [Tensor(name="pixels", datatype=model_input.datatype, shape=shape)],
            {"preprocess": preprocess},
        )

    @property
    def _earlier(self) -> dict[str, Tensor]:
        return {name: tensor for wired in self.wired for name, tensor in wired.produced.items()}

    @property
    def _tokenizer(self) -> _Wired | None:
        return next((wired for wired in reversed(self.wired) if wired.step.tokenize), None)

    def _spans(self, step: Step) -> _Wired:
        """Wire `entities` or `answer` to the model's scores, the tokenizer's offsets and the client's text."""
        tokenizer, earlier = self._tokenizer, self._earlier
        if tokenizer is None:
            raise self._invalid(f"Its step '{step.kind}' needs the text.", "Start with a `tokenize` step.")
        if step.entities:
            shared = input_of(self._name, step, self.wired[-1].produced, earlier)
            reads, outputs = {INPUT: shared}, {"entities": "BYTES"}
            names = self._class_names(step, shared, earlier[shared].shape[-1])
            if not names:
                remedy = "Give the model or the step `labels`, a file with one name a line, such as O, B-PER and I-PER."
                raise self._invalid("Its step 'entities' needs the names of the classes.", remedy)
            if len(tokenizer.inputs) > 1:
                raise self._invalid("Its step 'entities' reads single texts.", "Leave `pairs` out.")
            built_in = BuiltInStep.model_validate(
                {"kind": step.kind, "aggregation": step.entities, "class_names": names}
            )
        else:
            reads = {name: step.reads(name) for name in ("start_logits", "end_logits")}
            outputs = {"answer": "BYTES", "score": "FP32", "start": "INT64", "end": "INT64"}
            for input_name, shared in reads.items():
                if shared not in earlier or len(earlier[shared].shape) != 2:
                    message = f"Its step 'answer' reads '{shared}', a score for each token, and no step gives that."
                    produced = ", ".join(self.wired[-1].produced)
                    remedy = f"Write `inputs: {{{input_name}: NAME}}`; the step before gives {produced}."
                    raise self._invalid(message, remedy)
            built_in = BuiltInStep(kind="answer")
        text, offsets = tokenizer.inputs[-1], _with_offsets(tokenizer)
        inputs = [earlier[shared].updated(name=input_name) for input_name, shared in reads.items()]
        inputs += [offsets, text.updated(name="text")]
        reads |= {OFFSETS: tokenizer.step.gives(OFFSETS), "text": tokenizer.step.reads(text.name)}
        tensors = [Tensor(name=name, datatype=datatype, shape=text.shape) for name, datatype in outputs.items()]
        return _Wired(step.updated(inputs=step.inputs | reads), inputs, tensors, {"step": built_in})

    def _prompt_tokens(self) -> int | None:
        """Return how many tokens of the prompt `pool` leaves out."""
        from tritongen.data.texts import encoder_of

        tokenizer = self._tokenizer
        if tokenizer and (tokenize := tokenizer.step.tokenize) and tokenize.prompt and not tokenize.include_prompt:
            encoder = encoder_of(self._tokenizers[tokenize.source].path, tokenizer.fields["tokenization"])
            return encoder.prompt_tokens()
        return None

    def _compute(self, step: Step) -> _Wired:
        earlier = self._earlier
        shared = input_of(self._name, step, self.wired[-1].produced if self.wired else {}, earlier)
        inputs = [earlier[shared].updated(name=INPUT)]
        shape = earlier[shared].shape
        reads = {INPUT: shared}
        names = self._class_names(step, shared, shape[-1])
        gives_probabilities = step.softmax or step.sigmoid
        outputs = {"probabilities" if gives_probabilities else EMBEDDING: "FP32"}
        if step.pool:
            model = next(wired for wired in reversed(self.wired) if wired.step.model or wired is self.wired[0])
            if mask := mask_of(self._name, step, model.step, model.inputs, self._declared.steps):
                inputs.append(mask.updated(name=MASK))
                reads[MASK] = model.step.reads(mask.name)
            shape = (shape[0], shape[2])
        elif step.top_k:
            if 0 < shape[-1] < step.top_k:
                message = f"Its `top_k` is {step.top_k}, and '{shared}' has {shape[-1]} classes."
                raise self._invalid(message, f"Ask for at most {shape[-1]}.")
            shape = (*shape[:-1], step.top_k)
            outputs = {"classes": "INT64", "scores": "FP32"}
            if names:
                outputs["labels"] = "BYTES"
        assert step.kind
        fields = {
            "step": BuiltInStep(
                kind=step.kind,
                pooling=step.pool,
                prompt_tokens=self._prompt_tokens() if step.pool else None,
                k=step.top_k,
                class_names=names,
            ),
            "labels": {"probabilities": LABELS_FILE} if gives_probabilities and names else {},
        }
        tensors = [Tensor(name=name, datatype=datatype, shape=shape) for name, datatype in outputs.items()]
        return _Wired(step.updated(inputs=step.inputs | reads), inputs, tensors, fields)

    def _class_names(self, step: Step, shared: str, classes: int) -> tuple[str, ...]:
        names = tuple(read_class_names(step.labels)) if step.labels else ()
        if names and classes not in (-1, len(names)):
            message = f"It has {len(names)} names, but '{shared}' has {classes} classes."
            raise BadInput("labels-invalid", step.labels, message, "Give one name a line, with no title or header.")
        if step.softmax and classes == 1:
            raise self._invalid(
                f"'{shared}' has one score, whose softmax is always 1.", "Use `sigmoid`, or leave the step out."
            )
        return names

    def _one_value_per_row(self, shape: Sequence[int]) -> tuple[int, int]:
        if shape[0] > 1:
            message = f"Its model takes exactly {shape[0]} rows, and a client may send any number."
            raise self._invalid(message, "Export the model with a dynamic first axis.")
        return shape[0], 1

    def _check_samples(self) -> None:
        first, data = self.wired[0], self._declared.data
        if first.step.decode_image and not data:
            message = "It takes image files, and none can be generated to validate it with."
            raise BadInput("data-missing", self._name, message, "Give it a folder of images as `data`.")
        if not (first.step.tokenize and data and Samples(data).is_text):
            return
        produced = self._earlier
        for wired in self.wired:
            for tensor in wired.inputs:
                if tensor.datatype != "BYTES" and wired.step.reads(tensor.name) not in produced:
                    message = (
                        f"No step gives the input '{tensor.name}' of {wired.step.model}, and its samples are text."
                    )
                    nearest = suggest(tensor.name, TOKEN_FIELDS)
                    raise self._invalid(message, f"On that step, write `inputs: {{{tensor.name}: TENSOR}}`. {nearest}")

    def _invalid(self, message: str, remedy: str) -> BadInput:
        return BadInput("spec-invalid", self._name, message, remedy)


def _with_offsets(tokenizer: _Wired) -> Tensor:
    """Make the tokenizer give its offsets too, and return that output."""
    offsets = Tensor(name=OFFSETS, datatype="INT64", shape=(*tokenizer.outputs[0].shape, 3))
    tokenizer.outputs = [*(tensor for tensor in tokenizer.outputs if tensor.name != OFFSETS), offsets]
    tokenization = tokenizer.fields["tokenization"]
    tokenizer.fields["tokenization"] = tokenization.updated(fields=tokenization.fields | {OFFSETS: OFFSETS})
    tokenizer.fields["requirements"] = REQUIREMENTS_FOR_OFFSETS
    return offsets


def _tensors(config: pbtxt.Config, role: str) -> list[Tensor]:
    batch_axis = (-1,) if config.max_batch_size > 0 else ()
    return [
        Tensor(name=entry.name, datatype=from_config(pbtxt.type_name(entry)), shape=(*batch_axis, *entry.dims))
        for entry in getattr(config, role)
    ]
