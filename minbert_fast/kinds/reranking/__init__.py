"""The order of a query's passages, each read together with the query."""
