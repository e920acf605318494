"""Tables as people save them. Whatever uqflax guesses about a file, it guesses here."""
