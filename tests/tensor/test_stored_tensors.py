"""Tensors that release 0.1.0 pickled. Every later release must load them."""

import pickle

import numpy as np
from support.processes import ROOT


def test_a_released_pickle_of_tensors_loads():
    x = np.arange(12, dtype="f4").reshape(1, 3, 2, 2)
    plain, blocked, batch = pickle.loads((ROOT / "tests/data/pickles/tensors.pickle").read_bytes())
    assert (plain.layout, blocked.layout) == ("plain", "nChw8c")
    for each in plain, blocked, batch[0]:
        assert np.array_equal(each.numpy(), x)
