def characters(completions):
    return [len(text) for text in completions]
