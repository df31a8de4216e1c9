"""Reads config.pbtxt with Triton's schema, and tells a mistake from a field that is merely newer."""

import difflib
import re
from functools import cache
from typing import Any

from google.protobuf.text_format import ParseError

from tritongen import pbtxt
from tritongen.errors import suggest
from tritongen.files.text import LFS_POINTER, encoding_of
from tritongen.linting.model import Edit, LintedModel
from tritongen.linting.outline import Entry
from tritongen.repository.store import MAX_CONFIG_BYTES

_ROOT = pbtxt.schema.ModelConfig.DESCRIPTOR


def read_config(model: LintedModel) -> None:
    path = model.config_path
    if not path.is_file():
        model.is_parsed = True
        return
    if path.stat().st_size > MAX_CONFIG_BYTES:
        model.report(
            "config-syntax", f"It is over {MAX_CONFIG_BYTES >> 20} MiB.", "Check that it is a config.", file=path
        )
        return
    raw = path.read_bytes()
    if raw.startswith(LFS_POINTER):
        model.report("git-lfs-pointer", "The config is a Git LFS pointer.", "Run `git lfs pull`.", file=path)
        return
    encoding = encoding_of(raw)
    # Bytes that are not UTF-8 are fine in a comment, and must survive --fix.
    model.text = raw.decode(encoding, "surrogateescape" if encoding.startswith("utf-8") else "replace")
    if encoding != "utf-8":
        fault = "starts with a byte order mark" if encoding == "utf-8-sig" else "is UTF-16"
        message = f"The file {fault}, which Triton cannot parse."
        model.report_at("config-encoding", message, "Save it as plain UTF-8.", 0)
        model.edits.append(Edit("config-encoding", 0, 0, ""))
    readable = re.sub("[\udc80-\udcff]", "?", model.text)
    try:
        model.config = pbtxt.parse(readable)
        model.is_parsed = True
    except (ParseError, RecursionError):
        if path.resolve().is_relative_to(model.folder.parent.resolve()) or not path.is_symlink():
            _parse_leniently(model, readable)
        else:  # A finding would quote the file, which may be anything on this machine.
            model.text = ""
            message = "It is a link to a file outside the repository, which does not parse as a config."
            model.report("config-syntax", message, "Replace the link with a copy, to see where.", file=path)


def _parse_leniently(model: LintedModel, text: str) -> None:
    """Parse the config with mistyped names corrected, so that one typo neither hides nor causes other findings."""
    renames = _check_names(model, model.outline, _ROOT)
    for edit in sorted(set(renames), key=lambda edit: -edit.start):
        text = text[: edit.start] + edit.text + text[edit.end :]
    try:
        model.config = pbtxt.parse(text, allow_unknown=True)
        model.is_parsed = True
    except RecursionError:
        model.report("config-syntax", "It nests too deeply.", "Check that it is a config.")
    except ParseError as error:
        # Protobuf's message starts with the place and repeats the line.
        reason = re.sub(r"^\d+:\d+ : (?:'.*?': )?", "", str(error), flags=re.DOTALL)[:300].rstrip(".")
        lines = model.text.split("\n")
        line = min(error.GetLine() or len(lines), len(lines))
        offset = sum(len(earlier) + 1 for earlier in lines[: line - 1]) + min(
            (error.GetColumn() or 1) - 1, len(lines[line - 1])
        )
        remedy = "Comments start with #." if "//" in lines[line - 1] else "Check the brackets, commas and quotes here."
        model.report_at("config-syntax", f"The config does not parse: {reason}.", remedy, offset)
    if model.is_parsed and not model.findings:
        model.report("config-syntax", "The config has a field that protobuf cannot read.", "Check the field names.")


def _check_names(model: LintedModel, parent: Entry, descriptor: Any) -> list[Edit]:
    edits = []
    for entry in parent.children:
        field = descriptor.fields_by_name.get(entry.name)
        if field is None and (nearest := _nearest(entry.name, descriptor)):
            edits.append(Edit("field-misspelled", entry.start, entry.start + len(entry.name), nearest))
            message = f"{descriptor.name} has no field '{entry.name}'."
            is_free = not parent.named(nearest)
            model.report_at(
                "field-misspelled", message, f"Did you mean '{nearest}'?", entry.start, edits[-1], safe=is_free
            )
            field = descriptor.fields_by_name[nearest]
        elif field is None:
            _report_unknown(model, entry, descriptor)
        if field and field.message_type:
            edits += _check_names(model, entry, field.message_type)
        elif field and field.enum_type:
            edits += _check_enum(model, entry, field)
    return edits


def _nearest(name: str, descriptor: Any) -> str | None:
    if name in _blocks_by_field():
        return None
    plain = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    # A longer name that holds a known one whole, such as `max_batch_size_bytes`, may well be a new field.
    known = [field for field in descriptor.fields_by_name if field not in plain or len(plain) - len(field) < 3]
    return next(iter(difflib.get_close_matches(plain, known, 1, 0.82)), None)


def _report_unknown(model: LintedModel, entry: Entry, descriptor: Any) -> None:
    if blocks := _blocks_by_field().get(entry.name):
        message = f"'{entry.name}' does not belong in {descriptor.name}."
        model.report_at("field-misspelled", message, f"It is a field of: {', '.join(blocks[:4])}.", entry.start)
    else:
        message = f"'{entry.name}' is not a field of {descriptor.name} in the schema that tritongen knows."
        model.report_at("field-unknown", message, "Unless your Triton is newer, it will refuse this.", entry.start)


def _check_enum(model: LintedModel, entry: Entry, field: Any) -> list[Edit]:
    written = model.text[entry.value_start : entry.end]
    names = field.enum_type.values_by_name
    if not re.fullmatch(r"""["']?[A-Za-z_]\w*["']?""", written) or written in names:
        return []
    word = written.strip("\"'").upper().replace("FLOAT", "FP").replace("BYTES", "STRING")
    meant = [name for name in names if name == word or name.endswith(f"_{word}")]
    message = f"{written} is not a value of '{field.name}'."
    if len(meant) != 1:
        model.report_at("config-syntax", message, suggest(word, names), entry.value_start)
        return []
    edit = Edit("config-syntax", entry.value_start, entry.end, meant[0])
    model.report_at("config-syntax", message, f"Write {meant[0]}, without quotes.", entry.value_start, edit, safe=True)
    return [edit]


@cache
def _blocks_by_field() -> dict[str, list[str]]:
    """Map each field name of the schema to the blocks that have such a field."""
    blocks: dict[str, list[str]] = {}
    pending, seen = [(_ROOT, "the top level")], set()
    for descriptor, where in pending:
        if descriptor.full_name not in seen:
            seen.add(descriptor.full_name)
            for field in descriptor.fields:
                blocks.setdefault(field.name, []).append(where)
                if field.message_type:
                    pending.append((field.message_type, field.name))
    return blocks
