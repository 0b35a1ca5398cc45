import itertools

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.data import Data

import robustopt_graph as graph


@given(
    classes=st.integers(6, 9),
    ways=st.integers(2, 3),
    shots=st.integers(1, 3),
    seed=st.integers(0, 99),
)
def test_no_class_leaks_and_no_node_is_both_support_and_query(classes, ways, shots, seed):
    y = torch.arange(classes * 12) % (classes + 1) - 1
    ring = torch.stack([torch.arange(len(y)), torch.arange(len(y)).roll(1)])
    data, rng = Data(y=y, edge_index=ring, num_nodes=len(y)), np.random.default_rng(seed)
    for split in graph.Episodes(ways=ways, shots=shots, queries=4, max_splits=3).splits(data, rng):
        used = []
        for source in filter(None, (split.train, split.validation, split.test)):
            tasks = source(8, rng)
            nodes = torch.cat([tasks.support_x, tasks.query_x], 1)
            labels = torch.cat([tasks.support_y, tasks.query_y], 1)
            assert all(len(row.unique()) == ways * (shots + 4) for row in nodes)
            same_class = y[nodes][:, :, None] == y[nodes][:, None]
            assert torch.equal(same_class, labels[:, :, None] == labels[:, None])
            used.append(set(y[nodes].flatten().tolist()))
        assert not any(a & b for a, b in itertools.combinations([*used, {-1}], 2))


def test_every_pair_of_seven_classes_is_held_out_once():
    splits = graph.Episodes().class_splits(
        Data(y=torch.arange(7), num_nodes=7), np.random.default_rng(0)
    )
    assert [tuple(split.test) for split in splits] == list(itertools.combinations(range(7), 2))


def test_far_queries_keep_their_distance_and_their_class():
    ring = torch.stack([torch.arange(80), torch.arange(80).roll(1)])
    data = Data(y=torch.arange(80) % 2, edge_index=ring, num_nodes=80)
    tasks = graph.FarEpisodes(distance=9).source(data, [0, 1])(30, np.random.default_rng(0))
    gaps = (tasks.query_x[:, :, None] - tasks.support_x[:, None]).abs()
    assert torch.minimum(gaps, 80 - gaps).min() == 9
    assert torch.equal(tasks.query_x % 2, tasks.support_x.gather(1, tasks.query_y) % 2)
