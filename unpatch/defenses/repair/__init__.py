"""Repair: finds what clean frames never looked like, and fills it in before the policy looks."""
