"""The matched twins: two small models that differ only in their kind of memory."""
