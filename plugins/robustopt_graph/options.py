"""The command-line options of `robustopt_io`, which this package offers too."""

from robustopt_io.options import (
    FILE,
    columns_option,
    edge_options,
    feature_options,
    node_options,
    refuse_overwriting,
)

__all__ = [
    "FILE",
    "columns_option",
    "edge_options",
    "feature_options",
    "node_options",
    "refuse_overwriting",
]
