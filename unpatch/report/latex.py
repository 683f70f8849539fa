"""Writes tables for pdfLaTeX. They need only booktabs and graphicx."""

import itertools
import unicodedata
from collections.abc import Iterable, Sequence

from unpatch.exhibits import Table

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
    """Escapes text. A character that pdfLaTeX has no glyph for is shown by its number."""
    return "".join(map(_character, unicodedata.normalize("NFC", text)))


def table(content: Table) -> str:
    pages = itertools.batched(content.rows, ROWS_PER_PAGE, strict=False)
    return "\n".join(_page(content, rows) for rows in pages)


def document(stems: Iterable[str]) -> str:
    preamble = [
        r"\documentclass{article}",
        r"\usepackage{booktabs,graphicx}",
        r"\extrafloats{1000}",
    ]
    body = (rf"\input{{tables/{stem}}}" for stem in stems)
    return "\n".join([*preamble, r"\begin{document}", r"\null", *body, r"\end{document}", ""])


def _page(content: Table, rows: Sequence[list[str]]) -> str:
    def line(entries: list[str]) -> str:
        return " & ".join(map(escaped, entries)) + r" \\"

    columns = "l" * content.labelled + "r" * (len(content.headings) - content.labelled)
    head = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", line(content.headings), r"\midrule"]
    body = "\n".join([*head, *map(line, rows), r"\bottomrule", r"\end{tabular}"])
    width = sum(2 + max(map(len, column)) for column in zip(content.headings, *rows, strict=True))
    if width > CHARACTERS_PER_LINE:
        body = f"\\resizebox{{\\linewidth}}{{!}}{{%\n{body}}}"
    caption = rf"\caption{{{escaped(f'{content.title}. {content.note}'.strip())}}}"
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
