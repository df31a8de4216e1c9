"""`explain`: what TensorRT made of a model, from whatever evidence there is."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tritongen.engines.difference import difference
from tritongen.engines.explanation import explanation_of
from tritongen.engines.facts import EngineFacts
from tritongen.engines.graph_facts import GraphFacts, graph_facts
from tritongen.engines.reading import read_facts
from tritongen.errors import BadInput, Unavailable
from tritongen.files.text import encoding_of, require_file
from tritongen.findings import Finding
from tritongen.options import StrPath
from tritongen.proving.inspecting import Inspection, beside
from tritongen.records.model import MODEL_RECORD
from tritongen.records.results import Results
from tritongen.repository.listing import StoredModel, list_models
from tritongen.repository.results_folder import results_folder, save
from tritongen.repository.store import CONFIG
from tritongen.spec.options import ParsedOptions
from tritongen.targets.plan_header import read_plan_header
from tritongen.verdict.decision import conclude


def explain(
    path: StrPath,
    *,
    profile: StrPath | None = None,
    log: StrPath | None = None,
    onnx: StrPath | None = None,
    against: StrPath | None = None,
    against_profile: StrPath | None = None,
    name: str | None = None,
    arch: str | Sequence[str] | None = None,
    measure: bool | None = None,
    builder: dict[str, Any] | None = None,
    strict: bool = True,
) -> Results:
    """Explain a repository, a record of results, a plan, an ONNX file, or TensorRT's layer info, profile or log."""
    settings = ParsedOptions.of({"arch": arch, "builder": builder}).settings
    graph = graph_facts(_file(onnx, "an ONNX model"), {}) if onnx else None

    def inspect(target: Path, only: str | None, *more: StrPath | None) -> Inspection:
        inspection = Inspection(settings.builder, measure)
        extra = EngineFacts()
        for extra_path in filter(None, more):
            extra |= read_facts(Path(extra_path))
        _inspect(inspection, target, only, settings.arch, extra, graph)
        return inspection

    inspection = inspect(Path(path), name, profile, log)
    if against:
        is_name = not Path(against).exists() and (Path(path) / against).is_dir()
        others = inspect(Path(path) / against if is_name else Path(against), None, against_profile).explanations
        pairs = [(a, b) for a in inspection.explanations for b in others if a.name != b.name or len(others) == 1]
        pairs = [(a, b) for a, b in pairs if len(pairs) == 1 or a.arch == b.arch]
        pairs = [(a, b) for a, b in pairs if a.model == b.model] or pairs
        inspection.differences = [difference(a, b) for a, b in pairs if a.layers and b.layers]
        if not inspection.differences:
            message = "The two have no engines for one architecture whose layers are known."
            raise BadInput(
                "option-invalid", "--against", message, "Give two layer info files, or run this on that GPU."
            )
    results = Results(command="explain", summary=inspection.explanations[0].summary)
    results = conclude(inspection.into(results), strict=strict)
    if all(gate.status == "not run" for gate in results.gates):
        return results
    # An expectation that was judged is evidence for `publish`, so it is kept with the repository's other records.
    is_model = (Path(path) / MODEL_RECORD).is_file()
    return save(results, results_folder(Path(path).resolve().parent if is_model else Path(path), None))


def _file(path: StrPath, what: str) -> Path:
    require_file(Path(path), what)
    return Path(path)


def _inspect(
    inspection: Inspection,
    path: Path,
    name: str | None,
    archs: Sequence[str],
    extra: EngineFacts,
    graph: GraphFacts | None,
) -> None:
    if path.is_dir():
        if extra != EngineFacts():
            message = "A profile or a log belongs to one engine, and this is a folder."
            raise BadInput("option-invalid", path, message, "Give the plan, or its layer info.")
        is_model = (path / CONFIG).is_file() or (path / MODEL_RECORD).is_file()
        root = path.resolve()
        for model in list_models(root.parent, [root.name]) if is_model else list_models(path, [name] if name else []):
            _of_model(inspection, model, archs, graph)
        inspection.pair_up()
        if not inspection.explanations:
            for_arch = " for that architecture" if archs else ""
            message = f"It has no plan{for_arch} and no ONNX model."
            raise BadInput("nothing-to-explain", path, message, "Give a repository that `tritongen build` wrote.")
        return
    with _file(path, "a plan, an ONNX model, layer info or a log").open("rb") as file:
        start = file.read(4096)
    text = start.decode(encoding_of(start), "ignore")
    if read_plan_header(path):
        _of_plan(inspection, path, str(path), extra, graph)
    elif path.suffix.lower() == ".onnx" or (start[:1] == b"\x08" and "\n[" not in text):
        inspection.add(explanation_of(str(path), extra, graph_facts(path, {})))
    elif text.lstrip().startswith("{") and '"schema"' in text[:200]:
        _of_results(inspection, path, name)
    else:
        inspection.add(explanation_of(str(path), read_facts(path) | extra, graph))
        _note_gaps(inspection)


def _of_model(inspection: Inspection, model: StoredModel, archs: Sequence[str], graph: GraphFacts | None) -> None:
    if model.plans:
        inspection.of_model(model, archs)
    elif model.traits.serves == "onnx" and model.onnx_file.is_file():
        explanation = explanation_of(model.name, EngineFacts(), graph_facts(model.onnx_file, {}))
        inspection.add(explanation.updated(model=model.name))
    else:
        for path in sorted(
            file for file in model.version_folder.glob("*") if file.is_file() and read_plan_header(file)
        ):
            _of_plan(inspection, path, f"{model.name} ({path.name})", EngineFacts(), graph)


def _of_plan(inspection: Inspection, path: Path, name: str, extra: EngineFacts, graph: GraphFacts | None) -> None:
    header = read_plan_header(path)
    folder = path.resolve().parent.parent
    assert header
    if (folder / MODEL_RECORD).is_file() and extra == EngineFacts():
        (model,) = list_models(folder.parent, [folder.name])
        plans = model.plans if model.version_folder == path.resolve().parent else ()
        if archs := [plan.arch for plan in plans if plan.file == path.name]:
            return inspection.of_model(model, archs)
    facts = inspection.timed(name, path, None, header.library) | beside(path) | extra
    if facts.layers is None and inspection.measure:
        reason = inspection.findings[-1].message if inspection.findings else "This machine has no GPU."
        raise Unavailable("layers-unavailable", path, reason, "Run this where the plan loads.")
    inspection.add(explanation_of(name, facts | EngineFacts(tensorrt=header.version), graph))
    if facts.layers is None:
        remedy = (
            f"There, pass --measure; or explain the output of trtexec --loadEngine={path.name} --exportLayerInfo=FILE."
        )
        message = "A plan shows its layers only to its own TensorRT, on its own GPU."
        inspection.findings.append(Finding("layers-unavailable", "warning", name, message, remedy))
    return None


def _of_results(inspection: Inspection, path: Path, name: str | None) -> None:
    if path.name == MODEL_RECORD:
        return _inspect(inspection, path.parent, None, (), EngineFacts(), None)
    with suppress(BadInput):
        if read_plan_header(_file(path.with_suffix(".plan"), "a plan")):
            return _of_plan(inspection, path.with_suffix(".plan"), path.stem, EngineFacts(), None)
    results = Results.load(path)
    for part in (results, *results.parts):
        for explanation in (candidate for candidate in part.explanations if name in (None, candidate.model)):
            inspection.add(explanation)
        inspection.differences += part.differences
    if not inspection.explanations:
        message = "These results hold no engine: only a `run` on a GPU records them."
        raise BadInput("nothing-to-explain", path, message, "Explain the repository instead.")
    return None


def _note_gaps(inspection: Inspection) -> None:
    engine = inspection.explanations[-1]
    if not engine.layers:
        remedy = "Build with --profilingVerbosity=detailed, and add --dumpLayerInfo or --exportLayerInfo=FILE."
        inspection.findings.append(Finding("layers-unavailable", "warning", engine.name, "It lists no layers.", remedy))
    elif not any(layer.ms for layer in engine.layers):
        remedy = "Export them with trtexec --exportProfile=FILE, and pass --profile FILE."
        inspection.findings.append(Finding("not-timed", "info", engine.name, "It has no times for the layers.", remedy))
