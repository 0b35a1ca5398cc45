"""The names that people and programs give to columns, as patterns for names in lower case."""

import re

_TAIL = r"[ _.-]?(node|vertex)?[ _.-]?(id|name|idx|index)?"

SOURCE = rf"[:_]?(source|src|from|start|head){_TAIL}(\(.*\))?|.*:start_id(\(.*\))?"
TARGET = rf"[:_]?(target|tgt|dst|dest|destination|to|end|tail){_TAIL}(\(.*\))?|.*:end_id(\(.*\))?"
NODE = r"(node|vertex)([ _.-]?id)?|.*:id(\(.*\))?"
LABEL = r"[:_]?labels?|class"
WEIGHT = r"(edge[ _-]?)?(weights?|sign)(:\w+)?"
THING = "user|customer|author|item|movie|film|product|book|song|artist|tag|paper"
ID = rf"{NODE}|(.*[ _.-])?id|({THING}|node|vertex|id|person|page|account)(id)?[ _.-]?[12ab]?"
"""A column of ids, though perhaps not the graph's."""
ROW_NUMBERS = r"|unnamed: \d+(\.\d+)?|\.\.\.1|level_0|__index_level_0__"
"""What pandas and R call the index that they write, and what it becomes when read back."""
MEASURE = rf"{WEIGHT}|rating|score|count|value|amount|distance|year|date|time(stamp)?|:?type|label"

_TYPED = re.compile(r":(token|float)(_seq)?$")
"""RecBole gives each column its type, as in ``user_id:token``."""
_HEADING = re.compile(
    rf"{SOURCE}|{TARGET}|{ID}|{LABEL}|{WEIGHT}|name|unnamed: \d+"
    r"|(sender|receiver|recipient|parent|child|follower|followee|friend|citing|cited|payer|payee"
    r"|origin|gene|protein|disease|drug|word|category|example)s?[ _.-]?(id)?[12ab]?"
)


def is_heading(cell: str) -> bool:
    """Is this a usual name for a column?"""
    return len(cell) < 80 and bool(_HEADING.fullmatch(name_of(cell)))


def name_of(cell: str) -> str:
    """Return a header's cell as it is compared."""
    name = cell.strip().lstrip("#").strip().casefold()
    return _TYPED.sub("", name)
