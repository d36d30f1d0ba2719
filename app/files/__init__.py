"""Import from files and export to them."""
