"""The documents whose vectors are nearest to a query's."""
