"""From a path to a result.

`batch` makes a `job` for each input, which calls `scorer`. That runs `in_process` in a worker
process, where `input_reader` extracts the features and `classifier` runs QC and the heads.
"""
