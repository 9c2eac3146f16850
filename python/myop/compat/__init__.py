"""Drop-in replacements for existing extensions, one module for each."""
