"""Results as rows of text, for the terminal and the page. They need no matplotlib."""
