"""CoNLL's columns: a word on each line, and a blank line after each sentence."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice

from minbert_fast.data.sources.table import Block, Record, in_blocks, numbered
from minbert_fast.data.text import MAX_CHARACTERS, TextFile, too_long

_OPENING_LINES = 1000
_NEARLY_ALL = 0.9
_SUFFIXES = {".conll", ".conllu", ".iob", ".iob2", ".bio"}
_NEW_DOCUMENT = "-DOCSTART-"
_UNIVERSAL_WIDTH = (
    10  # CoNLL-U, whose columns start with a number, the word, its lemma and its tag.
)
_NO_WORD = re.compile(r"\d+[-.]\d+")  # There, a line that joins words or stands for a missing one.


class Conll:
    """A row is a sentence, and a cell is the list of its lines' fields in that column."""

    form = "CoNLL columns"
    header_line = 0
    notes: Sequence[str] = ()

    def __init__(self, file: TextFile) -> None:
        self._file = file
        opening = list(islice(file.lines(), _OPENING_LINES))
        self._has_tabs = 2 * sum("\t" in x for x in opening) > sum(not x.isspace() for x in opening)
        self._opening = [[x for _, x in sentence] for sentence in self._sentences(opening)]
        rows = [fields for sentence in self._opening for fields in sentence]
        widths = Counter(map(len, rows))
        self._width = width = max(widths, key=widths.__getitem__, default=0)
        is_numbered = width > 2 and all(fields[0][:1].isdecimal() for fields in rows)
        self._is_universal = is_numbered and width == _UNIVERSAL_WIDTH
        self._word, tag = int(is_numbered), 3 if self._is_universal else width - 1
        # Columns go by number, and the usual two have a name as well.
        self.names = [*numbered(width), "words", *["tags"] * (width > 1)]
        self._places = [*range(width), self._word, tag]

    @property
    def is_recognised(self) -> bool:
        if _SUFFIXES.intersection(self._file.path.suffixes):
            return self._width > 0
        rows = [fields for sentence in self._opening for fields in sentence]
        fitting = sum(len(x) == self._width and " " not in x[self._word] for x in rows)
        # Plain sentences with blank lines between them could pass for one word and its columns.
        has_sentences = 1 < len(self._opening) < len(rows)
        return has_sentences and fitting >= _NEARLY_ALL * len(rows)

    def blocks(self, places: Sequence[int]) -> Iterator[Block]:
        places = [self._places[place] for place in places]
        return in_blocks(self._record(x, places) for x in self._sentences(self._file.lines()))

    def _record(self, sentence: list[tuple[int, list[str]]], places: Sequence[int]) -> Record:
        rows = [x for _, x in sentence if not (self._is_universal and _NO_WORD.fullmatch(x[0]))]
        return Record(sentence[0][0], [["".join(x[at : at + 1]) for x in rows] for at in places])

    def _sentences(self, lines: Iterable[str]) -> Iterator[list[tuple[int, list[str]]]]:
        def is_a_break(item: tuple[int, str]) -> bool:
            return not item[1].strip() or item[1].startswith(_NEW_DOCUMENT)

        for is_break, group in groupby(enumerate(lines, 1), is_a_break):
            kept = ((number, line) for number, line in group if not self._is_a_comment(line))
            sentence = [(n, self._fields(line)) for n, line in islice(kept, MAX_CHARACTERS)]
            if len(sentence) == MAX_CHARACTERS and not is_break:
                raise too_long(f"{self._file.path}, line {sentence[0][0]}")
            if sentence and not is_break:
                yield sentence

    def _is_a_comment(self, line: str) -> bool:
        """Without tabs, a line such as `# SYM O` has the word #."""
        if self._has_tabs:
            return line.startswith("#") and "\t" not in line and len(line.strip()) > 1
        return line.startswith("# ") and " = " in line

    def _fields(self, line: str) -> list[str]:
        line = line.rstrip("\r\n \t").lstrip("\ufeff")
        return line.split("\t") if self._has_tabs else re.split("[ \t]+", line.lstrip(" "))
