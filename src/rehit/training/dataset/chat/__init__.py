"""Conversations: read from the forms that people store, and rendered with a mask for the loss."""
