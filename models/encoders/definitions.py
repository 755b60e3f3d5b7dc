"""The encoders that `--encoder` takes by name. This module does not import torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from stainline.engine.bundle.feature_space import CTRANSPATH_SHA256, RETCCL_SHA256, ChannelValues
from stainline.engine.common.choices import ResizeFilter
from stainline.engine.common.model_choices import TokenPooling

type Normalisation = tuple[ChannelValues, ChannelValues]
"""The mean and the standard deviation of R, G and B, on a scale of 0 to 1."""

_IMAGENET: Normalisation = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_SYMMETRIC: Normalisation = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)
_BIOPTIMUS: Normalisation = (0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517)
_HIBOU: Normalisation = (0.7068, 0.5755, 0.722), (0.195, 0.2316, 0.1816)
_LUNIT: Normalisation = (0.70322989, 0.53606487, 0.66096631), (0.21716536, 0.26081574, 0.20723464)
_CLIP: Normalisation = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)

_NC_ND = "CC BY-NC-ND 4.0"
_GPL_ACADEMIC = "GPL-3.0, and for non-commercial academic use only"
_SAFETENSORS = "model.safetensors"
_LAYER_SCALE = {"init_values": 1e-5}

ENCODER_FILE = "encoder.safetensors"
"""The file of an encoder that Stainline trained."""
CUSTOM_SUFFIX = "-custom"
"""Added to the name of an encoder whose weights lack the published SHA-256."""


@dataclass(frozen=True)
class EncoderDefinition:
    name: str
    source: str
    """A Hugging Face repository, or the URL of a page from which users get the file themselves."""
    architecture: str
    """A timm architecture, or a `model_type` of transformers."""
    width: int
    """The width before `pooling`, of which `cls+mean` gives twice as much."""
    licence: str
    gated: bool = False
    file_name: str = "pytorch_model.bin"
    sha256: str | None = None
    loader: Literal["timm", "timm-swiglu", "transformers", "ctranspath", "conch"] = "timm"
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """For `timm.create_model`."""
    key_prefix: str = ""
    """The prefix of the network's keys. Other keys belong to the training harness."""
    normalisation: Normalisation = _IMAGENET
    input_px: int = 224
    crop_fraction: float = 1.0
    interpolation: ResizeFilter = "bilinear"
    pooling: TokenPooling | None = "cls"
    """None for a network that pools its own output."""
    stamp_names: tuple[str, ...] = ()
    trident_names: tuple[str, ...] = ()

    @property
    def is_on_hub(self) -> bool:
        return "://" not in self.source

    @property
    def url(self) -> str:
        return f"https://huggingface.co/{self.source}" if self.is_on_hub else self.source

    @property
    def access(self) -> str:
        return "gated" if self.gated else "public" if self.is_on_hub else "needs --weights"


_CTRANSPATH: dict[str, Any] = {
    "architecture": "swin_tiny_patch4_window7_224",
    "width": 768,
    "licence": _GPL_ACADEMIC,
    "loader": "ctranspath",
    "pooling": None,
}
_VIRCHOW: dict[str, Any] = {
    "architecture": "vit_huge_patch14_224",
    "width": 1280,
    "gated": True,
    "loader": "timm-swiglu",
    "interpolation": "bicubic",
    "pooling": "cls+mean",
}
_H_OPTIMUS: dict[str, Any] = {
    "architecture": "vit_giant_patch14_reg4_dinov2",
    "width": 1536,
    "gated": True,
    "arguments": {"img_size": 224},
    "normalisation": _BIOPTIMUS,
}

_DEFINITIONS = (
    EncoderDefinition(
        *("retccl", "https://github.com/Xiyue-Wang/RetCCL", "resnet50.tv_in1k", 2048),
        licence=_GPL_ACADEMIC,
        file_name="best_ckpt.pth",
        sha256=RETCCL_SHA256,
        pooling=None,
    ),
    EncoderDefinition(
        "ciga",
        "https://github.com/ozanciga/self-supervised-histopathology/releases/tag/tenpercent",
        *("resnet18.tv_in1k", 512, "MIT"),
        file_name="tenpercent_resnet18.ckpt",
        sha256="61dc3ce7273f4ecb2960c3df31b67e36c38e4f30d9622b42496f842752992117",
        key_prefix="model.resnet.",
        pooling=None,
    ),
    EncoderDefinition(
        *("ctranspath", "https://github.com/Xiyue-Wang/TransPath"),
        **_CTRANSPATH,
        file_name="ctranspath.pth",
        sha256=CTRANSPATH_SHA256,
        stamp_names=("ctranspath", "xiyuewang-ctranspath"),
    ),
    EncoderDefinition(
        *("chief-ctranspath", "https://github.com/hms-dbmi/CHIEF"),
        **_CTRANSPATH,
        file_name="CHIEF_CTransPath.pth",
        sha256="1646f23001214f74cf432ef0e80b808ee6605143802ae6ed53a87564ddc4924a",
        stamp_names=("chief-ctranspath",),
        trident_names=("ctranspath",),
    ),
    EncoderDefinition(
        *("uni", "MahmoodLab/UNI", "vit_large_patch16_224", 1024, _NC_ND),
        gated=True,
        arguments=_LAYER_SCALE,
        stamp_names=("uni", "mahmood-uni"),
        trident_names=("uni_v1",),
    ),
    EncoderDefinition(
        *("uni2-h", "MahmoodLab/UNI2-h", "vit_giant_patch14_224", 1536, _NC_ND),
        gated=True,
        loader="timm-swiglu",
        arguments={
            **_LAYER_SCALE,
            **{"embed_dim": 1536, "depth": 24, "num_heads": 24, "mlp_ratio": 5.33334},
            **{"reg_tokens": 8, "no_embed_class": True},
        },
        stamp_names=("uni2",),
        trident_names=("uni_v2",),
    ),
    EncoderDefinition(
        *("virchow", "paige-ai/Virchow"),
        **_VIRCHOW,
        licence="Apache-2.0",
        arguments={**_LAYER_SCALE, "mlp_ratio": 5.3375},
        stamp_names=("virchow", "virchow-full"),
        trident_names=("virchow",),
    ),
    EncoderDefinition(
        *("virchow2", "paige-ai/Virchow2"),
        **_VIRCHOW,
        licence=_NC_ND,
        arguments={**_LAYER_SCALE, "mlp_ratio": 5.3375, "reg_tokens": 4},
        stamp_names=("virchow2",),
        trident_names=("virchow2",),
    ),
    EncoderDefinition(
        *("h-optimus-0", "bioptimus/H-optimus-0"),
        **_H_OPTIMUS,
        licence="Apache-2.0",
        stamp_names=("h-optimus-0",),
        trident_names=("hoptimus0",),
    ),
    EncoderDefinition(
        *("h-optimus-1", "bioptimus/H-optimus-1"),
        **_H_OPTIMUS,
        licence=_NC_ND,
        stamp_names=("h-optimus-1",),
        trident_names=("hoptimus1",),
    ),
    EncoderDefinition(
        *("h0-mini", "bioptimus/H0-mini", "vit_base_patch14_reg4_dinov2", 768, _NC_ND),
        gated=True,
        loader="timm-swiglu",
        arguments={"img_size": 224, "mlp_ratio": 5.33334},
        normalisation=_BIOPTIMUS,
        trident_names=("h0-mini",),
    ),
    EncoderDefinition(
        *("gigapath", "prov-gigapath/prov-gigapath", "vit_giant_patch14_dinov2", 1536),
        licence="Apache-2.0, with conditions",
        gated=True,
        arguments={"img_size": 224, "patch_size": 16},
        crop_fraction=0.875,
        interpolation="bicubic",
        stamp_names=("gigapath",),
        trident_names=("gigapath",),
    ),
    EncoderDefinition(
        *("phikon", "owkin/phikon", "vit", 768, "Owkin non-commercial"),
        loader="transformers",
        trident_names=("phikon",),
    ),
    EncoderDefinition(
        *("phikon-v2", "owkin/phikon-v2", "dinov2", 1024, "Owkin non-commercial"),
        file_name=_SAFETENSORS,
        loader="transformers",
        trident_names=("phikon_v2",),
    ),
    EncoderDefinition(
        *("hibou-b", "histai/hibou-b", "dinov2_with_registers", 768, "Apache-2.0"),
        gated=True,
        file_name=_SAFETENSORS,
        loader="transformers",
        normalisation=_HIBOU,
        interpolation="bicubic",
    ),
    EncoderDefinition(
        *("midnight-12k", "kaiko-ai/midnight", "dinov2", 1536, "MIT"),
        file_name=_SAFETENSORS,
        loader="transformers",
        normalisation=_SYMMETRIC,
        pooling="cls+mean",
        trident_names=("midnight12k",),
    ),
    EncoderDefinition(
        *("conch", "MahmoodLab/CONCH", "vit_base_patch16_224", 512, _NC_ND),
        gated=True,
        loader="conch",
        arguments={"img_size": 448},
        key_prefix="visual.",
        normalisation=_CLIP,
        input_px=448,
        interpolation="bicubic",
        pooling=None,
        stamp_names=("conch", "mahmood-conch"),
        trident_names=("conch_v1",),
    ),
    *(
        EncoderDefinition(
            f"kaiko-vit{size[0]}{patch_px}",
            f"1aurent/vit_{size}_patch{patch_px}_224.kaiko_ai_towards_large_pathology_fms",
            *(f"vit_{size}_patch{patch_px}_224", width, "Kaiko non-commercial"),
            file_name=_SAFETENSORS,
            normalisation=_SYMMETRIC,
            trident_names=(f"kaiko-vit{size[0]}{patch_px}",),
        )
        for size, width in (("small", 384), ("base", 768))
        for patch_px in (16, 8)
    ),
    *(
        EncoderDefinition(
            f"lunit-vits{patch_px}",
            f"1aurent/vit_small_patch{patch_px}_224.lunit_dino",
            *(f"vit_small_patch{patch_px}_224", 384, "Lunit non-commercial"),
            file_name=_SAFETENSORS,
            normalisation=_LUNIT,
            trident_names=("lunit-vits8",) if patch_px == 8 else (),
        )
        for patch_px in (16, 8)
    ),
    EncoderDefinition(
        *("dinov2-small", "facebook/dinov2-small", "dinov2", 384, "Apache-2.0"),
        file_name=_SAFETENSORS,
        loader="transformers",
        crop_fraction=0.875,
        interpolation="bicubic",
    ),
    EncoderDefinition(
        "dinov2-small-reg4",
        "timm/vit_small_patch14_reg4_dinov2.lvd142m",
        *("vit_small_patch14_reg4_dinov2", 384, "Apache-2.0"),
        file_name=_SAFETENSORS,
        interpolation="bicubic",
    ),
)
ENCODER_DEFINITIONS = {definition.name: definition for definition in _DEFINITIONS}


def strip_hub_prefix(name: str) -> str:
    return name.removeprefix("hf-hub:").removeprefix("hf_hub:").removeprefix("timm/")


def find_definition(name: str) -> EncoderDefinition | None:
    """Look `name` up as a short name or a repository, in any letter case."""
    key = strip_hub_prefix(name).lower().removesuffix(CUSTOM_SUFFIX)
    for definition in ENCODER_DEFINITIONS.values():
        if key in (definition.name, strip_hub_prefix(definition.source).lower()):
            return definition
    return None
