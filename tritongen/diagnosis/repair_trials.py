"""Searches for nodes to keep in higher precision, by building and serving a plan for each trial."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tritongen.accuracy.simulation import Judgement
from tritongen.building.build import build_instead
from tritongen.data.arrays import Feed
from tritongen.data.dataset import Labelled
from tritongen.files.cache import scratch_folder
from tritongen.inference.loaded import LoadedModel
from tritongen.inference.loading import bring_up
from tritongen.inference.under_test import ModelUnderTest
from tritongen.preparing.judged_converter import Repair
from tritongen.preparing.models import PreparedModel
from tritongen.preparing.reconverting import Reconverter
from tritongen.repository.listing import list_models
from tritongen.server.choice import choose_server
from tritongen.server.kinds import ServerOptions
from tritongen.spec.schema import Settings


def search_on_plans(prepared: PreparedModel, arch: str, options: ServerOptions) -> Repair:
    with scratch_folder() as scratch:
        reconverter = Reconverter(prepared, arch, scratch)
        repository = scratch / "repository"
        judged = reconverter.judged

        def evaluate(keep: Iterable[str], cases: list[tuple[Labelled, Feed]]) -> Judgement:
            build_instead(prepared, arch, reconverter.graph(keep, scratch / "trial"), repository)
            with _served(repository, options) as loaded, judged.simulation(keep) as simulate:
                expected = {id(batch.feed): answer for batch, answer in cases}
                return judged.judge(
                    lambda feed: loaded.wire.reply(loaded.infer(feed), expected[id(feed)]), cases, simulate
                )

        return judged.repair(evaluate, arch)


@contextmanager
def _served(repository: Path, options: ServerOptions) -> Iterator[LoadedModel]:
    (model,) = list_models(repository)
    with (
        choose_server(options, [model]).start(repository, [model]) as endpoint,
        bring_up(endpoint, ModelUnderTest(model, Settings())) as loaded,
    ):
        yield loaded
