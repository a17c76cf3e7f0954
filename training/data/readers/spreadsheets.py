"""Reads CSV files, TSV files and workbooks. Every cell stays text, since `NA` and `007` are valid answers."""

import csv
import io
from pathlib import Path

lazy import python_calamine

from mapvl.training.data.readers.cells import format_cell
from mapvl.training.data.readers.dataset_directory import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from mapvl.training.data.readers.table import LocatedRecord, NotATableError, normalize_column_name
from mapvl.training.utils.errors import UsageError, format_list

DELIMITERS = ",\t;|"
MAX_LINES_ABOVE_HEADER = 50
MAX_CELL_LENGTH = 2**24

# The line or row number, and the cells.
NumberedRow = tuple[int, list[str]]


def read_delimited(path: Path, text: str, known_columns: set[str]) -> list[LocatedRecord]:
    """Parses `text`, the content of `path`. The header and the delimiter are identified by `known_columns`."""
    csv.field_size_limit(MAX_CELL_LENGTH)
    if not text.strip():
        return []
    lines = list(io.StringIO(text))
    header_index, delimiter = find_header(lines, known_columns)
    if known_columns.isdisjoint(parse_header_names(lines[header_index], delimiter)):
        header = format_list(cell[:40].strip() for cell in lines[header_index].split(delimiter))
        raise NotATableError(
            f"{path} has no known column; its header is {header}. "
            "Add a header such as `image,caption`, or pass --image_column and --text_column"
        )
    try:
        rows = parse_delimited_rows(path, lines, header_index, delimiter, has_quoting=True)
    except UsageError:
        if delimiter != "\t":
            raise
        # In most TSV files a quote is an ordinary character.
        rows = parse_delimited_rows(path, lines, header_index, delimiter, has_quoting=False)
    return build_records(str(path), "line", rows, known_columns, f"put quotes around text that contains {delimiter!r}")


def read_worksheets(path: Path, known_columns: set[str]) -> dict[str, list[LocatedRecord]]:
    """Returns the records of each sheet. A hidden sheet, or one without a known column, has none."""
    sheets: dict[str, list[LocatedRecord]] = {}
    try:
        with python_calamine.CalamineWorkbook.from_path(path) as workbook:
            for sheet in workbook.sheets_metadata:
                is_visible = sheet.visible == python_calamine.SheetVisibleEnum.Visible
                worksheet = workbook.get_sheet_by_name(sheet.name, load_merged_cells=False)
                values = worksheet.to_python(skip_empty_area=False) if is_visible else []
                rows = [(number, list(map(format_cell, row))) for number, row in enumerate(values, start=1)]
                rows = [(number, cells) for number, cells in rows if any(cells)]
                header_scores = [
                    min(len(known_columns.intersection(map(normalize_column_name, cells))), 2)
                    for _, cells in rows[: MAX_LINES_ABOVE_HEADER + 1]
                ]
                rows = rows[header_scores.index(max(header_scores)) :] if any(header_scores) else []
                sheets[sheet.name] = build_records(f"{path}[{sheet.name}]", "row", rows, known_columns, "")
    except python_calamine.CalamineError as error:
        raise UsageError(f"cannot read {path} as a workbook: {error}") from None
    return sheets


def build_records(
    origin: str, unit: str, rows: list[NumberedRow], known_columns: set[str], excess_cell_hint: str
) -> list[LocatedRecord]:
    """Converts `rows`, of which the first is the header, to records. `unit` is `line` or `row`."""
    if not rows:
        return []
    header = [normalize_column_name(cell) for cell in rows[0][1]]
    if repeated := {name for name in header if header.count(name) > 1} & known_columns:
        raise UsageError(f"{origin}: the header has column {min(repeated)!r} twice")
    records = []
    for number, cells in rows[1:]:
        if [normalize_column_name(cell) for cell in cells] == header:  # Concatenated files repeat their header.
            continue
        if any(cells[len(header) :]):
            raise UsageError(
                f"{origin}, {unit} {number}: {len(cells)} cells under a header of {len(header)}; {excess_cell_hint}"
            )
        cells += [""] * (len(header) - len(cells))
        records.append((f"{unit} {number}", {name: cell for name, cell in zip(header, cells, strict=False) if name}))
    return records


def parse_header_names(line: str, delimiter: str) -> set[str]:
    return {normalize_column_name(cell.strip().strip('"')) for cell in line.split(delimiter)} - {""}


def find_header(lines: list[str], known_columns: set[str]) -> tuple[int, str]:
    """Returns the index and the delimiter of the first line with the most `known_columns`, counting up to two."""

    def score_candidate(candidate: tuple[int, str]) -> tuple[int, int, int]:
        index, delimiter = candidate
        names = parse_header_names(lines[index], delimiter)
        return min(len(names & known_columns), 2) if len(names) > 1 else -1, -index, len(names)

    indices = range(min(len(lines), MAX_LINES_ABOVE_HEADER + 1))
    return max(((index, delimiter) for index in indices for delimiter in DELIMITERS), key=score_candidate)


def parse_delimited_rows(
    path: Path, lines: list[str], header_index: int, delimiter: str, has_quoting: bool
) -> list[NumberedRow]:
    """Returns the non-blank rows from `header_index` on, each with the number of its first line."""
    reader = csv.reader(
        lines[header_index:],
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if has_quoting else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    rows, line_number = [], header_index + 1
    try:
        for row in reader:
            if any(contains_rows(cell, delimiter) for cell in row if "\n" in cell):
                raise csv.Error("a quoted cell extends over the rows that follow")
            if any(cells := [cell.strip() for cell in row]):
                rows.append((line_number, cells))
            line_number = header_index + reader.line_num + 1
    except csv.Error as error:
        raise UsageError(f"{path}, line {line_number}: {error}; check the quotes of that row") from None
    return rows


def contains_rows(cell: str, delimiter: str) -> bool:
    """Whether a multi-line `cell` consists of table rows, because two unrelated quotes enclose them."""
    if delimiter not in cell:
        return False
    fields = (field.strip().lower() for line in cell.split("\n") for field in line.split(delimiter))
    return delimiter == "\t" or any(field.endswith(IMAGE_SUFFIXES + VIDEO_SUFFIXES) for field in fields)
