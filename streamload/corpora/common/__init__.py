"""What the readers share: records, rows with named columns, text files, paths and lists of tars."""
