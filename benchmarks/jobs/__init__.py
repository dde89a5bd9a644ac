"""Each kind of task beyond classes and scores, beside the usual recipe of the stock libraries."""
