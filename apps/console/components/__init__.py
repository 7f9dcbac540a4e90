"""What pages are built from: cells, sections, forms, list filters and charts."""
