"""A run's report: JSON, one self-contained HTML page, and a spreadsheet of samples."""
