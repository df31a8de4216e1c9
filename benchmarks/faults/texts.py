"""Short texts for the language models: from the docstrings of Python's standard library, and from templates."""

import ast
import sysconfig
from pathlib import Path

PASSAGES_A_QUERY = 8
_FIRST_NAMES = "Maria, John, Wei, Fatima, Lars, Priya, Carlos, Anna, Kenji, Grace, Omar, Jordan, Victoria, Chase"
_LAST_NAMES = "Smith, Garcia, Chen, Okafor, Berg, Patel, Rossi, Novak, Tanaka, Brown, Ford, Washington, Hill, King"
_NAMES = {
    "PER": [f"{first} {last}" for first in _FIRST_NAMES.split(", ") for last in _LAST_NAMES.split(", ")],
    "ORG": [
        *("Siemens", "Toyota", "Reuters", "Apple", "Shell", "Amazon", "Boeing", "Nokia", "Ajax", "Interpol", "Orange"),
        *("Deutsche Bank", "General Motors", "Air France", "Real Madrid", "Bank of Japan", "Oxford University"),
    ],
    "LOC": [
        *("Paris", "Kenya", "Osaka", "Brazil", "Texas", "Cairo", "Norway", "Lima", "Georgia", "Nice", "Turkey"),
        *("New York", "South Africa", "Hong Kong", "Lake Geneva", "Sri Lanka", "Buenos Aires"),
    ],
    "MISC": ["German", "Italian", "Korean", "Mexican", "Dutch", "Swiss", "Polish", "Canadian", "Nigerian", "Thai"],
}
_TEMPLATES = [
    "PER joined ORG in LOC last year .",
    "ORG opened an office in LOC .",
    "The MISC writer PER lives in LOC .",
    "PER met PER in LOC on Monday .",
    "Shares of ORG fell , said PER .",
    "Flights from LOC to LOC were cancelled .",
    "ORG and ORG signed a deal .",
    "MISC officials praised PER .",
    "After leaving ORG , PER moved to LOC .",
    "ORG hired a MISC lawyer .",
]


def summaries():
    """The name and the first sentence of each documented function, module by module, with no sentence twice."""
    found = {}
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef) and not node.name.startswith("__"):
                words = (ast.get_docstring(node) or "").partition("\n\n")[0].partition(". ")[0].split()
                if 7 <= len(words) <= 18:
                    found.setdefault(" ".join(words), node.name)
    return [(name, sentence) for sentence, name in found.items()]


def sentences(count, random):
    known = summaries()
    return [known[index][1] for index in random.choice(len(known), count, replace=False)]


def queries_with_passages(count, random):
    """Two columns. Each query is a function's name, and its passages describe that function and its neighbours."""
    known, queries, passages = summaries(), [], []
    for group in random.choice(len(known) // PASSAGES_A_QUERY, count // PASSAGES_A_QUERY, replace=False):
        neighbours = known[group * PASSAGES_A_QUERY :][:PASSAGES_A_QUERY]
        name = max((name for name, _ in neighbours), key=lambda name: name.strip("_").count("_"))
        queries += [f"how to {name.replace('_', ' ').strip()}"] * PASSAGES_A_QUERY
        passages += [sentence for _, sentence in neighbours]
    return queries, passages


def tagged_sentences(count, random):
    """The words of distinct sentences, and the tag of each word, such as `B-PER` or `O`."""
    found = {}
    while len(found) < count:
        words, tags = [], []
        for slot in random.choice(_TEMPLATES).split():
            name = str(random.choice(_NAMES.get(slot, [slot]))).split()
            words += name
            tags += [f"B-{slot}", *[f"I-{slot}"] * (len(name) - 1)] if slot in _NAMES else ["O"]
        found[tuple(words)] = tags
    return [list(words) for words in found], list(found.values())
