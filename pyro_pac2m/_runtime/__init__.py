"""What all the rest stands on: private names of torch and Pyro, the sandbox, and stored data."""
