from hypothesis import example, given
from hypothesis import strategies as st

from distseq.reporting.charts import BOTTOM, LEFT, RIGHT, TOP, line_chart
from distseq.reporting.curves import Curve


@given(st.lists(st.floats(-1e149, 1e149), min_size=1, max_size=8))
@example([0.0])
@example([5e-324, 5e-324, 1.0])
@example([1.0, 1.0 + 1e-12])
@example([0.5, 0.5, 1e9])
def test_any_curve_fits_its_chart_and_has_a_scale(values):
    chart = line_chart("loss", [("", "first", Curve(enumerate(values, 1)))])
    dots = chart.series[0].dots
    assert len(dots) == len(values) and all(LEFT <= dot.x <= RIGHT and TOP <= dot.y <= BOTTOM for dot in dots)
    assert dots[values.index(max(values))].y <= dots[values.index(min(values))].y
    assert 1 <= len(set(chart.y.ticks.values())) == len(chart.y.ticks) <= 7
    assert all(TOP <= chart.y.at(tick) <= BOTTOM for tick in chart.y.ticks)
    assert set(chart.x.ticks) <= set(range(1, len(values) + 1))
