"""The policy protocol and the policies that follow it."""
