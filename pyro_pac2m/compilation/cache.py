class GraphCache:
    pass
