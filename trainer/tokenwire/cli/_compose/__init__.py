"""The entry point of compose.yaml's containers. A compose file cannot read a recipe, so this does."""
