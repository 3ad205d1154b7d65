"""Arrow tables, as a server and the SDK both read and write them."""
