"""The files in the folder of a built-in step."""

import json
from pathlib import Path

from tritongen.records.model import StepRecord
from tritongen.records.steps import TOKENIZER_FILE, StepKind

REQUIREMENTS: dict[StepKind, tuple[str, ...]] = {"tokenize": ("tokenizers>=0.20,<2",), "decode_image": ("pillow>=10",)}
REQUIREMENTS_FOR_OFFSETS = ("tokenizers>=0.20,<1",)
LABELS_FILE = "labels.txt"
_PACKAGE = Path(__file__).parent.parent
_CODE = {
    "tokenize": ["data/tokens.py"],
    "decode_image": ["data/pixels.py", "steps/served/payloads.py"],
    "entities": ["steps/served/spans.py"],
    "answer": ["steps/served/spans.py"],
}


def step_files(record: StepRecord, tokenizer: Path | None) -> dict[str, Path | bytes]:
    step = record.step
    code = [_PACKAGE / file for file in _CODE.get(step.kind, ["steps/served/operations.py"])]
    settings = step.model_dump(exclude={"class_names"}, exclude_none=True)
    settings |= record.model_dump(include={"requirements", "tokenization", "preprocess"}, exclude_none=True)
    if step.kind == "decode_image":
        settings["preprocess"] = record.preprocess and record.preprocess.model_dump()
        settings["as_uint8"] = record.interface.outputs[0].datatype == "UINT8"
    files: dict[str, Path | bytes] = {
        "1/model.py": _PACKAGE / "steps/served/model.py",
        **{f"1/{file.name}": file for file in code},
        "1/step.json": (json.dumps(settings, indent=2) + "\n").encode(),
    }
    if tokenizer:
        files[f"1/{TOKENIZER_FILE}"] = tokenizer
    if step.class_names:
        # Triton reads the names of an output's classes from the model's folder; the code reads its own version's.
        place = LABELS_FILE if record.labels else f"1/{LABELS_FILE}"
        files[place] = "".join(f"{name}\n" for name in step.class_names).encode()
    return files
