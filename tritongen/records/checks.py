"""What a model must show on a server. Written in the spec, and kept in the repository's record."""

from pydantic import Field

from tritongen.records.base import Choice


class Tolerance(Choice):
    """How far an output may be from the source model's. Unset limits suit the precision and the device."""

    max_error: float | None = Field(default=None, ge=0)
    """Highest relative L2 error of any row."""
    min_cosine: float | None = Field(default=None, ge=-1, le=1)
    """Lowest cosine similarity of any row."""
    min_agreement: float | None = Field(default=None, ge=0, le=1)
    """Least share of equal values, for integer, boolean and string outputs."""
