"""The `tumour-amount` command: how scores depend on the amount of tumour."""
