"""The edge service: watched directories, a job queue, an HTTP API and result delivery."""
