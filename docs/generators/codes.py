"""The pages of finding codes and lint rules."""

from generators.markdown import page, table
from tritongen import finding_codes
from tritongen.linting import rules

FINDINGS_INTRODUCTION = """\
# Finding codes

Every error, warning and note has a code. The terminal shows it in brackets, and JSON has it as `findings[].code`.
Programs should match on the code, since the wording of a message may change. A code's severity can depend on the
command and its options.

[Lint rules](lint-rules.md) have their own page. Other commands report some of those codes too."""
RULES_INTRODUCTION = """\
# Lint rules

These are the codes that `lint` reports, and that `--ignore` takes. An error is what Triton would refuse, or what gives
wrong answers. Where a rule cannot be certain, it reports the same code as a warning. A partial or absent config is
valid if Triton's autocomplete would accept it."""


def findings_page() -> str:
    parts = [FINDINGS_INTRODUCTION]
    for title, meanings in finding_codes.GROUPS.items():
        rows = [(f"`{code}`", meaning) for code, meaning in meanings.items()]
        parts += [f"## {title}", table(["Code", "Means"], rows)]
    return page(parts)


def lint_rules_page() -> str:
    parts = [RULES_INTRODUCTION]
    for title, group in rules.GROUPS.items():
        rows = [(f"`{code}`", rule.severity, rule.summary) for code, rule in group.items()]
        parts += [f"## {title}", table(["Code", "Severity", "Means"], rows)]
    return page(parts)
