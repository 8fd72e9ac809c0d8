"""One storage for each kind of place where files are kept."""
