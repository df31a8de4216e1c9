"""Accuracy repair on real plans, for a model that passed in simulation and then failed on its GPU."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

from tritongen.accuracy.simulation import Judgement
from tritongen.data.arrays import Feed
from tritongen.data.dataset import Labelled
from tritongen.drafting.converting import Attempt
from tritongen.drafting.lowering import Order, blueprint_in
from tritongen.drafting.models import Draft
from tritongen.errors import Failed
from tritongen.files.cache import cache_dir
from tritongen.findings import Finding
from tritongen.measure.live import bring_up
from tritongen.measure.subject import Subject
from tritongen.repository.listing import list_models
from tritongen.server.choice import ServerOptions, choose_server, start
from tritongen.spec.schema import Settings
from tritongen.verbs.building import build_instead


def repair_on_plans(each: Draft, arch: str, options: ServerOptions) -> Finding:
    """Each trial builds a plan and serves it, so this takes minutes, and runs only on request."""
    cell = next(cell for cell in each.cells if cell.arch == arch)
    order = Order(each.variant, each.source, cell.interface, cell.blueprint.precision, cell.workshop.toolchain)
    with tempfile.TemporaryDirectory(dir=cache_dir("jobs")) as scratch:
        attempt, repository = Attempt(order, Path(scratch)), Path(scratch, "repository")

        def evaluate(keep: Iterable[str], cases: list[tuple[Labelled, Feed]]) -> Judgement:
            converted, folder = attempt.converter.convert(list(keep)), Path(scratch, "trial")
            folder.mkdir(exist_ok=True)
            (folder / "model.data").unlink(missing_ok=True)
            converted.bench.save(folder, external=bool(order.source.external))
            converted.bench.discard()
            build_instead(each, arch, blueprint_in(folder, order, converted.summary), repository)
            (model,) = list_models(repository)
            with (
                start(choose_server(options, [model]), repository, [model], options) as endpoint,
                bring_up(endpoint, Subject(model, Settings())) as live,
            ):
                expected = {id(batch.feed): answer for batch, answer in cases}
                return attempt.judge(lambda feed: live.wire.reply(live.infer(feed), expected[id(feed)]), cases)

        try:
            _, found, remedy = attempt.repair(evaluate, f"on {arch} plans")
        except Failed as error:
            found, remedy = f"The search on real plans stopped: {error.finding.message}", error.finding.remedy
    return Finding("accuracy-repair", "warning", order.variant.name, found, remedy.replace(", or pass --repair", ""))
