"""Scores and wall times on files such as users bring, beside what they would run otherwise."""
