"""Rewrites the tables of the manual and the README from the CSV files in results/."""

import re
from pathlib import Path

from benchmarks.tables import comparing, networks, panel, raw, reports, speed, toys

DOCS = Path(__file__).parents[2] / "docs"
PAGES = [DOCS.parent / "README.md", *DOCS.glob("*.md"), *DOCS.glob("results/*.md")]
PLACE = re.compile(r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
TABLES = {
    table.__name__: table
    for topic in (comparing, networks, panel, raw, reports, speed, toys)
    for table in topic.TABLES
}


def markdown(table):
    cells = table.astype(str).mask(table.isna(), "").to_numpy()
    rows = [table.columns.astype(str), ["---"] * table.shape[1], *cells]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def with_tables(text):
    return PLACE.sub(lambda m: f"{m[1]}\n{markdown(TABLES[m[2]]())}\n{m[3]}", text)


def main():
    panel.draw(DOCS / "images" / "panel.png")
    for page in PAGES:
        page.write_text(with_tables(page.read_text("utf-8")), "utf-8")


if __name__ == "__main__":
    main()
