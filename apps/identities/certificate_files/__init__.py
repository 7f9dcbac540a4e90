"""Read and check the files of a client certificate."""
