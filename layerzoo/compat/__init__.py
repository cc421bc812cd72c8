"""Other libraries' functions, with their signatures, layouts and padding, over `layerzoo.ops`."""
