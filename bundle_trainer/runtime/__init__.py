"""The seven names that stored configs call, with their keyword arguments. Each hands over to the worker."""
