"""Small definitions that every layer shares. Nothing here touches a file."""
