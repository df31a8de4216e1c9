"""Works out a model's `Interface`: its tensors, the sizes it runs at, and whether it may be batched."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice

import numpy as np

from tritongen.data.arrays import Array, Feed, is_float, shapes_of
from tritongen.errors import BadInput
from tritongen.findings import Finding
from tritongen.graph.axes import Axes, Sizes, Span, Spans
from tritongen.graph.axis_sums import sum_places
from tritongen.graph.batch_axis import misplaced_batch, named_batch_axis
from tritongen.graph.batch_sizes import batch_spans, batching_off, wanted_batch_size
from tritongen.graph.batching import Verdict, prove_batching, single_row_fault
from tritongen.graph.corrections import FIX_GRAPH, corrections, fixed
from tritongen.graph.declared import Declared, Dims, axis_name, declared_inputs, declared_outputs, precision_of
from tritongen.graph.decoders import (
    decoding_spans,
    find_decoder,
    first_step_warning,
    grows,
    inner_batch,
    tied,
    with_later_steps,
)
from tritongen.graph.hints import Hints
from tritongen.graph.nodes import nodes_of
from tritongen.graph.onnx_file import load_model, opset_of
from tritongen.graph.probe_request import DEFAULT_BATCH_SIZE, ProbeRequest, SizesRejected
from tritongen.graph.release_view import as_release_reports
from tritongen.graph.search import ProbeRun, Search
from tritongen.graph.session import RunError, Session
from tritongen.graph.shape_tensors import shape_tensors
from tritongen.graph.size_limits import limited_axes, pinned_limit, size_limit
from tritongen.graph.size_values import size_inputs
from tritongen.graph.source import Source, edited
from tritongen.graph.sparsity import weighted_layers
from tritongen.graph.squeezes import bare_squeezes
from tritongen.graph.state_layout import StateLayout, check_state_sizes
from tritongen.graph.state_pairs import carried_pairs, crossed_state, state_suggestion
from tritongen.graph.stepping import whole_dataset
from tritongen.graph.training import training_mode
from tritongen.precisions import PRECISIONS
from tritongen.records.interface import GraphEdits, Interface, SizeLimit, Tensor, Values

_SAMPLES_PROBED = 64
_REEXPORT = "Export it again with a dynamic first axis on every input and output."


def analyse(source: Source, request: ProbeRequest) -> Interface:
    model = load_model(source.path)
    inputs, outputs = declared_inputs(model, request.name), declared_outputs(model, request.name)
    if not inputs:
        raise BadInput("onnx-invalid", request.name, "The model has no inputs.", "Export it with one.")
    edits, findings = corrections(model, inputs, outputs, request)
    del model
    crossed = crossed_state(request.name, request.sequencing.states, inputs, outputs) if request.sequencing else None
    findings = [*findings, *filter(None, [crossed])]
    if request.sequencing and not request.sequencing.is_configured:
        interface = _with_state(source, edits, request, findings, StateLayout(inputs, outputs, request))
    else:
        interface = _probed(source, edits, request, findings)
    return interface.updated(crossed_state=crossed)


def _probed(source: Source, edits: GraphEdits, request: ProbeRequest, findings: Sequence[Finding]) -> Interface:
    analysis = _Analysis(source, edits, request)
    squeeze_axes, note, harm = bare_squeezes(
        edited(source, edits), analysis.model, analysis.search, analysis.base, analysis.stated, request
    )
    findings = [*findings, *filter(None, [note])]
    if squeeze_axes:
        edits = edits.updated(squeeze_axes=squeeze_axes)
        analysis = _Analysis(source, edits, request)
    if shapes := analysis.redeclared_outputs():
        findings = [*findings, fixed(request.name, [f"'{n}' is declared as {list(d)}" for n, d in shapes.items()])]
        edits = edits.updated(shapes=edits.shapes | shapes)
        analysis = _Analysis(source, edits, request)
    interface = analysis.interface(list(findings))
    return interface.updated(squeeze=note, squeeze_harm=harm) if harm else interface


def _with_state(
    source: Source, edits: GraphEdits, request: ProbeRequest, findings: Sequence[Finding], layout: StateLayout
) -> Interface:
    """Probe a stateful model. Where sequences cannot share a batch, the served copy is declared for one sequence."""
    reason, fault, is_wrong = "turned off on request", None, False
    if request.max_batch_size != 0 and layout.obstacle:
        reason, fault = layout.obstacle, batching_off(request, layout.obstacle, _REEXPORT)
    elif request.max_batch_size != 0:
        batched = _probed(source, *layout.served(edits, batches=True), findings)
        if batched.max_batch_size:
            return batched
        reason, fault, is_wrong = batched.batching, batched.batching_fault, batched.batches_wrongly
    single = _probed(source, *layout.served(edits, batches=False), [*findings, *filter(None, [fault])])
    return single.updated(batching=reason, batching_fault=fault, batches_wrongly=is_wrong)


class _Analysis:
    def __init__(self, source: Source, edits: GraphEdits, request: ProbeRequest) -> None:
        self.request, self.name, self.edits = request, request.name, edits
        path = edited(source, edits).path
        self.model = load_model(path)
        self.session = Session(
            path, source.location, basic=PRECISIONS[precision_of(self.model)].breaks_onnxruntime_fusions
        )
        self.session.outputs, self.release_findings = as_release_reports(self.session.outputs, path, request)
        self.pruned = sum(layer.pruned for layer in weighted_layers(self.model, path.parent))
        inputs, outputs = declared_inputs(self.model, self.name), declared_outputs(self.model, self.name)
        self.training = training_mode(self.model, self.name)
        self.size_inputs = size_inputs(self.model, inputs)
        self.pairs = {} if request.sequencing else carried_pairs(inputs, outputs)
        self.decoder = None if request.sequencing else find_decoder(inputs, outputs)
        if self.decoder and not grows(
            Search(Axes(self.name, tied(inputs, self.decoder)), self.session, Hints(self.model), []), self.decoder
        ):
            self.decoder = None
        self._find_base(tied(inputs, self.decoder) if self.decoder else inputs)
        self.search.misdeclared = {name: set(axes) for name, axes in self.trial.misdeclared.items()}
        if request.sequencing and not self.trial.error:
            feed = self.search.feed(self.base) if self.search.values else self.search.samples[0]
            check_state_sizes(self.name, request.sequencing, feed, self.trial.outputs)
        self.pinned = self._pinned_axes()
        if request.sequencing and self.trial.ok:
            for state in request.sequencing.outputs:
                self.search.misdeclared.pop(state, None)  # It was declared for one sequence on purpose.

    def _find_base(self, inputs: Sequence[Declared]) -> None:
        request, self.axes = self.request, Axes(self.name, inputs)
        self.stated = [self.axes.stated(profile) for profile in request.profiles] or [{}]
        samples = self._samples()
        self.shape_tensors = shape_tensors(self.model, inputs, request.shape_values, self.name)
        values = {name: Values(kind="sizes", sizes=sizes) for name, sizes in request.shape_values.items()}
        for control in request.sequencing.controls if request.sequencing else ():
            values[control.name] = Values(kind="integers", low=min(control.false_true), high=max(control.false_true))
        hints = Hints(self.model, values, may_redeclare=request.fix_graph)
        self.search = Search(self.axes, self.session, hints, samples)
        self.search.dictated |= self._configured_sizes()
        self.observed = {n: span for n, span in self.axes.observed(samples).items() if n not in self.axes.leading}
        if self.decoder and samples:
            self.observed = with_later_steps(self.observed, self.axes, self.decoder)
        if self.decoder:
            self.observed = inner_batch(self.axes, self.decoder, DEFAULT_BATCH_SIZE) | self.observed
        self.base, self.trial = self.search.first_working(self.observed | self.stated[0])

    def _configured_sizes(self) -> Sizes:
        """Return the sizes of the axes of the states in a hand-written config, apart from the batch."""
        sequencing, dims = self.request.sequencing, {tensor.name: tensor.dims or () for tensor in self.axes.inputs}
        states = sequencing.states if sequencing and sequencing.is_configured else ()
        outputs = {tensor.name for tensor in self.session.outputs}
        if missing := [state.output for state in states if state.output not in outputs]:
            message = f"Its config names the state output '{missing[0]}', which the model does not have."
            raise BadInput("state-invalid", self.name, message, "`tritongen lint` shows the line.")
        sizes = (pair for state in states for pair in zip(dims.get(state.input, ()), state.shape or (), strict=False))
        return {dim: size for dim, size in sizes if isinstance(dim, str) and dim not in self.axes.leading}

    def redeclared_outputs(self) -> dict[str, Dims]:
        """Return corrected output shapes. An unknown rank, or a size that the samples ask for, needs no `fix_graph`."""
        shapes: dict[str, Dims] = {}
        resized: set[str] = set()
        for sample in self.search.samples if self.size_inputs else ():
            resized.update(self.search.run(sample).misdeclared)
        for tensor in self.session.outputs:
            loose = self.search.misdeclared.get(tensor.name)
            if loose is not None and (self.request.fix_graph or not tensor.shape or tensor.name in resized):
                shapes[tensor.name] = tuple(
                    axis_name(tensor.name, axis) if axis in loose or tensor.shape[axis] < 0 else size
                    for axis, size in enumerate(self.trial.outputs[tensor.name].shape)
                )
        return shapes

    def interface(self, findings: list[Finding]) -> Interface:
        if not self.trial.ok:
            raise self._wrong_output_shape()
        deterministic = self._is_deterministic()
        size, reason, fault, is_wrong = self._batching(deterministic)
        limits = self._size_limits(size)
        notes = [*filter(None, [self.training, fault]), *(limit.finding for limit in limits)]
        limits += self._limits_of_other_pins(limits)
        spans = [self._spans(stated, size) for stated in self.stated]
        self._check_ends(spans)
        known = {*self.search.dictated, *self.pinned, *self.axes.leading}
        open_axes = [n for n in self.axes.names if n not in known and any(n not in s for s in self.stated)]
        inputs, dynamic = self._inputs(), [tensor.name for tensor in self.axes.inputs if -1 in tensor.tensor.shape]
        axis_names = {tensor.name: tensor.dims or () for tensor in self.axes.inputs}
        suggested = self._state_like()
        if suggested:
            notes.append(state_suggestion(self.name, suggested))
        if self.decoder:
            notes += first_step_warning(self.search, self.base, spans, self.decoder)
        return Interface(
            inputs=inputs,
            outputs=self.session.outputs,
            max_batch_size=size,
            batching=reason,
            profiles=tuple(self.axes.profile(profile_spans) for profile_spans in spans),
            unstated=tuple(self.axes.inputs_with(open_axes)),
            pinned_inputs=tuple(tensor.name for tensor in inputs if tensor.name in dynamic and -1 not in tensor.shape),
            shape_tensors=self.shape_tensors,
            values=self.search.values,
            deterministic=deterministic,
            precision=precision_of(self.model),
            ir_version=self.model.ir_version,
            opset=opset_of(self.model),
            pruned_layers=self.pruned,
            edits=self.edits,
            sequencing=self.request.sequencing,
            suggested_state=suggested,
            decoder=self.decoder,
            axis_names=axis_names if sum_places(axis_names) else {},
            findings=(*findings, *notes, *self.release_findings, *self._warnings()),
            batching_fault=fault,
            batches_wrongly=is_wrong,
            training_mode=self.training,
            size_limits=tuple(limits),
        )

    def _wrong_output_shape(self) -> BadInput:
        redeclare = f"{FIX_GRAPH} in which those axes are dynamic."
        if self.search.samples:
            return BadInput("output-shape-wrong", self.name, f"{self._misdeclared()} for the first sample.", redeclare)
        message = f"{self._misdeclared()} for generated inputs."
        if self.size_inputs:
            message += f" The values of {', '.join(map(repr, self.size_inputs))} set a size."
        remedy = f"If the inputs' values decide that shape, give real samples with --data FILE.npz. Or: {redeclare}"
        return BadInput("output-shape-wrong", self.name, message, remedy)

    @property
    def _can_vary_sizes(self) -> bool:
        """Where an input's values are sizes, they would have to change along with the shapes."""
        return bool(self.search.values) and not self.size_inputs

    def _size_limits(self, batch_size: int) -> list[SizeLimit]:
        """Find the limits, and pin the axes that run at one size, unless that is a guessed 1, which may broadcast."""
        if not self._can_vary_sizes:
            return []
        given = [self.observed | stated for stated in self.stated]
        limits = []
        for limited in limited_axes(self.search, self.base, self._surveyed_axes(batch_size)):
            spans = [spans[name] for spans in given for name in limited.names if name in spans]
            is_pinned = False
            if limited.sizes.is_one_size:
                if any(set(span) != {limited.sizes.least} for span in spans):
                    continue  # The samples show that other sizes run, or `_check_ends` refuses the stated range.
                is_dictated = any(name in self.search.dictated for name in limited.names)
                is_pinned = limited.sizes.least > 1 or bool(spans) or is_dictated or self.decoder is not None
            if is_pinned:
                self.pinned.update(limited.names)
            limits.append(size_limit(self.axes, limited, self.stated, is_pinned=is_pinned))
        return limits

    def _surveyed_axes(self, batch_size: int) -> list[str]:
        """Return the axes whose size a client chooses. The first axes count only where they may not be rows."""
        sequencing, leading = self.request.sequencing, self.axes.leading
        states = [tensor for tensor in self.axes.inputs if sequencing and tensor.name in sequencing.inputs]
        settled = self.pinned | {dim for tensor in states for dim in tensor.dims or () if isinstance(dim, str)}
        is_flat = all(len(tensor.dims or ()) <= 1 for tensor in self.axes.inputs)
        is_time_first = named_batch_axis(self.axes) and not self.decoder
        if batch_size or not (is_flat or is_time_first or any(self.base[name] > 1 for name in leading)):
            settled.update(leading)
        return [name for name in self.axes.names if name not in settled and name != named_batch_axis(self.axes)]

    def _limits_of_other_pins(self, limits: Sequence[SizeLimit]) -> list[SizeLimit]:
        """Return limits for the pinned axes that other findings explain. A hand-written config may leave them open."""
        listed = {place for limit in limits for place in limit.places}
        pins = [pinned_limit(self.axes, name, self.base[name]) for name in self.axes.names if name in self.pinned]
        return [pin for pin in pins if self._can_vary_sizes and listed.isdisjoint(pin.places)]

    def _state_like(self) -> dict[str, str]:
        """Return the pairs whose output comes out in the shape that their input went in with."""
        shapes = self.axes.shapes(self.base)
        pairs = {} if self.decoder else self.pairs
        return {name: output for name, output in pairs.items() if self.trial.outputs[output].shape == shapes[name]}

    def _samples(self) -> list[Feed]:
        if self.request.data is None:
            return []
        inputs, path = [tensor.tensor for tensor in self.axes.inputs], self.request.data.path
        try:
            dataset = whole_dataset(self.request.data, inputs, self.request.sequencing, self.session.run)
            samples = list(islice(dataset, _SAMPLES_PROBED))
            self.session.run(samples[0])
        except RunError as error:
            message = f"The model rejects the first sample: {error}"
            raise BadInput("data-mismatch", path, message, "Check its sizes and values.") from error
        return samples

    def _pinned_axes(self) -> set[str]:
        """Return the axes declared dynamic that work at one size only, and that the config must therefore fix."""
        if not self.search.values:
            return set()

        def doubled(names: Sequence[str]) -> ProbeRun:
            return self.search.attempt(self.base | {name: 2 * self.base[name] for name in names})

        leading = self.axes.leading
        inner = [name for name in self.axes.names if name not in leading and name not in self.search.dictated]
        fixed_outputs = any(size > 0 for tensor in self.session.outputs for size in tensor.shape)
        pinned = set(leading) if leading and not doubled(leading).ok else set()
        for name in inner if fixed_outputs else ():
            trial = doubled([name])
            if trial.misdeclared or (trial.error and len(inner) > 1 and doubled(inner).misdeclared):
                pinned.add(name)
        return pinned

    def _inputs(self) -> tuple[Tensor, ...]:
        shapes = self.axes.shapes(self.base)
        return tuple(
            tensor.tensor.updated(
                shape=tuple(
                    size if isinstance(dim, int) or dim in self.pinned else -1
                    for dim, size in zip(tensor.dims or (), shapes[tensor.name], strict=True)
                )
            )
            for tensor in self.axes.inputs
        )

    def _is_deterministic(self) -> bool:
        feed = self.search.samples[0] if self.search.samples else self.search.feed(self.base)
        first = self.search.run(feed).outputs if self.search.samples else self.trial.outputs
        return all(_same(first[name], array) for name, array in self.search.run(feed).outputs.items())

    def _batching(self, deterministic: bool) -> tuple[int, str, Finding | None, bool]:
        """Return the size, the reason for it, why it is less than was wanted, and whether more would be wrong."""
        wanted = wanted_batch_size(self.request, self.axes, self.stated)
        if wanted == 0:
            return 0, "turned off on request", None, False
        if obstacle := self._declared_obstacle():
            if misplaced := self._misplaced_batch:
                batching_off(self.request, misplaced.reason, misplaced.remedy)
                return self._batching_fault(misplaced, wanted)
            remedy = f"{FIX_GRAPH} that batches." if self.search.misdeclared else _REEXPORT
            return 0, obstacle, batching_off(self.request, obstacle, remedy), False
        if not deterministic:
            reason = "the model answers the same input differently each time"
            remedy = "Export it in evaluation mode, without sampling."
            verdict = Verdict(0, "batching-unproven", reason, remedy, is_wrong=False)
        elif named_batch_axis(self.axes) and not self.request.max_batch_size and self._misplaced_batch:
            verdict = self._misplaced_batch  # Steps may be independent too, but max_batch_size would limit them.
        elif any(self.base[name] != 1 for name in self.axes.leading):
            verdict = single_row_fault(self.search, self.base)
        else:
            verdict = prove_batching(self.search, self.base, wanted, precision_of(self.model) != "fp32")
        if not verdict.code:
            self.pinned -= set(self.axes.leading)
            return wanted, f"each row kept its own answer in batches of up to {wanted}", None, False
        if self.training:
            verdict = replace(verdict, remedy=self.training.remedy)
        elif not verdict.size and self._misplaced_batch:
            verdict = replace(self._misplaced_batch, is_wrong=verdict.is_wrong)
        return self._batching_fault(verdict, wanted)

    @cached_property
    def _misplaced_batch(self) -> Verdict | None:
        """Look for a batch on another axis. States and caches have it there as a rule, and get advice of their own."""
        has_state = self.request.sequencing or self.decoder or self._state_like()
        return None if has_state else misplaced_batch(self.search, self.base)

    def _batching_fault(self, verdict: Verdict, wanted: int) -> tuple[int, str, Finding, bool]:
        outcome = f"max_batch_size is {verdict.size}, not {wanted}" if verdict.size else "Batching is off"
        finding = Finding(verdict.code, "warning", self.name, f"{outcome}: {verdict.reason}.", verdict.remedy)
        return verdict.size, verdict.reason, finding, verdict.is_wrong

    def _declared_obstacle(self) -> str | None:
        for tensor in self.axes.inputs:
            if not tensor.dims:
                return f"input '{tensor.name}' is a scalar"
            if isinstance(tensor.dims[0], int):
                return f"the first axis of input '{tensor.name}' is fixed at {tensor.dims[0]}"
            if tensor.dims[0] not in self.axes.leading:
                return f"the first axis of input '{tensor.name}', '{tensor.dims[0]}', is also an inner axis"
        for output in self.session.outputs:
            if output.shape[:1] != (-1,):
                cause = f"output '{output.name}' has the shape {list(output.shape)}, with no dynamic first axis"
                error = self.search.values and self.search.attempt(self._with_rows(self.base, 2)).error
                return f"{cause}, and a batch of 2 fails in {error[:-1]}" if error else cause
        return None

    def _with_rows(self, sizes: Sizes, rows: int) -> Sizes:
        return sizes | dict.fromkeys(self.axes.leading, rows)

    def _spans(self, stated: Spans, batch_size: int) -> Spans:
        leading = self.axes.leading
        spans = {name: Span(size, size, size) for name, size in self.base.items()} | self.observed
        settled = {*stated, *self.observed, *self.search.dictated, *self.pinned, *leading}
        free = [name for name in self.axes.names if name not in settled]
        followed = {name: span for name in free for span in stated.values() if span.opt == self.base[name] > 1}
        spans |= followed | self.search.range_around(self.base, [name for name in free if name not in followed])
        if self.decoder and self.search.values:
            spans |= {
                name: span
                for name, span in decoding_spans(self.search, self.base, spans, self.decoder).items()
                if name in free
            }
        given = next((stated[name] for name in leading if name in stated), None)
        if batch_size:
            return spans | stated | batch_spans(self.axes, given, self.stated, batch_size)
        if given is None and leading and self.search.values and not self.pinned & set(leading):
            low = self.base[leading[0]]
            sizes = (DEFAULT_BATCH_SIZE * low, 2 * low)
            high = next((n for n in sizes if self.search.attempt(self._with_rows(self.base, n)).ok), low)
            given = Span(low, low, high)
        # Without batching, a first axis may count something that each sample has many of, such as a graph's nodes.
        seen = {n: span for n, span in self.axes.observed(self.search.samples).items() if n in leading and span.max > 1}
        spans |= (dict.fromkeys(leading, given) if given else {}) | seen | stated
        return spans | {name: Span(*[self.base[name]] * 3) for name in self.pinned & set(leading)}

    def _check_ends(self, spans: Sequence[Spans]) -> None:
        """Check that the user's smallest and largest sizes run. One row is enough to tell."""
        for stated, profile_spans in zip(self.stated, spans, strict=True):
            for end in (0, 2) if stated and self.search.values else ():
                sizes = {name: span[0 if name in self.axes.leading else end] for name, span in profile_spans.items()}
                trial = self.search.attempt(sizes) if sizes != self.base else self.trial
                if not trial.ok:
                    shapes = {name: list(shape) for name, shape in shapes_of(self.search.feed(sizes)).items()}
                    message = f"The model does not run at {shapes}: {trial.error or self._misdeclared() + '.'}"
                    remedy = f"{FIX_GRAPH} that does." if trial.misdeclared else "Narrow the range in --shape."
                    raise SizesRejected("shape-invalid", self.name, message, remedy)

    def _misdeclared(self) -> str:
        output = next(tensor for tensor in self.session.outputs if tensor.name in self.search.misdeclared)
        axes = sorted(self.search.misdeclared[output.name])
        return f"Output '{output.name}' is declared as {list(output.shape)}, but differs from that on axes {axes}"

    def _warnings(self) -> list[Finding]:
        warnings, sequencing = [], self.request.sequencing
        if self.pinned and self.search.misdeclared.keys() - (sequencing.outputs if sequencing else set()):
            message = f"{self._misdeclared()} at other input sizes, so the inputs are fixed to match it."
            warnings.append(Finding("output-shape-wrong", "warning", self.name, message, f"{FIX_GRAPH} without that."))
        for tensor in self.axes.inputs:
            if self.search.hints.is_unused(tensor.name):
                message = f"No node reads input '{tensor.name}'. Clients must still send it, unless a plan drops it."
                warnings.append(Finding("input-unused", "warning", self.name, message, "Remove it at export."))
        if any(node.op_type == "DynamicQuantizeLinear" for node in nodes_of(self.model.graph)):
            message = "DynamicQuantizeLinear takes one scale from the whole input, so rows affect each other."
            warnings.append(Finding("dynamic-quantization", "warning", self.name, message, "Quantize statically."))
        if any(tensor.datatype in ("FP16", "BF16") for tensor in self.session.inputs + self.session.outputs):
            message = "Half-precision tensors cannot travel as JSON."
            remedy = "Clients must use gRPC, or binary tensor data over HTTP."
            warnings.append(Finding("binary-tensors-needed", "info", self.name, message, remedy))
        return warnings


def _same(first: Array, second: Array) -> bool:
    if first.shape != second.shape or not is_float(first):
        return bool(np.array_equal(first, second))
    return bool(np.allclose(first.astype(np.float64), second.astype(np.float64), 1e-4, 1e-7, equal_nan=True))
