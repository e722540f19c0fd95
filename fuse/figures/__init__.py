"""The figures of a fusion, of a cross-validation, and of any tool's file."""
