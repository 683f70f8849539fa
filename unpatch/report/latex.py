"""Tables for pdfLaTeX. They need only booktabs and graphicx."""

import unicodedata
from collections.abc import Iterable

from unpatch.report.layout import Table

ROWS_PER_PAGE, CHARACTERS_PER_LINE = 40, 75
_SPECIAL = (
    {sign: f"\\{sign}" for sign in "#$%&_{}"}
    | {sign: f"{{{sign}}}" for sign in "[]*-'"}  # else options of \\, or ligatures
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "`": r"\textasciigrave{}"}
    | {
        '"': r"\texttt{\char34}",
        "–": "--",
        "−": "$-$",
        "×": r"$\times$",
        "ß": r"\ss{}",
        "ø": r"\o{}",
    }
    | {"λ": r"$\lambda$", "τ": r"$\tau$", "π": r"$\pi$", "α": r"$\alpha$"}
)
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030a\u030c\u0327", "`'^~\"rvc", strict=True))


def escaped(text: str) -> str:
    """A character that pdfLaTeX has no glyph for is shown by its number."""
    return "".join(map(_character, unicodedata.normalize("NFC", text)))


def table(own: Table) -> str:
    pages = (own.rows[at : at + ROWS_PER_PAGE] for at in range(0, len(own.rows), ROWS_PER_PAGE))
    return "\n".join(_page(own, rows) for rows in pages)


def document(stems: Iterable[str]) -> str:
    preamble = [
        r"\documentclass{article}",
        r"\usepackage{booktabs,graphicx}",
        r"\extrafloats{1000}",
    ]
    body = (rf"\input{{tables/{stem}}}" for stem in stems)
    return "\n".join([*preamble, r"\begin{document}", r"\null", *body, r"\end{document}", ""])


def _page(own: Table, rows: list[list[str]]) -> str:
    def line(entries: list[str]) -> str:
        return " & ".join(map(escaped, entries)) + r" \\"

    columns = "l" * own.labelled + "r" * (len(own.headings) - own.labelled)
    head = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", line(own.headings), r"\midrule"]
    body = "\n".join([*head, *map(line, rows), r"\bottomrule", r"\end{tabular}"])
    width = sum(2 + max(map(len, column)) for column in zip(own.headings, *rows, strict=True))
    if width > CHARACTERS_PER_LINE:
        body = f"\\resizebox{{\\linewidth}}{{!}}{{%\n{body}}}"
    caption = rf"\caption{{{escaped(f'{own.title}. {own.note}'.strip())}}}"
    return "\n".join(
        [r"\begin{table}[htbp]", r"\centering\small", caption, body, r"\end{table}", ""]
    )


def _character(character: str) -> str:
    letter, *marks = list(unicodedata.normalize("NFD", character))
    if character in _SPECIAL:
        return _SPECIAL[character]
    if character.isspace():
        return " "
    if character.isascii() and character.isprintable():
        return character
    if letter.isascii() and letter.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
        return f"\\{_ACCENTS[marks[0]]}{{{letter}}}"
    return f"{{[}}U+{ord(character):04X}{{]}}"
