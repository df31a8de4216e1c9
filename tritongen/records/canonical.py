"""The text forms of shapes and value rules that go into stored digests.

Stored repositories and records hold digests of these texts, so the texts never change, whatever the classes and their
fields are called.
"""

from collections.abc import Mapping, Sequence

from tritongen.records.interface import Profile, ShapeRange, Values


def ranges_text(ranges: Mapping[str, ShapeRange | None]) -> str:
    return _mapping_text({name: _range_text(sizes) for name, sizes in ranges.items()})


def profiles_text(profiles: Sequence[Profile]) -> str:
    texts = [ranges_text(profile) for profile in profiles]
    if len(texts) == 1:
        return f"({texts[0]},)"
    return f"({', '.join(texts)})"


def generator_texts(rules: Mapping[str, Values], profiles: Sequence[Profile]) -> list[str]:
    """Return the texts that identify generated samples."""
    rule_texts = {name: _rule_text(rule) for name, rule in rules.items()}
    return [_mapping_text(rule_texts), f"[{', '.join(map(ranges_text, profiles))}]"]


def _range_text(sizes: ShapeRange | None) -> str:
    if sizes is None:
        return "None"
    return f"ShapeRange(min={sizes.min}, opt={sizes.opt}, max={sizes.max})"


def _rule_text(rule: Values) -> str:
    categories = f", categories={rule.categories}" if rule.categories else ""
    return f"Values(kind='{rule.kind}', low={rule.low}, high={rule.high}, sizes={_range_text(rule.sizes)}{categories})"


def _mapping_text(texts: Mapping[str, str]) -> str:
    return "{" + ", ".join(f"{name!r}: {text}" for name, text in texts.items()) + "}"
