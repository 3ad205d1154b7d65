"""The tuned CPU back end: a precompiled vector machine that takes a pass as data."""
