"""The two halves of running an episode, free of Ray: the simulator's and the policy's."""
