"""CSV and TSV: dialect detection, parsing and type inference."""
