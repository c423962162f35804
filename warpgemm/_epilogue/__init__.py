"""Epilogues that users write in Python: traced into a program, and compiled at run time."""
