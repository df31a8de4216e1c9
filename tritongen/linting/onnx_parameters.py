"""The `parameters` that Triton's ONNX Runtime backend parses while it loads a model."""

import re

from tritongen.linting.model import LintedModel

_NUMBERS = ("execution_mode", "intra_op_thread_count", "inter_op_thread_count")
_SWITCHES = ("enable_mem_arena", "enable_mem_pattern")
_SWITCH_VALUES = ("1", "0", "true", "false", "on", "off")


def check_parameters(model: LintedModel) -> None:
    for key, parameter in sorted(model.config.parameters.items()):
        if wanted := _wanted_instead(key, parameter.string_value):
            message = f"The parameter {key} is '{parameter.string_value}', which the backend refuses."
            model.report("parameter-invalid", message, f"Give {wanted}.", model.map_entry(("parameters",), key))


def _wanted_instead(key: str, text: str) -> str | None:
    if key in _SWITCHES and text.lower() not in _SWITCH_VALUES:
        return f"one of {', '.join(_SWITCH_VALUES)}"
    digits = re.match(r"\s*[+-]?[0-9]{1,30}", text)  # The backend ignores whatever follows a number.
    if key == "execution_mode" and (not digits or int(digits[0]) not in (0, 1)):
        return "0 for sequential, or 1 for parallel"
    return "a whole number" if key in _NUMBERS and not digits else None
