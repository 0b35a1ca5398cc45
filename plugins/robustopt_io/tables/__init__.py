"""What a table is: its cells, its header, and the columns of ids, labels and numbers."""
