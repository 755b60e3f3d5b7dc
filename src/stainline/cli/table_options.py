"""Options that map the headings and labels of the user's tables."""

from collections.abc import Callable

import click

from stainline.cli.options import F


def add_mapping_option(flag: str, name: str, metavar: str, help_text: str) -> Callable[[F], F]:
    """Return a repeatable `LEFT=RIGHT` option whose value is a dictionary."""

    def parse_pairs(
        _: click.Context, __: click.Parameter, given: tuple[str, ...]
    ) -> dict[str, str]:
        pairs: dict[str, str] = {}
        for left, equals, right in (item.partition("=") for item in given):
            if not (left.strip() and equals):
                raise click.BadParameter(f"write it as {metavar}")
            if pairs.setdefault(left.strip(), right.strip()) != right.strip():
                raise click.BadParameter(f"{left} is given twice")
        return pairs

    return click.option(
        flag, name, multiple=True, metavar=metavar, callback=parse_pairs, help=help_text
    )


column_option = add_mapping_option(
    "--column", "columns", "NAME=HEADING", "Your heading for a column, as in PATIENT=case_no."
)
label_map_option = add_mapping_option(
    "--map",
    "labels",
    "[COL:]FROM=TO",
    "Read a target's label, or a cell of COL, as another, as in MSI-L=MSS. TO may be empty.",
)
negative = click.option(
    "--negative",
    "negatives",
    multiple=True,
    metavar="CLASS",
    help="A label that counts as negative. With more than two labels, give each.",
)
