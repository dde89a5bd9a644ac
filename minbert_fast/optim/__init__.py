"""FusedAdamW."""
