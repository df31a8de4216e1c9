"""YAML as plain values, with the line of each key.

Scalars stay text until the schema gives them a type, so `25.10` is not 25.1 and `0x10` is not 16.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tritongen.errors import BadInput
from tritongen.files.text import read_text

MAX_BYTES = 2 << 20
MAX_VALUES = 200_000
MAX_DEPTH = 50

KeyPath = tuple[str | int, ...]


@dataclass
class Document:
    path: Path
    content: Any = None
    lines: dict[KeyPath, int] = field(default_factory=dict)
    _values: int = 0

    @classmethod
    def read(cls, path: Path) -> "Document":
        from ruamel.yaml import YAML  # A bare ONNX file needs no spec.
        from ruamel.yaml.error import YAMLError

        document = cls(path)
        text = read_text(path, "a tritongen spec", MAX_BYTES)
        try:
            root = YAML(typ="safe", pure=True).compose(text)
        except YAMLError as error:
            mark = getattr(error, "problem_mark", None)
            problem = str(getattr(error, "problem", None) or error).splitlines()[0]
            remedy = "Indent with spaces, not tabs." if "'\\t'" in problem else "Correct the YAML."
            line = mark.line + 1 if mark else 1
            if "\xa0" in "".join(text.split("\n")[max(line - 2, 0) : line]):
                remedy = "There is a no-break space here, as from a web page; type a plain one."
            raise document.error(line, f"This is not valid YAML: {problem}.", remedy) from error
        except RecursionError:
            raise document.error(1, f"It nests deeper than {MAX_DEPTH} levels.", "Flatten it.") from None
        document.content = document._plain(root, ()) if root else None
        return document

    def line_of(self, keys: KeyPath) -> int:
        """Return the line of `keys`, or of its nearest parent that is in the file."""
        return next((self.lines[keys[:n]] for n in range(len(keys), 0, -1) if keys[:n] in self.lines), 1)

    def error(self, line: int, message: str, remedy: str, code: str = "spec-invalid") -> BadInput:
        return BadInput(code, f"{self.path}:{line}", message, remedy, file=str(self.path), line=line)

    def _plain(self, node: Any, keys: KeyPath) -> Any:
        self._values += 1
        if self._values > MAX_VALUES or len(keys) > MAX_DEPTH:
            message = f"With its aliases expanded it passes {MAX_VALUES:,} values or {MAX_DEPTH} levels."
            raise self.error(node.start_mark.line + 1, message, "Use fewer nested aliases.")
        if node.id == "scalar":
            return None if str(node.tag).endswith(":null") else node.value
        if node.id == "mapping":
            return self._mapping(node, keys)
        for index, item in enumerate(node.value):
            self.lines[(*keys, index)] = item.start_mark.line + 1
        return [self._plain(item, (*keys, index)) for index, item in enumerate(node.value)]

    def _mapping(self, node: Any, keys: KeyPath) -> dict[str, Any]:
        explicit: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key, value in node.value:
            line = key.start_mark.line + 1
            if key.id != "scalar":
                raise self.error(line, "A key must be plain text.", "Put it in quotes.")
            if key.value in explicit:
                raise self.error(line, f"The key '{key.value}' appears twice.", "Keep one of them.")
            self.lines[(*keys, key.value)] = line
            content = self._plain(value, (*keys, key.value))
            if not str(key.tag).endswith(":merge"):
                explicit[key.value] = content
                continue
            for part in content if isinstance(content, list) else [content]:
                if not isinstance(part, dict):
                    raise self.error(line, "'<<' merges only mappings.", "Point it at a mapping.")
                merged = part | merged
        return merged | explicit
