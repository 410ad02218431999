"""Generated array programs give the same results eagerly and on both back ends."""

import numpy as np
from hypothesis import HealthCheck, given, settings

from tests.tracer.parity import assert_parity
from tests.tracer.programs import programs


@settings(
    max_examples=300,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(programs())
def test_straight_line_programs(program):
    # A value that nothing uses is not computed, so it cannot warn.
    with np.errstate(all="ignore"):
        assert_parity(program.function(), program.arguments, exact=True)
