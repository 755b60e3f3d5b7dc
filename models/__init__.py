"""PyTorch encoders and heads, their training, and importers of published weights."""
