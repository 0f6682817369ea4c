"""Markdown tables whose columns are aligned, so that they are readable as plain text."""


def format_markdown_table(header: list[str], rows: list[list[str]]) -> str:
    header, *rows = ([cell.replace("|", r"\|") for cell in row] for row in (header, *rows))
    widths = [max(3, *map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
