"""Work out facts about a whole graph: the types, shapes and small values of its tensors."""
