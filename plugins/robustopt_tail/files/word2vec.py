"""The two word2vec formats. Gensim's reader skips a repeated id and names no line, hence ours."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from robustopt_graph import Vectors

_HEADER = r"\s*(\d+)[ \t]+(\d+)[ \t\r]*\n"


def has_header(text: str) -> bool:
    """Tell the line ``count width`` from the first row of a table with two columns."""
    found = re.match(_HEADER + r"\s*(.*)", text)
    return found is not None and (found[2] == "1" or len(found[3].split()) != 2)


def from_text(text: str, path: Path) -> Vectors:
    """Parse text that `has_header`."""
    lines = ((number, line.encode().split()) for number, line in enumerate(text.split("\n"), 1))
    filled = (line for line in lines if line[1])
    count, width = map(int, next(filled)[1])
    rows = []
    for number, (name, *cells) in filled:
        place = f"line {number}"
        if len(cells) != width:
            raise ValueError(
                f"{path}, {place}: {name.decode()!r} has {len(cells)} value(s), where the first "
                f"line promises {width}."
            )
        try:
            rows.append((place, name.decode(), np.array(cells, np.float64)))
        except ValueError as error:
            raise ValueError(f"{path}, {place}: {error}.") from None
    return _checked(rows, count, path)


def from_binary(content: bytes, path: Path) -> Vectors:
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
        except ValueError:
            raise ValueError(f"{path}, {place}: the file is truncated or damaged.") from None
        start = space + 1 + size
    return _checked(rows, int(header[1]), path)


def _checked(rows: list[tuple[str, str, np.ndarray]], count: int, path: Path) -> Vectors:
    seen: dict[str, str] = {}
    for place, name, values in rows:
        if seen.setdefault(name, place) != place:
            raise ValueError(f"{path}, {place}: {name!r} is also in {seen[name]}.")
        if not np.isfinite(values).all():
            raise ValueError(f"{path}, {place}: a value of {name!r} is NaN or infinite.")
    if len(rows) != count or not rows:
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
