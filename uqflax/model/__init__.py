"""A fit from data to a `Model`. Start at fit.py, whose steps each have a file here."""
