"""URLs, which may carry credentials."""

from urllib.parse import urlsplit, urlunsplit


def is_url(text: str) -> bool:
    return text.lower().startswith(("http://", "https://"))


def redact(url: str) -> str:
    """Without user, password and query, any of which may be a token. Only this form is shown or stored."""
    parts = urlsplit(url)
    return urlunsplit((parts.scheme, parts.netloc.rpartition("@")[2], parts.path, "", ""))
