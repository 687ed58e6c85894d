"""Label files and directory layouts, joined to the catalogue."""
