"""Reading the LOADLINE_* variables and the data folder, before Django is set up."""
