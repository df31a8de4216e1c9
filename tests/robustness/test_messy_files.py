"""Files as people save them give the clean file's result, or a message that names the cause."""

import json
import os
import shutil
from pathlib import Path

import pytest
from support import ROOT, cli_json, fresh_cache

import tritongen
from tritongen.data.labels import read_class_names
from tritongen.data.targets import read_targets
from tritongen.engines.reading import read_facts
from tritongen.precision.calibration_cache import read_cache
from tritongen.records.results import Results, Setting, Trial, TuningJournal
from tritongen.spec.load import read_spec

SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 with no bom": lambda text: text.encode("utf-16-be"),
    "blank lines after": lambda text: f"{text}\n\n".encode(),
}
FILES = {
    "s.yaml": (read_spec, "triton: 25.10\nmodels:\n  m:\n    source: é.onnx\n"),
    "labels.txt": (read_class_names, "cat\ncafé\n"),
    "targets.csv": (read_targets, "file,label\na.png,café\nb.png,cat\n"),
    "layers.json": (read_facts, '{"Layers": [\n{"Name": "é", "LayerType": "Reformat"}]}\n'),
    "build.log": (read_facts, "[TRT] [V] Engine Layer Information:\nLayer(Reformat): é, Tactic: 0x0, a -> b\n"),
    "c.cache": (read_cache, "TRT-8601-EntropyCalibration2\né: 3c010a14\n"),
    "r.json": (Results.load, (ROOT / "examples/turing/published.json").read_text()),
}


@pytest.mark.parametrize("how", SAVED)
@pytest.mark.parametrize("name", FILES)
def test_encodings_and_line_endings(name, how, tmp_path):
    (read, text), path = FILES[name], tmp_path / name
    path.write_bytes(text.encode())
    clean = read(path)
    path.write_bytes(SAVED[how](text))
    assert read(path) == clean


@pytest.mark.parametrize(
    "text",
    [
        "file;label\na.png;cat\nb.png;dog\n",
        "file\tlabel\na.png\tcat\nb.png\tdog\n",
        "Labels, March\n\nFile,LABEL\na.png, cat\n,\n# checked\nb.png,dog\n",
        'sep=;\n"file";"label";\n"a.png";"cat";\n\xa0\n"b.png";"dog";\n',
        "a.png cat\n\x0c\nb.png dog\n",
    ],
)
def test_tables(text, tmp_path):
    (tmp_path / "t.csv").write_text(text, encoding="utf-8")
    assert read_targets(tmp_path / "t.csv").by_file == {"a.png": "cat", "b.png": "dog"}


def test_a_specs_values_as_people_type_them(tmp_path):
    (tmp_path / "s.yaml").write_text(
        "triton: 25.10\narch: SM_86; l4\nprecision: FP16\nmax_drop: 1e-3 # Tight.\nmodels: {m: {source: m.onnx}}"
    )
    spec = read_spec(tmp_path / "s.yaml")
    assert (spec.triton, spec.arch, spec.precision, spec.max_drop) == ("25.10", ("sm86", "sm89"), ("fp16",), 0.001)


@pytest.mark.parametrize(
    ("name", "text", "said"),
    [
        ("s.yaml", "models:\n\tm: {source: m.onnx}", "not tabs"),
        ("s.yaml", "triton:\xa025.06\nmodels: {}", "no-break space"),
        ("s.yaml", "models: {réseau: {source: m.onnx}}", "ASCII letters"),
        ("labels.txt", "cat\n\ndog", "Line 2 is empty"),
        ("targets.csv", "\n", "it is empty"),
        ("targets.csv", "1,2,3\n4,5,6", "name the column"),
        ("r.json", '// Mine.\n{"schema": 1}', "line 1 has a comment"),
        ("r.json", '{"schema": 1,\n}', "comma before a closing bracket"),
        ("r.json", FILES["r.json"][1].replace("0.3002", "NaN"), "finite number"),
        ("layers.json", '{"Layers": ["a",]}', "comma before a closing bracket"),
    ],
    ids=lambda value: value[:30],
)
def test_what_is_ambiguous_is_named(name, text, said, tmp_path):
    (tmp_path / name).write_text(text, encoding="utf-8")
    with pytest.raises(tritongen.BadInput, match=said):
        FILES[name][0](tmp_path / name)


def test_a_record_with_an_infinite_figure_opens_again(tmp_path):
    journal = TuningJournal(trials=(Trial(setting=Setting(concurrency=1), p99_ms=float("inf")),))
    (tmp_path / "j.json").write_text(journal.to_json())
    assert TuningJournal.load(tmp_path / "j.json") == journal


@pytest.mark.server
def test_paths_with_spaces_and_other_alphabets(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "golden/v1", tmp_path / "мои modèles [1] 100% 模型")
    (folder / "model.onnx").rename(folder / "é #1.onnx")
    spec = (folder / "tritongen.yaml").read_text().replace("model.onnx", json.dumps("é #1.onnx"))
    (folder / "tritongen.yaml").write_text(spec, encoding="utf-8")
    env = os.environ | {"LC_ALL": "C", "CUDA_VISIBLE_DEVICES": "", "TRITONGEN_CACHE": fresh_cache(folder / "cache")}
    status, found = cli_json("run", folder / "tritongen.yaml", "-o", folder / "out put", "--seconds=0.2", env=env)
    assert (status, [validation["status"] for validation in found["validations"]].count("passed")) == (4, 1), found[
        "findings"
    ]
    assert [model.name for model in tritongen.build(folder / "é #1.onnx", folder / "bare").models] == ["e_1"]
    assert cli_json("compare", folder / "out put-results", "-o", folder / "ré sumé.html", env=env)[0] == 4


@pytest.mark.server
def test_a_repository_whose_path_a_shell_would_split_is_served(zoo_model, tmp_path):
    repository = tmp_path / "my repo (v2)"
    tritongen.build(zoo_model("plain_batch"), repository, backend="onnxruntime")
    assert tritongen.validate(repository).passed


@pytest.mark.server
def test_a_model_whose_name_would_hang_the_embedded_server_is_not_run(zoo_model, tmp_path):
    (tmp_path / "repo/wide one/1").mkdir(parents=True)
    (tmp_path / "repo/wide one/1/model.onnx").write_bytes(zoo_model("plain_batch").read_bytes())
    results = tritongen.validate(tmp_path / "repo", server="embedded")
    assert (results.exit_code, "to a shell" in results.validations[0].detail) == (3, True)
