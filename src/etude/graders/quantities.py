"""Reading numbers as people and spreadsheets write them: mixed, with units, or several at once."""

import re
import unicodedata
from fractions import Fraction

NUMBER = r"-?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|-?\.\d+"
SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
FRACTION = r"\\[dt]?frac\s*(?:\{(\d+)\}|(\d))\s*(?:\{(\d+)\}|(\d))"
TEXT = re.compile(r"\\(?:text(?:normal|rm|bf|it|sf|tt|up)?|mbox|math(?:rm|bf))\s*\{([^{}]*)\}")
NOT_UNITS = (
    *(f"{scale}s?" for scale in SCALES),
    *(
        "hundreds?",
        "dozens?",
        "half",
        "halves",
        "(?:third|fourth|fifth|tenth)s?(?![ -]grade)",
        "pi",
        "sqrt",
    ),
    *("root", "squared", "cubed", "factorial", "plus", "minus", "or", "and", "not", "is", "are"),
)
"""Words that change a number's value, or say something about it."""
WORD = rf"(?!(?:{'|'.join(NOT_UNITS)})\b)[^\W\d_]+"
UNIT_START = (
    r"(?:[^\W\d_]{3}|\w\w?-\w\w|[A-Z]{2} [a-z]{3}"
    r"|(?:[KMGT]B|kW|[ckm]m|[km]g|m[lL]|ft|in|lb|oz|hr|yd|mi|sq|[mgshL])\b)"
)
"""How a unit begins. Other short runs of letters are variables."""
UNIT = re.compile(rf"(?={UNIT_START}){WORD}(?:[ ./'’-]+{WORD})*\.?(?:\^\{{?[23]\}}?|[²³])?")
SPELLINGS = """second sec|minute min|hour hr h|day|week|month|year yr|cent|dollar|inch inches
    |foot feet ft|yard yd|mile mi|meter metre m|centimeter centimetre cm|millimeter millimetre mm
    |kilometer kilometre km|gram g|kilogram kg|milligram mg|ounce oz|pound lb|liter litre l
    |milliliter millilitre ml"""
MEASURES = {
    word + plural: measure.split()[0]
    for measure in SPELLINGS.split("|")
    for word in measure.split()
    for plural in ("", "s")
}
SEPARATOR = re.compile(r"\s*(?:[,;]?\s*\b(?:and|or)\b|;|,(?!\d{3}(?!\d)))\s*")
MAX_ANSWER = 1000


def with_plain_signs(text: str) -> str:
    """The text with ASCII for a minus sign, for fractions such as ¾, and for "and a half"."""
    text = re.sub(r"-\\?[$€£](?=\d)", "-", text.replace("\N{MINUS SIGN}", "-"))
    text = re.sub(r"(?<=\d)(?=[¼-¾⅐-⅞])", " ", text)
    text = re.sub(r"[¼-¾⅐-⅞]", lambda found: unicodedata.normalize("NFKC", found[0]), text)
    return re.sub(r"(?<=\d) and a half\b", " 1/2", text.replace("\N{FRACTION SLASH}", "/"))


def plain_number(answer: str) -> Fraction | None:
    """The value of an answer that is one decimal, simple fraction or mixed number."""
    text = re.sub(r"\\?\$|[€£]|\\!|\\,|\\?%$", "", answer.strip()).replace("{,}", ",").strip()
    if len(text) > MAX_ANSWER:
        return None
    number, _, scale = text.rpartition(" ")
    if scale in SCALES and (value := plain_number(number)) is not None:
        return value * SCALES[scale]
    text = re.sub(rf"\s*{FRACTION}$", r" \1\2/\3\4", text).strip()
    text = re.sub(r"^-(?: |\((?=[\d/]+\)$))([\d/]+)\)?$", r"-\1", text)
    if mixed := re.fullmatch(r"(-?)(\d+) (\d+/0*[1-9]\d*)", text):
        size = int(mixed[2]) + Fraction(mixed[3])
        return -size if mixed[1] else size
    if re.fullmatch(rf"(?:{NUMBER})(?:[eE][-+]?\d{{1,3}})?|-?\d+/0*[1-9]\d*", text):
        return Fraction(text.replace(",", ""))
    return None


def without_unit(answer: str) -> str:
    """The number in "14 (marbles)", "14 marbles" or the like in LaTeX. Any other answer is kept."""
    text = re.sub(r"(?:\s|~|\\[ ;:])+", " ", TEXT.sub(r" \1", answer)).strip()
    text = re.sub(r"(?<=\d)(?=(?:[ckm]m|[km]g|m[lL])$)", " ", text)
    text = re.sub(r"(?<=\d) ?(?:°|\^\{?\\circ\}?) ?[CF]$", "", text)
    if plain_number(text) is not None:
        return text
    for space in re.finditer(" ", text[:60]):
        number, unit = text[: space.start()], text[space.end() :]
        unit = unit[1:-1].strip() if unit.startswith("(") and unit.endswith(")") else unit
        if UNIT.fullmatch(unit) and plain_number(number) is not None:
            return number
    return answer


def units_conflict(first: str, second: str) -> bool:
    """Whether two quantities name different measures, as "5 m" and "5 cm" do."""
    named = [
        {
            MEASURES[word]
            for word in re.findall(r"[a-z]+", TEXT.sub(r" \1", text))
            if word in MEASURES
        }
        for text in (first.lower(), second.lower())
    ]
    return all(named) and named[0].isdisjoint(named[1])


def several_numbers(answer: str) -> list[str] | None:
    """The items of "4 and 9", "x = 4, x = 9" or "4 (ft); 9 (ft)", if each is a plain number."""
    text = TEXT.sub(r" \1 ", answer[:MAX_ANSWER]).replace(",\\!", "").replace("{,}", "")
    items = SEPARATOR.split(" ".join(text.split()))
    items = [re.sub(r"^(?:\\?[\s$]|\\\()*(?:[a-zA-Z](?:_\w)?\s*=)?|\\\)", "", i) for i in items]
    items = [without_unit(item.strip()) for item in items]
    return items if len(items) > 1 and None not in map(plain_number, items) else None


def spreadsheet_number(cell: str) -> str | None:
    """The number that a cell means, if it has a decimal comma, spaces or accounting brackets."""
    text = re.sub(r"[$€£]|(?<=\d)[ \u00a0\u202f'](?=\d{3}(?!\d))", "", cell).strip()
    if re.fullmatch(r"-?\d{1,3}(?:[ \u00a0\u202f']\d{3})+", cell):
        return text
    if negative := re.fullmatch(r"\(([\d.,]+)\)", text):
        is_number = re.fullmatch(NUMBER, negative[1])
        return f"-{negative[1]}" if is_number else None
    decimal = re.fullmatch(r"(-?(?:\d{1,3}(?:\.\d{3})+|\d+)),(\d+) ?(%?)", text)
    if decimal and (decimal[1].lstrip("-") == "0" or not re.fullmatch(rf"(?:{NUMBER}) ?%?", text)):
        return f"{decimal[1].replace('.', '')}.{decimal[2]}{decimal[3]}"
    return None
