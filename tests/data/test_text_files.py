import pytest

from tritongen import BadInput
from tritongen.data.text_files import read_text_table

RIGHT = [(("Grüße, Welt",), "a"), (('He said "no"\ntwice; then left',), "b")]
CSV = 'text,label\n"Grüße, Welt",a\n\n"He said ""no""\ntwice; then left",b\n'
JSONL = '{"text": "Grüße, Welt", "label": "a"}\n\n{"label": "b", "text": "He said \\"no\\"\\ntwice; then left"}'


def read(folder, name, content, names=("text",)):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_text_table(folder / name, names, ())[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_encodings_and_line_endings(encoding, ending, tmp_path):
    def saved(text):
        return text.replace("\n", ending).encode(encoding)

    assert read(tmp_path, "a.csv", saved(CSV)) == read(tmp_path, "a.jsonl", saved(JSONL)) == RIGHT
    assert read(tmp_path, "a.TXT", saved('# one, "two"\n\n é\u2028x \n')) == [
        (('# one, "two"',), None),
        (("é\u2028x",), None),
    ]


@pytest.mark.parametrize(
    "content",
    [
        'sep=;\nReviews of May;\n;\nLabel;Text\na;Grüße, Welt\nb;"He said ""no""\ntwice; then left"\n;\n',
        'id\treview\tlabel\n1\tGrüße, Welt\ta\n2\t"He said ""no""\ntwice; then left"\tb',
        'sentence, label,\n"Grüße, Welt", a,\nsentence, label,\n"He said ""no""\ntwice; then left", b,',
    ],
)
def test_tables_as_spreadsheets_save_them(content, tmp_path):
    assert read(tmp_path, "a.csv", content) == RIGHT


def test_pairs_and_stray_quotes(tmp_path):
    content = 'passage\tquery\n"Open quote\twho?\n'
    assert read(tmp_path, "a.tsv", content, ("text", "text_pair")) == [(("who?", '"Open quote'), None)]


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.csv", "good film,1\nbad film,0\n", "Expected a header with 'text'"),
        ("a.csv", "title,body,label\na,b,1\n", "Expected a header with 'text'"),
        ("a.csv", "text,label\none,1\ntwo, three,0\n", "Line 3 has 3 cells, and the header 2"),
        ("a.csv", 'text,label\n"open,1\nnext,0\n', "Line 2 is not valid CSV"),
        ("a.csv", "text,label\none,1\ntwo,\n", "Line 3 has no label"),
        ("a.jsonl", '{"text": "one"}\n{"text": null}', "Line 2 has null in place of a text"),
        ("a.jsonl", '{"text": "one"}\n{"text": "two"', "Line 2 is not JSON"),
        ("a.jsonl", '{"title": "one", "body": "two"}', "Line 1 has the keys"),
        ("a.csv", "text,label\n,1\n,0\n", "Every text for 'text' is empty"),
        ("a.txt", "caf\xe9".encode("latin-1"), "Line 1 is not UTF-8"),
    ],
)
def test_what_is_unclear_is_refused_by_its_line(name, content, said, tmp_path):
    with pytest.raises(BadInput, match=said):
        read(tmp_path, name, content)
