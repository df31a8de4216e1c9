"""A command's options, checked once and sorted by what they apply to."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tritongen.errors import BadInput, suggest
from tritongen.options import Options, StrPath, keywords_of
from tritongen.spec.load import check_options
from tritongen.spec.schema import RepositorySettings, Settings


@dataclass(frozen=True)
class ParsedOptions:
    options: Options
    """The options as they were given. Those that are no key of the spec are read from here."""
    settings: Settings
    """The options that apply to each model."""
    repo_settings: RepositorySettings
    """The options that apply to the whole repository."""

    @classmethod
    def for_command(cls, command: str, options: Options, output: StrPath | None = None) -> "ParsedOptions":
        """Parse the keywords of a command's Python function, and refuse any that the command would ignore."""
        taken = keywords_of(command)
        for key, value in options.items():
            if key not in Options.__annotations__:
                raise BadInput("option-invalid", key, "There is no such option.", suggest(key, taken))
            if key not in taken and value is not None:
                raise BadInput("option-invalid", key, f"`{command}` does not take this option.", "Leave it out.")
        return cls.of(options, output)

    @classmethod
    def of(cls, options: Options, output: StrPath | None = None) -> "ParsedOptions":
        values: dict[str, Any] = {**options, "output": output}
        for_models = {key: value for key, value in values.items() if key in Settings.model_fields}
        for_repository = {key: value for key, value in values.items() if key in RepositorySettings.model_fields}
        settings = check_options(Settings, for_models)
        if settings.bench.target_rate and settings.bench.capacity is False:
            message = "The replicas are counted from the capacity, which --no-capacity leaves out."
            raise BadInput("option-invalid", "--target-rate", message, "Give only one of the two.")
        seconds = values.get("locate_timeout")
        if seconds is not None and not (isinstance(seconds, int | float) and seconds > 0):
            message = f"It should be a number of seconds above 0, not {seconds!r}."
            raise BadInput("option-invalid", "--locate-timeout", message, "--no-locate turns the search off.")
        return cls(options, settings, check_options(RepositorySettings, for_repository))

    def path(self, key: str) -> Path | None:
        value: Any = self.options.get(key)
        return Path(value) if value else None
