"""The reports for models whose latents are too many for a full covariance matrix.

Most latents of a multilevel model are *grouped*: each belongs to one group, and a data point reads
those of only one group in each grouping. The few others, such as slopes and variance components,
are *shared*. The curvature among the grouped latents is then a sparse matrix, so the same normal
distribution as for a small model can be fitted at a cost that is linear in the groups.

``errors.multilevel_fit`` is the way in. The modules build on each other in this order:

- ``structure`` finds which latents each term of the density reads.
- ``precision`` solves with a sparse curvature, and ``noise`` makes draws from it.
- ``derivatives`` measures the gradient and the curvature at those draws.
- ``settling`` fits all of the normal but the shared latents' centre, and ``search`` fits that.
- ``response`` measures how sharp the optimum is, and ``bias`` how far it is from the exact one.
- ``errors`` gives the errors of the shared latents, and ``draws`` those of all the others.
"""
