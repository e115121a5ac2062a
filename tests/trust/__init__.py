"""Random models under every criterion, checked against independent references.

`python -m tests.trust --help` describes the command. A seed selects a program (`programs`) and
generates a model (`generators`), whose solution is compared (`checks`) with a `reference`.
"""
