"""LaTeX tables, which require the booktabs package."""

_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\~{}", "^": r"\^{}", "±": r"$\pm$", "[": "{[}"}
    | {character: f"${character}$" for character in "<>|"}
)


def format_latex_table(caption: str, header: list[str], rows: list[list[str]]) -> str:
    """Formats a table. Columns after the first are right-aligned, or wrapped if they are wide."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    columns = "l" + "".join("r" if width < 40 else r"p{0.7\linewidth}" for width in widths[1:])
    escaped_rows = ([cell.translate(_ESCAPES) for cell in row] for row in (header, *rows))
    head, *body = (" & ".join(row) + r" \\" for row in escaped_rows)
    lines = [
        *(r"\begin{table}", r"\centering", rf"\caption{{{caption.strip().translate(_ESCAPES)}}}"),
        *(rf"\begin{{tabular}}{{{columns}}}", r"\toprule", head, r"\midrule", *body),
        *(r"\bottomrule", r"\end{tabular}", r"\end{table}"),
    ]
    return "\n".join(lines)
