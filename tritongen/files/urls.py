"""URLs, which may carry credentials."""

import re
from urllib.parse import urlsplit, urlunsplit

MASK = "****"
HUB_SCHEME = "hf://"
_URL = re.compile(r"""(?P<scheme>[\w+]+)://(?P<rest>[^\s"']+)""")
# The second form is a password with a slash that was not escaped.
_USER = re.compile(r"^(?:[^/]*|[^/:]+:(?!\d+/)[^@]*)@")
_HARMLESS_USER = re.compile(r"git@|(\$\{\w+\}|[\w.-]+:\$\{\w+\}|\$\{\w+\}:\$\{\w+\})@")
_PARAMETER = re.compile(r"(?<=[?&])[^&#]+")
_HARMLESS_PARAMETER = re.compile(r"(raw|download|dl|ref|rev|tag|branch|subdirectory|egg|sha256)=.*|\w+=\$\{\w+\}")
_CONDA_TOKEN = re.compile(r"(?<=/t/)[^/$]{16,}")


def is_url(text: str) -> bool:
    return text.lower().startswith(("http://", "https://"))


def is_on_hub(text: str) -> bool:
    return text.startswith(HUB_SCHEME)


def redact(url: str) -> str:
    """Remove a URL's user, password and query, any of which may be a token. Only this form is shown or stored."""
    parts = urlsplit(url)
    return urlunsplit((parts.scheme, parts.netloc.rpartition("@")[2], parts.path, "", ""))


def without_credentials(text: str) -> str:
    """Mask each URL's user, password, query and conda token. A variable such as `${TOKEN}` is no secret, and stays."""

    def masked(url: re.Match[str]) -> str:
        rest = _USER.sub(lambda user: user[0] if _HARMLESS_USER.fullmatch(user[0]) else f"{MASK}@", url["rest"])
        rest = _PARAMETER.sub(lambda pair: pair[0] if _HARMLESS_PARAMETER.fullmatch(pair[0]) else MASK, rest)
        return f"{url['scheme']}://{_CONDA_TOKEN.sub(MASK, rest)}"

    return _URL.sub(masked, text)


def is_remote(location: str) -> bool:
    return is_url(location) or is_on_hub(location)
