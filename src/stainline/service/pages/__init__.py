"""The HTML pages: the worklist, cases, slide reports, the viewer and errors."""
