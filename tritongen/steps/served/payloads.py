"""The forms in which a client may send a file."""

import base64
import binascii
import re

_DATA_URL = re.compile(rb"\Adata:[^,]*;base64,", re.IGNORECASE)


def file_bytes(sent: bytes) -> bytes:
    """Decode Base64, bare or in a data: URL. An image file always has bytes that Base64 lacks, and stays as it is."""
    text = _DATA_URL.sub(b"", sent).translate(None, b" \r\n").rstrip(b"=")
    try:
        return base64.b64decode(text + b"=" * (-len(text) % 4), altchars=b"-_", validate=True)
    except binascii.Error:
        return sent
