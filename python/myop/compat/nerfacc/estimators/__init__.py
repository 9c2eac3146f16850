"""The two ways to choose samples along rays."""
