"""Where each field of a config stands in its text. Protobuf's parser gives values, but no places."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

_TOKEN = re.compile(r"""\s+|#[^\n]*|("(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|[\w.+-]+|.)""", re.DOTALL)
_CLOSERS = {"{": "}", "<": ">"}

FieldPath = tuple[str | int, ...]
"""Field names, each followed by an index where the field is a repeated message: `("input", 0, "dims")`."""


@dataclass
class Entry:
    """One `name: value`, or one message of a list of messages."""

    name: str
    start: int
    value_start: int
    end: int
    children: list["Entry"] = field(default_factory=list)
    list_end: int = 0

    def named(self, name: str) -> list["Entry"]:
        return [child for child in self.children if child.name == name]

    def spans(self, names: Collection[str]) -> set[tuple[int, int]]:
        """Return where each of these fields starts and ends, a list's brackets included."""
        return {(child.start, child.list_end or child.end) for child in self.children if child.name in names}

    def find(self, path: FieldPath) -> tuple["Entry", bool]:
        """Return the deepest entry along `path`, and whether it is the one and only thing that the path means."""
        entry, rest, is_only = self, list(path), True
        while rest:
            matches = entry.named(str(rest.pop(0)))
            index = int(rest.pop(0)) if rest and isinstance(rest[0], int) else None
            if (index or 0) >= len(matches):
                return entry, False
            entry = matches[index or 0]
            is_only = index is not None or len(matches) == 1
        return entry, is_only


def outline(text: str) -> Entry:
    """Return the tree of a config's fields. Any text is accepted, and the parts that do not parse are skipped."""
    tokens = ((match[1], match.start(), match.end()) for match in _TOKEN.finditer(text) if match[1])
    root = Entry("", 0, 0, len(text))
    _Reader(tokens, len(text)).fields(root, "", 0)
    return root


class _Reader:
    def __init__(self, tokens: Iterator[tuple[str, int, int]], length: int) -> None:
        self._tokens = tokens
        self._last = ("", length, length)
        self.token, self.start, self.end, self.consumed = "", 0, 0, 0
        self.advance()

    def advance(self) -> None:
        self.consumed = self.end
        self.token, self.start, self.end = next(self._tokens, self._last)

    def fields(self, parent: Entry, closer: str, depth: int) -> None:
        while self.token not in ("", closer):
            name, start = self.token, self.start
            self.advance()
            if not name.isidentifier():
                continue
            if self.token == ":":
                self.advance()
            entry = Entry(name, start, self.start, self.end)
            if self.token == "[":
                self._list(parent, entry, depth)
            else:
                self._value(entry, depth)
                parent.children.append(entry)
        self.advance()

    def _list(self, parent: Entry, whole: Entry, depth: int) -> None:
        messages = []
        self.advance()
        while self.token not in ("", "]"):
            if self.token in _CLOSERS:
                messages.append(Entry(whole.name, whole.start, self.start, self.end))
                self._value(messages[-1], depth)
            else:
                self.advance()
        self.advance()
        whole.end = self.consumed
        for message in messages:
            message.list_end = whole.end
        parent.children += messages or [whole]

    def _value(self, entry: Entry, depth: int) -> None:
        opener = self.token
        self.advance()
        if opener in _CLOSERS and depth < 50:
            self.fields(entry, _CLOSERS[opener], depth + 1)
        while opener[:1] in ("'", '"') and self.token[:1] in ("'", '"'):
            self.advance()
        entry.end = self.consumed
