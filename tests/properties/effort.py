from hypothesis import settings


def effort(factor):
    """Settings with a multiple of the profile's examples, since their cost differs widely."""
    return settings(max_examples=max(1, round(factor * settings.default.max_examples)))
