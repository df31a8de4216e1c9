"""Every field of Triton's config is acted on by someone, or fails the load by name."""

import pytest
from fake_gpu import Backend
from plan_conformance import KEEP, X, Y, config
from sequence_cases import X4, Y4, sequences, state

from tritongen import pbtxt
from tritongen.server.backends import config_fields as fields

LISTS = [fields.BY_TRITON, fields.IMPLEMENTED, fields.SPEED_ONLY, fields.BY_ONE_BACKEND, fields.REFUSED]
CLASSIFIED = [path for paths in LISTS for path in paths]


def leaves(message, prefix=""):
    for field in message.fields:
        inner = field.message_type
        yield from leaves(inner, f"{prefix}{field.name}.") if inner and inner.fields else [prefix + field.name]


def covers(pattern, path):
    return path.startswith(pattern[:-1]) if pattern.endswith(".*") else path == pattern


def test_each_field_of_the_protobuf_is_classified_once():
    paths = list(leaves(pbtxt.schema.ModelConfig.DESCRIPTOR))
    assert [path for path in paths if sum(covers(pattern, path) for pattern in CLASSIFIED) != 1] == []
    assert [pattern for pattern in CLASSIFIED if not any(covers(pattern, path) for path in paths)] == []


def test_a_field_of_a_newer_triton_is_refused_only_if_it_is_set():
    sent = {"novel": {"on": False, "limit": "0", "names": []}, "input": [{"name": "x"}, {"name": "y", "scale": 2}]}
    assert list(fields.unimplemented(sent)) == ["input.scale"]


NON_LINEAR = "is_non_linear_format_io: true }"
WARMUP = 'model_warmup { name: "w" batch_size: 1 }'


@pytest.mark.parametrize(
    ("text", "named"),
    [
        (config(8, X, Y, "model_transaction_policy { decoupled: true }"), "`model_transaction_policy.decoupled`"),
        (config(8, X.replace("}", NON_LINEAR), Y), "`input.is_non_linear_format_io`"),
        (config(8, X, Y.replace("}", NON_LINEAR)), "`output.is_non_linear_format_io`"),
        (config(8, X, Y, "instance_group { secondary_devices { device_id: 1 } }"), "secondary_devices`"),
        (config(2, X4, Y4, sequences(KEEP, state("mem", [4], more="use_growable_memory: true"))), "growable_memory`"),
        (config(2, X4, Y4, sequences(KEEP, state("mem", [4])), WARMUP), "model_warmup"),
        (config(8, X, Y, 'batch_output { target_name: ["y", "z"] source_input: "x" }'), "`batch_output` without"),
        (config(2, X4, Y4, sequences(KEEP, state("x", [4]))), "'x' is named twice"),
    ],
    ids=lambda value: value if len(value) < 50 else "",
)
def test_the_load_fails_by_name(text, named, tmp_path, monkeypatch):
    with pytest.raises(RuntimeError, match=named):
        Backend(tmp_path, monkeypatch, 10).load("doubled", text)
