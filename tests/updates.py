"""Compares what two ways of training did to the same weights."""


def assert_same_updates(weights, expected, start, tolerance=1e-3, ignored=()):
    """Each tensor's error is measured against the distance that it moved.

    `ignored` has the ends of other names whose exact gradient is zero.
    """
    assert weights.keys() == expected.keys()
    for name, wanted in expected.items():
        # Softmax ignores a key's bias, so its gradient is rounding noise alone.
        if not name.endswith(("key.bias", "k_lin.bias", ".k.bias", "key_proj.bias", *ignored)):
            error, moved = (weights[name] - wanted).norm(), (wanted - start[name]).norm()
            assert error <= tolerance * moved, f"{name} is off by {error / moved:.2g} of its update"
