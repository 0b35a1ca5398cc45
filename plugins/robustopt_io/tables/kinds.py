"""Tells an edge list of two kinds of node, such as users and films, from a list of one."""

import logging
import re

import pandas as pd

from robustopt_io.spelling import among
from robustopt_io.tables.names import THING
from robustopt_io.tables.table import Table

log = logging.getLogger(__name__)

_ROLES = re.compile(
    r".?|.*(source|src|from|target|dst|dest|start|end|node|vertex|head|tail|parent|child|friend"
    r"|follow|cit(ed|ing)|send|receiv|recipient|neighbo).*|to([ _-].*)?"
)
"""Words for an edge's end, or for a node of the same kind as the other."""
_THINGS = re.compile(THING)


def end_names(
    table: Table, ends: list[int], ids: list[pd.Series], node_kinds: str | None
) -> tuple[list[pd.Series], bool]:
    """Return the ids at both ends, and whether they are of two kinds.

    If the user says that they are, each id starts with its kind, as in ``user:7``.
    """
    kinds = [table.kind(end) for end in ends]
    distinct = all(kinds) and kinds[0] != kinds[1]
    if node_kinds == "two":
        kinds = kinds if distinct else ["source", "target"]
        return [f"{kind}:" + names for kind, names in zip(kinds, ids, strict=True)], True
    if node_kinds is not None or not distinct or any(map(_ROLES.fullmatch, kinds)):
        return ids, False
    shared = ids[0][among(ids[0], ids[1])]
    if len(shared):
        titles = [table.title(end) for end in ends]
        doubt = (
            f"{shared.iloc[0]!r} is in both {titles[0]!r} and {titles[1]!r}, which may be two "
            "kinds of node. Give --node-kinds two to keep them apart, or --node-kinds one"
        )
        counted = shared.str.isdigit().all()
        if counted and (
            all(t.endswith("id") for t in titles) or any(map(_THINGS.fullmatch, kinds))
        ):
            raise table.error(shared.index[0], doubt)
        log.warning("%s: %s. They are read as one.", table.path, doubt)
    return ids, not len(shared)
