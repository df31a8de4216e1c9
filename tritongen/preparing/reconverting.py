"""Converts a plan's model again with other nodes in higher precision, for the searches on real plans."""

import tempfile
from collections.abc import Iterable
from pathlib import Path

from tritongen.plans.requests import PreparedGraph
from tritongen.preparing.conversion_request import ConversionRequest
from tritongen.preparing.converting import save
from tritongen.preparing.graphs import graph_in
from tritongen.preparing.judged_converter import JudgedConverter
from tritongen.preparing.models import PreparedModel


class Reconverter:
    """Converts one plan's model repeatedly, and measures it only once. `quantization` holds the settings to change."""

    def __init__(self, prepared: PreparedModel, arch: str, scratch: Path, **quantization: object) -> None:
        plan_build, settings = prepared.plan_build_for(arch), prepared.variant.settings
        graph = plan_build.graph
        self._scratch = Path(tempfile.mkdtemp(dir=scratch))
        if graph.repair:  # The plan was built with it.
            quantization = {"method": graph.repair.method} | quantization
        variant = prepared.variant.with_settings(quantization=settings.quantization.updated(**quantization))
        self._request = ConversionRequest(
            variant.keeping([*settings.arch_keep.get(arch, ()), *(graph.repair.keep if graph.repair else ())]),
            prepared.source,
            plan_build.interface,
            graph.precision,
            plan_build.environment.toolchain,
        )
        self.judged = JudgedConverter(self._request, self._scratch)

    def graph(self, keep: Iterable[str], folder: Path) -> PreparedGraph:
        """Convert with the nodes in `keep` in higher precision, and save the graph in `folder` over any earlier one."""
        converted = self.judged.converter.convert(list(keep))
        folder.mkdir(exist_ok=True)
        (folder / "model.data").unlink(missing_ok=True)
        save(converted, self._request, folder)
        converted.graph.discard()
        return graph_in(folder, self._request, converted.summary)
