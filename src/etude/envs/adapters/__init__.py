"""Other libraries' environments and tools, as they are. Each imports its library when used."""
