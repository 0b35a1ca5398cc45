"""Refiners that earlier releases wrote. Never rewrite one: add a file for each new format."""

import json

import numpy as np
import pytest

from robustopt_tail import Refiner


# Trained attention, which adapted to each newcomer, is frozen by the migration.
@pytest.mark.parametrize(
    ("name", "tolerance"), [("classification", 0.03), ("links", 0.03), ("trained", 0.05)]
)
def test_a_refiner_of_format_1_opens_whole_and_embeds_newcomers(root, name, tolerance, tmp_path):
    expected = json.loads((root / "tests/stored/refiner-1.json").read_text())[name]
    refiner = Refiner.load(root / f"tests/stored/refiner-1-{name}.safetensors")
    assert refiner.vectors.matrix[-1].tolist() == expected["last"]
    assert refiner.vectors.ids.tolist() == [f"n{n}" for n in range(len(refiner.nodes))]

    refiner.save(tmp_path / "again")
    for newcomer in expected["newcomers"]:
        vector, then = refiner.embed(newcomer["links"]), np.array(newcomer["vector"])
        assert np.linalg.norm(vector - then) < tolerance * np.linalg.norm(then)
        np.testing.assert_array_equal(
            Refiner.load(tmp_path / "again").embed(newcomer["links"]), vector
        )
