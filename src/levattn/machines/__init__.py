"""What is here: the record of a machine, its detection, and machines that are only described."""
