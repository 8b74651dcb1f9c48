import csv
import io
import random

import pytest
from pydantic import ValidationError

from leaffold.config.reading import ReadConfig
from leaffold.errors import LeaffoldError
from leaffold.io.csv import parser
from leaffold.io.csv.dialect import detect_dialect

EXPECTED_ROWS = [["id", "text", "n"], ["1", 'a "b", c', "5"], ["2", "é", ""]]


def parse_content(content, **options):
    content = content.encode() if isinstance(content, str) else content
    read_config = ReadConfig(**options)
    chunks = [content[start : start + 7] for start in range(0, len(content), 7)]
    lines = list(parser.decode_lines(chunks, read_config.encoding))
    header, rows = parser.parse_table(lines, detect_dialect(lines, read_config))
    return [header, *rows]


@pytest.mark.parametrize(
    "content",
    [
        '\ufeffid,text,n\r\n1,"a ""b"", c",5\r\n2,é,\r\n',
        'id,text,n\r1,"a ""b"", c",5\r2,é,',
        'sep=;\nid;text;n\n1;"a ""b"", c";5\n2;é;\n',
        'Sales, 2024\n\nid\ttext\tn\n1\t"a ""b"", c"\t5\n2\té\t\n',
        'Sales,,\n,,\nid,text,n\n1,"a ""b"", c",5\n,,\n  \n2,é,\n\n',
        'id|text|n\n1|a "b", c|5\n2|é|\n',
        'id, text, n\n1, "a ""b"", c", 5\n2, é, \n',
        'id,text,n\n1,"a \\"b\\", c",5\n2,é,\n',
        'id,text,n\n1,"a ""b"", c",5,\n2,é,,\n',
        'id,text,n\n1,"a ""b"", c",5\nid,text,n\n2,é,\n',
    ],
)
def test_dialect_variants_parse_to_the_same_rows(content):
    assert parse_content(content) == EXPECTED_ROWS


def test_row_with_values_in_unnamed_columns_is_not_detected_as_the_header():
    content = "kind,text,,\nham,hello,,\nspam,win,PO Box 5,MK17\nham,bye,,\n"
    assert parse_content(content) == list(csv.reader(io.StringIO(content)))


def test_title_above_sparse_rows_is_not_detected_as_the_header():
    table = "y,a,b,c,d,e\n" + "1,x,,,,\n0,,x,,,\n1,,,x,,\n0,,,,x,\n1,,,,,x\n" * 3
    assert parse_content("Exported,2024-01-31,,,,\n" + table) == list(csv.reader(io.StringIO(table)))


def test_a_tsv_may_have_quotes_as_plain_text():
    assert parse_content('id\ttext\n1\t"Great" film\n2\tsay "no\n')[1:] == [["1", '"Great" film'], ["2", 'say "no']]


def test_one_column_keeps_its_separators_and_missing_values():
    assert parse_content('text\na; b\n""\nc | d\n"e, f"\n') == [["text"], ["a; b"], [""], ["c | d"], ["e, f"]]


def test_an_unquoted_carriage_return_stays_in_its_text():
    assert parse_content('id,text,n\n1,a\rb\r,2\n2,"c\r\r\nd",3\n')[1:] == [
        ["1", "a\rb\r", "2"],
        ["2", "c\r\r\nd", "3"],
    ]


def test_options_override_detection():
    content = 'x:y:z\nid:text\n1:"é\n'.encode("cp1252")
    options = {"encoding": "cp1252", "delimiter": ":", "quoting": "none", "header_row": 2}
    assert parse_content(content, **options) == [["id", "text"], ["1", '"é']]


@pytest.mark.parametrize("options", [{"encoding": "klingon"}, {"delimiter": ";;"}, {"header_row": 0}])
def test_invalid_options_are_rejected(options):
    with pytest.raises(ValidationError):
        ReadConfig(**options)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('a,b\n1,"x\ny"\n2\n3,z\n', "line 4 has 1 cells"),
        ("a,b\n1,x\n2,y,\n3,z\n", "line 3 has 3 cells"),
        ("a;b\n1;x\n2;y;z\n3;z\n", "line 3 has 3 cells"),
        ('a,b\n1,x\n2,"y\n3,z\n', "line 3 has an unclosed or stray quote"),
        ('a,b\n1,"x"y\n2,"z"\n', "line 2 has an unclosed or stray quote"),
        ("a,b\n1,é\n".encode("cp1252"), "line 2 is not UTF-8.*read.encoding"),
        ("a,b\n1,x\n".encode("utf-16"), "read.encoding"),
        ("a,b\n1,x\n".encode("utf-16-le"), "read.encoding"),
    ],
)
def test_error_gives_the_line_of_a_malformed_row(content, message):
    with pytest.raises(LeaffoldError, match=message):
        parse_content(content)


@pytest.mark.parametrize("seed", range(60))
def test_output_of_the_csv_module_round_trips(seed):
    rng = random.Random(seed)
    words = rng.sample(["it's", "'tis", "a,", "b;", "x|y", '"q"', "C:\\", '\\"', "\n", "\r\n", "#", "\t", "字"], 4)
    cell_generators = [
        lambda: " ".join(["w", *rng.choices(words, k=rng.randrange(8))]),
        lambda: f"{rng.randrange(99)},5",
    ]
    columns = rng.choices(cell_generators, k=rng.randint(2, 6))
    rows = [[f"c{index}" for index in range(len(columns))]]
    rows += [[generate_cell() for generate_cell in columns] for _ in range(rng.choice([3, 30, 300]))]
    file = io.StringIO(newline="")
    file.write(rng.choice(["", "Report\n\n"]))
    writer = csv.writer(file, delimiter=rng.choice(",;\t"), quoting=rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]))
    writer.writerows(rows)
    assert parse_content(file.getvalue()) == rows


def test_a_nul_in_text_is_kept():
    assert parse_content('number,text\n1,"a, ""b""\0"\n2,c\n')[1] == ["1", 'a, "b"\0']
