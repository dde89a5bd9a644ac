import pytest

from minbert_fast.data.examples import read_examples
from minbert_fast.data.table import read_lines
from minbert_fast.errors import InputError
from minbert_fast.tasks.builtin import TASKS
from tests.models import REAL_DATA, needs_real_data

HEADER = "sentence\tsentiment\n"


@pytest.fixture
def read(tmp_path):
    def read(content, task="sst"):
        path = tmp_path / "data [1].csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_examples(path, TASKS[task].text_columns, TASKS[task].labels)

    return read


@pytest.mark.parametrize(
    "content",
    [
        "sentence\tsentiment\ngood\t4\nbad café\t0\n",
        "\ufeffsentence,sentiment\r\ngood,4\r\nbad café,0",
        "Sentiment; Sentence ;id\n4.0;good;a\n\n0;bad café;b\n;;\n",
        "sentence,sentiment\r\ngood,4\n  \nbad café,0\r",
        "My reviews,\nsentence,sentiment\ngood,4\nbad café,0\n",
        '\tid\tsentence\tsentiment\n0\tx\t"good"\t4\n1\ty\tbad café \t0\n',
    ],
    ids=["clean", "windows", "spreadsheet", "edited", "title", "course"],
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


@pytest.mark.parametrize("label", ["5", "-1", "1.5", "n/a", "nan"])
def test_a_bad_label_names_its_line(read, label):
    message = f'line 4: sentiment is "{label}"; expected a whole number from 0 to 4'
    with pytest.raises(InputError, match=message):
        read(f"{HEADER}fine\t2\n\nodd\t{label}\n")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        (HEADER, "no row has"),
        ("text\tlabel\ngood\t4\n", "no header names the columns sentence, sentiment"),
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
    task = TASKS[name]
    path = REAL_DATA / "cs224n" / task.file_name(split)
    assert len(read_examples(path, task.text_columns, task.labels)) == count
