"""Writes the reference pages that come from the code.

Run it after changing an option, a spec key, a limit, a lint rule, a finding code or the table of Triton releases.
"""

import json
import os
import sys
from pathlib import Path

os.environ["TRITONGEN_READ_DOCSTRINGS"] = "1"

from generators.codes import findings_page, lint_rules_page
from generators.commands import commands_page
from generators.limits import limits_page
from generators.spec import json_schema, spec_page
from generators.triton_releases import triton_releases_page


def files() -> dict[str, str]:
    return {
        "spec.schema.json": json.dumps(json_schema(), indent=2) + "\n",
        "reference/commands.md": commands_page(),
        "reference/spec.md": spec_page(),
        "reference/findings.md": findings_page(),
        "reference/lint-rules.md": lint_rules_page(),
        "reference/limits.md": limits_page(),
        "reference/triton-releases.md": triton_releases_page(),
    }


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent
    (folder / "reference").mkdir(exist_ok=True)
    for name, text in files().items():
        (folder / name).write_text(text, encoding="utf-8")
