"""The Parquet store: every trial of every job, and what is looked up in them."""
