"""What a trained guide predicts, and how well.

Each public call goes the same way:

1. Its arguments become a ``Request`` (``request.py``).
2. ``record`` watches a few plain runs of the model on a batch (``recording.py``).
3. ``make_plan`` decides from those where each latent comes from, or refuses (``planning.py``).
4. A ``Stream`` runs the guide's draws chunk by chunk, as ``Replay`` makes the model follow the plan
   (``stream.py`` and ``replay.py``).
5. Reducers keep what the call needs of each chunk, such as sums, quantiles or the draws themselves.
"""
