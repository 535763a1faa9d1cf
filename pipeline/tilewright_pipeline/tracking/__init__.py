"""MLflow as a view of the store, kept up to date by a helper process."""
