"""The rest of Learning to Compose: its SLATE+ baseline, and its variant for real photos."""
