"""The page of what each of NVIDIA's Triton images holds."""

from generators.markdown import page, table
from tritongen.targets.releases import DEFAULT_RELEASE, releases

INTRODUCTION = f"""\
# Triton releases

`lint`, `build`, `bundle` and `upgrade` check models against this table. To build plans, tritongen asks the image itself
where that is present, so a custom image or a later Triton release works too. Where an image is needed and none is
named, it is that of {DEFAULT_RELEASE}.

A star marks a value that was inferred, and not read from Triton's release notes or build files. An empty cell is
unknown. A check that needs an unknown value is not run, and gets the warning `release-unknown`."""
COLUMNS = {
    "server": "Triton",
    "tensorrt": "TensorRT",
    "onnxruntime": "ONNX Runtime",
    "max_ir_version": "Highest IR",
    "max_opset": "Highest opset",
    "cuda": "CUDA",
    "driver": "Oldest driver",
    "os": "OS",
    "python": "Python",
    "numpy": "NumPy",
}


def triton_releases_page() -> str:
    backends = sorted({name for release in releases() for name in release.backends or ()})
    rows = []
    for release in releases():
        row = [release.name]
        for field in COLUMNS:
            star = "\\*" if field in release.unconfirmed else ""
            row.append(f"{getattr(release, field) or ''}{star}")
        lacking = [name for name in backends if release.has_backend(name) is False]
        rows.append([*row, ", ".join(lacking)])
    headers = ["Triton release", *COLUMNS.values(), "Lacks the backends"]
    return page([INTRODUCTION, f"The backends of the stock images are {', '.join(backends)}.", table(headers, rows)])
