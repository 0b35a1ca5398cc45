from robustopt_example import OddAndEven, Perceptron, UniformNoise

import robustopt as ro


def test_the_parts_conform():
    data = ro.build("datasets", "digits")
    ro.testing.check_adversary(UniformNoise())
    ro.testing.check_sampler(OddAndEven(), data)
    ro.testing.check_backbone(Perceptron(), OddAndEven(), data)
