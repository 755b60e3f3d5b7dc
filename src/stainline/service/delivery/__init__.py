"""Delivery of results to the laboratory system, through the table `outbox`.

Each message is composed once, so that a retry is byte-identical. Messages that share a `lane` are
sent in order. An undelivered rule-out that no longer holds is `cancelled`. `outdated` marks a
rule-out of format 1 whose case has yet to be decided again.
"""
