"""What a model that ran on a GPU must show."""

from rich.console import Console

from tritongen.reports.terminal import print_results, print_verdict


def shown(results):
    console = Console(width=170)
    print_verdict(results, console)
    print_results(results, console)
    return results


def assert_proven(results):
    assert results.passed, results.findings
    (validation,) = [validation for validation in results.validations if validation.status != "not run"]
    assert validation.status == "passed", validation.checks
    assert validation.device not in ("cpu", None)
    assert validation.arch == results.builds[0].arch
    assert results.measurements[0].throughput > 0
