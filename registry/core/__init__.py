"""Keys, dtypes, errors and settings: the words that the rest of the package shares."""
