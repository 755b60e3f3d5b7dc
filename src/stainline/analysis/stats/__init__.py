"""Statistics of scores against known labels. Scoring imports none of it."""
