"""Cross-validation, external validation, pretraining and experiments."""
