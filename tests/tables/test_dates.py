import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from uqflax.tables.kinds import dates_of
from uqflax.tables.reader import as_table

SECONDS = np.random.default_rng(0).integers(0, 2 * 10**9, 60).astype(float)
SECONDS[3] = np.nan
TIMES = pd.Series(pd.to_datetime(SECONDS, unit="s"))
DAYS = SECONDS // 86400


def read(cells, name="when"):
    return dates_of(as_table({name: cells}), name)


@pytest.mark.parametrize(
    ("spelling", "step"),
    [
        ("%Y-%m-%d", 86400),
        ("%Y-%m-%dT%H:%M:%S", 1),
        ("%Y-%m-%dT%H:%M:%S.%fZ", 1),
        ("%Y/%m/%d %H:%M", 60),
        ("%d/%m/%Y %H:%M:%S", 1),
        ("%m/%d/%y %I:%M %p", 60),
        ("%d.%m.%Y", 86400),
        ("%d-%b-%y", 86400),
        ("%d %B %Y", 86400),
        ("%b %d, %Y %H:%M", 60),
    ],
)
def test_spellings(spelling, step):
    assert_allclose(read(TIMES.dt.strftime(spelling)), SECONDS // step * step, rtol=0)


def test_types_and_zones():
    local = TIMES.dt.tz_localize("UTC").dt.tz_convert("America/St_Johns")
    for cells in (TIMES, local, local.astype("string"), TIMES - pd.Timestamp(0)):
        assert_allclose(read(cells), SECONDS, rtol=0)
    assert_allclose(read(TIMES.dt.date), DAYS * 86400, rtol=0)


def test_numbers_are_dates_only_by_their_name():
    for cells in (DAYS + 25569, TIMES.dt.strftime("%Y%m%d").astype(float)):
        assert_allclose(read(cells, "Start date"), DAYS * 86400, rtol=0)
        assert read(cells, "price") is None
    assert read(["red", "green"], "date") is None


def test_the_order_of_the_rows_may_tell_days_from_months():
    expected = np.array([0, 1, 31, 32]) * 86400
    assert_allclose(read(["1/1/1970", "2/1/1970", "1/2/1970", "2/2/1970"]), expected)
    assert_allclose(read(["1/1/1970", "1/2/1970", "2/1/1970", "2/2/1970"]), expected)
    assert read(["2/1/1970", "1/1/1970", "1/2/1970"]) is None


def test_hourly_readings_may_end_the_day_at_24():
    cells = ["13/01/1970", "13/01/1970 9", "13/01/1970 24:00", "14 Jan 1970 1:00 AM"]
    assert_allclose(read(cells), 12 * 86400 + 3600 * np.array([0, 9, 24, 25]), rtol=0)
