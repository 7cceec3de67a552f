from hypothesis import given, settings
from hypothesis import strategies as st


def effort(factor):
    """Settings with a multiple of the profile's examples, since their cost differs widely."""
    return settings(max_examples=max(1, round(factor * settings.default.max_examples)))


def share_of(holds, factor):
    """Try a property of a `random.Random`, and return the share of examples that gave True."""
    answers = []

    # A seeded Random: hypothesis's own favours extreme draws, which make mostly trivial graphs.
    @effort(factor)
    @given(st.randoms(use_true_random=True))
    def check(choices):
        answers.append(holds(choices))

    check()
    return sum(answers) / len(answers)
