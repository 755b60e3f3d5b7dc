"""The published models of Niehues et al. 2023 and Wagner et al. 2023: URLs, hashes and download."""

import hashlib
import http.client
import logging
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from stainline.engine.bundle.feature_space import CTRANSPATH_SHA256, RETCCL_SHA256, FeatureSpace
from stainline.engine.bundle.recipe import RECIPES
from stainline.engine.common.errors import StainlineError
from stainline.engine.common.model_choices import PublishedName
from stainline.engine.common.storage import compute_sha256, write_file_atomically
from stainline.models.importers.labels import HeadLabels

if TYPE_CHECKING:
    from stainline.models.importers.marugoto import MarugotoHead
    from stainline.models.qc.networks import TrainedQcModel

log = logging.getLogger(__name__)

ENCODER_NAMES: dict[PublishedName, str] = {"niehues-2023": "retccl", "wagner-2023": "ctranspath"}
THRESHOLDS = {"isMSIH": 0.21, "BRAF": 0.5}

# The authors' own copy is on Google Drive. This one must have the same hash.
RETCCL_URL = (
    "https://huggingface.co/jamesdolezal/RetCCL/resolve/"
    "076c6d18dd11f9ca951c6e294c31a021b42df494/retccl.pth"
)
TUMOUR_CLASSIFIER_URL = (
    "https://huggingface.co/TIACentre/TIAToolbox_pretrained_weights/resolve/main/"
    "resnet18-kather100k.pth"
)
HEADS_URL = (
    "https://raw.githubusercontent.com/KatherLab/crc-models-2022/"
    "04dc845cfafe1481c3361a3849ae1fac16141c7a/Quasar_models/Wang%2BattMIL/"
)
MULTI_INPUT_URL = HEADS_URL.removesuffix("/") + "%2Btabular/"
HEAD_SHA256 = {
    "BRAF/export-0.pkl": "7852e7add2e0839bdc90fa0b1d2cfa81d9037191afc66250b0013f5f1fe0e211",
    "BRAF/export-1.pkl": "329ed5d9c4dc31054ef33c1f28d2e6d3a2d0beb610034c03a944dd7d8e4de087",
    "BRAF/export-2.pkl": "18834b360d2d08cdd86839749288d6c621446134a29e001ce9652b2419b118c8",
    "BRAF/export-3.pkl": "855e2d60d9aa652f78011c82d5ece1a7b643c00243e060178992be39cffb7e27",
    "BRAF/export-4.pkl": "585a5909e06d88095f34012b24f951792cf2558b2dea45ec25fbd48ecaabca1e",
    "isMSIH/export-0.pkl": "4c08c66eb9a0434492bbef21ac7420ebb937c355418cb5a8517bc5e98c451806",
    "isMSIH/export-1.pkl": "3ccd5892589d63120ceb5cae59b40212f26ae15d9cd0cbe4f9a7ea59b41a3640",
    "isMSIH/export-2.pkl": "aa9c1c44e93d02a55a3e12012802016a255167d8ab0b20d9b9d5ce0a09f4ddae",
    "isMSIH/export-3.pkl": "1e0194628e5578b18b3428a58ac6cde10883f0d941fffb4a4db5abbef5bc0c63",
    "isMSIH/export-4.pkl": "4317713737d2eeda19606b073125dff55cba65370e98f2b02c9ddf6ef9a91774",
}
MULTI_INPUT_SHA256 = {
    "BRAF/export-0.pkl": "cb80995c7b0356bf5b525193369863377457d51b1a2185e6c043ee656c6ecaca",
    "BRAF/export-1.pkl": "56971587c2192eb3d77597c7ceded01917cf710bc38bd5563878d5def8cb1540",
    "BRAF/export-2.pkl": "0ff14d422fb27838f1059e36aaced5ff612d11b8cf30bc68306826f4df323b73",
    "BRAF/export-3.pkl": "7a1766bd2e9e159a0abcd3783528f0005f5d994bb91ba5a4c8b605fcc483c1b9",
    "BRAF/export-4.pkl": "2ed22d146b5d1e2f58ef9ba03eb1662073c154cbbcfec36271a8719ff9333194",
    "isMSIH/export-0.pkl": "0f25c197f0ad43ebe01568182b3f475249230066ce6a89baddc4ed26c8a0a9c5",
    "isMSIH/export-1.pkl": "6378a6440e0f0221f9b801c856839aa4ec6fdf085ae835feee1c2789f0f00489",
    "isMSIH/export-2.pkl": "550b440b8e23664805903182639d7e99262dbb60404f9da5a418678d73c0eaf5",
    "isMSIH/export-3.pkl": "4b916ef305a772defb0b88cf64ddee86c5bba34cea96a126b5fa744c72b5046e",
    "isMSIH/export-4.pkl": "c3286ac4bf6e2e84b51dbfa79dfae952597de5f405a872856eb3d88b9b36b74f",
}

# Digests of the weights alone, which identify copies without the patient rows. They are known for
# these eight heads.
_WEIGHT_DIGESTS = {
    "ab2e70583e6724b31baf7191afc2e2c5789a51c21d75c6fbe9bce2f74eaf23a7",  # BRAF 0
    "575d5c81ce1a46860a83ffc9007fff56f3ee5fc829904dbaef638e505c55c203",  # isMSIH 0
    "ea3f0c2ff4a7fa70a2f8820a429918ea1d0b25971cee385857dfbd1bb5a1547c",  # isMSIH 1
    "a65515fbadbdb2d7bac2498717e02d9b1f9909094c571269f51ba594990be177",  # isMSIH 2
    "7676a85081d33203d73a429dcf63bfd29ff4e4212abbae240b85a96c1da86ba4",  # isMSIH 3
    "77e496422d1b4127a60e994e0a2e519e79e23dd87239847562b84fb20e293f6e",  # isMSIH 4
    "4856bd69781be9154da433f13b4ad5745ae8abdf96b8d61d3baf9b0502a5aef4",  # multi-input isMSIH 0
    "fc13839583e041df62c734e26458774a1134569a44fff39856ea98e1661da1fb",  # multi-input isMSIH 2
}

CTRANSPATH_URL = (
    "https://drive.usercontent.google.com/download"
    "?id=1DoDx_70_TLj98gTf6YTXnu4tFhsFocDX&export=download&confirm=t"
)
WAGNER_SPACE = FeatureSpace(
    "ctranspath", CTRANSPATH_SHA256, 768, replace(RECIPES["standard"], stain="none")
)
WAGNER_URL = (
    "https://raw.githubusercontent.com/peng-lab/HistoBistro/"
    "52313bbc9671191d648a78111e4c5f52084d66c0/CancerCellCRCTransformer/trained_models/"
)
# These are the files' object ids in that commit. A SHA-256 is published for only one of them.
WAGNER_GIT_HASHES = {
    "MSI_high_CRC_model.pth": "519ab9efd233bf321fc8486bde015d6902a91735",
    "BRAF_CRC_model.pth": "0b9e0b403cab7bb5a2b2bd68e5b12ca9904207c5",
    "KRAS_CRC_model.pth": "07bf67acd082e6ec2580c7a63f9512ab635b90db",
}
_WAGNER_LABELS = {
    "MSI_high_CRC_model.pth": HeadLabels("isMSIH", ("MSIH", "nonMSIH"), "MSIH"),
    "BRAF_CRC_model.pth": HeadLabels("BRAF", ("MUT", "WT"), "MUT"),
    "KRAS_CRC_model.pth": HeadLabels("KRAS", ("MUT", "WT"), "MUT"),
}

_MAX_DOWNLOAD_BYTES = 500_000_000


def compute_git_hash(path: Path) -> str:
    with path.open("rb") as file:
        header = b"blob %d\0" % path.stat().st_size
        return hashlib.file_digest(file, lambda: hashlib.sha1(header)).hexdigest()


def identify_wagner_head(path: Path) -> HeadLabels | None:
    """Return the labels of the published head whose content `path` has, whatever its name."""
    digest = compute_git_hash(path)
    return next((_WAGNER_LABELS[k] for k, v in WAGNER_GIT_HASHES.items() if v == digest), None)


def is_published(head: "MarugotoHead") -> bool:
    originals = {*HEAD_SHA256.values(), *MULTI_INPUT_SHA256.values()}
    return compute_sha256(head.path) in originals or head.digest in _WEIGHT_DIGESTS


def fetch_encoder(name: PublishedName, directory: Path) -> Path:
    path = directory / f"{ENCODER_NAMES[name]}.pth"
    if name == "wagner-2023":
        return _download_file(CTRANSPATH_URL, CTRANSPATH_SHA256, path, option="--weights")
    return _download_file(RETCCL_URL, RETCCL_SHA256, path, option="--weights")


def fetch_heads(paper: PublishedName, directory: Path, *, multi_input: bool) -> list[Path]:
    """The files of Niehues et al. contain patient rows, so `directory` should be temporary."""
    if paper == "wagner-2023":
        return [
            _download_file(WAGNER_URL + name, digest, directory / name, "--heads", compute_git_hash)
            for name, digest in WAGNER_GIT_HASHES.items()
        ]
    url = MULTI_INPUT_URL if multi_input else HEADS_URL
    return [
        _download_file(url + name, digest, directory / name, option="--heads")
        for name, digest in (MULTI_INPUT_SHA256 if multi_input else HEAD_SHA256).items()
    ]


def fetch_tumour_classifier(directory: Path, *, required: bool) -> list["TrainedQcModel"]:
    """Unless `required`, a failed download gives a warning and an empty list.

    TIAToolbox's registry gives no hash, so only the file's layout can be validated.
    """
    from stainline.models.qc.kather100k import load_kather100k

    path = directory / "resnet18-kather100k.pth"
    try:
        return [load_kather100k(_download_file(TUMOUR_CLASSIFIER_URL, None, path, option="--qc"))]
    except StainlineError as error:
        if path.exists():
            raise StainlineError(
                f"the download of {TUMOUR_CLASSIFIER_URL} is unusable: {error}. "
                "Download it another way and pass it with --qc"
            ) from error
        if required:
            raise
        log.warning(
            "Without a tumour classifier, rule-outs will need --tumour-confirmed: %s", error
        )
        return []


def _download_file(
    url: str,
    digest: str | None,
    path: Path,
    option: str,
    compute_digest: Callable[[Path], str] = compute_sha256,
) -> Path:
    log.info("Downloading %s", url)
    with write_file_atomically(path) as temporary_path:
        try:
            with urllib.request.urlopen(url, timeout=60) as response:
                temporary_path.write_bytes(response.read(_MAX_DOWNLOAD_BYTES))
        except (OSError, http.client.HTTPException) as error:
            raise StainlineError(
                f"cannot download {url}: {error}. Fetch it elsewhere and give it with {option}"
            ) from error
        if digest and compute_digest(temporary_path) != digest:
            raise StainlineError(f"the download of {url} has the wrong hash, and was discarded")
    return path
