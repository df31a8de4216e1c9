"""Checks in ONNX Runtime that a rewritten graph answers as its source does."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime

from tritongen.data.arrays import Array, Feed, is_float, shapes_of
from tritongen.errors import BadInput
from tritongen.graph.session import RunError, Session

_ROUNDING = 1e-5
"""The allowed difference, relative to an output's largest value. ONNX Runtime may fuse the two graphs differently."""
_HALF_ROUNDING = 2e-3


def check_equal(source: Path, rewritten: Path, feeds: Sequence[Feed], subject: str, rewrite: str) -> None:
    """Raise unless the answers agree for every feed that the source takes, of which there must be one."""
    if difference := _difference(source, rewritten, feeds, subject):
        message = f"--fix-graph refuses to {rewrite}: {difference}"
        raise BadInput("rewrite-refused", subject, message, "Make that change in the model, and export it again.")


def _difference(source: Path, rewritten: Path, feeds: Sequence[Feed], subject: str) -> str | None:
    expected = _answers(source, feeds, subject)
    taken = [(feed, answer) for feed, answer in zip(feeds, expected, strict=True) if not isinstance(answer, str)]
    if not taken:
        return " ".join(
            ["the source runs on no trial input, so nothing shows the copy equal.", *map(str, expected[:1])]
        )
    for (feed, wanted), actual in zip(taken, _answers(rewritten, [feed for feed, _ in taken], subject), strict=True):
        shapes = {name: list(shape) for name, shape in shapes_of(feed).items()}
        if isinstance(actual, str):
            return f"at {shapes} the source runs, and the copy does not. {actual}"
        for name, array in wanted.items():
            if actual[name].shape != array.shape:
                return (
                    f"at {shapes}, '{name}' would have the shape {list(actual[name].shape)}, not {list(array.shape)}."
                )
            if not _is_same(actual[name], array):
                return f"at {shapes}, '{name}' would have other values than the source gives."
    return None


def _answers(model: Path, feeds: Sequence[Feed], subject: str) -> list[Feed | str]:
    """Return, for each feed, the outputs or the error."""
    onnxruntime.set_seed(0)  # So that two graphs with a random node draw the same values.
    try:
        session = Session(model, subject, basic=True)
    except BadInput as error:
        return [error.finding.message] * len(feeds)
    answers: list[Feed | str] = []
    for feed in feeds:
        try:
            answers.append(session.run(feed))
        except RunError as error:
            answers.append(str(error))
    return answers


def _is_same(actual: Array, expected: Array) -> bool:
    if actual.dtype != expected.dtype or not is_float(expected):
        return actual.dtype == expected.dtype and bool(np.array_equal(actual, expected))
    a, b = actual.astype(np.float64), expected.astype(np.float64)
    limit = (_ROUNDING if expected.itemsize > 2 else _HALF_ROUNDING) * np.abs(b[np.isfinite(b)]).max(initial=0)
    return bool(np.allclose(a, b, 0, limit, equal_nan=True))
