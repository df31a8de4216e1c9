"""`cache`: shows and prunes what tritongen can make again."""

from tritongen.records.results import Results


def cache(**options: object) -> Results:
    raise NotImplementedError
