"""The scanner's identity. Only the listed fields are read, because others can name the patient."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

import tifffile

_SCANNER_PROPERTIES = {
    "aperio.ScannerType": "model",
    "aperio.ScanScope ID": "serial",
    "dicom.ManufacturerModelName": "model",
    "dicom.DeviceSerialNumber": "serial",
    "tiff.Model": "model",
    "hamamatsu.NDP.S/N": "serial",
    "leica.device-model": "model",
    "SCANNER_HARDWARE_ID": "serial",  # MIRAX's, in a section whose name varies.
    "philips.DICOM_DEVICE_SERIAL_NUMBER": "serial",
    "ventana.ScannerModel": "model",
    "ventana.UnitNumber": "serial",
}
_DICOM_TIME_FORMATS = ("%Y%m%d%H%M%S", "%Y%m%d%H%M%S.%f")
_TIME_FORMATS_BY_PROPERTIES = {
    ("aperio.Date", "aperio.Time", "aperio.Time Zone"): (
        "%m/%d/%y %H:%M:%S GMT%z",
        "%m/%d/%Y %H:%M:%S GMT%z",
    ),
    ("aperio.Date", "aperio.Time"): ("%m/%d/%y %H:%M:%S", "%m/%d/%Y %H:%M:%S"),
    ("dicom.AcquisitionDateTime",): (
        *_DICOM_TIME_FORMATS,
        *(f"{f}%z" for f in _DICOM_TIME_FORMATS),
    ),
    ("philips.DICOM_ACQUISITION_DATETIME",): _DICOM_TIME_FORMATS,
    ("tiff.DateTime",): ("%Y:%m:%d %H:%M:%S",),
}
_MAX_NAME_LENGTH = 64


@dataclass(frozen=True)
class ScannerInfo:
    name: str = ""
    """The model and serial number, as far as the file states them."""
    model: str = ""
    scan_time: datetime | None = None

    def __bool__(self) -> bool:
        return bool(self.name)


def parse_scanner_info(properties: Mapping[str, str]) -> ScannerInfo:
    """`properties` have OpenSlide's names."""
    models = [name for name, kind in _SCANNER_PROPERTIES.items() if kind == "model"]
    return ScannerInfo(
        _join_fields(properties, _SCANNER_PROPERTIES),
        _join_fields(properties, models),
        _parse_scan_time(properties),
    )


def read_tiff_scanner_info(page: tifffile.TiffPage) -> ScannerInfo:
    """Read the TIFF tags directly, because OpenSlide does not open every file of a scanner."""
    pairs = (part.partition("=") for part in page.description.split("|")[1:])
    properties = {f"aperio.{key.strip()}": text for key, _, text in pairs}
    properties |= {f"tiff.{tag}": str(page.tags.valueof(tag, "")) for tag in ("Model", "DateTime")}
    return parse_scanner_info(properties)


def _parse_scan_time(properties: Mapping[str, str]) -> datetime | None:
    for names, formats in _TIME_FORMATS_BY_PROPERTIES.items():
        text = " ".join(properties.get(name, "").strip() for name in names)
        for time_format in formats if text.strip() else ():
            with suppress(ValueError):
                return datetime.strptime(text, time_format)
    return None


def _join_fields(properties: Mapping[str, str], names: Iterable[str]) -> str:
    values = (text for name in names for key, text in properties.items() if key.endswith(name))
    words = " ".join(dict.fromkeys(values)).split()
    return "".join(filter(str.isprintable, " ".join(words)))[:_MAX_NAME_LENGTH]
