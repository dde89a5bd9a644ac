"""Tells a row from a piece of a text, by what the rows around it have in common."""

import re
from collections import deque
from collections.abc import Iterable, Sequence

_REMEMBERED = 200
_STALE_AFTER = 20  # Rows.
_NUMBER = re.compile(r"[+-]?\d[\d.,]*")


class Habits:
    """A column has a habit if it repeats a few values, as labels do, or holds only numbers."""

    def __init__(self, rows: Iterable[Sequence[str]]) -> None:
        self._rows = deque(rows, maxlen=_REMEMBERED)
        self._habits: dict[int, set[str] | None] = {}  # None for any number.
        self._age = _STALE_AFTER

    def add(self, *rows: Sequence[str]) -> None:
        self._rows.extend(rows)
        self._age += len(rows)

    def are_kept_by(self, cells: Sequence[str]) -> bool | None:
        """None where no cell can tell."""
        kept = [
            self._keeps(place, cells[place])
            for place in self._current()
            if place < len(cells) and cells[place].strip() and '"' not in cells[place]
        ]
        return all(kept) if kept else None

    def are_kept_by_most(self, rows: Iterable[Sequence[str]]) -> bool | None:
        verdicts = [self.are_kept_by(row) for row in rows]
        if all(verdict is None for verdict in verdicts):
            return None
        return verdicts.count(True) > verdicts.count(False)

    def are_shifted_in(self, cells: Sequence[str], by: int) -> bool:
        """Whether a value stands that many places late, as after a separator inside a text."""
        return any(
            not self._keeps(place, cells[place]) and self._keeps(place, cells[place + by])
            for place in self._current()
            if place + by < len(cells)
        )

    def _keeps(self, place: int, cell: str) -> bool:
        values = self._habits[place]
        return bool(_NUMBER.fullmatch(cell.strip())) if values is None else cell.strip() in values

    def _current(self) -> dict[int, set[str] | None]:
        if self._age >= min(_STALE_AFTER, len(self._rows) // 4):
            self._habits, self._age = self._find(), 0
        return self._habits

    def _find(self) -> dict[int, set[str] | None]:
        habits: dict[int, set[str] | None] = {}
        constant: dict[int, set[str] | None] = {}  # In a short file, even a text may be.
        for place, column in enumerate(zip(*self._rows, strict=False)):
            values = {cell.strip() for cell in column} - {""}
            are_numbers = bool(values) and all(map(_NUMBER.fullmatch, values))
            if are_numbers and (len(values) == 1 or 10 * len(values) > len(column)):
                habits[place] = None
            elif values and 2 * len(values) <= len(column):
                (habits if len(values) > 1 else constant)[place] = values
        return habits or constant
