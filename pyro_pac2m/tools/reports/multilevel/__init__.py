"""The reports for models whose latents are too many for a full covariance matrix.

Most latents of a multilevel model are *grouped*: each belongs to one group, and a data point reads
those of only one group in each grouping. The few others, such as slopes and variance components,
are *shared*. The curvature among the grouped latents is then a sparse matrix, so the same normal
distribution as for a small model can be fitted at a cost that is linear in the groups.

``structure`` finds which latents each term of the density reads, ``derivatives`` measures the
curvature, ``precision`` solves with it, ``search`` fits the normal, and ``errors`` and ``draws``
give the errors of the shared latents and of all the others.
"""
