"""The search for nodes to keep in higher precision, in which each trial builds a plan and serves it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tritongen.accuracy.simulation import Judgement
from tritongen.data.arrays import Feed
from tritongen.data.dataset import Labelled
from tritongen.drafting.conversion_request import ConversionRequest
from tritongen.drafting.converting import save
from tritongen.drafting.graphs import graph_in
from tritongen.drafting.judged_converter import JudgedConverter, Repair
from tritongen.drafting.models import PreparedModel
from tritongen.files.cache import scratch_folder
from tritongen.inference.loaded import LoadedModel
from tritongen.inference.loading import bring_up
from tritongen.inference.under_test import ModelUnderTest
from tritongen.repository.listing import list_models
from tritongen.server.choice import choose_server
from tritongen.server.kinds import ServerOptions
from tritongen.spec.schema import Settings
from tritongen.workflows.building import build_instead


def search_on_plans(prepared: PreparedModel, arch: str, options: ServerOptions) -> Repair:
    plan_build = prepared.plan_build_for(arch)
    request = ConversionRequest(
        prepared.variant.keeping(prepared.variant.settings.arch_keep.get(arch, ())),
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
            with _served(repository, options) as live, judged.simulation(keep) as simulate:
                expected = {id(batch.feed): answer for batch, answer in cases}
                return judged.judge(lambda feed: live.wire.reply(live.infer(feed), expected[id(feed)]), cases, simulate)

        return judged.repair(evaluate, arch)


@contextmanager
def _served(repository: Path, options: ServerOptions) -> Iterator[LoadedModel]:
    (model,) = list_models(repository)
    with (
        choose_server(options, [model]).start(repository, [model]) as endpoint,
        bring_up(endpoint, ModelUnderTest(model, Settings())) as live,
    ):
        yield live
