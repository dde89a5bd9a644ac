"""Reading, tokenising, packing and sampling."""
