"""The writer of each slide layout, by file name."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from pydicom import uid

from stainline.benchmarks.synthetic.formats import containers, tiffs
from stainline.benchmarks.synthetic.formats.dicom import write_dicom
from stainline.benchmarks.synthetic.formats.encoding import JPEG_QUALITY, encode_jpeg2000
from stainline.benchmarks.synthetic.slides import encode_aperio_jpeg

type SlideWriter = Callable[..., Path]
"""Takes the path, the pixels, their mpp, and optionally `side_px`, the size of a stored tile."""

RGB_JPEG_OPTIONS: dict[str, Any] = {
    "encode": partial(encode_aperio_jpeg, ycbcr=False, quality=JPEG_QUALITY),
    "compressionargs": {"outcolorspace": "rgb"},
    "subsampling": (1, 1),
}

SLIDE_WRITERS: dict[str, SlideWriter] = {
    "jpeg-rgb.svs": partial(tiffs.write_aperio, **RGB_JPEG_OPTIONS),
    "jpeg-ycbcr.svs": tiffs.write_aperio,
    "j2k-33003.svs": partial(
        tiffs.write_aperio, encode=partial(encode_jpeg2000, ycbcr=True), compression=33003
    ),
    "j2k-33005.svs": partial(tiffs.write_aperio, encode=encode_jpeg2000, compression=33005),
    "jpeg-philips.tiff": tiffs.write_philips,
    "jpeg-iscan.bif": tiffs.write_ventana,
    "jpeg-dp200.bif": partial(tiffs.write_ventana, dp200=True),
    "jpeg-hamamatsu.ndpi": containers.write_ndpi,
    "jpeg-mirax.mrxs": containers.write_mirax,
    "jpeg-leica.scn": tiffs.write_leica,
    "jpeg-dicom": write_dicom,
    "j2k-dicom": partial(
        write_dicom, encode=encode_jpeg2000, transfer_syntax=uid.JPEG2000, photometric="YBR_ICT"
    ),
    "raw-dicom": partial(
        write_dicom,
        encode=np.ndarray.tobytes,
        transfer_syntax=uid.ExplicitVRLittleEndian,
        photometric="RGB",
    ),
    "jpeg.ome.tif": tiffs.write_ome_tiff,
    "jpeg-plain.tif": tiffs.write_plain_tiff,
    "deflate-plain.tif": partial(
        tiffs.write_plain_tiff, encode=None, compression="zlib", predictor=True
    ),
    "webp-plain.tif": partial(
        tiffs.write_plain_tiff,
        encode=None,
        compression="webp",
        compressionargs={"level": 95, "method": 0, "lossless": False},
    ),
    "zstd.czi": containers.write_czi,
    "jpegxr.czi": partial(containers.write_czi, jpeg_xr=True),
}
