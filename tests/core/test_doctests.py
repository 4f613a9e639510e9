import doctest

import pytest

from smartpad_plugin import toolkit
from smartpad_plugin.data.packing import bfd
from smartpad_plugin.planning import rounding
from smartpad_plugin.step import memory


@pytest.mark.parametrize("module", [rounding, toolkit, bfd, memory], ids=lambda module: module.__name__)
def test_docstring_examples_run(module):
    result = doctest.testmod(module)
    assert result.attempted
    assert not result.failed
