"""myop's benchmarks: ``python -m bench --help``, from the top of the source tree."""
