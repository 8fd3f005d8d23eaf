"""The Prompt Markup Language: from text to tokens at fixed positions. Imports no torch."""
