"""File readers, tables, plots and the command line. Each public module is imported separately."""
