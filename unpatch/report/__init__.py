"""Tables made from a run folder."""
