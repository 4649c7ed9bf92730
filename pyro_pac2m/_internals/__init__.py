"""Every private name of torch and Pyro that the package uses, and the names of stored objects."""
