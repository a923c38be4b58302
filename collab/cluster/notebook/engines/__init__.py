"""The notebook's view of one set of engines: it starts them, checks them and sees them die."""
