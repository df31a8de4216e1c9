"""How a spec's `state` and `controls` are served. Triton is strict about these tensors, so a copy adapts them.

It batches only along the first axis, takes no state without an axis of its own, gives each control one value a row, and
pairs the states by the alphabetical order of their input names and of their output names.
"""

import dataclasses
import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from tritongen.data.arrays import Feed
from tritongen.errors import BadInput, suggest
from tritongen.graph.declared import Declared, Dims
from tritongen.graph.probe_request import ProbeRequest
from tritongen.graph.stepping import decoded, encoded
from tritongen.records.interface import GraphEdits
from tritongen.records.sequencing import Adapter, ControlInput, Sequencing, State

_FLAG_TYPES, _ID_TYPES = ("INT32", "FP32", "BOOL"), ("INT64", "UINT64", "INT32", "UINT32", "BYTES")
_AS_INPUT = "Leave it out of `state`; clients then send it with each request, as they do a decoder's cache."


class StateLayout:
    def __init__(self, inputs: Sequence[Declared], outputs: Sequence[Declared], request: ProbeRequest) -> None:
        assert request.sequencing
        self._request, self._asked = request, request.sequencing
        self._inputs, self._outputs = ({tensor.name: tensor for tensor in side} for side in (inputs, outputs))
        self._check_names()
        self._answers_state = self._asked.outputs == self._outputs.keys()
        """A cell has no output but its state. Clients get a copy: Triton cannot batch a state that it returns."""
        self._sent = [tensor for tensor in inputs if tensor.name not in self._asked.inputs]
        self._batch_axes = {state.input: self._batch_axis(state) for state in self._asked.states}
        self._batch_names = {self._dims(name)[axis] for name, axis in self._batch_axes.items() if axis is not None}

    @property
    def obstacle(self) -> str | None:
        """Return why the steps of several sequences cannot share a batch, if the declarations show that."""
        for tensor in [*self._sent, *(self._inputs[control.name] for control in self._asked.controls)]:
            if not tensor.dims:
                return f"input '{tensor.name}' is a scalar"
            if isinstance(tensor.dims[0], int) or self._batch_names.intersection(tensor.dims[1:]):
                return f"the first axis of input '{tensor.name}' does not count the sequences"
        return next((f"state '{name}' has no batch axis" for name, a in self._batch_axes.items() if a is None), None)

    def served(self, edits: GraphEdits, *, batches: bool) -> tuple[GraphEdits, ProbeRequest]:
        """Return the edits that make the served copy, and the request to probe that copy with."""
        rows = (self._sent[0].dims or ())[0] if batches else None
        by_input, by_output = (sorted(self._asked.states, key=key) for key in (lambda s: s.input, lambda s: s.output))
        states, adapters = [], [self._control(control, rows) for control in self._asked.controls]
        for state in self._asked.states:
            output = state.output if by_input == by_output and not self._answers_state else f"next_state/{state.input}"
            served, *ends = self._state(state, output, rows)
            states.append(served)
            adapters += ends
        pinned = {
            tensor.name: tuple(1 if dim in self._batch_names else dim for dim in tensor.dims or ())
            for tensor in self._sent
            if not batches and self._batch_names.intersection(tensor.dims or ())
        }
        request = dataclasses.replace(
            self._request,
            sequencing=Sequencing(states=tuple(states), controls=self._asked.controls),
            profiles=tuple(
                {name: sizes for name, sizes in profile.items() if name not in self._asked.inputs}
                for profile in self._request.profiles
            ),
            max_batch_size=self._request.max_batch_size if batches else 0,
        )
        needed = tuple(adapter for adapter in adapters if self._changes(adapter))
        return edits.updated(adapters=needed, shapes=edits.shapes | pinned), request

    def _check_names(self) -> None:
        states, name = self._asked.states, self._request.name
        claimed = [*(state.input for state in states), *(control.name for control in self._asked.controls)]
        for role, names, known in (
            ("input", claimed, self._inputs),
            ("output", [s.output for s in states], self._outputs),
        ):
            for tensor, count in Counter(names).items():
                if tensor not in known:
                    message = f"`state` or `controls` names the {role} '{tensor}', which the model does not have."
                    raise BadInput("state-invalid", name, message, suggest(tensor, known))
                if count > 1:
                    message = f"`state` and `controls` name the {role} '{tensor}' twice."
                    raise BadInput("state-invalid", name, message, "Give it one role.")
        if len(claimed) == len(self._inputs):
            message = "`state` and `controls` take every input, which leaves none for clients."
            raise BadInput("state-invalid", name, message, "Export the model with another input.")
        kinds = Counter(control.kind for control in self._asked.controls)
        if repeated := [kind for kind, count in kinds.items() if count > 1]:
            message = f"Two inputs are the control '{repeated[0]}', and Triton gives it to only one."
            raise BadInput("state-invalid", name, message, "Export the model with one input for it.")
        for state in states:
            types = self._inputs[state.input].datatype, self._outputs[state.output].datatype
            if types[0] != types[1]:
                message = f"The state '{state.input}' is {types[0]}, but '{state.output}' is {types[1]}."
                raise BadInput("state-invalid", name, message, "Pair it with the output that gives its next value.")

    def _dims(self, name: str) -> Dims:
        return self._inputs[name].dims or ()

    def _batch_axis(self, state: State) -> int | None:
        dims, leading = self._dims(state.input), {tensor.dims[0] for tensor in self._sent if tensor.dims}
        dynamic = [axis for axis, dim in enumerate(dims) if isinstance(dim, str)]
        named = [axis for axis in dynamic if dims[axis] in leading or "batch" in str(dims[axis]).lower()]
        stated = self._stated_shape(state)
        # Of several unnamed axes, it is one that is given as 1.
        single = [axis for axis in dynamic if stated is None or stated[axis] == 1]
        return next(iter(named or single), None)

    def _stated_shape(self, state: State) -> tuple[int, ...] | None:
        sizes = next((profile[state.input] for profile in self._request.profiles if state.input in profile), None)
        shape = sizes.min if sizes else None
        if not sizes and state.initial:
            shape = decoded(state.initial).shape
        dims = self._dims(state.input)
        pairs = zip(dims, shape or (), strict=False)
        if shape is not None and len(shape) == len(dims) and all(isinstance(d, str) or d == size for d, size in pairs):
            return shape
        if sizes:
            message = f"The shape {sizes} does not fit the state '{state.input}', which is {list(dims)}."
            raise BadInput("shape-invalid", self._request.name, message, "Give every axis, the batch axis too.")
        return None

    def _shape(self, state: State) -> tuple[int, ...]:
        """Return the shape of one sequence's state, as the source has it."""
        dims, stated, shape = self._dims(state.input), self._stated_shape(state), []
        next_dims = self._outputs[state.output].dims or ()
        for axis, dim in enumerate(dims):
            known = [dim, *next_dims[axis : axis + 1], *(stated or ())[axis : axis + 1]]
            size = next((size for size in known if isinstance(size, int)), 0)
            if axis == self._batch_axes[state.input]:
                size = 1
            if not size:
                message = f"Triton keeps a state of one size, and axis {axis} of '{state.input}', '{dim}', has none."
                remedy = f"If its size stays the same, give its shape under `shapes`. If it grows: {_AS_INPUT}"
                raise BadInput("state-invalid", self._request.name, message, remedy)
            shape.append(size)
        return tuple(shape)

    def _state(self, state: State, output: str, rows: int | str | None) -> tuple[State, Adapter, Adapter]:
        shape, datatype = self._shape(state), self._inputs[state.input].datatype
        axis = self._batch_axes[state.input] if rows else 0
        order = (axis, *(other for other in range(len(shape)) if other != axis)) if axis else None
        served = tuple(shape[index] for index in order) if order else shape
        lacks_axis = len(shape) == bool(rows)
        served = (*served, 1) if lacks_axis else served
        dims = (rows, *served[1:]) if rows else served
        into = Adapter(
            name=state.input,
            served_name=state.input,
            datatype=datatype,
            dims=dims,
            order=order and tuple(np.argsort(order).tolist()),
            reshape=(-1,) * len(shape) if lacks_axis else None,
        )
        reshape = (-1,) * len(shape) + (1,) if lacks_axis else None
        out_of = Adapter(
            name=state.output,
            served_name=output,
            datatype=datatype,
            dims=dims,
            order=order,
            reshape=reshape,
            keeps_output=self._answers_state,
        )
        initial = state.initial and self._initial(state.input, state.initial, shape)
        return State(input=state.input, output=output, shape=served, initial=initial), into, out_of

    def _initial(self, name: str, initial: str, shape: tuple[int, ...]) -> str:
        """Check and encode an initial state. Moving an axis of size 1 keeps the order, so it suits the served shape."""
        array = decoded(initial)
        if np.squeeze(array).shape != tuple(size for size in shape if size != 1) or array.dtype.kind not in "fiub":
            message = (
                f"The initial state of '{name}' must be numbers in the shape {list(shape)}; it is {list(array.shape)}."
            )
            raise BadInput("state-invalid", self._request.name, message, "Save one sequence's state with numpy.save.")
        return encoded(np.ascontiguousarray(array).reshape(shape))

    def _control(self, control: ControlInput, rows: int | str | None) -> Adapter:
        tensor, types = self._inputs[control.name], _ID_TYPES if control.kind == "corrid" else _FLAG_TYPES
        dims = tensor.dims or ()
        if math.prod(dim for dim in dims if isinstance(dim, int)) != 1:
            message = f"A control is one value for each row, but '{tensor.name}' has the shape {list(dims)}."
            raise BadInput("state-invalid", self._request.name, message, "Leave it out of `controls`.")
        served = (rows, 1) if rows else (1,)
        return Adapter(
            name=tensor.name,
            served_name=tensor.name,
            datatype=tensor.datatype if tensor.datatype in types else types[0],
            dims=served,
            reshape=None if len(dims) == len(served) else tuple(1 if axis else -1 for axis in range(len(dims))),
        )

    def _changes(self, adapter: Adapter) -> bool:
        tensor = self._inputs.get(adapter.name) or self._outputs[adapter.name]
        as_it_is = Adapter(name=tensor.name, served_name=tensor.name, datatype=tensor.datatype, dims=tensor.dims or ())
        return adapter != as_it_is


def check_state_sizes(subject: str, sequencing: Sequencing, feed: Feed, outputs: Feed) -> None:
    if sequencing.is_configured:
        return
    for state in sequencing.states:
        before, after = feed[state.input].shape, outputs[state.output].shape
        if before != after:
            message = (
                f"Triton keeps a state of one size, but '{state.input}' goes from {list(before)} to {list(after)}."
            )
            raise BadInput("state-invalid", subject, message, f"Check that it is paired rightly. If it is: {_AS_INPUT}")
