"""Numbers as people write them."""

import pyarrow as pa
import pytest

from rec_spark.sources.numbers import parse_numbers


@pytest.mark.parametrize(
    ("text", "decimal", "expected"),
    [
        ("$59.65", None, 59.65),
        ("-$1,234.50", None, -1234.5),
        ("($1,234.50)", ".", -1234.5),
        ("$ (1,234.50)", None, -1234.5),
        ("R$ 1.234,5", None, 1234.5),
        ("(5,5 kr)", ",", -5.5),
        ("USD 5", None, 5),
        ("50¢", None, None),
        ("1.234,5 €", None, 1234.5),
        ("1.234", ",", 1234),
        ("1'234.5", None, 1234.5),
        ("12,34,567", ".", 1234567),
        ("\u22123", None, -3),
        ("+.5e1", None, 5),
        ("True", None, 1),
        ("1,23", ".", None),
        ("5 kg", None, None),
        ("$", None, None),
    ],
)
def test_a_number_with_one_reading_is_read(text, decimal, expected):
    values, doubtful = parse_numbers(pa.array([text, "7", None]), decimal=decimal)

    assert values.to_pylist() == [expected, 7, None]
    assert not any(rows.any() for rows in doubtful.values())


def test_a_lone_comma_has_two_readings_until_the_mark_is_known():
    ((reason, rows),) = parse_numbers(pa.array(["$1,234", "1,234.5"]), decimal=None).doubtful.items()

    assert (reason.startswith("has a comma"), rows.tolist()) == (True, [True, False])
