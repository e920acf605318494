"""From tables and arrays to the rows of a fit, with their scaling and their splits."""
