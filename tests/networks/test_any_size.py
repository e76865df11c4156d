import itertools
from fractions import Fraction

import torch

from amp_zoo.data.images import shrink
from amp_zoo.networks.any_size import fit_long_side, scale_side
from amp_zoo.tasks.optic_flow.networks.base import fit_to_stride


def test_scale_side_rounds_as_python_does():
    for side, numerator, denominator in itertools.product(range(1, 20), repeat=3):
        expected = round(Fraction(side * numerator, denominator))
        assert scale_side(side, numerator, denominator) == expected


def test_fit_long_side_gives_the_size_that_shrink_does():
    for size in itertools.product(range(1, 200, 7), (65, 128, 199)):
        assert fit_long_side(size, 64) == list(shrink(torch.zeros(1, *size), 64).shape[1:])


def test_training_still_compiles_them_into_one_graph():
    compiled = torch.compile(fit_to_stride, backend="eager", fullgraph=True)
    assert compiled(torch.rand(1, 2, 3, 5, 22), 8, smallest=16).shape == (1, 2, 3, 16, 24)
