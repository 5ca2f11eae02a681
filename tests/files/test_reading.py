import bz2
import csv
import gzip
import io
import json
import lzma

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rehit.core.errors import ConfigError, InputError
from rehit.files.reading import read_rows
from rehit.files.rows import BadRow, Row
from rehit.files.text import read_text

pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")

WANTED = {"question": ("q", "user input"), "answer": ()}
PAIRS = [("Where, café?", "Here."), ("Why?", "One\ntwo")]
RECORDS = [{"question": question, "answer": answer} for question, answer in PAIRS]
CSV = 'question,answer\n"Where, café?",Here.\nWhy?,"One\ntwo"\n'
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


@pytest.fixture
def saved(tmp_path):
    def save(content, name="data"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


def pairs(path, **options):
    return [(row.text("question"), row.text("answer")) for row in read_rows(path, WANTED, **options)]


@pytest.mark.parametrize("text", [CSV, JSONL], ids=["csv", "jsonl"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_encodings_and_line_ends(saved, text, line_end, encoding):
    assert pairs(saved(text.replace("\n", line_end).encode(encoding))) == PAIRS


@pytest.mark.parametrize("packer", [gzip, bz2, lzma])
def test_compression_is_told_by_content(saved, packer):
    reports = []
    path = saved(packer.compress(JSONL.encode()), "log.jsonl")
    assert pairs(path, progress=lambda *report: reports.append(report)) == PAIRS
    assert reports[-1] == (path.stat().st_size,) * 2


@pytest.mark.parametrize(
    "text",
    [
        'Question;Answer\nWhere, café?;Here.\n;\nWhy?;"One\ntwo"\n;;\n',
        'USER_INPUT \tanswer\t\nWhere, café?\tHere.\t\n\nWhy?\t"One\ntwo"',
        'question, answer\n"Where, café?", Here.\nWhy?, "One\ntwo"\n',
        ',q,answer\n0,"Where, café?",Here.\n1,Why?,"One\ntwo"\n',
        "Our answers by topic\n\n" + CSV,
        "sep=,\n" + CSV,
        f"```csv\n{CSV}```\n",
        CSV + "\ufeffquestion,answer\n",
        JSONL.replace("}\n", "}\n\n").replace("question", "Q"),
        json.dumps(RECORDS),
        json.dumps(RECORDS, indent=2),
        "\n".join(json.dumps(record, indent=1) for record in RECORDS),
        "\n".join(json.dumps(record | {"score": float("nan")}) for record in RECORDS),
    ],
)
def test_layouts_read_like_a_clean_file(saved, text):
    assert pairs(saved(text)) == PAIRS
    assert len(list(read_rows(saved(text)))) == len(PAIRS)


@given(
    st.lists(st.tuples(*[st.text('ab,;\t"\n é', min_size=1).map("x{}".format)] * 2), min_size=1),
    st.sampled_from(",;\t|"),
)
def test_whatever_the_csv_module_writes_is_read_back(tmp_path_factory, rows, separator):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([("question", "answer"), *rows])
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_bytes(text.getvalue().encode())
    assert [tuple(row.fields.values()) for row in read_rows(path, WANTED)] == rows


def test_a_lone_column_and_unquoted_tabs_keep_their_punctuation(saved):
    assert [row.fields["text"] for row in read_rows(saved("text\na, b; c\n"), {"text": ()})] == ["a, b; c"]
    assert pairs(saved('q\tanswer\n"Hi" he said\t5" tall\n"open\tb\n')) == [
        ('"Hi" he said', '5" tall'),
        ('"open', "b"),
    ]


def test_a_long_array_streams_with_line_numbers(saved):
    rows = list(read_rows(saved(json.dumps([{"n": n, "pad": "x" * 50} for n in range(3000)], indent=1))))
    assert [(row.fields["n"], row.line) for row in rows] == [(n, 5 + 4 * n) for n in range(3000)]


def test_a_workbook_is_searched_for_its_table(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet("FAQ")
    for row in [["Title"], [], [None, "Q", "Answer"], *([None, *pair] for pair in PAIRS), [None, "Age?", 12]]:
        sheet.append(row)
    book.save(tmp_path / "faq.xlsx")
    assert pairs(tmp_path / "faq.xlsx") == [*PAIRS, ("Age?", "12")]
    assert "sheet 'FAQ', row 4: no" in str(next(read_rows(tmp_path / "faq.xlsx", WANTED)).error("no"))


def test_parquet_plain_packed_and_damaged(tmp_path, saved):
    table = pyarrow.Table.from_pylist(RECORDS).rename_columns(["Q", "answer"])
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    data = (tmp_path / "a.parquet").read_bytes()
    assert pairs(saved(data)) == pairs(saved(gzip.compress(data))) == PAIRS
    with pytest.raises(InputError, match="damaged Parquet"):
        pairs(saved(data[:-20]))


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        (JSONL.replace("\n", "\n{oops\n", 1), 2, "not valid JSON"),
        (JSONL + "[1]\n", 3, "expected a JSON object"),
        (JSONL + '{"ask": 1}\n', 3, "no field 'question' .* Fields found: 'ask'"),
        (JSONL + '{"a":' + "[" * 300 + "]" * 300 + "}", 3, "nested deeper than the limit of 200"),
        (JSONL + '{"a":' + "[" * 4000, 3, "nested deeper|not valid JSON"),
        (JSONL.replace("\n", "\n" + "x" * 20_000 + "\n", 1), 2, "longer than the limit of 5 KB"),
        (JSONL.encode() + '{"q": "é"}'.encode("cp1252"), 3, "0xE9 is not UTF-8"),
        (CSV + "a,b,c\n", 5, "3 cells under 2 column names"),
        (CSV.replace("Why?", '"a" b,c\nWhy?'), 3, "text follows it"),
        (JSONL + '{"q": "\\ud83d"}', 3, "surrogate"),
        (JSONL + '{"q": "a", "answer": "b"},', 3, "not valid JSON"),
    ],
    ids=range(11),
)
def test_a_bad_row_is_named_and_can_be_skipped(saved, text, line, cause):
    path, skipped = saved(text), []
    with pytest.raises(BadRow, match=f"data, line {line}: .*({cause})"):
        pairs(path, max_line_bytes=5000)
    assert pairs(path, on_bad=skipped.append, max_line_bytes=5000) == PAIRS
    assert [error.line for error in skipped] == [line]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("ask,answer\na,b\n", "no field 'question' .* Fields found: 'ask', 'answer'"),
        ("q,q,answer\na,b,c\n", "two columns are named 'q'"),
        (gzip.compress(JSONL.encode())[:-12], "cut short"),
        (json.dumps(RECORDS)[:-1], "not valid JSON: Incomplete"),
        ('[{"a":' + "[" * 300 + "]" * 300 + "}]", "nested deeper"),
        ('[{"q": "\\ud83d", "answer": "b"}]', "surrogate"),
        (json.dumps(RECORDS) + JSONL, "not valid JSON"),
        (CSV.replace("Why?", '"open,b\nWhy?'), "line 3: a quote is not closed"),
        ("вопрос,ответ\nа,б\n".encode("utf-16-le"), "0x00 is not UTF-8.*--encoding"),
        (gzip.compress(JSONL.encode())[:10] + b"\xff" * 50, "Cannot read"),
        (b"PK\3\4 and no more", "damaged workbook"),
        (b"\x89PNG", "0x89 is not UTF-8"),
    ],
    ids=range(12),
)
def test_a_bad_file_names_its_cause(saved, content, cause):
    with pytest.raises(InputError, match=cause):
        pairs(saved(content))


def test_missing_files_folders_and_named_encodings(tmp_path, saved):
    with pytest.raises(InputError, match=r"Cannot read .*absent: No such file"):
        pairs(tmp_path / "absent")
    with pytest.raises(InputError, match="is a folder"):
        pairs(tmp_path)
    assert pairs(saved(CSV.encode("cp1252")), encoding="cp1252") == PAIRS
    with pytest.raises(ConfigError, match="not a text encoding"):
        pairs(saved(CSV), encoding="klingon")
    assert pairs(saved("")) == []


def test_the_suffix_decides_the_format(saved):
    assert pairs(saved(CSV, "decompressed.CSV.gz")) == PAIRS
    with pytest.raises(InputError, match="not valid JSON"):
        pairs(saved(CSV, "a.jsonl"))
    with pytest.raises(InputError, match=r"Save it as \.xlsx"):
        pairs(saved(b"\xd0\xcf\x11\xe0", "a.xls"))


def test_an_array_item_has_a_size_limit(saved):
    with pytest.raises(BadRow, match="over the limit of 5 KB"):
        pairs(saved(json.dumps([{"q": list(range(5000))}], indent=1)), max_line_bytes=5000)


def test_text_as_windows_saves_it(saved):
    path = saved('a = "é"\r\n\r\n b\r\n'.encode("utf-16"))
    assert read_text(path) == 'a = "é"\n\n b\n'
    with pytest.raises(InputError, match="larger than the limit"):
        read_text(path, max_bytes=10)


@pytest.mark.parametrize(
    ("method", "value", "expected"),
    [
        *[("number", text, 1234.5) for text in ("1234,5", "1,234.5", "1.234,5", "1\xa0234,5", "1.2345e3")],
        *[("integer", value, 1200) for value in (1200.0, " 1200 ", "1,200", "1200.0", "１２００")],
        ("flag", "Yes", True),
        *[("flag", value, False) for value in (0, False, "0,0")],
        *[("flag", value, True) for value in (1.0, "1.00", "1E+00")],
        ("time", "1970/01/02", 86_400),
        ("time", "1970-01-01T02:00:01.5000000+02:00", 1.5),
        ("text", " cafe\u0301\xa0x\0", "café x"),
    ],
)
def test_values_as_people_type_them(method, value, expected):
    assert getattr(Row({"v": value}, "f", 1), method)("v") == expected


@pytest.mark.parametrize(
    ("method", "value"),
    [
        *[("number", value) for value in ("1,234", "NaN", "about 1", True, [1], " ")],
        *[("integer", value) for value in ("1.000", 1.5, "1e999")],
        *[("flag", value) for value in ("maybe", 0.5, "2", "-1", "NaN")],
        ("time", "01/02/2024"),
        ("text", "#N/A"),
        ("text", None),
    ],
)
def test_unclear_values_are_refused(method, value):
    with pytest.raises(BadRow, match="f, line 7: 'v'"):
        getattr(Row({"v": value}, "f", 7), method)("v")


@pytest.mark.parametrize(
    "table", ["body,kind\nHi,text\nBye,text\n", "id,body,kind\n1,Hi,image\n2,Bye,text\n"]
)
def test_a_value_that_spells_a_wanted_name_is_not_the_header(saved, table):
    with pytest.raises(InputError, match=r"line 1: there is no field 'text'.*'body', 'kind'"):
        list(read_rows(saved(table), {"text": ()}))
    titled = saved("Export,May\nid,text\n1,Hi\n")
    assert [row.fields for row in read_rows(titled, {"text": ()})] == [{"id": "1", "text": "Hi"}]


@pytest.mark.parametrize("separator", "\t;|")
def test_commas_in_prose_are_not_the_separator_when_no_name_is_wanted(saved, separator):
    table = "title~body\nA~one, two, three\nB~red, green, blue\n".replace("~", separator)
    assert [row.fields["body"] for row in read_rows(saved(table))] == ["one, two, three", "red, green, blue"]


def test_a_parquet_value_beyond_python_is_named(tmp_path):
    days = pyarrow.array([10**8], pyarrow.date32())
    pyarrow.parquet.write_table(pyarrow.table({"day": days}), tmp_path / "a.parquet")
    with pytest.raises(InputError, match="cannot represent"):
        list(read_rows(tmp_path / "a.parquet"))
