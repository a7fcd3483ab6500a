"""Results as Markdown, a page and a plot, and the figures in the docs."""
