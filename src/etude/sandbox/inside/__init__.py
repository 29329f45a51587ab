"""The supervisor that runs inside a sandbox, as its first process.

These modules are sent in, and run on the sandbox's own Python, 3.8 or newer. They import only each
other and the lightest of the standard library, since every sandbox pays for that at its start.
"""
