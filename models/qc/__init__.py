"""The trainable QC models: a tumour classifier, and a U-Net that segments usable tissue."""
