"""What is measured, in a folder for each feature."""
