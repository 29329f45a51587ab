"""Where the engines run: in this process, or on Ray workers. Ray is imported only for those."""
