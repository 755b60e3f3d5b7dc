"""The terminal text and the output directory of `mspath`."""

from collections.abc import Iterator
from pathlib import Path

from stainline.analysis.mspath.assessment import MspathResult
from stainline.analysis.output import text
from stainline.analysis.output.directory import Tables, write_outputs
from stainline.analysis.output.text import format_table


def format_mspath(result: MspathResult) -> Iterator[str]:
    has_model = any(patient.model for patient in result.patients)
    header = ["Patient", "Points", "MSPath", *["Model"] * has_model, "Call", "Not known"]
    rows = [
        [p.patient, f"{p.points:g}", p.mspath, *[p.model or "-"] * has_model, p.call, p.missing]
        for p in result.patients
    ]
    yield format_table(dict.fromkeys(header, ""), rows)
    rules = ([rule.source, *text.get_call_cells(rule)] for rule in result.rules)
    yield format_table({"Rule": "", **text.CALL_COLUMNS}, rules)
    columns = {"Logistic model": "", "Coefficient (95%)": "", "Standard error": ".3f"}
    terms = (vars(term).values() for term in result.logistic)
    yield format_table(columns | {"z": ".3f", "p": ".2g"}, terms)
    yield from text.format_remarks(result.left_out, result.notes)


def save_mspath(directory: Path, result: MspathResult) -> None:
    tables: Tables = {
        "mspath": result.patients,
        "rules": result.rules,
        "logistic": result.logistic,
        "left-out": result.left_out,
    }
    write_outputs(directory, "mspath", result, tables, {})
