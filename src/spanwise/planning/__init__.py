"""Decide, as data, where each part of a model goes. Nothing here touches a GPU or a weight."""
