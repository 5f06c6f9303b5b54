"""Results for people: rows of text, figures, and one self-contained HTML page."""
