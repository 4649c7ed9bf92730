"""What all the rest stands on: private names of torch and Pyro, the sandbox, and stored data.

Nothing here knows of losses, points or plans. A module that uses a private name says why the public
way does not serve, and what happens if a later version lacks the name.
"""
