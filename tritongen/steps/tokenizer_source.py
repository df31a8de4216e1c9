"""Finds or downloads a tokenizer's file, from a path, a URL or a name on the Hugging Face Hub."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tritongen.errors import BadInput
from tritongen.files.text import parse_json, read_text, require_file
from tritongen.files.urls import HUB_SCHEME, is_on_hub, is_url, redact
from tritongen.graph.source import fetched
from tritongen.pretrained.download import download
from tritongen.records.steps import TOKENIZER_FILE

# In this order, since the limit in tokenizer.json is often that of training, and not the model's.
_LIMITS = (("sentence_bert_config.json", "max_seq_length"), ("tokenizer_config.json", "model_max_length"))
_NO_LIMIT = 10**6
"""Transformers writes 1e30 for a model whose limit it does not know."""
_CONVERT = "`AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER)`, in Transformers, writes a tokenizer.json."


@dataclass(frozen=True)
class TokenizerSource:
    location: str
    """The file's path, or its URL with any credentials."""
    path: Path
    has_siblings: bool = False
    """Whether the files beside its URL were downloaded with it."""

    @property
    def shown(self) -> str:
        return redact(self.location) if is_url(self.location) else self.location

    def stated_limit(self) -> int | None:
        """Return the most tokens that the tokenizer's files allow."""
        for name, key in _LIMITS:
            limit = self._beside(name).get(key)
            if isinstance(limit, int) and 0 < limit < _NO_LIMIT:
                return limit
        limit = (_content(self.path, self.shown).get("truncation") or {}).get("max_length")
        return limit or None

    def asks_for_lowercase(self) -> bool:
        return bool(self._beside("sentence_bert_config.json").get("do_lower_case"))

    def marks_word_pieces(self) -> bool:
        return bool(_content(self.path, self.shown)["model"].get("continuing_subword_prefix"))

    def _beside(self, name: str) -> dict[str, Any]:
        if self.has_siblings or not is_url(self.location):
            return _content(path, path) if (path := self.path.with_name(name)).is_file() else {}
        address, mark, query = self.location.partition("?")
        url = f"{address.rpartition('/')[0]}/{name}{mark}{query}"
        with suppress(BadInput):  # The server has no such file.
            return _content(fetched(url, name), redact(url))
        return {}


def open_tokenizer(source: str) -> TokenizerSource:
    if is_on_hub(source):
        tokenizer = _from_hub(source)
    elif is_url(source):
        tokenizer = TokenizerSource(source, fetched(source, TOKENIZER_FILE))
    else:
        path = Path(source, TOKENIZER_FILE) if Path(source).is_dir() else Path(source)
        if Path(source).is_dir() and not path.exists():
            raise BadInput("tokenizer-invalid", source, f"The folder has no {TOKENIZER_FILE}.", _CONVERT)
        require_file(path, "a tokenizer")
        tokenizer = TokenizerSource(str(path), path)
    if not isinstance(_content(tokenizer.path, tokenizer.shown).get("model"), dict):
        raise BadInput("tokenizer-invalid", tokenizer.shown, f"This is JSON, but not a {TOKENIZER_FILE}.", _CONVERT)
    return tokenizer


def _from_hub(source: str) -> TokenizerSource:
    name = source.removeprefix(HUB_SCHEME)
    try:
        snapshot = download(source, [TOKENIZER_FILE, *(file for file, _ in _LIMITS)])
    except BadInput as error:
        message = f"It is no file or folder here. {error.finding.message}"
        raise BadInput("tokenizer-invalid", name, message, error.finding.remedy) from error
    if not (path := snapshot.folder / TOKENIZER_FILE).is_file():
        raise BadInput("tokenizer-invalid", name, f"This model on the Hub has no {TOKENIZER_FILE}.", _CONVERT)
    return TokenizerSource(snapshot.url_of(TOKENIZER_FILE), path, has_siblings=True)


def _content(path: Path, shown: object) -> dict[str, Any]:
    try:
        content = parse_json(read_text(path, "a tokenizer's file"))
    except (ValueError, RecursionError) as error:
        raise BadInput("tokenizer-invalid", shown, f"This is not JSON: {error}.", _CONVERT) from error
    return content if isinstance(content, dict) else {}
