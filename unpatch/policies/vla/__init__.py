"""SmolVLA and π0.5, from lerobot's and openpi's checkpoints.

Both are vision-language-action models (VLAs). A *backbone* transformer reads the *prefix*: the
images, the instruction and the robot's state. A smaller transformer, the *action expert*, attends
to the backbone's keys and values, and turns noise into a *chunk* of actions in a few denoising
steps (flow matching).

The forward pass is our own, for speed and so that hooks always fire. lerobot's classes are its
reference in the tests.
"""
