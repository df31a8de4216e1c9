"""A pytest plugin for the three tiers of tests, and for the list of skips that CI allows.

A test is marked `server` or `infrastructure`; any other is `unit`. Two checks keep the marks true: a unit test fails if
it starts Triton, and a test outside the last tier fails if it takes one of that tier's fixtures.
"""

import os
from pathlib import Path

import pytest

INFRASTRUCTURE_FIXTURES = {"_needs_gpu", "cluster", "dockerd", "minilm", "small_disk", "store"}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if not (item.get_closest_marker("server") or item.get_closest_marker("infrastructure")):
            item.add_marker(pytest.mark.unit)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    needed = INFRASTRUCTURE_FIXTURES.intersection(item.fixturenames)
    if needed and not item.get_closest_marker("infrastructure"):
        pytest.fail(f"This test takes {', '.join(sorted(needed))}, so mark it `infrastructure`.")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    with pytest.MonkeyPatch.context() as patch:
        if item.get_closest_marker("unit"):
            patch.setattr("tritongen.server.launch.Launch.wait", _refuse_server)
        return (yield)


def _refuse_server(*_):
    pytest.fail("This test starts Triton, so mark it `server`.")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _failed_if_skip_is_unlisted((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _failed_if_skip_is_unlisted((yield))


def _failed_if_skip_is_unlisted(report):
    """`TRITONGEN_ALLOWED_SKIPS` names a file with a part of each allowed reason on a line."""
    listing = os.environ.get("TRITONGEN_ALLOWED_SKIPS")
    if not listing or not report.skipped or hasattr(report, "wasxfail"):
        return report
    reason = report.longrepr[2]
    allowed = [line for line in Path(listing).read_text().splitlines() if line and not line.startswith("#")]
    if not any(part in reason for part in allowed):
        report.outcome, report.longrepr = "failed", f"{reason}\nThis skip is not on the list of allowed skips."
    return report
