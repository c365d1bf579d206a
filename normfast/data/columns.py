"""Finding the wanted columns among a table's."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

# Each wanted column, as the names that it may go by, the preferred one first.
Columns = Sequence[Sequence[str]]

# As the last of them, this stands for a dict of all the others.
OTHERS: Sequence[str] = ()


@dataclass(frozen=True)
class Row:
    """Unpacks as `where, values`."""

    where: str  # the file and line, for messages
    values: tuple[Any, ...]  # one for each wanted column
    column: str = ""  # the first wanted column's name in the table, if it has a header
    record: Mapping[str, Any] = field(default_factory=dict)  # every column, as the table has it

    def __iter__(self) -> Iterator[Any]:
        return iter((self.where, self.values))


def locate(names: Sequence[str], columns: Columns) -> list[list[int]]:
    """Return each column's places in `names`, under the most preferred name that is there."""
    folded = [name.strip().casefold() for name in names]
    places = []
    for aliases in filter(None, columns):
        present = next((a.casefold() for a in aliases if a.casefold() in folded), None)
        places.append([i for i, name in enumerate(folded) if name == present])
    return places


def select(where: str, names: Sequence[str], columns: Columns) -> list[int]:
    places = locate(names, columns)
    for aliases, found in zip(filter(None, columns), places, strict=True):
        if not found:
            wanted = " or ".join(map(repr, aliases))
            raise ValueError(f"{where}: no column named {wanted} among {list(names)}")
        if len(found) > 1:
            raise ValueError(f"{where}: {len(found)} columns are named {names[found[0]]!r}")
    return [found[0] for found in places]


def is_header_again(cells: Sequence[str], names: Sequence[str]) -> bool:
    """Whether a row repeats the header in any order and letter case, as joined files do."""
    cells, names = (sorted(x.strip().casefold() for x in row) for row in (cells, names))
    return cells == names


def pick(
    where: str,
    fields: Sequence[tuple[str, Any]],
    places: Sequence[int],
    columns: Columns,
    record: Mapping[str, Any],
) -> Row:
    """Return the row of `columns`, which `select` found at these places among its fields."""
    values = [fields[i][1] for i in places]
    if columns[-1] == OTHERS:
        values.append({name.strip(): x for i, (name, x) in enumerate(fields) if i not in places})
    return Row(where, tuple(values), fields[places[0]][0].strip(), record)


def pick_cells(
    where: str, fields: Sequence[tuple[str, str]], places: Sequence[int], columns: Columns
) -> Row:
    """Call `pick`, after stripping the space around each cell that has only one line."""
    cells = [
        (name, cell.strip() if i in places and "\n" not in cell else cell)
        for i, (name, cell) in enumerate(fields)
    ]
    # A file without a header has no names, so its cells take the wanted ones.
    names = {place: aliases[0] for place, aliases in zip(places, columns, strict=False)}
    record = {name.strip() or names.get(i, ""): cell for i, (name, cell) in enumerate(cells)}
    return pick(where, cells, places, columns, record)
