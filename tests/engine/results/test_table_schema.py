"""`slides.csv` and `patients.csv` have the columns and types that docs/outputs.md gives."""

import csv
import re
from datetime import datetime, timedelta
from pathlib import Path

from stainline.engine.common.reason_codes import ReasonCode

DOCS = (Path(__file__).parents[3] / "docs/outputs.md").read_text()
VALIDATORS = {
    "text": bool,
    "status": lambda cell: cell in ("scored", "not-assessable", "failed"),
    "integer": str.isdecimal,
    "number": lambda cell: float(cell) >= 0,
    "probability": lambda cell: 0 <= float(cell) <= 1,
    "call": lambda cell: cell in ("Undetermined", "MSS-AI"),
    "codes": lambda cell: {*cell.split(";")} <= {*ReasonCode},
    "time": lambda cell: datetime.fromisoformat(cell).utcoffset() == timedelta(0),
    "digest": re.compile("[0-9a-f]{64}").fullmatch,
}


def read_documented_types(filename):
    section = DOCS.split(f"## {filename}\n")[1].split("\n## ")[0]
    return {
        name.replace("<target>", "isMSIH").replace("<class>", class_name): type_name
        for names, type_name in re.findall(r"^\| (`.*?`) \| `(\w+\??)` \|", section, re.MULTILINE)
        for name in re.findall("`(.*?)`", names)
        for class_name in ("MSIH", "nonMSIH")
    }


def test_the_tables_match_the_documented_schema(
    tmp_path, run_cli_in_process, bundle, cohort, slide
):
    (tmp_path / "t.csv").write_text(
        "PATIENT,FILENAME,TUMOUR\np0,one,yes\np1,s1,\np1,s2,\np2,s3,no\np3,absent,\np4,s4,\np4,x,\n"
    )
    inputs = [slide, tmp_path / "absent.svs", *(cohort / f"features/s{i}.h5" for i in range(1, 5))]
    tables = ["--slide-table", tmp_path / "t.csv", "--clini-table", cohort / "clini.csv"]
    options = ["--no-qc", "--triage", "-o", tmp_path / "out"]
    run_cli_in_process("score", bundle, *inputs, *tables, *options, exit_code=3)
    for filename in ("slides.csv", "patients.csv"):
        types = read_documented_types(filename)
        with (tmp_path / "out" / filename).open(newline="", encoding="utf-8") as file:
            rows = list(csv.DictReader(file))
        assert list(rows[0]) == list(types)
        assert {row["status"] for row in rows} == {"scored", "not-assessable", "failed"}
        for row in rows:
            assert bool(row["isMSIH_call"]) == (row["status"] == "scored")
            for column, cell in row.items():
                is_optional, validate = (
                    types[column][-1] == "?",
                    VALIDATORS[types[column].strip("?")],
                )
                assert validate(cell) if cell else is_optional, (filename, column, cell)
