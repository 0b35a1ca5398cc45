"""Splits text into rows and cells, and refuses text that is no table."""

import io
import re
from itertools import islice
from statistics import mode

import pandas as pd

from robustopt_io.content import File, read_text, suffix
from robustopt_io.layout import stated

SAMPLE = 200
"""The rows from which a table's layout is judged."""

_QUOTED = r'"(?<![^\s,;|]")[^"]*(?:""[^"]*)*"'
_COMMENT = r"^[ \t]*(?:[#%]+(?:[ \t].*)?|```[\w-]*[ \t]*|\|[ :]*---[-:| ]*)$"
"""Comments, and the fences and rules of Markdown."""
_OTHER_FORMATS = {
    "XML, such as GraphML or GEXF": r"<(\?xml|graphml|gexf|!doctype|html)",
    "GML": r"(creator .*\s)?(version .*\s)?graph\s+\[",
    "Pajek": r"\*(network|vertices)\s",
    "DOT": r"(strict )?(di)?graph\b[^\n,]*\{",
    "Matrix Market": "%%matrixmarket",
    "graph6 or sparse6": ">>(graph|sparse)6<<",
    "LEDA": r"leda\.graph",
    "GDF": "nodedef>",
    "ARFF": "@relation",
    "JSON": r'\{\s*"|\[\s*[\[{"]',
    "network text": "[╙╟]──",
}


def read_lines(path: File) -> str:
    """Return a file's text with its comment lines emptied."""
    text = read_text(path)
    top = text.lstrip()[:500]
    for form, start in _OTHER_FORMATS.items():
        if re.match(start, top, re.IGNORECASE):
            raise ValueError(f"{path} is {form}, which is not read here. Save it as a CSV table.")
    if suffix(path) == ".lgl":
        raise ValueError(f"{path} is LGL, which is not read here. Save it as NCOL or a CSV table.")
    if top.startswith('"') and "NA" in text and _quotes_all_text(text):
        text = re.sub(rf"({_QUOTED})|(?<![^\s,;])NA(?![^\s,;])", lambda m: m[1] or '""', text)
    if not any(mark in text for mark in ("#", "%", "```", "---")):
        return text
    bare = re.sub(f"({_QUOTED})|{_COMMENT}", r"\1", text, flags=re.MULTILINE)
    _refuse_rows_like_comments(text, bare, path)
    return bare


def _quotes_all_text(text: str) -> bool:
    """R does, and so a bare ``NA`` is its missing value."""
    words = re.findall(r"[^\W\d]+", re.sub(_QUOTED, "", text[: text.rfind("\n", 0, 10**5)]))
    return set(words) <= {"NA", "NaN", "Inf", "TRUE", "FALSE", "e"}


def _refuse_rows_like_comments(text: str, bare: str, path: File) -> None:
    """Refuse a comment that stands among the rows and has as many cells as they have."""
    rows = [row for row in bare.split("\n", 10 * SAMPLE)[:-1] if row.strip()][:SAMPLE]
    if not rows or (mark := stated(path).separator or _separator(rows, path)) == " ":
        return
    marks, begun = mode(re.sub(_QUOTED, "", row).count(mark) for row in rows), False
    for line, (row, left) in enumerate(zip(text.split("\n"), bare.split("\n"), strict=True), 1):
        if begun and not left and row.startswith(("#", "%")) and row.count(mark) == marks > 0:
            raise ValueError(
                f"{path}, line {line}: {row[:40]!r} may be a row or a comment. Put its first cell "
                "in quotes, or delete it."
            )
        begun = begun or left.count(mark) == marks


def split(text: str, path: File) -> pd.DataFrame:
    """Return the cells, indexed by line. An empty cell is ``""``."""
    layout = stated(path)
    skipped = 0 if isinstance(layout.header, bool | None) else layout.header - 1
    text = text.split("\n", skipped)[-1]
    # A quoted cell may hold any mark, and several lines.
    lines = re.finditer(rf'(?:{_QUOTED}|[^"\n]+|")+', text)
    masked = ((line.start(), re.sub(_QUOTED, "x", line[0]).strip(" ")) for line in lines)
    rows = dict(islice((row for row in masked if row[1].strip()), SAMPLE))
    mark = layout.separator or _separator(list(rows.values()), path)
    widths = {start: len(row.split(mark.strip(" ") or None)) for start, row in rows.items()}
    # One spare column lets a row that is too long reach our own check, which names its line.
    width = max(widths.values(), default=0) + 1
    if width * text.count("\n") > 20 * len(text) + 10**5 or (
        width > 1000 + 10 * sorted([0, *widths.values()])[-2:][0] and len(widths) > 1
    ):
        line = skipped + text.count("\n", 0, max(widths, key=widths.__getitem__)) + 1
        raise ValueError(
            f"{path}, line {line}: it has {width - 1} cells, far more than the other lines. "
            "Mend it, or give --separator."
        )
    try:
        cells = pd.read_csv(
            io.BytesIO(text.encode() or b"\n"),
            sep=r"\s+" if mark == " " else mark,
            names=range(width),
            dtype=object,
            na_filter=False,
            skipinitialspace=True,
            skip_blank_lines=False,
            index_col=False,
            low_memory=width < 100,
        )
    except pd.errors.ParserError as error:
        why = str(error).strip().rpartition("C error: ")[2]
        raise ValueError(
            f"{path} cannot be read: {why}. Mend that row or its quotes, or give --separator."
        ) from None
    return cells.set_axis(cells.index + skipped + 1)


def _separator(rows: list[str], path: File) -> str:
    """Return the mark that most rows hold, and otherwise white space."""
    counts = {mark: sum(mark in row for row in rows) for mark in "\t;,|"}
    best = [mark for mark, count in counts.items() if count == max(counts.values())]
    if 2 * counts[best[0]] <= len(rows):
        return " "
    # Of two marks in every row, the separator gives rows of one length. A list in a cell does not.
    even = [mark for mark in best if len({row.count(mark) for row in rows}) == 1]
    if best[0] == "," and suffix(path) != ".csv" and all(map(_DECIMAL_COMMAS.fullmatch, rows)):
        raise ValueError(
            f"{path}: its commas may part the cells, or mark decimals. Give --separator comma or "
            "--separator space."
        )
    return best[0] if best[0] == "\t" else (even or best)[0]


_DECIMAL_COMMAS = re.compile(r"[^\s,]+(?: +-?\d+(?:,\d+)?)+")
