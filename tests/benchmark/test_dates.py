from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from email.utils import format_datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from memspan.benchmark.dates import parse_date


@pytest.mark.parametrize(
    "value",
    [
        "2022-08-17 14:45 GMT+0200",
        "2022-08-17 14:45 UTC+2",
        "2022-08-17 14:45 utc +02:00",
        "2022-08-17 14:45 (UTC+02:00)",
        "2022-08-17 18:15 GMT+5:30",
        "2022-08-17 07:45 GMT\N{MINUS SIGN}5",
        "2022-08-17 07:45 EST",
        "2022-08-17 08:45 (EDT)",
        "2022-08-17 2:45pm+02",
        "2022-08-17 2:45 PM CEST",
        "2022-08-17 14:45 Europe/Madrid",
        "2022-08-17 09:45 America/Argentina/Buenos_Aires",
        "2022-08-17 14:45 Etc/GMT-2",
        "2022-08-17T14:45+02:00[Europe/Madrid]",
        "2022-08-17T12:45Z[Europe/Madrid]",
        "2022-08-17T12:45Z[UTC]",
        "2022-08-17t12:45:00z",
        "2022-08-17 20:45:00 +0800 CST",
        "2022-08-17 12:45:00 +0000 UTC",
        "20220817T144500+0200",
        "Wed Aug 17 2022 14:45:00 GMT+0200 (Central European Summer Time)",
        "Wed Aug 17 2022 09:45:00 GMT-0300 (hora estándar de Argentina)",
        "Wed Aug 17 14:45:00 +0200 2022",
        "Wed Aug 17 05:45:00 2022 -0700",
        "Wed Aug 17 05:45:00 PDT 2022",
        "12:45 17-08-2022",
        "12:45 17-Aug-2022",
        "202208171245",
        1660740300,
        "1660740300000",
        1660740300_000_000,
        1660740300_000_000_000,
        Decimal("1.6607403E+12"),
    ],
)
def test_date_formats_parse_to_the_same_utc_time(value):
    assert parse_date(value) == datetime(2022, 8, 17, 12, 45)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("2022-08-17 14:45 IST", "ambiguous time zone"),
        ("2022-08-17 14:45 (CST)", "ambiguous time zone"),
        ("2022-08-17 14:45 ET", "ambiguous time zone"),
        ("2022-08-17 14:45 CET+1", "ambiguous time zone"),
        ("2022-08-17 14:45 EST +02:00", "two time zones"),
        ("2022-08-17 14:45 Mars/Olympus", "unknown time zone Mars/Olympus"),
        ("2022-10-30 02:30 Europe/Madrid", "the clocks change"),
        ("2022-08-17 14:45 (Pacific Time)", "is not a date"),
        ("2022-08-17-14-05", "time zone|is not a date"),
        ("22-08-17", "ambiguous"),
        ("220817", "ambiguous"),
        (2022081714, "either YYYYMMDDHH or seconds"),
        (Decimal("1E+99"), "is not a date"),
    ],
)
def test_ambiguous_or_invalid_date_raises_value_error(value, message):
    with pytest.raises(ValueError, match=message):
        parse_date(value)


@given(st.datetimes(datetime(1975, 1, 1), datetime(2090, 1, 1)), st.integers(-48, 56))
def test_standard_library_formats_round_trip(naive_date, quarter_hours):
    date = naive_date.replace(microsecond=0, tzinfo=timezone(timedelta(minutes=15 * quarter_hours)))
    texts = [date.isoformat(), format_datetime(date), f"{date:%a %b %d %Y %X GMT%z}", f"{date:%Y-%m-%d %X %Z}"]
    assert set(map(parse_date, texts)) == {date.astimezone(UTC).replace(tzinfo=None)}
