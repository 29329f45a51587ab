"""The `etude` command. Heavy imports wait inside commands, so that help is quick."""
