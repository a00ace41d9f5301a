"""Give the network the weights that it starts from."""
