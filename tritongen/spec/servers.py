"""The value of `--server`, parsed once."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class ServerName:
    kind: Literal["embedded", "docker", "binary", "url"]
    location: str = field(default="", repr=False)
    """A program, or a URL, which may hold credentials."""

    @property
    def text(self) -> str:
        return self.location or self.kind


def parse_server(text: str) -> ServerName:
    if text.lower() == "embedded":
        return ServerName("embedded")
    if text.lower() == "docker":
        return ServerName("docker")
    return ServerName("url" if "://" in text else "binary", text)
