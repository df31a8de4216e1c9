"""Saves what a search found, and puts it into a record and into words."""

import hashlib
from contextlib import suppress
from pathlib import Path

from tritongen.data.arrays import Feed
from tritongen.diagnosis.search import Located, Outcome
from tritongen.files.atomic import write_file
from tritongen.files.cache import cache_entry
from tritongen.findings import Finding, listed
from tritongen.graph.cutting import Cutter
from tritongen.graph.nodes import first_output, nodes_of
from tritongen.records.faults import Cure, Fault
from tritongen.validation.failures import npz_bytes


def with_search_results(
    fault: Fault, located: Located, cutter: Cutter, results: Path, samples_folder: Path | None
) -> Fault:
    if located.smallest is None:
        return fault
    cut = located.smallest.cut
    case, score = located.smallest.wrong[0]
    nodes = [node for node in nodes_of(cut.model.graph) if node.op_type != "Constant"]
    suspects = [cutter.nodes[place] for place in located.suspects]
    fault = fault.updated(
        suspects=tuple(node.name or first_output(node) for node in suspects),
        detail=score.detail,
        graph_nodes=tuple(node.name or first_output(node) for node in nodes),
        input_origin="real" if case.is_private else "generated",
        cures=tuple(_cure(change, outcome) for change, outcome in located.changed.items()),
        is_repeatable=located.rebuilt.is_wrong if located.rebuilt else None,
    )
    if fault.is_repeatable is False:  # A prefix may then have been right by chance too.
        fault = fault.updated(suspects=())
    elif located.place and located.is_certain:
        node = cutter.nodes[located.place]
        fault = fault.updated(node=node.name or first_output(node), operator=node.op_type)
    digest = hashlib.sha256(cut.model.SerializeToString()).hexdigest()
    graph = results / "failures" / f"{fault.model}-{fault.arch}-{digest[:8]}.onnx"
    with suppress(OSError):
        graph.parent.mkdir(parents=True, exist_ok=True)
        cut.save(graph)
        fault = fault.updated(graph=str(graph))
        fault = fault.updated(input=str(_save_input(case.feed, graph, case.is_private, samples_folder)))
    return fault


def _save_input(feed: Feed, graph: Path, is_private: bool, samples_folder: Path | None) -> Path:
    """Save a failing input. CI uploads the results, so a user's sample goes to `--keep-samples` or the cache."""
    content = npz_bytes(feed)
    path = graph.with_suffix(".input.npz")
    if is_private and samples_folder:
        path = samples_folder / "failures" / path.name
        path.parent.mkdir(parents=True, exist_ok=True)
    elif is_private:
        path = cache_entry("requests", hashlib.sha256(content).hexdigest()) / path.name
        path.parent.mkdir(0o700, exist_ok=True)
    write_file(path, content)
    return path


def _cure(change: str, outcome: Outcome) -> Cure:
    if outcome.error:
        return Cure(change=change, status="not run", detail=outcome.error)
    if outcome.wrong:
        return Cure(change=change, status="failed", detail=outcome.wrong[0][1].detail)
    return Cure(change=change, status="passed")


def finding_of(fault: Fault) -> Finding:
    """Describe a fault. The finding is a warning, since the failed validation alone decides the verdict."""
    if not fault.graph_nodes:
        message = f"No node of the {fault.arch} plan is named. {fault.stopped}"
        return Finding("fault-not-located", "warning", fault.model, message)
    where = f"The {fault.arch} plan departs from the simulation"
    if fault.node:
        message = f"{where} first at {fault.operator} node '{fault.node}': {fault.detail}."
        if others := [name for name in fault.suspects if name != fault.node]:
            message += f" These lead to it, and could not be judged by themselves: {listed(others)}."
    elif fault.suspects:
        message = f"{where} at a node from '{fault.suspects[0]}' to '{fault.suspects[-1]}': {fault.detail}."
    else:
        message = f"{where}: {fault.detail}."
    remedy = " ".join(filter(None, [_cures(fault), _saved(fault)]))
    code = "fault-located" if fault.node else "fault-not-located"
    return Finding(code, "warning", fault.model, " ".join(filter(None, [message, fault.stopped])), remedy)


def _cures(fault: Fault) -> str:
    passed = [f"`{cure.change}`" for cure in fault.cures if cure.status == "passed"]
    failed = [f"`{cure.change}`" for cure in fault.cures if cure.status == "failed"]
    if fault.is_repeatable is False:
        return (
            "A new build of the unchanged graph was right, so the fault depends on the kernels that TensorRT's timing "
            "picks, and no cure is confirmed. The wrong plan has left the cache, so run again."
        )
    if passed:
        return f"The whole plan is right with {' or '.join(passed)}. Add that to the model in the spec, and run again."
    if failed:
        return f"It is still wrong with {', '.join(failed)}. Try another precision, or another version of TensorRT."
    return ""


def _saved(fault: Fault) -> str:
    if not fault.graph:
        return ""
    count = len(fault.graph_nodes)
    nodes = f"{count} node{'s' if count > 1 else ''} ({listed(fault.graph_nodes)})"
    saved = f"The smallest graph that shows it has {nodes}, and is saved as {fault.graph}."
    if fault.input and fault.input_origin == "real":
        return f"{saved} No generated input shows it; one from your samples is {fault.input}."
    return f"{saved} A generated input for it is {fault.input}." if fault.input else saved
