"""table.tex: a tabular that needs only booktabs, and compiles whatever text is in it."""

import math
import string
import unicodedata

from trainkeel.report.tables import (
    Score,
    Sweep,
    describe,
    left_out,
    methods_caption,
    one_line,
    scored,
)

HEADER = r"""% Needs \usepackage{booktabs}.
% A character that LaTeX may lack is shown by its code. If your fonts have it, first write
% \newcommand{\unicodechar}[2]{#1}
\providecommand{\unicodechar}[2]{[U+#2]}"""
_GREEK_LETTERS = "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ"
_GREEK_NAMES = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau "
    "upsilon phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"
)
_ESCAPES = {
    **{char: f"\\{char}" for char in "#$%&_{}"},
    **{char: f"{{{char}}}" for char in "[*-`'"},  # which start an argument of \\, or a ligature
    **{char: f"\\texttt{{\\char{ord(char)}}}" for char in '\\^~<>|"'},
    **{char: char for char in "ßæÆøØœŒłŁ"},
    **{c: f"$\\{n}$" for c, n in zip(_GREEK_LETTERS, _GREEK_NAMES.split(), strict=True)},
}
_COMBINING = "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327"
_ACCENTS = dict(zip(_COMBINING, "`'^~=u.\"rHvc", strict=True))  # those that every encoding has


def table(sweep: Sweep) -> str:
    """A row for each method, with its chosen setting's scores."""
    methods = sweep.methods
    columns = {key: [escape(str(m.name[key])) for m in methods] for key in sweep.method_keys}
    if any(method.setting for method in methods):
        columns["setting"] = [escape(describe(method.setting)) for method in methods]
    columns["seeds"] = [str(len(method.chosen.finished)) for method in methods]
    for key in scored(sweep.final_metrics):
        columns[key] = _cells([m.chosen.final(key) for m in methods], sweep.directions.get(key))
    for key in () if sweep.final_metrics else sweep.monitors:
        scores = [method.chosen.best(key) for method in methods]
        columns[f"best {key}"] = _cells(scores, sweep.directions[key])
    alignment = ("l" * list(columns).index("seeds")).ljust(len(columns), "r")
    rows = [map(escape, columns), *zip(*columns.values(), strict=True)]
    titles, *body = (" & ".join(row) + r" \\" for row in rows)
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", titles, r"\midrule", *body]
    notes = [f"% {methods_caption(sweep)}"]
    for method in (method for method in methods if method.name and method.left_out()):
        notes.append(f"% Left out of {one_line(describe(method.name))}: {left_out(method)}.")
    return "\n".join([*notes, HEADER, *lines, r"\bottomrule", r"\end{tabular}", ""])


def escape(text: str) -> str:
    return "".join(map(_escape_character, unicodedata.normalize("NFC", text)))


def _escape_character(char: str) -> str:
    if char in _ESCAPES or " " <= char <= "~":
        return _ESCAPES.get(char, char)
    parts = unicodedata.normalize("NFD", char)
    if parts[0] in string.ascii_letters and parts[1:] in _ACCENTS:
        return f"\\{_ACCENTS[parts[1:]]}{{{parts[0]}}}"
    if char.isspace():
        return " "
    return f"\\unicodechar{{{char if char.isprintable() else ''}}}{{{ord(char):04X}}}"


def _cells(scores: list[Score], direction: str | None) -> list[str]:
    """All with the decimals that give the smallest mean four digits, and the best in bold."""
    means = [score.mean for score in scores if score.mean is not None]
    best = (min if direction == "min" else max)(means) if means and direction else None
    decimals = 3 - math.floor(math.log10(min(map(abs, filter(None, means)), default=1)))
    form = f".{decimals}f" if 0 <= decimals <= 7 else ".4g"

    def cell(score: Score) -> str:
        if score.mean is None:
            return "--"
        numbers = [format(value, form) for value in (score.mean, score.std) if value is not None]
        text = r" $\pm$ ".join(n.replace("-", "$-$") for n in numbers) + score.note
        return rf"\textbf{{{text}}}" if score.mean == best else text

    return [cell(score) for score in scores]
