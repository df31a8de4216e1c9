"""What a pretrained model's own files say about its task, and the samples that tritongen ships for each kind."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

Takes = Literal["text", "pairs", "image"]
Sample = tuple[bytes, ...]
"""A text, a pair of texts, or an image file."""
_SAMPLES = Path(__file__).with_name("samples")
SHIPPED: dict[Takes, Path] = {
    "text": _SAMPLES / "texts.jsonl",
    "pairs": _SAMPLES / "pairs.jsonl",
    "image": _SAMPLES / "images",
}


class Description(BaseModel):
    """A model's task and the steps that serve it, as `worker.py` writes them."""

    task: Literal["embedding", "classes", "ranking", "entities", "answer"] | None = None
    gap: str = ""
    """With no task: why the model is served as bare tensors."""
    pipeline: str = ""
    """The framework's pipeline and its version, as the verdict names it."""
    takes: Takes = "text"
    max_length: int | None = None
    prompt: str = ""
    prompts: dict[str, str] = {}
    """All the model's prompts, by name. `prompt` is the one that its framework uses by default."""
    include_prompt: bool = True
    aggregation: str | None = None
    preprocess: dict[str, Any] | None = None
    labels: tuple[str, ...] = ()
    steps: tuple[str | dict[str, Any], ...] = ()
    """The built-in steps after the model, as a spec lists them."""


def reference_samples(takes: Takes) -> list[Sample]:
    """Return the shipped samples, and the long texts that `SHIPPED` leaves out because some services refuse them."""
    if takes == "image":
        return [(path.read_bytes(),) for path in sorted(SHIPPED[takes].iterdir())]
    lines = SHIPPED[takes].read_bytes() + SHIPPED[takes].with_name(f"long_{SHIPPED[takes].name}").read_bytes()
    return [tuple(text.encode() for text in json.loads(line).values()) for line in lines.splitlines()]
