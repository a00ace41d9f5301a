"""Cases: reading, checking and splitting them."""
