"""The values that a graph's encoders, vocabularies and comparisons know, for each column of its inputs."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from tritongen.data.arrays import numpy_type
from tritongen.datatypes import FLOATS
from tritongen.graph.columns import Column, ColumnTracer, column_count
from tritongen.graph.constants import Constants, attributes_of
from tritongen.graph.declared import Declared
from tritongen.graph.nodes import nodes_of
from tritongen.records.interface import Category, Values

_LISTS = {
    "OneHotEncoder": ("cats_strings", "cats_int64s"),
    "LabelEncoder": ("keys_strings", "keys_int64s", "keys_floats", "keys_tensor", "classes_strings"),
    "CategoryMapper": ("cats_strings", "cats_int64s"),
    "TfIdfVectorizer": ("pool_strings", "pool_int64s"),
}
"""For each operator, the attributes that list the values which it knows."""
_MOST_CATEGORIES = 256
_SENTENCES = 64
_OTHER_NUMBERS = 9


@dataclass(frozen=True)
class _Lookup:
    """What one node makes of one column."""

    known: list[Category]
    rejects_others: bool
    is_comparison: bool


def with_categories(
    model: onnx.ModelProto, inputs: Sequence[Declared], rules: Mapping[str, Values]
) -> dict[str, Values]:
    """Return the rules, with their categories, of those inputs that have some."""
    lookups, categorised = _lookups(model, inputs), {}
    for tensor in inputs:
        rule, columns = rules[tensor.name], range(column_count(tensor))
        categories = tuple(_categories(lookups.get(Column(tensor.name, at), []), tensor, rule) for at in columns)
        if any(categories):
            is_uniform = len(set(categories)) == 1
            categorised[tensor.name] = rule.updated(categories=categories[:1] if is_uniform else categories)
    return categorised


def _lookups(model: onnx.ModelProto, inputs: Sequence[Declared]) -> dict[Column, list[_Lookup]]:
    constants = Constants(model.graph)
    tracer = ColumnTracer(model, constants, inputs)
    datatypes = {tensor.name: tensor.datatype for tensor in inputs}
    lookups: dict[Column, list[_Lookup]] = defaultdict(list)
    for node in nodes_of(model.graph):
        operand, lists = _known_values(node, constants)
        origin = tracer.origin(operand) if lists else None
        if origin is None:
            continue
        rejects_others = node.op_type == "OneHot" or attributes_of(node).get("zeros") == 0
        for column in tracer.columns(origin):
            datatype = datatypes[column.input]
            # A CategoryMapper lists both texts and numbers, and reads those of its input's type.
            values = lists[0] if datatype == "BYTES" else lists[-1]
            known = _as_type(values, datatype)
            if origin.is_split_into_words and known:
                known = _sentences(known)
            lookups[column].append(_Lookup(known, rejects_others, is_comparison=node.op_type == "Equal"))
    return lookups


def _known_values(node: onnx.NodeProto, constants: Constants) -> tuple[str, list[list[Any]]]:
    """Return the tensor that the node looks up, and the lists of the values that it knows."""
    if node.op_type in _LISTS:
        attributes = attributes_of(node)
        lists = [attributes[name] for name in _LISTS[node.op_type] if name in attributes]
        return node.input[0], [_listed(values) for values in lists]
    if node.op_type == "OneHot" and (depth := constants.value(node.input[1])) is not None:
        return node.input[0], [list(range(min(int(depth.flat[0]), _MOST_CATEGORIES + 1)))]
    if node.op_type == "Equal":
        for operand, other in (node.input, node.input[::-1]):
            if (constant := constants.value(other)) is not None:
                return operand, [constant.ravel().tolist()]
    return "", []


def _listed(values: onnx.TensorProto | list[Any]) -> list[Any]:
    return list(onnx.numpy_helper.to_array(values).ravel().tolist()) if isinstance(values, onnx.TensorProto) else values


def _as_type(values: Iterable[Any], datatype: str) -> list[Category]:
    """Convert values to the input's type, since a Cast may follow it. Those that it cannot hold are left out."""
    converted: list[Category] = []
    for value in values:
        try:
            plain = value.decode() if isinstance(value, bytes) else value
            if datatype == "BYTES":
                converted.append(str(plain))
            elif math.isfinite(float(plain)):
                number = float(plain) if datatype in FLOATS else int(plain)
                np.array(number, numpy_type(datatype))
                converted.append(number)
        except (ValueError, OverflowError):
            continue
    return converted


def _sentences(vocabulary: Sequence[Category]) -> list[Category]:
    """Make up sentences. Neighbours in the vocabulary stay together, since they may be the words of an n-gram."""
    starts = np.random.RandomState(0).randint(len(vocabulary), size=(_SENTENCES, 3))
    return [" ".join(str(word) for start in row for word in vocabulary[start : start + 2]) for row in starts]


def _categories(lookups: Sequence[_Lookup], tensor: Declared, rule: Values) -> tuple[Category, ...]:
    """Return nothing where the rule does as well without categories."""
    known = list(dict.fromkeys(value for lookup in lookups for value in lookup.known))
    for accepted in (set(lookup.known) for lookup in lookups if lookup.rejects_others):
        known = [value for value in known if value in accepted]
    is_strict = any(lookup.rejects_others for lookup in lookups)
    is_only_compared = all(lookup.is_comparison for lookup in lookups)
    if rule.kind == "integers":
        generated = range(int(rule.low), int(rule.high) + 1)
        is_index = rule.low == 0 and is_only_compared  # Its table holds what it is compared with, or rejects it.
        is_covered = is_index or all(int(value) in generated for value in known)
        is_too_wide = len(generated) > len(known) and len(known) <= _MOST_CATEGORIES
        if is_covered and (is_only_compared or not is_too_wide):
            return ()
    if not known or (is_only_compared and known == [0] and tensor.datatype in FLOATS):  # That guards a division.
        return ()
    if not is_strict and (is_only_compared or len(known) == 1):
        others = [value for value in _other_values(rule) if value not in known]
        known = known * max(1, len(others) // len(known)) + others  # About half of the draws are known values.
    return tuple(known[:: math.ceil(len(known) / _MOST_CATEGORIES)])


def _other_values(rule: Values) -> list[Category]:
    """Return some unknown values, without which a comparison could give one answer to every sample."""
    if rule.kind == "text":
        return ["other"]
    numbers = np.linspace(rule.low, rule.high, _OTHER_NUMBERS)
    return list(np.unique(numbers.astype(int) if rule.kind == "integers" else numbers).tolist())
