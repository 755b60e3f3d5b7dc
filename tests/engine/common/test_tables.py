"""Reading tables in the formats and with the headings that labs use, and writing safe CSV."""

from dataclasses import replace
from pathlib import Path

import openpyxl
import pytest

from stainline.engine.common.columns import FILENAME_COLUMN, PATIENT_COLUMN
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.tables import (
    normalise_label,
    read_numbered_rows,
    read_table,
    write_table,
)
from stainline.engine.inputs.cohort import read_labels, read_patients
from stainline.engine.inputs.discovery import Source
from stainline.engine.inputs.table_mapping import TableMapping

CLEAN = "PATIENT,FILENAME\n007,a.1.svs\nNA,b\n"
RECORDS = [{"PATIENT": "007", "FILENAME": "a.1.svs"}, {"PATIENT": "NA", "FILENAME": "b"}]


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        CLEAN.replace(",", ";").replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace(",", " , ").replace("PATIENT", "Patient").encode(),
        f"Cohort A, 2026\n# exported\n\n{CLEAN}\n,\n".encode(),
        f"#x,PATIENT,FILENAME\n#1,text,text\n{CLEAN}".encode(),
        b"#,PATIENT,FILENAME\n1,007,a.1.svs\n2,NA,b\n",
        CLEAN.replace("007", "007\u200b").encode(),
        b'PATIENT,FILENAME,"long\nheading"\n007,a.1.svs,"two, short\nlines"\nNA,b,',
        b'filename,note,patient\n"a.1.svs","x, y",007\nb,,NA',
    ],
)
def test_encodings_separators_and_preambles_give_the_same_records(tmp_path, data):
    (tmp_path / "t.csv").write_bytes(data)
    assert read_table(tmp_path / "t.csv", ["PATIENT", "FILENAME"]) == RECORDS


@pytest.mark.parametrize(("name", "encoding"), [("Müller", "cp1252"), ("筐铃踩雕 ✅", "utf-8")])
def test_names_in_other_scripts(tmp_path, name, encoding):
    (tmp_path / "t.csv").write_text(f"PATIENT\n{name}\n", encoding=encoding)
    assert read_table(tmp_path / "t.csv", ["PATIENT"]) == [{"PATIENT": name}]


def test_a_workbook_with_the_table_on_its_second_sheet(tmp_path):
    book = openpyxl.Workbook()
    sheet = book.create_sheet()
    for row in (["Title"], [], ["PATIENT", "FILENAME"], [12, "a"]):
        sheet.append(row)
    book.save(tmp_path / "t.xlsx")
    assert read_table(tmp_path / "t.xlsx", ["PATIENT", "FILENAME"]) == [
        {"PATIENT": "12", "FILENAME": "a"}
    ]


def test_a_workbook_is_read_by_its_content_and_only_to_its_last_value(tmp_path):
    book = openpyxl.Workbook()
    book.active["C3"], book.active["C4"], book.active["C5"] = "PATIENT", 1.5, "#REF!"
    book.active["Z1048576"].number_format = "0.0"
    book.save(tmp_path / "t.xls")
    records = read_numbered_rows(tmp_path / "t.xls", ["PATIENT"])
    assert records == {4: {"PATIENT": "1.5"}, 5: {"PATIENT": "#REF!"}}


def test_an_excel_97_workbook():
    assert read_table(Path(__file__).with_name("slides.xls"), ["PATIENT", "FILENAME"]) == RECORDS


def test_real_tables(shared_data):
    assert (
        len(read_table(shared_data / "tables/TCGA-CRC-DX_SLIDE.csv", ["PATIENT", "FILENAME"]))
        == 1971
    )
    labels = read_labels(
        shared_data / "tables/TCGA-CRC-DX_CLINI.xlsx", ["MSIStatus"], required=True
    )
    assert len(labels["MSIStatus"]) == 316 + 73 + 65


@pytest.mark.parametrize(
    ("name", "column", "count", "first"),
    [
        ("CPTAC_clinical_start_INFO.tsv", "MSI Status", 86, "01CO005"),
        ("SurGen_msi_test.csv", FILENAME_COLUMN, 165, "SR386_40X_HE_T27"),
        ("data_clinical_sample.txt", "T_STAGE", 1144, "LUAD-2GUGK"),
        ("evaluations_user_study.xlsx", "logits", 583, "1"),
        ("msi-resnet-18_test_pidmean.csv", "score", 60, "TCGA-DC-6682"),
        ("slide_table_tcga_crc.csv", FILENAME_COLUMN, 7, "TCGA-CK-5916"),
    ],
)
def test_third_party_tables_are_read_unmodified(shared_data, name, column, count, first):
    records = read_table(shared_data / "tables" / name, [PATIENT_COLUMN, column])
    assert (len(records), records[0]["PATIENT"]) == (count, first)


@pytest.mark.parametrize(
    ("header", "heading", "expected"),
    [
        ("ID,Patient ID,x", None, "b"),
        ("case_id,x,PATIENT_ID", None, "c"),
        ("patient,patient_id,id", None, "a"),
        ("PATIENT,Nr.,x", "nr.", "b"),
    ],
)
def test_column_aliases_follow_their_priority(tmp_path, header, heading, expected):
    (tmp_path / "t.csv").write_text(f"{header}\na,b,c\n")
    assert read_table(tmp_path / "t.csv", [replace(PATIENT_COLUMN, user_heading=heading)]) == [
        {"PATIENT": expected}
    ]


def test_an_ambiguous_or_absent_column_is_an_error(tmp_path):
    (tmp_path / "t.csv").write_text("case,subject_id,x\na,b,c\n")
    with pytest.raises(StainlineError, match="could be PATIENT: case, subject_id"):
        read_table(tmp_path / "t.csv", [PATIENT_COLUMN])
    with pytest.raises(StainlineError, match="lacks Nr"):
        read_table(tmp_path / "t.csv", [replace(PATIENT_COLUMN, user_heading="Nr")])
    assert read_table(tmp_path / "t.csv", [PATIENT_COLUMN, "case"]) == [
        {"PATIENT": "b", "case": "a"}
    ]


def test_a_sheet_by_name(tmp_path):
    book = openpyxl.Workbook()
    for title in ("Training", "Test"):
        sheet = book.create_sheet(title)
        for row in (["PATIENT"], [], [title]):
            sheet.append(row)
    book.save(path := tmp_path / "t.xlsx")
    assert read_numbered_rows(path, ["PATIENT"], sheet="test") == {3: {"PATIENT": "Test"}}
    with pytest.raises(StainlineError, match="no sheet Other; it has Sheet, Training, Test"):
        read_table(path, ["PATIENT"], sheet="Other")


def test_escaped_formulas_round_trip(tmp_path):
    cells = ["=1+1", "-12", "+", "'plain", "'=1", "''@a"]
    write_table(tmp_path / "t.csv", ["@id"], [[cell] for cell in cells])
    assert (tmp_path / "t.csv").read_text().split()[:2] == ["'@id", "'=1+1"]
    assert [row["@id"] for row in read_table(tmp_path / "t.csv", ["@id"])] == cells


def test_labels_are_normalised_and_remapped():
    assert {normalise_label(label) for label in ("1", "1.0", "1,0", " 1.000")} == {"1"}
    assert len({normalise_label(label) for label in ("1", "-1", "10", "1.5", "+", "-")}) == 6
    mapping = TableMapping(labels={"MSI-L": "MSS", "failed": ""})
    labels = [mapping.map_label("MSI", label) for label in ("msi l", "MSI-H", "Failed", "NA")]
    assert labels == ["MSS", "MSI-H", "", ""]


def read_slides_by_patient(tmp_path, text, *names):
    (tmp_path / "t.csv").write_text(text)
    patients = read_patients(
        tmp_path / "t.csv", [Source(name, Path("scans", name)) for name in names]
    )
    return {patient.id: [names[index] for index in patient.slide_indices] for patient in patients}


def test_slide_names_match_with_or_without_their_extension(tmp_path):
    table = "PATIENT,FILENAME\np,a.1\nP,C:\\Scans\\A.2.SVS\nq,b.h5\nq,b.h5\nr,c.svs\ns,c.ndpi\n"
    assert read_slides_by_patient(
        tmp_path, table, "a.1.svs", "a.2.h5", "b.svs", "c.svs", "c.ndpi"
    ) == {"p": ["a.1.svs", "a.2.h5"], "q": ["b.svs"], "r": ["c.svs"], "s": ["c.ndpi"]}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "it is empty"),
        ("who,what\np,a\n", "seems to have: who, what"),
        ("PATIENT,FILENAME,patient\np,a,q\n", "more than one column"),
        ("PATIENT,FILENAME\nSmith, J,a\n", "more cells"),
        ("PATIENT,FILENAME\np,a\nq,a.svs\n", "two patients"),
        ("PATIENT,FILENAME\n,a\n", "no PATIENT"),
        ("PATIENT,FILENAME\np,a\n,merged-cell\n", "no PATIENT"),
        ('PATIENT,FILENAME,NOTE\np,a,"recut\np,b,\n', "unmatched quotation mark"),
        ('PATIENT,FILENAME,NOTE\np,a,"recut\nq,b,\nr,c,5"\n', "quotation mark in row 2"),
        ('PATIENT,FILENAME,NOTE\np,"a,\nq,b,\nr,c,5"\n', "quotation mark in row 2"),
        ('PATIENT,FILENAME,"NOTE\nq,b,5"\np,a,\n', "quotation mark in row 1"),
        ('"PATIENT,FILENAME\np,a\n', "quotation mark in row 1"),
        ("note\n" * 101 + "PATIENT,FILENAME\np,a\n", "in its first 100 rows"),
        ("\x1f\x08\x00,text,\x03", "is a binary file"),
        ("PK\x03\x04 truncated", "damaged, encrypted or not a workbook"),
        ("PATIENT,FILENAME\np,a.tif\np,a.ndpi\n", "could be a.tif or a.ndpi"),
        ("PATIENT,FILENAME\np,other-block/a.svs\n", "no FILENAME"),
        ("PATIENT,FILENAME\np,z\n", "no FILENAME"),
    ],
)
def test_an_ambiguous_table_is_refused_by_name(tmp_path, text, cause):
    with pytest.raises(StainlineError, match=cause) as error:
        read_slides_by_patient(tmp_path, text, "a.svs")
    assert "t.csv" in str(error.value)


@pytest.mark.parametrize("row", ["p,other-block/a.svs", "p,a.ndpi", "p,"])
def test_a_second_slide_is_not_mistaken_for_the_first(tmp_path, row):
    (tmp_path / "t.csv").write_text(f"PATIENT,FILENAME\np,scans/a.svs\n{row}\n")
    [patient] = read_patients(tmp_path / "t.csv", [Source("a.svs", Path("scans/a.svs"))])
    assert (patient.slide_indices, len(patient.missing_slides)) == ([0], 1)


def test_conflicting_labels_are_an_error(tmp_path):
    (tmp_path / "t.csv").write_text("PATIENT,MSI\np,MSS\np,mss\nq,NA\n")
    assert read_labels(tmp_path / "t.csv", ["MSI"], required=True) == {"MSI": {"p": "MSS"}}
    (tmp_path / "t.csv").write_text("PATIENT,MSI\np,MSS\np,MSI\n")
    with pytest.raises(StainlineError, match="two labels"):
        read_labels(tmp_path / "t.csv", ["MSI"], required=True)
