"""Folders, or single files, of tables, arrays, pickles, pictures and videos."""
