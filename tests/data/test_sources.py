"""Files as people publish and save them."""

import gzip
import io
import json

import openpyxl
import pytest

HEADER = "text,label\n"


def rows(count, form="review {n},{label}\n", labels="01"):
    return [form.format(n=n, label=labels[n % len(labels)]) for n in range(count)]


def with_line(lines, number, line, header=HEADER):
    return "".join([header, *lines[: number - 2], line, *lines[number - 2 :]])


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, cells in sheets.items():
        sheet = book.create_sheet(title)
        for row in cells:
            sheet.append(row)
    book.save(content := io.BytesIO())
    return content.getvalue()


def test_a_first_doubled_quote_may_come_late(inspect):
    lines = rows(4999, '"good, cheap {n}",{label}\n')
    found = inspect(with_line(lines, 3002, '"a ""fine"", long film",1\n'))
    assert (found["examples"], found["notes"]) == (5000, "")


def test_a_row_that_is_cut_off_is_named(inspect):
    found = inspect(with_line(rows(5000), 3002, '"cut off\n'))
    assert (found["examples"], found["skipped"]) == (5000, 1) and "(line 3002)" in found["notes"]


@pytest.mark.parametrize("form", ['"good, cheap {n}",{label}\n', '"review {n}","{label}"\n'])
def test_one_bad_quote_spoils_no_other_row(inspect, form):
    found = inspect(with_line(rows(1000, form, ["no", "yes"]), 500, '"a 5" screen","no"\n'))
    assert found["classes"] == {"no": 500, "yes": 500} and "(line 500)" in found["notes"]


def test_a_cell_that_holds_what_look_like_rows_is_named(inspect):
    lines = rows(40)
    lines[3], lines[19] = '"Best film ever,1\n', 'a gap of 5",1\n'
    assert (
        "look like rows; if they are, remove its quote (line 5)"
        in (inspect(HEADER + "".join(lines))["notes"])
    )


def test_a_quoted_cell_may_hold_a_line_break_and_a_tab(inspect):
    found = inspect('label\ttext\nyes\tfine\nno\t"line one\nitem\tprice"\nyes\tgood\n')
    assert found["classes"] == {"no": 1, "yes": 2}


@pytest.mark.parametrize("again", [HEADER, f"\ufeff{HEADER}", '"Text","Label"\r\n'])
def test_a_repeated_header_is_no_example(inspect, again):
    found = inspect(with_line(rows(40, labels=["bad", "good"]), 22, again))
    assert found["classes"] == {"bad": 20, "good": 20}
    assert "with the header again (line 22)" in found["notes"]


def test_apostrophes_for_quotes_cost_only_the_rows_that_need_them(inspect):
    lines = rows(30, 'a "fine" film {n};{label}\n')
    found = inspect(with_line(lines, 9, "'good; cheap';1\n", "text;label\n"))
    assert found["examples"] == 30 and "(line 9)" in found["notes"]


def test_quotes_may_be_escaped_with_a_backslash(inspect):
    found = inspect(with_line(rows(9), 4, '"a \\"fine\\", long film",1\n'))
    assert (found["examples"], found["words"]["max"], found["notes"]) == (10, 4, "")


def test_without_a_header_tab_separated_rows_may_differ_in_length(inspect):
    lines = [
        f"news\tA\t2012\t{n}\t{n % 50 / 10}\ta man {n}\ta dog" + ("\n" if n % 5 else "\tx\ty\n")
        for n in range(100)
    ]
    found = inspect("".join(lines), "--no-header", "--text=6", "--text=7", "--label=5")
    assert (found["examples"], found["kind"]) == (100, "score")


@pytest.mark.parametrize("flags", [[], ["--text=1", "--label=2"]])
@pytest.mark.parametrize("separator", ",;\t")
def test_the_advice_on_a_file_with_no_header_works(inspect, separator, flags):
    content = "".join(rows(40, f"review {{n}}{separator}{{label}}\n", "12"))
    assert (
        "--no-header and choose by number, as in --text 1 --label 2"
        in (inspect(content, *flags)["error"])
    )
    found = inspect(content, "--no-header", "--text=1", "--label=2")
    assert (found["classes"], found["notes"]) == ({"1": 20, "2": 20}, "")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le", "utf-32"])
def test_the_advice_on_another_encoding_works(inspect, encoding):
    content = (HEADER + "".join(rows(4, labels=["café", "thé"]))).encode(encoding)
    assert "--encoding" in inspect(content)["error"]
    assert inspect(content, f"--encoding={encoding}")["classes"] == {"café": 2, "thé": 2}


@pytest.mark.parametrize("name", ["klingon", "rot13", "base64"])
def test_an_unknown_encoding_is_named(inspect, name):
    assert f"{name} is no text encoding" in inspect(HEADER, f"--encoding={name}")["error"]


OBJECTS = [{"text": f"review {n}", "label": n % 2} for n in range(40)]


@pytest.mark.parametrize(
    "content",
    [
        workbook(Sheet=[["text", "label"], *(list(row.values()) for row in OBJECTS)]),
        gzip.compress((HEADER + "".join(rows(40))).encode()),
        gzip.compress("\n".join(map(json.dumps, OBJECTS)).encode()),
        json.dumps(OBJECTS),
        json.dumps(OBJECTS, indent=1),
        "[\n" + ",\n".join(map(json.dumps, OBJECTS)) + "\n]",
        json.dumps({"version": 1, "data": OBJECTS}),
        json.dumps({key: [row[key] for row in OBJECTS] for key in OBJECTS[0]}),
        json.dumps({key: dict(enumerate(row[key] for row in OBJECTS)) for key in OBJECTS[0]}),
    ],
    ids=[
        *("workbook", "gzip", "gzipped lines", "array", "indented", "an object a line"),
        *("wrapped", "by column", "pandas"),
    ],
)
def test_every_format_gives_the_same_examples(inspect, content):
    found = inspect(content)
    assert (found["classes"], found["notes"]) == ({"0": 20, "1": 20}, "")


def test_json_by_column_needs_no_label(inspect):
    assert inspect('{"text": ["good", "bad", "fair"]}')["examples"] == 3


def test_a_workbook_names_what_is_not_read(inspect):
    table = [["Reviews"], [], ["text", "label"], ["good", 1.0], ["bad", "#N/A"], [2024, 0]]
    found = inspect(workbook(About=[["Made in May"]], Train=table, Test=table))
    assert (found["format"], found["classes"]) == ("workbook, sheet Train", {"0": 1, "1": 1})
    for note in ("and not Test", "above the header (line 1)", "for no label (line 5)"):
        assert note in found["notes"]


def test_a_cell_of_megabytes_over_many_lines_names_the_limit(inspect):
    cell = '"' + "a line, with some words\n" * 130_000 + '",1\n'
    assert "line 4: more than 500,000 characters" in inspect(with_line(rows(9), 4, cell))["error"]


def test_half_a_character_is_replaced_and_named(inspect, tiny_bert):
    found = inspect('{"text": "good"}\n{"text": "cut \\ud83d"}\n', f"--model={tiny_bert}")
    assert (
        found["examples"] == 2
        and "half a character, which was replaced (line 2)" in (found["notes"])
    )
