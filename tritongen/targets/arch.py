"""GPU architectures, written `sm89` everywhere but in config.pbtxt, where Triton wants `8.9`."""

import re

from tritongen.errors import suggest

_GPUS = {
    "sm60": "p100",
    "sm61": "p4 p40",
    "sm70": "v100 volta",
    "sm72": "xavier agxxavier xaviernx",
    "sm75": "t4 t4g turing titanrtx",
    "sm80": "a100 a800 a30",
    "sm86": "a2 a10 a10g a16 a40 rtxa2000 rtxa4000 rtxa4500 rtxa5000 rtxa6000 a4000 a5000 a6000",
    "sm87": "orin agxorin orinnx orinnano",
    "sm89": "l4 l20 l40 l40s ada rtx4000ada rtx5000ada rtx6000ada",
    "sm90": "h100 h200 h800 h20 gh200 hopper",
    "sm100": "b100 b200 gb200",
    "sm103": "b300 gb300",
    "sm110": "thor agxthor",
    "sm120": "rtxpro6000",
    "sm121": "gb10 dgxspark",
}
_BY_NAME = {gpu: arch for arch, gpus in _GPUS.items() for gpu in gpus.split()}
_GEFORCE = {"20": "sm75", "30": "sm86", "40": "sm89", "50": "sm120"}
_FAMILIES = {"ampere": "sm80, sm86 and sm87", "blackwell": "sm100, sm103, sm110, sm120 and sm121"}


def parse_arch(text: str) -> str:
    """Return the architecture for `sm89`, `SM_89`, `8.9` or a GPU's name, also as nvidia-smi prints it."""
    lower = text.strip().lower()
    if number := re.fullmatch(r"(?:sm|cc|compute)?[ _-]?([5-9]|1\d)\.?(\d)", lower):
        return arch_of(int(number[1]), int(number[2]))
    words = [w for w in re.split(r"[ _-]+", lower) if w not in ("nvidia", "tesla", "geforce", "jetson")]
    for count in range(len(words), 0, -1):
        name = "".join(words[:count])
        if name in _BY_NAME:
            return _BY_NAME[name]
        if geforce := re.fullmatch(r"rtx([2-5]0)[5-9]0(ti|super)?", name):
            return _GEFORCE[geforce[1]]
    if lower in _FAMILIES:
        raise ValueError(f"'{text}' covers {_FAMILIES[lower]}, which need a plan each. Name the ones you have")
    hint = suggest(lower, _BY_NAME)
    if not hint.startswith("Did"):
        hint = "Write it as sm89, 8.9 or a GPU's name such as L4."
    raise ValueError(f"'{text}' is not a known GPU architecture. {hint}")


def arch_of(major: int, minor: int) -> str:
    return f"sm{major}{minor}"


def capability(arch: str) -> tuple[int, int]:
    """Return the compute capability as major and minor. Sort by this: as text, 10.0 would come before 7.5."""
    return int(arch[2:-1]), int(arch[-1])


def config_key(arch: str) -> str:
    return "{}.{}".format(*capability(arch))
