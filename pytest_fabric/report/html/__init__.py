"""Self-contained HTML pages, with inline CSS and SVG, no script, and no network request."""
