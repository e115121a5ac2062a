"""`python -m jaxbellman` is the `jaxbellman` command."""

from jaxbellman.cli import main

main()
