"""What a job is to tune, read from job files and the command line and checked before anything starts."""
