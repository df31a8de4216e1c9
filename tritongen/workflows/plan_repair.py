"""Accuracy repair on real plans, for a model that passed in simulation and then failed on its GPU."""

from collections.abc import Iterable

from tritongen.accuracy.simulation import Judgement
from tritongen.data.arrays import Feed
from tritongen.data.dataset import Labelled
from tritongen.drafting.conversion_request import ConversionRequest
from tritongen.drafting.converting import JudgedConverter, save
from tritongen.drafting.graphs import graph_in
from tritongen.drafting.models import PreparedModel
from tritongen.errors import Failed
from tritongen.files.cache import scratch_folder
from tritongen.findings import Finding
from tritongen.inference.loaded import bring_up
from tritongen.inference.under_test import ModelUnderTest
from tritongen.repository.listing import list_models
from tritongen.server.choice import choose_server
from tritongen.server.kinds import ServerOptions
from tritongen.spec.schema import Settings
from tritongen.workflows.building import build_instead


def repair_on_plans(prepared: PreparedModel, arch: str, options: ServerOptions) -> Finding:
    """Each trial builds a plan and serves it, so this takes minutes, and runs only on request."""
    plan_build = prepared.plan_build_for(arch)
    if plan_build.interface.sequencing:
        message = "The search on real plans is not implemented for a stateful model."
        return Finding("accuracy-repair", "warning", prepared.variant.name, message, "Use a higher precision here.")
    request = ConversionRequest(
        prepared.variant,
        prepared.source,
        plan_build.interface,
        plan_build.graph.precision,
        plan_build.environment.toolchain,
    )
    with scratch_folder() as scratch:
        judged, repository = JudgedConverter(request, scratch), scratch / "repository"
        built = plan_build.graph.conversion
        if built and built.method and built.method != judged.settings.quantization.method:  # A repair changed it.
            judged.converter.recalibrate(built.method)

        def evaluate(keep: Iterable[str], cases: list[tuple[Labelled, Feed]]) -> Judgement:
            converted, folder = judged.converter.convert(list(keep)), scratch / "trial"
            folder.mkdir(exist_ok=True)
            (folder / "model.data").unlink(missing_ok=True)
            save(converted, request, folder)
            converted.bench.discard()
            build_instead(prepared, arch, graph_in(folder, request, converted.summary), repository)
            (model,) = list_models(repository)
            with (
                choose_server(options, [model]).start(repository, [model]) as endpoint,
                bring_up(endpoint, ModelUnderTest(model, Settings())) as live,
            ):
                expected = {id(batch.feed): answer for batch, answer in cases}
                return judged.judge(lambda feed: live.wire.reply(live.infer(feed), expected[id(feed)]), cases)

        try:
            search = judged.repair(evaluate, f"on {arch} plans")
            found, remedy = search.found, search.remedy()
        except Failed as error:
            found, remedy = f"The search on real plans stopped: {error.finding.message}", error.finding.remedy
    return Finding("accuracy-repair", "warning", request.variant.name, found, remedy)
