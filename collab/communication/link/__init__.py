"""The emulated link that paces a call."""
