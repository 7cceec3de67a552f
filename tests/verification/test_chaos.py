import pytest

import onnxopt
from onnxopt.testing import parse
from tests.support import rand


def oscillator(pitch, volume):
    return parse(f"""(float[N,8,8,8] x) => (y) {{ c = Conv(x, W8x8x1x1)  {pitch}
        phase = Mul(pitch, 1.0e7)  wave = Sin(phase)  y = Mul(wave, {volume}) }}""")


@pytest.mark.parametrize(("volume", "verdict"), [("2.0", "agree"), ("2.1", "differ")])
def test_a_chaotic_output_is_compared_without_the_rewrites_of_onnxruntime(volume, verdict):
    # onnxruntime folds only the first of these products into the weights.
    original = oscillator("pitch = Mul(c, 0.3)", "2.0")
    other = oscillator("d = Neg(c)  e = Mul(d, 0.3)  pitch = Neg(e)", volume)
    found = onnxopt.verify(original, other, feed={"x": rand(1, 8, 8, 8)})
    assert found.verdict == verdict
