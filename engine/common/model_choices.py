"""The valid values of the model options. `--help` imports this, so it must load quickly."""

from typing import Literal

TokenPooling = Literal["cls", "mean", "cls+mean"]
FeatureBlock = Literal["last", "penultimate"]
PretrainMethod = Literal["supervised", "moco"]
ScheduleName = Literal["auto", "small", "paper"]
PublishedName = Literal["niehues-2023", "wagner-2023"]
TrainableModel = Literal["attmil", "clinical-only", "chowder", "transformer", "inpt", "idars"]
ModelName = Literal[TrainableModel, "clam-sb", "clam-mb", "onnx", "onnx-attention"]
Pooling = Literal["attention", "extremes", "mean", "whole-bag"]
"""`whole-bag` heads take all tiles at once, so their bags can be neither merged nor sampled."""
POOLING_BY_MODEL: dict[ModelName, Pooling] = {
    "attmil": "attention",
    "clinical-only": "attention",
    "chowder": "extremes",
    "inpt": "mean",
    "idars": "mean",
    "transformer": "whole-bag",
    "clam-sb": "attention",
    "clam-mb": "attention",
    "onnx": "whole-bag",
    "onnx-attention": "attention",
}
