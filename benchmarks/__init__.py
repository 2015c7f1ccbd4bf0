"""Benchmarks (`make bench`, `make bench-grid`) and the demo (`make demo`).

A *scenario* is a generator that runs in a process of its own and yields one `Sample` per round. A test
starts one per contender, takes their rounds in turn, checks each against what the *sink* counted, and
reports medians as rows of the final table. `publish.py` lists the rows that go into docs/.
"""
