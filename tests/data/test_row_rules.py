"""The three rules of docs/files.md, as properties."""

import csv
import io
import json
import random

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minbert_fast.data.columns import Wanted, find_columns
from minbert_fast.data.rows import Rows
from tests.data.files import write_parquet

PIECES = [*"ab é'\",;|\t#\\{[", "\n", "\r\n", "NA", "1", '""', '",', ',"', "\u2028", "\x0c"]
TEXTS = st.lists(st.sampled_from(PIECES), min_size=1, max_size=12).map("".join).map(str.strip)
ROWS = st.lists(st.tuples(TEXTS.filter(bool), st.sampled_from("012")), min_size=1, max_size=12)
SEPARATORS = st.sampled_from(",;\t|")
QUOTING = st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])
SEEDS = st.integers(0, 10**6)
# Of one line that a library wrote.
DAMAGE = {
    "cut in a quote": lambda separator: '"cut off',
    "cut after a separator": lambda separator: f'"cut{separator} off',
    "quote not doubled": lambda separator: f'"a 5" screen{separator} and good"{separator}1',
    "quote not closed": lambda separator: f'"so good{separator}1',
    "separator not quoted": lambda separator: f"good{separator} cheap{separator}1",
    "no label": lambda separator: "alone",
    "binary": lambda separator: "\0\0\0",
}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("rules") / "data [1].txt"


def written(rows, separator=",", quoting=csv.QUOTE_MINIMAL, ending="\r\n"):
    csv.writer(text := io.StringIO(), delimiter=separator, quoting=quoting).writerows(rows)
    return text.getvalue() if ending == "\r\n" else text.getvalue().replace("\r\n", ending)


def read(path, content=None):
    """Each row's line and values, and the notes."""
    if content is not None:
        path.write_bytes(content.encode())
    rows = Rows(find_columns(path, Wanted(("text",), "label")), ["text", "label"])
    return [(line, values and tuple(values)) for line, values in rows], rows.notes()


def values(found):
    return [each for _, each in found]


def reviews(count, seed, awkward_share):
    chance = random.Random(seed)
    awkward = ["good, cheap", 'a "fine" film', "one\ntwo", "a;b|c\td", '"Quoted" first']
    texts = (
        f"{chance.choice(awkward)} {n}" if chance.random() < awkward_share else f"plain {n}"
        for n in range(count)
    )
    return [(text, chance.choice("012")) for text in texts]


@settings(max_examples=300)
@given(ROWS, SEPARATORS, QUOTING, st.sampled_from(["", "\ufeff"]), st.booleans())
def test_what_csv_writes_reads_back(path, rows, separator, quoting, start, is_label_first):
    table = [row[::-1] if is_label_first else row for row in [("text", "label"), *rows]]
    found, notes = read(path, start + written(table, separator, quoting))
    assert values(found) == rows
    assert all("look like rows" in note for note in notes)


@given(
    ROWS, st.sampled_from(["csv", "tsv", "gzip", "records", "columns", "index", "split", "table"])
)
def test_what_pandas_writes_reads_back(path, rows, form):
    frame = pd.DataFrame(rows, columns=["text", "label"])
    if form in ("csv", "tsv", "gzip"):
        compression = "gzip" if form == "gzip" else None
        frame.to_csv(path, sep="\t" if form == "tsv" else ",", compression=compression)
    else:
        frame.to_json(path, orient=form)
    assert values(read(path)[0]) == rows


@given(ROWS, st.booleans())
def test_json_lines_and_parquet_read_back(path, rows, is_parquet):
    if is_parquet:
        write_parquet(path, ["Text", "Label"], rows)
    else:
        path.write_text("".join(json.dumps({"label": y, "text": x}) + "\n" for x, y in rows))
    assert read(path) == (list(enumerate(rows, 1)), [])


@settings(max_examples=20)
@given(ROWS, SEPARATORS, QUOTING, st.integers(10_000, 11_000), st.sampled_from([0, 0.3]))
def test_an_awkward_cell_may_come_late(path, late, separator, quoting, count, awkward_share):
    rows = [*reviews(count, 0, awkward_share), *late, *reviews(50, 1, 0)]
    found, _ = read(path, written([("text", "label"), *rows], separator, quoting))
    assert values(found) == rows


@settings(max_examples=300)
@given(
    SEEDS,
    st.sampled_from([12, 40, 300]),
    st.sampled_from([0, 0.1, 0.9]),
    SEPARATORS,
    QUOTING,
    st.sampled_from(list(DAMAGE)),
)
def test_one_damaged_row_costs_that_row_alone(
    path, seed, count, awkward_share, separator, quoting, damage
):
    rows, at = reviews(count, seed, awkward_share), seed % (count + 1)
    before, after = (written(x, separator, quoting) for x in (rows[:at], rows[at:]))
    header = written([("text", "label")], separator, quoting)
    found, notes = read(path, f"{header}{before}{DAMAGE[damage](separator)}\r\n{after}")
    line, damaged = found.pop(at)
    assert values(found) == rows
    assert line == 2 + before.count("\n")
    assert damaged or f"(line {line})" in "".join(notes)


@pytest.mark.parametrize("separator", ",\t")
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_row_may_come_late(path, separator, damage):
    rows = reviews(60_000, 0, 0)  # So many that an open quote outruns the limit of a cell.
    before, after = (written(x, separator) for x in (rows[:10_500], rows[10_500:]))
    found, _ = read(path, f"text{separator}label\n{before}{DAMAGE[damage](separator)}\n{after}")
    assert found.pop(10_500)[0] == 10_502 and values(found) == rows


@settings(max_examples=300)
@given(st.lists(st.lists(st.sampled_from(['"', '"', ",", "\t", " ", "a", "1"]))), SEPARATORS)
def test_every_line_is_in_one_row_or_is_counted(path, pieces, separator):
    lines = [f"{''.join(each[:2])}<{n}>{''.join(each[2:])}" for n, each in enumerate(pieces, 2)]
    found, notes = read(path, "\n".join([f"text{separator}label", *lines]))
    starts = [line for line, _ in found]
    assert starts[:1] == [2][: len(lines)] and starts == sorted({*starts})
    for (line, cells), end in zip(found, [*starts[1:], len(lines) + 2], strict=False):
        assert cells is None or all("".join(cells).count(f"<{n}>") == 1 for n in range(line, end))
    counted = sum(int(x.split("skipped ")[1].split()[0]) for x in notes if "skipped " in x)
    assert counted == values(found).count(None)
