"""Generated inputs hold the categories that a graph knows, and the sizes that it declares."""

import numpy as np
import pytest
from onnx import TensorProto as T
from onnx import helper
from zoo import ints, io, model, op

import tritongen
from tritongen.data.generate import generate
from tritongen.data.samples import Samples
from tritongen.records.interface import Values

COLOURS, SIZES = ["red", "green", "blue"], ["S", "XL"]


def ml(kind, inputs, outputs, **attributes):
    return op(kind, inputs, outputs, domain="ai.onnx.ml", **attributes)


def pipeline(nodes, inputs, weights=None, datatype=T.FLOAT):
    whole = model(nodes, inputs, [io("y", None, datatype)], weights, opset=20)
    whole.opset_import.append(helper.make_opsetid("ai.onnx.ml", 3))
    return whole


def drawn(interface, name, column=0):
    shapes = {key: (200, *sizes.opt[1:]) for key, sizes in interface.profiles[0].items()}
    return set(generate(interface.inputs, interface.values, shapes, seed=0)[name][:, column].tolist())


def encoded(first, second):
    return [
        ml("OneHotEncoder", first, "a", cats_strings=COLOURS, zeros=0),
        ml("OneHotEncoder", second, "b", cats_strings=SIZES, zeros=0),
        op("Concat", "a b", "y", axis=-1),
    ]


@pytest.mark.parametrize(
    "columns",
    [
        [op("Gather", "x zero", "colour", axis=1), op("Gather", "x one", "size", axis=1)],
        [op("Slice", "x zero one one", "colour"), op("Slice", "x one two one", "size")],
        [ml("ArrayFeatureExtractor", "x zero", "colour"), ml("ArrayFeatureExtractor", "x one", "size")],
        [op("Reshape", "x pairs", "r"), op("Split", "r", "colour size", axis=1, num_outputs=2)],
    ],
    ids=lambda nodes: nodes[-1].op_type,
)
def test_each_column_gets_its_own_categories(columns, probe):
    weights = {"zero": ints(0), "one": ints(1), "two": ints(2), "pairs": ints(-1, 2)}
    interface = probe(pipeline([*columns, *encoded("colour", "size")], [io("x", ["N", 2], T.STRING)], weights))
    assert (drawn(interface, "x", 0), drawn(interface, "x", 1)) == (set(COLOURS), set(SIZES))
    assert interface.max_batch_size == 8


def test_inputs_that_are_joined_and_parted_again(probe):
    nodes = [op("Concat", "size colour", "x", axis=1), op("Split", "x", "s c", axis=1, num_outputs=2)]
    interface = probe(pipeline([*nodes, *encoded("c", "s")], [io(n, ["N", 1], T.STRING) for n in ("size", "colour")]))
    assert (drawn(interface, "colour"), drawn(interface, "size")) == (set(COLOURS), set(SIZES))


def test_a_coded_column_among_numbers(probe):
    nodes = [op("Gather", "x one", "code", axis=1), op("Cast", "code", "whole", to=T.INT64)]
    nodes += [
        ml("OneHotEncoder", "whole", "hot", cats_int64s=[1990, 2024], zeros=0),
        op("Concat", "x hot", "y", axis=1),
    ]
    interface = probe(pipeline(nodes, [io("x", ["N", 2])], {"one": np.int64(1)}))
    assert drawn(interface, "x", 1) == {1990, 2024}
    assert len(drawn(interface, "x", 0)) == 200


@pytest.mark.parametrize(
    ("node", "datatype", "expected"),
    [
        (ml("LabelEncoder", "x", "z", keys_strings=SIZES, values_int64s=[1, 2]), T.STRING, set(SIZES)),
        (ml("LabelEncoder", "x", "z", keys_int64s=[-5, 2**40], values_int64s=[1, 2]), T.INT64, {-5, 2**40}),
        (ml("CategoryMapper", "x", "z", cats_strings=SIZES, cats_int64s=[70, 80]), T.STRING, set(SIZES)),
        (op("Equal", "word x", "z"), T.STRING, {"yes", "other"}),
        (op("Equal", "x number", "z"), T.INT64, {404, *range(1, 10)}),
        (op("OneHot", "x depth off_on", "z"), T.INT64, {0, 1, 2}),
    ],
    ids=lambda value: getattr(value, "op_type", ""),
)
def test_each_operator_that_knows_values(node, datatype, expected, probe):
    weights = {
        "word": np.array("yes", object),
        "number": np.int64(404),
        "depth": np.float32(3),
    }
    weights["off_on"] = np.float32([0, 1])
    interface = probe(pipeline([node, op("Cast", "z", "y", to=T.FLOAT)], [io("x", ["N", 1], datatype)], weights))
    assert (drawn(interface, "x"), interface.max_batch_size) == (expected, 8)


def test_texts_are_made_of_the_vocabulary(probe):
    words = ["cheap", "pills", "meeting", "agenda", "invoice"]
    counts = {"min_gram_length": 1, "max_gram_length": 1, "max_skip_count": 0, "mode": "TF", "ngram_counts": [0]}
    nodes = [op("Reshape", "x flat", "texts"), op("StringSplit", "texts", "words count")]
    nodes += [op("TfIdfVectorizer", "words", "y", pool_strings=words, ngram_indexes=range(5), **counts)]
    interface = probe(pipeline(nodes, [io("x", ["N", 1], T.STRING)], {"flat": ints(-1)}))
    assert {word for text in drawn(interface, "x") for word in text.split()} == set(words)
    assert interface.max_batch_size == 8


def test_ids_that_are_compared_with_a_padding_id_keep_their_rule(probe):
    nodes = [op("Gather", "table x", "e"), op("Equal", "x pad", "padded"), op("Where", "padded nothing e", "y")]
    weights = {"table": np.arange(50, dtype=np.float32), "pad": np.int64(1), "nothing": np.float32(0)}
    rule = probe(nodes, [io("x", ["N", "S"], T.INT64)], [io("y", ["N", "S"])], weights).values["x"]
    assert (rule.kind, rule.low, rule.high, rule.categories) == ("integers", 0, 49, ())


def test_categories_keep_their_types_in_a_record():
    rule = Values(kind="normal", categories=(("7", "a"), (), (7, 2**60), (0.5,)))
    assert repr(Values.model_validate_json(rule.model_dump_json()).categories) == repr(rule.categories)


def sizes(count, name="s", datatype=T.INT64):
    return io(name, [count] if count else [], datatype)


IMAGE = io("x", [1, 2, 6, 6])


@pytest.mark.parametrize(
    ("node", "inputs", "shape"),
    [
        (op("Resize", ["x", "", "", "s"], "z", mode="linear"), [IMAGE, sizes(4)], [1, 2, 3, 5]),
        (op("Resize", ["x", "", "s"], "z", axes=[3, 2]), [IMAGE, sizes(2, datatype=T.FLOAT)], [1, 2, 7, 13]),
        (op("CenterCropPad", "x s", "z", axes=[-2, -1]), [IMAGE, sizes(2)], [1, 2, 4, 11]),
        (op("Expand", "x s", "z"), [IMAGE, sizes(4)], [12, 2, 6, 6]),
        (op("Reshape", "x s", "z"), [IMAGE, sizes(2)], [4, 18]),
        (op("Reshape", "x s", "z"), [io("x", ["N", 77]), sizes(3)], ["N", 7, 11]),
        (op("Tile", "x s", "z"), [IMAGE, sizes(4)], [3, 2, 12, 6]),
        (op("Pad", "x s", "z"), [IMAGE, sizes(8)], [1, 2, 9, 20]),
        (op("TopK", "x s", "z at"), [io("x", ["N", 40]), sizes(1)], ["N", 15]),
        (op("ReduceProd", "x s", "z"), [IMAGE, sizes(2)], [1, 1, 6, 1]),
        (op("ReduceSum", "x s", "z", keepdims=0), [IMAGE, sizes(1)], [2, 6, 6]),
        (op("Unsqueeze", "x s", "z"), [IMAGE, sizes(2)], [1, 2, 1, 6, 6, 1]),
        (op("Slice", "x s e a", "z"), [IMAGE, sizes(1), sizes(1, "e"), sizes(1, "a")], [1, 2, 4, 6]),
        (op("Range", "s e d", "z"), [sizes(0, name, T.FLOAT) for name in "sed"], [17]),
    ],
    ids=lambda value: getattr(value, "op_type", ""),
)
def test_sizes_give_the_declared_shape(node, inputs, shape, probe):
    interface = probe(model([node, op("Relu", "z", "y")], inputs, [io("y", shape)], opset=18))
    assert interface.outputs[0].shape == tuple(-1 if size == "N" else size for size in shape)
    assert interface.values and not interface.edits.shapes


@pytest.mark.parametrize(("given", "shape"), [([[30, 1]], (30, 4)), ([[30, 1], [2, 1]], (-1, 4)), ([[5, 1]], (-1, 4))])
def test_sizes_that_the_graph_does_not_show_are_asked_for(given, shape, probe, tmp_path):
    nodes = [op("Mul", "s s", "squares"), op("Div", "squares s", "same"), op("Expand", "x same", "y")]
    parts = nodes, [io("x", [1, 4]), sizes(2)], [io("y", [30, 4])]
    with pytest.raises(tritongen.BadInput, match=r"for generated inputs. The values of 's' set a size.*--data"):
        probe(*parts)
    np.savez(tmp_path / "d.npz", x=np.ones((len(given), 1, 4), np.float32), s=given)
    assert probe(*parts, data=Samples(tmp_path / "d.npz")).outputs[0].shape == shape
