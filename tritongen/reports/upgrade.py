"""The table for whoever signs an upgrade off."""

from collections.abc import Iterator

from tritongen.records.base import Status
from tritongen.records.comparison import UpgradedModel
from tritongen.records.results import Results
from tritongen.reports.blocks import Block, ReportTable, Row, StatusText


def upgrade_blocks(results: Results) -> Iterator[Block]:
    comparison = results.comparison
    if comparison and comparison.models:
        places = {(model.precision, model.device) for model in comparison.models if model.precision != "ensemble"}
        has_several_places = len(places - {("", "")}) > 1
        rows = [_row(model, shows_place=has_several_places) for model in comparison.models]
        headers = ["Model", "On", "Verdict", "Answers", "Against the source", "Speed", "Memory, MB"]
        yield ReportTable(f"{comparison.baseline} → {comparison.releases[-1]}", headers, rows)


def _row(model: UpgradedModel, *, shows_place: bool) -> Row:
    place = ", ".join(filter(None, [model.precision, model.device])) if shows_place else ""
    memory = [f"{size:,.0f}" if size else "?" for size in model.memory_mb]
    return (
        model.model,
        place,
        StatusText.of(model.status, model.verdict),
        _answers(model),
        _accuracy(model),
        _speed(model),
        " → ".join(memory) if all(model.memory_mb) else "",
    )


def _answers(model: UpgradedModel) -> str:
    if model.answers is None:
        return "not compared"
    nearer = f"; the {model.nearer} are nearer to the source" if model.nearer in ("old", "new") else ""
    return StatusText.of(model.answers_status, model.answers + nearer)


def _accuracy(model: UpgradedModel) -> str:
    old, new = model.validation
    if old is None and new is None:
        return "no source"
    scores = "; {} {:.4f} → {:.4f}".format(model.metric, *model.scores) if model.scores else ""
    status: Status = new or "not run"
    return StatusText.of(status, f"{old or 'not run'} → {status}{scores}")


def _speed(model: UpgradedModel) -> str:
    if model.speed is None:
        return "not compared"
    interval = "({:.2f} to {:.2f})".format(*model.speed_interval) if model.speed_interval else "at different times"
    doubt = ", inconclusive" if model.speed_status == "inconclusive" else ""
    return StatusText.of(model.speed_status, f"{model.speed:.2f}x {interval}{doubt}")
