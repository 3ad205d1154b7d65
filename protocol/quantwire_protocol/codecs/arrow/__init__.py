"""The Arrow encoding: a table in, a table out."""
