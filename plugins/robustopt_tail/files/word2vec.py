"""The two word2vec formats. Gensim's reader skips a repeated id and names no line, hence ours."""

import re
from itertools import islice

import numpy as np
import pandas as pd

import robustopt_io
from robustopt_io import Vectors

_HEADER = r"\s*(\d{1,18})[ \t]+(\d{1,18})[ \t\r]*\n"
_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?|[-+]?(nan|inf)", re.IGNORECASE)


def has_header(text: str) -> bool:
    """Tell the line ``count width`` from the first row of a table with two columns."""
    found = re.match(_HEADER + r"\s*(.*)", text.removeprefix("```\n"))
    return found is not None and (found[2] == "1" or len(found[3].split()) != 2)


def is_bare(text: str) -> bool:
    """Are the first lines each an id and its numbers, as GloVe writes them, with no header?"""
    lines = (line[0] for line in re.finditer(".+", text))
    rows = list(islice((_cells(line) for line in lines if not _is_remark(line)), 5))
    if not rows or len(rows[0]) < 2 or any(len(row) != len(rows[0]) for row in rows[:2]):
        return False
    # pandas calls its columns 0, 1, 2, with or without a name above the ids.
    counted = [str(n) for n in range(len(rows[0]))]
    if len(rows[0]) > 2 and rows[0][1:] in (counted[:-1], counted[1:]) and _heads(rows):
        return False
    quoted = all(len(row[0]) > 2 and row[0][0] == row[0][-1] == '"' for row in rows)
    parted = all(row[0][-1] in ",;|" for row in rows)
    numbers = all(_NUMBER.fullmatch(cell) for row in rows for cell in row[1:])
    return numbers and not quoted and not parted and not (len(rows[0]) == 2 and has_header(text))


def _heads(rows: list[list[str]]) -> bool:
    return rows[0][0] in ("0", "id", "node") or any("." in cell for cell in rows[-1][1:])


def _cells(line: str) -> list[str]:
    """Only ASCII white space ends an id."""
    return [cell.decode() for cell in line.encode().split()]


def _is_remark(line: str) -> bool:
    """A line is empty, or a comment. Followed by numbers, ``#`` is an id."""
    start, *rest = line.split(None, 3)[:3] or ["#"]
    marked = not start.strip("#%") or (start.startswith("```") and not rest)
    return marked and not (rest and all(map(_NUMBER.fullmatch, rest)))


def from_text(text: str, path: robustopt_io.File, bare: bool = False) -> Vectors:
    """Parse text that `has_header`, or that `is_bare`."""
    lines = enumerate(text.split("\n"), 1)
    filled = ((number, line.encode().split()) for number, line in lines if not _is_remark(line))
    count, width = (None, None) if bare else map(int, next(filled)[1])
    rows = []
    for number, (name, *cells) in filled:
        place, width = f"line {number}", len(cells) if width is None else width
        if len(cells) != width:
            raise ValueError(
                f"{path}, {place}: {name.decode()[:40]!r} has {len(cells)} value(s), where the "
                f"first line promises {width}."
            )
        try:
            rows.append((place, name.decode(), np.array(cells, np.float64)))
        except ValueError as error:
            raise ValueError(f"{path}, {place}: {error}.") from None
    return _checked(rows, count, path)


def from_binary(content: bytes, path: robustopt_io.File) -> Vectors:
    """Parse the binary format, with or without a line break after each vector."""
    header = re.match(_HEADER.encode(), content)
    if header is None or int(header[2]) > len(content):
        raise ValueError(f"{path} does not start with the count and the width of its vectors.")
    rows: list[tuple[str, str, np.ndarray]] = []
    start, size = header.end(), 4 * int(header[2])
    if re.compile(rb"\S+( [-+.\deE]+){%d} ?\r?\n" % int(header[2])).match(content, start):
        raise ValueError(f"{path} is text, not word2vec binary. Give it the suffix .txt.")
    while content[start : start + 2] not in (b"", b"\n"):
        place, space = f"vector {len(rows) + 1}", content.find(b" ", start)
        try:
            name = content[start:space].removeprefix(b"\n").decode()
            if space < 0 or len(name.encode().split()) != 1 or "\n" in name:
                raise ValueError
            rows.append((place, name, np.frombuffer(content, "<f4", size // 4, space + 1)))
        except UnicodeDecodeError:
            raise ValueError(f"{path}, {place}: the id is not UTF-8, or is cut short.") from None
        except ValueError:
            raise ValueError(f"{path}, {place}: the file is truncated or damaged.") from None
        start = space + 1 + size
    return _checked(rows, int(header[1]), path)


def _checked(
    rows: list[tuple[str, str, np.ndarray]], count: int | None, path: robustopt_io.File
) -> Vectors:
    seen: dict[str, str] = {}
    for name, (place, _, values) in zip(
        robustopt_io.spelled_index([row[1] for row in rows]), rows, strict=True
    ):
        if seen.setdefault(name, place) != place:
            raise ValueError(f"{path}, {place}: {name!r} is also in {seen[name]}.")
        if not np.isfinite(values).all():
            raise ValueError(f"{path}, {place}: a value of {name!r} is NaN or infinite.")
    if count not in (None, len(rows)) or not rows:
        raise ValueError(f"{path} has {len(rows)} vector(s), and its first line promises {count}.")
    return Vectors(pd.Index(list(seen), dtype=str), np.stack([values for *_, values in rows]))


def encode(ids: pd.Index, matrix: np.ndarray, binary: bool) -> bytes:
    """Return a file's content. Text has as many digits as give each value back exactly."""
    if binary:
        rows = (row.astype("<f4").tobytes() for row in matrix)
    else:
        rows = (" ".join(map(str, row)).encode() for row in matrix)
    lines = (b"%b %b\n" % (name.encode(), row) for name, row in zip(ids, rows, strict=True))
    return b"".join([b"%d %d\n" % matrix.shape, *lines])
