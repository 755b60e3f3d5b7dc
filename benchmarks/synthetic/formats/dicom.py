"""A writer for a DICOM series: a label, the scan and one downsampled level."""

from pathlib import Path

from pydicom import Dataset, FileMetaDataset, encaps, uid

from stainline.benchmarks.synthetic.formats.encoding import (
    BARCODE,
    TileCodec,
    downsample_4x,
    encode_jpeg,
    generate_label_image,
    split_into_tiles,
)
from stainline.engine.common.arrays import Pixels


def write_dicom(
    directory: Path,
    pixels: Pixels,
    mpp: float,
    *,
    side_px: int = 256,
    encode: TileCodec = encode_jpeg,
    transfer_syntax: uid.UID = uid.JPEGBaseline8Bit,
    photometric: str = "YBR_FULL_422",
) -> Path:
    directory.mkdir()
    series = uid.generate_uid()
    for index, (image, kind, factor) in enumerate(
        [
            (generate_label_image(), "LABEL\\NONE", 100),
            (pixels, "VOLUME\\NONE", 1),
            (downsample_4x(pixels), "VOLUME\\RESAMPLED", 4),
        ]
    ):
        frames = [encode(tile) for tile in split_into_tiles(image, side_px)]
        file, group, measures = Dataset(), Dataset(), Dataset()
        measures.PixelSpacing = [f"{mpp * factor / 1000:.9f}"] * 2
        group.PixelMeasuresSequence = [measures]
        file.file_meta = FileMetaDataset()
        file.file_meta.TransferSyntaxUID = transfer_syntax
        file.SOPClassUID = uid.VLWholeSlideMicroscopyImageStorage
        file.SOPInstanceUID, file.SeriesInstanceUID = uid.generate_uid(), series
        file.ImageType, file.PatientID = f"ORIGINAL\\PRIMARY\\{kind}", BARCODE
        file.DimensionOrganizationType, file.NumberOfFrames = "TILED_FULL", len(frames)
        file.TotalPixelMatrixRows, file.TotalPixelMatrixColumns = image.shape[:2]
        file.Rows = file.Columns = side_px
        file.SamplesPerPixel, file.PhotometricInterpretation = 3, photometric
        file.BitsAllocated, file.BitsStored, file.HighBit = 8, 8, 7
        file.PixelRepresentation = file.PlanarConfiguration = 0
        file.SharedFunctionalGroupsSequence = [group]
        file.PixelData = (
            encaps.encapsulate(frames) if transfer_syntax.is_compressed else b"".join(frames)
        )
        file.save_as(directory / f"{index}.dcm", enforce_file_format=True)
    return directory
