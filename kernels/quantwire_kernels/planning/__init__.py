"""Turns a call into a plan. It never looks at data, and knows no back end."""
