"""The plans that a model would load, as its config and its files tell. That holds for models of any origin."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from tritongen.repository.listing import StoredModel
from tritongen.targets.plan_header import read_plan_header


class BuiltBy(NamedTuple):
    model: str
    version: str | None
    """The TensorRT version. Before TensorRT 10, only the plan's record shows it."""
    is_version_compatible: bool = False


def builders(models: Sequence[StoredModel], *, in_stock_images: bool) -> list[BuiltBy]:
    """Return what built the served plans: those for classic TensorRT if `in_stock_images`, or else for TensorRT-RTX."""
    planned = (m for m in models if m.traits.serves == "plans" and m.traits.is_in_stock_images == in_stock_images)
    return list(dict.fromkeys(built for m in planned for v in m.served_versions for built in _builders(m.at(v))))


def default_plan(model: StoredModel) -> Path:
    return model.version_folder / str(model.config.default_model_filename or "model.plan")


def _builders(model: StoredModel) -> Iterator[BuiltBy]:
    recorded = {plan.file: plan for plan in model.plans} if model.is_recorded else {}
    named = (model.version_folder / name for name in sorted(model.config.cc_model_filenames.values()))
    for path in (*named, default_plan(model)):
        if not path.is_file():
            continue
        if plan := recorded.get(path.name):
            yield BuiltBy(model.name, plan.toolchain.version, bool(plan.options.get("version_compatible")))
        else:
            header = read_plan_header(path)
            yield BuiltBy(model.name, header.version if header else None)
