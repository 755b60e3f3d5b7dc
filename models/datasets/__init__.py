"""From tables and feature files to training bags and folds."""
