"""HTML pages, heatmaps and GeoJSON, rendered from the results that `score` stored."""
