"""Tells which tests start Triton, Docker or Kubernetes, build plans or download. `make test-quick` leaves them out.

A test is slow if it has one of the fixtures below, or if its source shows such work. That includes the source of its
fixtures and of the helper functions and classes that they name. Mark any other slow test with `@pytest.mark.slow`.
"""

import inspect
import re
from functools import cache
from pathlib import Path

from support import ROOT

SLOW_FIXTURES = {"_needs_gpu", "cluster", "corpus", "dockerd", "minilm", "small_disk", "store", "tensorrt", "trtexec"}
_SERVING = "(run|validate|bench|tune|upgrade|serve)"
SLOW_WORK = re.compile(
    rf"""
    tritongen\.{_SERVING}\b | (cli\(|cli_json\(|TRITONGEN,)\s*"{_SERVING}"  # It starts Triton.
    | (embedded|binary)_server | object_store | Popen | "bash"              # It starts a server or a script.
    | tensorrt_rtx | _rtx\b | trtexec_script                                # It builds plans.
    | rtx_python | downloaded\(                                             # It downloads.
    | (build|lint|bundle|found|described)\(.*triton=                        # It installs a release's ONNX Runtime.
    | SIGKILL | @given | preexec_fn                                         # It is a stress test.
    """,
    re.VERBOSE,
)


def is_slow(item):
    if SLOW_FIXTURES.intersection(item.fixturenames):
        return True
    fixtures = [definitions[-1].func for definitions in item._fixtureinfo.name2fixturedefs.values()]
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    pending, seen = [item.function, *fixtures, *parameters], set()
    while pending:
        function = pending.pop()
        if inspect.isclass(function):
            pending += filter(inspect.isfunction, vars(function).values())
        elif inspect.isfunction(function) and function not in seen:
            seen.add(function)
            shows_slow_work, helpers = _read(function)
            if shows_slow_work:
                return True
            pending += helpers
    return False


@cache
def _read(function):
    """Whether a function of the tests shows slow work itself, and the global values that it names."""
    function = inspect.unwrap(function)
    file = Path(inspect.getsourcefile(function) or "")
    if not any(file.is_relative_to(ROOT / folder) for folder in ("tests", "benchmarks")):
        return False, []
    source, known = inspect.getsource(function), function.__globals__
    named = [known.get(name) for name in set(re.findall(r"\w+", source))]
    for module, name in set(re.findall(r"(\w+)\.(\w+)\(", source)):
        if inspect.ismodule(known.get(module)):
            named.append(vars(known[module]).get(name))
    return bool(SLOW_WORK.search(source)), named
