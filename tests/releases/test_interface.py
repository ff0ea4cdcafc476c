"""A program that was written against a release must work with this one."""

from pathlib import Path

import pytest

from tests.releases import interface


@pytest.mark.parametrize("release", ["0.2.0"])
def test_nothing_public_is_removed_renamed_or_moved(release):
    released = Path(__file__).with_name(release).joinpath("interface.txt").read_text().splitlines()
    assert sorted(set(released) - set(interface.lines())) == []
