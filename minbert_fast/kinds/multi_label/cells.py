"""How a file spells a row's labels: as a list, as names with a mark between them, or as flags."""

from collections.abc import Collection
from dataclasses import dataclass

from minbert_fast.data.spellings import class_key, flat_list, is_missing, nested
from minbert_fast.kinds.structured import BadRow

MARKS = (",", ";", "|")
_FLAGS = {0: False, "false": False, "no": False, 1: True, "true": True, "yes": True}


@dataclass(frozen=True)
class Spelling:
    mark: str = ","
    flagged: tuple[str, ...] = ()  # The label of each column, or of each place in a list of flags.

    def names(self, cells: list[str]) -> list[str]:
        items = cells if len(cells) > 1 else self._items(cells[0])
        flags = [_FLAGS.get(class_key(item)) for item in items]
        if self.flagged and len(items) == len(self.flagged) and None not in flags:
            return [name for name, flag in zip(self.flagged, flags, strict=True) if flag]
        if len(cells) > 1:
            raise BadRow("with a label that is neither 0 nor 1")
        return items

    def _items(self, cell: str) -> list[str]:
        if (items := flat_list(cell)) is None:
            if nested(cell) is not None:
                raise BadRow("with something other than names in the list of labels")
            if cell and is_missing(cell):
                raise BadRow("with a mark for a missing value")
            # A name has no mark in it, so another file may use any of them.
            mark = next((each for each in (self.mark, *MARKS) if each in cell), self.mark)
            items = cell.split(mark)
        return [name for item in items if (name := item.strip())]


def mark_in(cells: Collection[str]) -> str:
    """Where there is no other, only spaces could give a row several labels."""
    plain = [cell for cell in cells if nested(cell) is None]
    counts = {mark: sum(mark in cell for cell in plain) for mark in MARKS}
    if any(counts.values()) or len(plain) < len(cells) - ("" in cells):
        return max(counts, key=counts.__getitem__)
    return " " if any(" " in cell for cell in plain) else ","


def flags_in_each(cells: Collection[str], mark: str) -> int:
    """If all cells have as many of them, as in [0, 1, 0], and cannot be the labels 0 and 1."""
    lists = [flat_list(cell) or cell.split(mark) for cell in cells if not is_missing(cell)]
    flags = [[_FLAGS.get(class_key(item)) for item in items] for items in lists]
    if len({*map(len, flags)}) != 1 or any(None in each for each in flags):
        return 0
    return len(flags[0]) if len(flags[0]) > 1 else 0
