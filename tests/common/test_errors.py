import pickle

import pytest

from onnxopt.common import errors


@pytest.mark.parametrize(
    "error",
    [
        errors.OpsetError("no such op", 17),
        errors.LoweringError("no such op", ["a node"], 13),
        errors.BudgetError("too small", 1 << 20),
        errors.RuleError("it loops", ["a_rule"]),
    ],
    ids=repr,
)
def test_an_error_comes_whole_from_another_process(error):
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))
