"""Output for people: one model of report sections, its HTML, terminal and Markdown renderers, and text formats."""
