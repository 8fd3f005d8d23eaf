"""`harness parse`, and what the commands that read results share."""

import argparse
import sys
from pathlib import Path
from typing import NoReturn

from harness.core.errors import UserError, require, require_choice
from harness.results.display import headline_columns, remarks, with_labels
from harness.results.files import to_csv, to_parquet
from harness.results.selection import select
from harness.results.sources import DEFAULT_FOLDER, read
from harness.results.table import Table
from harness.results.text import one_line, to_latex, to_markdown, to_text

_WHOLE = {"csv": to_csv, "parquet": to_parquet}
_TO_READ = {"md": to_markdown, "tex": to_latex, "txt": to_text}
_MOST_REMARKS = 20


class ResultsParser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str) -> None:
        super().__init__(prog=f"harness {command}", description=description)
        sources = f"results folders, or tables that parse wrote; {DEFAULT_FOLDER} by default"
        self.add_argument("sources", nargs="*", metavar="DIR", help=sources)
        self.add_argument("--baseline", metavar="DIR", help="pair with the baselines of this folder")
        only = "only the rows with one of these values, and their baselines"
        self.add_argument("--where", action="append", default=[], metavar="COLUMN=A,B", help=only)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see {self.prog} --help)")


def parse(argv: list[str]) -> None:
    parser = ResultsParser("parse", "Writes results as a table: a row for each point, paired with its baseline.")
    parser.add_argument("-o", "--output", metavar="FILE", type=Path, help="standard output by default")
    parser.add_argument(
        "--format", type=str.lower, help="csv, parquet, md, tex or txt; by default FILE's ending or csv"
    )
    parser.add_argument("--samples", action="store_true", help="a row for each sample")
    parser.add_argument("--by", metavar="FIELD", help="a row for each point and value of FIELD, such as category")
    parser.add_argument(
        "--columns",
        type=listed,
        default=[],
        metavar="A,B",
        help="only these; md, tex and txt have the main ones by default",
    )
    arguments = parser.parse_intermixed_args(argv)
    kind = arguments.format or (arguments.output and arguments.output.suffix[1:].lower()) or "csv"
    require_choice("table format", kind, [*_WHOLE, *_TO_READ])
    require(arguments.output or kind != "parquet", "parquet needs a file: give -o FILE")
    table = select(read(arguments.sources, arguments.samples, arguments.by, arguments.baseline), arguments.where)
    content = _render(table, kind, arguments.columns)
    if arguments.output:
        save(arguments.output, content)
        print(f"wrote {arguments.output}: {len(table)} rows", file=sys.stderr)
    else:
        sys.stdout.buffer.write(content)
        sys.stdout.flush()
    print_remarks(table)


def listed(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]


def save(path: Path, content: bytes) -> None:
    try:
        path.expanduser().parent.mkdir(parents=True, exist_ok=True)
        path.expanduser().write_bytes(content)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from error


def print_remarks(table: Table) -> None:
    # A broken promise of equal tokens comes first, so that it is never among the lines left out.
    lines = [] if table.per_sample else sorted(remarks(table), key=lambda line: "NOT LOSSLESS" not in line)
    for line in lines[:_MOST_REMARKS]:
        print(one_line(line), file=sys.stderr)
    if len(lines) > _MOST_REMARKS:
        print(f"and {len(lines) - _MOST_REMARKS} more, in the columns error and warnings", file=sys.stderr)


def _render(table: Table, kind: str, names: list[str]) -> bytes:
    table = with_labels(table) if kind in _TO_READ else table
    for name in names:
        require_choice("column", name, table.columns)
    if kind in _TO_READ:
        return _TO_READ[kind](table, names or headline_columns(table)).encode(errors="replace")
    return _WHOLE[kind](Table({name: table.columns[name] for name in names}) if names else table)
