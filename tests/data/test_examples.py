import bz2
import gzip

import pytest

from minbert_fast.course.tasks import course_file
from minbert_fast.data.text import MAX_CHARACTERS, read_lines
from minbert_fast.errors import InputError
from tests.data.files import read_as
from tests.models import REAL_DATA, needs_real_data

HEADER = "sentence\tsentiment\n"


@pytest.fixture
def read(tmp_path):
    def read(content, task="sst"):
        path = tmp_path / "data [1].csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_as(path, task)

    return read


@pytest.mark.parametrize(
    "content",
    [
        "sentence\tsentiment\ngood\t4\nbad café\t0\n",
        "\ufeffsentence,sentiment\r\ngood,4\r\nbad café,0",
        "Sentiment; Sentence ;id\n4.0;good;a\n\n0;bad café;b\n;;\n",
        "sentence,sentiment\r\ngood,4\n  \nbad café,0\r",
        '\ufeff{"Text": "good", "label": 4.0}\r\n\r\n{"label": "0", "Text": "bad caf\\u00e9"}',
        '\tid\tsentence\tsentiment\n0\tx\t"good"\t4\n1\ty\tbad café \t0\n',
        "sentence,,sentiment,\ngood,,4,\nbad café,,0,\n",
        'sentence,sentiment,\n"good",4\nbad café,0\n',
        "sentence,sentiment\ngood,4,\nbad café,0,\n",
        "sentence,sentiment,\ngood,4,check\nbad café,0,\n",
    ],
    ids=[
        *("clean", "windows", "spreadsheet", "edited", "json", "course"),
        *("empty columns", "longer header", "longer rows", "unnamed column"),
    ],
)
def test_layouts_give_the_same_examples(read, content):
    examples = read(content)
    assert (examples.texts, examples.labels.tolist()) == ([["good", "bad café"]], [4, 0])
    assert examples.notes == []


@pytest.mark.parametrize(
    "text", ['"so good', "NA", "null", "None", "#1 film", "=1+1", "it's 5\" long"]
)
def test_text_stays_text(read, text):
    assert read(f"{HEADER}{text}\t4\nfine\t2\nbad\t0\n").texts == [[text, "fine", "bad"]]


def test_apostrophes_are_not_quotes(read):
    texts = ["'tis fine", "bad", "the actors'", "'great'"]
    assert read(HEADER + "".join(f"{text}\t1\n" for text in texts)).texts == [texts]


def test_quoted_separators_and_newlines(read):
    assert read('sentence,sentiment\n"good,\nreally",4\n').texts == [["good,\nreally"]]


def test_decimal_commas(read):
    assert read("sentence1;sentence2;similarity\na;b;3,5\n", "sts").labels.tolist() == [3.5]


@pytest.mark.parametrize("odd_row", ["a\tb\t1", "alone", "no label\t", "\t3"])
def test_a_row_left_out_is_named_by_its_line(read, odd_row):
    examples = read(f'{HEADER}"two\nlines"\t1\n\nfine\t2\n{odd_row}\n' + "more\t3\n" * 5)
    assert len(examples) == 7
    (note,) = examples.notes
    assert "skipped 1 row " in note and "(line 6)" in note


@pytest.mark.parametrize("label", ["5", "-1", "1.5", "NA", "good"])
def test_a_bad_label_names_its_line(read, label):
    message = f'line 4: sentiment is "{label}"; expected a whole number from 0 to 4'
    with pytest.raises(InputError, match=message):
        read(f"{HEADER}fine\t2\n\nodd\t{label}\n")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        (HEADER, "no row has"),
        ("good\t4\nbad\t0\n", r"no header names a text \(sentence\) or a label"),
        ("text,label,score\na,1,2\n", "the label could be label or score; choose with --label"),
        ('[{"text": "a", "label": 1},\n{"text": "b"', "is not valid JSON"),
        ('{"text": ["a", "b"], "label": [1]}', "columns differ in length: text has 2, label has 1"),
        ('{"train": [{"text": "a"}], "test": [{"text": "b"}]}', "holds the tables train, test"),
        (gzip.compress(HEADER.encode() * 99, mtime=0)[:-20], "gzip file is damaged or cut short"),
        (bz2.compress(HEADER.encode()), "compressed with bzip2"),
        (b"PK\x03\x04 and no more", "does not read as an .xlsx workbook"),
        (b"PAR1 and no more", "may be cut short"),
        ("sentence\tsentence\tsentiment\na\tb\t4\n", "two columns are named sentence"),
        (f"{HEADER}café\t4\n".encode("latin-1"), "line 2: not UTF-8"),
        (f"{HEADER}good\t4\n".encode("utf-16"), "UTF-8"),
    ],
)
def test_an_unusable_file_names_the_cause(read, content, cause):
    with pytest.raises(InputError, match=cause):
        read(content)


def test_plain_text(tmp_path):
    (tmp_path / "text").write_bytes("\ufeffone\r\n\r\n two \n".encode())
    assert read_lines(tmp_path / "text") == ["one", "two"]


@needs_real_data
@pytest.mark.parametrize(
    ("name", "split", "count"),
    [
        *[("sst", "train", 8544), ("sst", "dev", 1101), ("sts", "train", 6040)],
        *[("sts", "dev", 863), ("quora", "train", 86347), ("quora", "dev", 20212)],
    ],
)
def test_real_files(name, split, count):
    assert len(read_as(REAL_DATA / "cs224n" / course_file(name, split), name)) == count


@needs_real_data
@pytest.mark.parametrize(
    ("name", "task", "count"),
    [
        *[("msr_paraphrase_test.txt", "quora", 1725), ("kaggle_quora.csv", "quora", 100)],
        *[("glue_qqp_dev_9rows.tsv", "quora", 9), ("glue_sst2_dev.tsv", "sst", 872)],
        ("qqp_string_labels.jsonl", "quora", 100),
    ],
)
def test_real_layouts_need_no_settings(name, task, count):
    known, inferred = (read_as(REAL_DATA / "layouts" / name, each) for each in (task, None))
    assert len(known) == count and known.notes == []
    assert (known.texts, known.labels.tolist()) == (inferred.texts, inferred.labels.tolist())


def test_stray_quotes_in_two_rows_join_nothing(read):
    texts = ['"so good', "fine", 'a gap of 5"', "bad"]
    assert read(HEADER + "".join(f"{text}\t1\n" for text in texts)).texts == [texts]


def test_rows_of_json_that_are_left_out_are_named(read):
    lines = [
        '{"text": "a"}',
        "",
        '{"text": "b", "label": 1}',
        '{"text": ',
        '{"text": 7, "label": 2}',
    ]
    examples = read("\n".join(lines))
    assert examples.texts == [["b", "7"]]
    assert "a text (line 1)" in examples.notes[0] and "object (line 4)" in examples.notes[1]


@pytest.mark.parametrize("is_one_line", [True, False])
def test_a_field_past_the_limit_is_refused(read, is_one_line):
    text = ("ab" if is_one_line else "a\n") * MAX_CHARACTERS
    with pytest.raises(InputError, match="line 3: more than 500,000 characters"):
        read(f'sentence,sentiment\nfine,1\n"{text}",4\n')


def test_long_rows_are_read(read):
    text = "long, " * 50_000 + "and over"
    assert read("text,label\n" + f'"{text}",1\n' * 10).texts == [[text] * 10]


@pytest.mark.parametrize(
    ("content", "lines"),
    [
        ("My reviews,\nsentence,sentiment\ngood,4\nbad,0\n", "line 1"),
        ("Reviews\nOf Monday; all, I think\n\nText;Label\ngood;4\nbad;0\n", "lines 1, 2"),
    ],
)
def test_a_title_above_the_header_is_named(read, content, lines):
    examples = read(content)
    assert examples.texts == [["good", "bad"]]
    assert examples.notes[0].endswith(f"above the header ({lines})")
