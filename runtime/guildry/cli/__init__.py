"""The guildry command."""
