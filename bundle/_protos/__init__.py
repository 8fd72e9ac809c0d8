"""Message classes generated from protos/."""
