"""Checks that the distinct strings of a text column are distinct levels.

Call them for text columns only. A categorical column states its levels, so it is never checked.
Values that are not strings are ignored.
"""

import random
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable
from itertools import filterfalse
from string import ascii_lowercase
from typing import Any

from softlogit.inputs.messages import format_value, format_values

# The maximum number of distinct integers for which fitting a column as a factor loses little.
MAX_INTEGER_LEVELS = 20
# The minimum length at which digit strings of equal length are codes, such as postcodes.
MIN_CODE_LENGTH = 4
# The minimum number of values that must share a suffix for it to be a unit.
MIN_VALUES_PER_UNIT = 3
# The number of evenly spaced levels to sample. If none is a number, the column is not numeric.
SAMPLE_LEVEL_COUNT = 50
# A column with more levels than this is checked in full only if a random sample contains numbers
# in at least the minimum fraction. If most levels are numbers, that fails with probability 1e-12.
MAX_LEVELS_WITHOUT_SAMPLING = 1000
RANDOM_SAMPLE_SIZE = 200
MIN_SAMPLE_NUMBER_FRACTION = 0.25

# In printable ASCII text, `normalize_spelling` changes only these substrings of the joined levels.
UNNORMALIZED_SUBSTRINGS = ("  ", " |", "| ", ".|")

LEVEL_DIFFERENCES = "whitespace, letter case, Unicode form or a final period"

# The soft hyphen, zero-width characters, direction marks and the byte order mark.
INVISIBLE_CHARACTERS = re.compile("[\u00ad\u200b-\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff]")
CURRENCY = r"(?:[A-Z]{0,2}[$\u00a2-\u00a5\u20a0-\u20c0]|USD|EUR|GBP|JPY|CNY|INR|CHF|CAD|AUD|Rs\.?)"
SIGN = r"[-+\u2212\u2013]"
NUMBER = re.compile(
    rf"""
    (?:'|=?")? \(? {SIGN}? \ ? (?:{CURRENCY} \ ?)? [(]? {SIGN}?
    (?: \d{{1,3}} (?: [,.'\u2019_\ ] \d{{3}} | ,\d\d(?=,) )+ | \d+ | (?=[.,]\d) )
    (?P<fraction> [.,]\d+ )? (?: [eE]{SIGN}?\d+ )? \)?
    \ ? (?: [%\u2030] | {CURRENCY}
         | (?P<unit> \u00b0?[^\W\d_]+ (?:[/\ ][^\W\d_]+)? [23]? | \u00b0 ) )?
    [-+)"]?
    """,
    re.VERBOSE,
)
# A final plus sign marks a top-coded level, as in "3+".
INTEGER = re.compile(r"[-+]?\d+\+?")
QUOTED_VALUE = re.compile(r"""b?(['"])(?P<content>.*)\1""")
LETTER_CODE = re.compile(r"[A-Z]{1,2}")
UNFORMATTED_DECIMAL = re.compile(r"[-+]?[0-9.]+")
ORDINAL_SUFFIXES = frozenset({"st", "nd", "rd", "th"})
# Punctuation alone, a common word or abbreviation, or a spreadsheet's error value.
MISSING_VALUE_MARKER = re.compile(
    r"\W*|\W*(n\W?[ad]|nan|nat|null|none|nil|missing|unknown)\W*|#.+[!?]", re.IGNORECASE
)


def normalize_spelling(value: str) -> str:
    """Return `value` in Unicode form NFKC, without extra whitespace and invisible characters.

    NUL padding is removed too, and so is a final period, as in the test file of UCI adult, unless
    `value` consists of periods.
    """
    if not value.isascii():
        value = unicodedata.normalize("NFKC", INVISIBLE_CHARACTERS.sub("", value))
    value = " ".join(value.split())
    return value.rstrip(". \0") or value.rstrip(" \0")


def index_spellings(levels: Iterable[Any]) -> dict[str, str]:
    """Return each string in `levels` under its normalized and case-folded spelling."""
    return {
        normalize_spelling(value).casefold(): value for value in levels if isinstance(value, str)
    }


def check_level_spellings(levels: Collection[Any], column_name: Any) -> None:
    """Raise a ValueError if two `levels` differ only by letter case or `normalize_spelling`."""
    strings = [level for level in levels if isinstance(level, str)]
    if _may_have_variants(strings) and (
        pair := _find_variant_pair(strings, index_spellings(strings))
    ):
        raise ValueError(
            f"Each level must have one spelling; got {_format_pair(*pair)}, which "
            f"differ only by {LEVEL_DIFFERENCES}, in column {column_name!r}. "
            "If they are the same level, normalize the spelling. If they are "
            'distinct, make the column categorical, as with astype("category").'
        )


def check_unseen_spellings(
    unseen_values: Iterable[Any], fitted_levels: Iterable[Any], column_name: Any
) -> None:
    """Raise a ValueError if one of `unseen_values` is a variant spelling of a fitted level."""
    check_indexed_spellings(unseen_values, index_spellings(fitted_levels), column_name)


def check_indexed_spellings(
    unseen_values: Iterable[Any], level_by_spelling: dict[str, str], column_name: Any
) -> None:
    """Run `check_unseen_spellings` with a precomputed `index_spellings(fitted_levels)`."""
    if pair := _find_variant_pair(unseen_values, level_by_spelling):
        raise ValueError(
            "Each level must have its fitted spelling; got an unseen value and a fitted level, "
            f"{_format_pair(*pair)}, that differ only by {LEVEL_DIFFERENCES}, in column "
            f"{column_name!r}. If they are the same level, use the fitted spelling. If they are "
            'distinct, make the column categorical, as with astype("category").'
        )


def find_label_spellings(labels: Iterable[Any], fitted_labels: Iterable[Any] = ()) -> str | None:
    """Return a description of two labels with the same normalized spelling, or None.

    At least one of the two is among `labels`. Letter case distinguishes labels, and so does
    whitespace if a label has nothing else, because the classes may be single characters.
    """
    label_by_spelling = {
        normalize_spelling(value): value for value in fitted_labels if isinstance(value, str)
    }
    for label in labels:
        spelling = normalize_spelling(label) if isinstance(label, str) else ""
        if spelling and label_by_spelling.setdefault(spelling, label) != label:
            return _format_pair(label_by_spelling[spelling], label)
    return None


def check_not_numeric_text(levels: Collection[Any], column_name: Any) -> None:
    """Raise a ValueError if `levels`, the distinct values of a text column, are mostly numbers.

    Unformatted integers are accepted if `_are_integer_codes` returns True. Numbers with a fraction,
    separator, currency, percent sign or unit never are. Enclosing quotes are ignored.
    """
    strings = [level for level in levels if isinstance(level, str)]
    if not _may_be_numbers(strings):
        return
    # Digit strings need no normalization or parsing, and most columns of codes have nothing else.
    non_digits = list(filterfalse(str.isdecimal, strings))
    if non_digits in ([], ["missing"]):
        digits = list(filter(str.isdecimal, strings)) if non_digits else strings
        if _are_integer_codes(digits, non_digits, non_digits):
            return
    spellings = {_normalize_number(level): level for level in strings}
    numbers = _find_numbers(spellings)
    if len(numbers) < 2:
        return
    non_numbers = [spelling for spelling in spellings if spelling not in numbers]
    # Concatenated files repeat the header among the values.
    markers = [
        value
        for value in non_numbers
        if MISSING_VALUE_MARKER.fullmatch(value) or value == column_name
    ]
    if len(numbers) <= len(non_numbers) - len(markers):
        return
    formatted_numbers = [number for number in numbers if not INTEGER.fullmatch(number)]
    if not formatted_numbers and _are_integer_codes(numbers, non_numbers, markers):
        return
    original_levels = [spellings[number] for number in formatted_numbers or numbers]
    examples = (
        [value for value in original_levels if not UNFORMATTED_DECIMAL.fullmatch(value)]
        or original_levels
    )[:3]
    non_numeric_levels = [spellings[non_number] for non_number in markers or non_numbers]
    raise ValueError(
        "A text column must not be mostly numeric; got numbers saved as text, such as "
        f"{format_values(examples)}, in column {column_name!r}"
        + (
            f", and the non-numeric values {format_values(non_numeric_levels)}"
            if non_numbers
            else ""
        )
        + ". If they are quantities, convert the column to numbers, as with the na_values, "
        "thousands and decimal options of read_csv. If they are codes, make it categorical, as "
        'with astype("category").'
    )


def _may_be_numbers(levels: list[str]) -> bool:
    """Return False if a sample of `levels` shows that they are not mostly numbers."""
    sample = levels[:: 1 + len(levels) // SAMPLE_LEVEL_COUNT]
    if not any(NUMBER.fullmatch(_normalize_number(level)) for level in sample):
        return False
    if len(levels) <= MAX_LEVELS_WITHOUT_SAMPLING or all(map(str.isdecimal, sample)):
        return True
    # Evenly spaced levels could all have one suffix in a column such as "1A", "1B", "2A", "2B".
    sample = random.Random(0).sample(levels, RANDOM_SAMPLE_SIZE)
    number_count = len(_find_numbers(map(_normalize_number, sample)))
    return number_count >= MIN_SAMPLE_NUMBER_FRACTION * RANDOM_SAMPLE_SIZE


def _normalize_number(level: str) -> str:
    """Return the normalized spelling of `level` without the quotes of a str or bytes literal."""
    spelling = normalize_spelling(level)
    match = QUOTED_VALUE.fullmatch(spelling)
    return match["content"] if match else spelling


def _find_numbers(spellings: Iterable[str]) -> dict[str, None]:
    """Return the `spellings` that are numbers, as an ordered set.

    An integer with a suffix is a number only if that suffix is the unit of the column.
    """
    matches = list(filter(None, map(NUMBER.fullmatch, spellings)))
    unit = _find_unit(Counter(match["unit"] for match in matches if match["unit"]))
    return dict.fromkeys(
        match.string for match in matches if match["fraction"] or match["unit"] in (None, unit)
    )


def _find_unit(suffix_counts: Counter[str]) -> str | None:
    """Return the most common suffix if it is a unit, and otherwise None.

    A single capital letter is usually part of a code, as in "4G" or "12A". It is a unit, as in
    "35K", only if it follows many values, and over two thirds of those with a suffix.
    """
    if not suffix_counts:
        return None
    suffix, count = suffix_counts.most_common(1)[0]
    if len(suffix) == 1 and suffix.isupper():
        is_unit = count > max(MAX_INTEGER_LEVELS, 2 * suffix_counts.total() / 3)
    else:
        is_unit = count >= MIN_VALUES_PER_UNIT and suffix not in ORDINAL_SUFFIXES
    return suffix if is_unit else None


def _are_integer_codes(
    integers: Collection[str], non_numbers: list[str], markers: list[str]
) -> bool:
    """Return True if `integers` are levels rather than quantities.

    `non_numbers` are the non-numeric values of the column, and `markers` those that denote a
    missing value.
    """
    lengths = set(map(len, integers))
    min_length = min(lengths)
    # The error for a missing value recommends the level "missing".
    if len(lengths) == 1 and min_length >= MIN_CODE_LENGTH and set(non_numbers) <= {"missing"}:
        return True
    if markers:
        return False
    if len(integers) <= MAX_INTEGER_LEVELS:
        return True
    # Zero padding gives all small values the minimum length, unlike a stray leading zero.
    if min_length > 1 and any(value[0] == "0" and len(value) == min_length for value in integers):
        return True
    # Letters can continue an enumeration, as with the chromosomes 1, ..., 22, X, Y.
    has_letter_codes = bool(non_numbers) and all(map(LETTER_CODE.fullmatch, non_numbers))
    return has_letter_codes and set(integers) == set(map(str, range(1, len(integers) + 1)))


def _may_have_variants(strings: list[str]) -> bool:
    """Return False if no two `strings` have the same normalized spelling.

    This scans their concatenation, which is much faster than normalizing each string. The scan may
    ignore all spaces and periods, so True can be a false positive.
    """
    text = f"|{'|'.join(strings)}|"
    if _is_normalized_ascii(text):
        has_both_cases = any(
            letter.upper() in text and letter in text for letter in ascii_lowercase
        )
        return has_both_cases and len(set(map(str.lower, strings))) < len(strings)
    text = "\x01".join(strings)
    reduced_text = (
        normalize_spelling(text).replace(" ", "").replace(".", "").replace("\0", "").casefold()
    )
    if reduced_text == text:
        return False
    keys = reduced_text.split("\x01")
    return not len(set(keys)) == len(keys) == len(strings)


def _is_normalized_ascii(text: str) -> bool:
    """Return True if the "|"-delimited `text` is ASCII, and all of its strings are normalized."""
    return (
        text.isascii()
        and text.isprintable()
        and not any(
            substring[0] in text and substring in text for substring in UNNORMALIZED_SUBSTRINGS
        )
    )


def _find_variant_pair(
    values: Iterable[Any], level_by_spelling: dict[str, str]
) -> tuple[str, str] | None:
    """Return one of `values` and the different string that has its spelling, or None."""
    for value in values:
        if isinstance(value, str):
            level = level_by_spelling.get(normalize_spelling(value).casefold(), value)
            if level != value:
                return value, level
    return None


def _format_pair(first: str, second: str) -> str:
    """Return both strings quoted, with escapes if they could otherwise look identical."""
    quoted_values = [format_value(value) for value in (first, second)]
    if unicodedata.normalize("NFKC", first) == unicodedata.normalize("NFKC", second):
        quoted_values = [
            text.encode("ascii", "backslashreplace").decode() for text in quoted_values
        ]
    return " and ".join(quoted_values)
