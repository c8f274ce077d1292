"""From PyTorch's Python to our graphs: Dynamo captures, and the regions that are ours each become one native call."""
