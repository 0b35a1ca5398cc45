"""A DataFrame gives what its file gives."""

import numpy as np
import pandas as pd
import pytest

import robustopt_io as io
import robustopt_tail as tail

EDGES = pd.DataFrame({"weight": [1, -2, 3, 1], "to": [1, 2, 3, 0], "from": [0, 1, 2, 3]})
LABELS = pd.Series(["a", None, "'=b"], [2, 0, 1], name="topic")


@pytest.mark.parametrize(
    "labels", [LABELS, LABELS.to_frame(), LABELS.rename_axis("id").reset_index()[::-1]]
)
@pytest.mark.parametrize("edges", [EDGES, EDGES[::-1], EDGES.set_index(["from", "to"])])
def test_edges_and_labels(edges, labels, file):
    found = io.read_graph(edges, labels=labels, directed=True)
    expected = io.read_graph(file(EDGES.to_csv(index=False)), directed=True)
    assert found.labels.tolist() == [None, "'=b", "a", None]
    np.testing.assert_array_equal(found.arcs.toarray(), expected.arcs.toarray())


@pytest.mark.parametrize("as_column", [False, True])
def test_embeddings(as_column):
    frame = pd.DataFrame([[0.5, 1.5], [2.5, 3.5]], [7, 3])
    found = tail.read_embeddings(frame.reset_index(names="id") if as_column else frame)
    assert found.ids.tolist() == ["7", "3"]
    np.testing.assert_array_equal(found.matrix, frame)
